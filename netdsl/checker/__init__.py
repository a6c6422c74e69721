"""Syntax tree to solved graph: runs the program at compile time and feeds its layers to the solver."""
