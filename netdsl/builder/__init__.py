"""Adds layers to a network and solves their shapes. It knows no syntax; start at `builder.py`."""
