"""Runs a program at compile time and hands its layers to the builder. Start at `check.py`."""
