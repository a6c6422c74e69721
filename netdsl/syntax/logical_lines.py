"""Splits a source into logical lines: a statement, with the lines that brackets or backslashes join to it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from netdsl import limits
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Source, Span

_NEXT_STATEMENT = re.compile(r"^([^\S\n]*)[^\s#]", re.MULTILINE)
_STRUCTURE = re.compile(
    r"""[()\[\]{}\n]|#.*|\\[ \t]*\n|(\"\"\"|''')(?:(?!\1)[^\\]|\\[\s\S])*+\1?"""
    r"""|"(?:[^"\\\n]|\\[\s\S])*+"?|'(?:[^'\\\n]|\\[\s\S])*+'?"""
)
_FLAT = r"""(?:[^()\[\]{}\n#"'\\]++|"[^"\\\n]++")"""
#: Most statements are like this, and plainly end with their line: no comment, and no brackets in brackets.
_PLAIN_LINE = re.compile(rf"(?:{_FLAT}|\({_FLAT}*+\))*+(?=\n)")


class Line(NamedTuple):
    span: Span
    indent: int
    #: The offset of a bracket that the line never closes.
    unclosed: int | None


def logical_lines(source: Source) -> Iterator[Line]:
    text, position, is_recovering = source.text, 0, False
    while found := _NEXT_STATEMENT.search(text, position):
        start, indent = found.end(1), _width(found[1]) if found[1] else 0
        if plain := _PLAIN_LINE.match(text, start):
            position, unclosed = plain.end(), None
        else:
            position, unclosed = _line_end(source, start, indent if is_recovering else -1)
        if unclosed is not None and not is_recovering:
            # The bracket swallowed the rest of the file. From here on, indentation ends a statement too.
            is_recovering = True
            position, unclosed = _line_end(source, start, indent)
        yield tuple.__new__(Line, (tuple.__new__(Span, (source, start, position)), indent, unclosed))


def _width(blanks: str) -> int:
    return len(blanks.expandtabs(8))


def _line_end(source: Source, start: int, indent: int) -> tuple[int, int | None]:
    """Where the line ends. Inside brackets it also ends before a line that is no deeper than `indent`."""
    opened: list[int] = []
    examined = start
    for found in _STRUCTURE.finditer(source.text, start):
        mark, at = found[0], found.start()
        if mark == "\n":
            if not opened:
                return at, None
            if indent >= 0 and at >= examined:
                following = _NEXT_STATEMENT.search(source.text, at)
                if not following or (_width(following[1]) <= indent and following[0][-1] not in ")]}"):
                    return at, opened[-1]
                examined = following.end()
        elif mark in "([{":
            opened.append(at)
            if len(opened) > limits.BRACKET_DEPTH and indent >= 0:
                message = f"brackets nest more than {limits.BRACKET_DEPTH} deep"
                raise Refusal("E_LIMIT", message, Span(source, at, at + 1))
            if len(opened) > limits.BRACKET_DEPTH:
                return at, at
        elif mark in ")]}" and opened:
            opened.pop()
    return len(source.text), opened[-1] if opened else None
