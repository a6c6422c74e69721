"""Solved graph to one standalone Python file."""
