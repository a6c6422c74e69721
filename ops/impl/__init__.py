"""Torch code that is copied into generated files. It imports only torch and the standard library."""
