"""Writes a trace as a program."""

from netdsl.importer.writing.program import write_program

__all__ = ["write_program"]
