"""Symbolic dimensions, and the solver that decides conditions on them."""
