"""Fills the lines of long calls and lists, which the formatter would otherwise give a line for each item."""

import re
from itertools import pairwise

from netdsl.formatter.wrapping import INDENT, WIDTH

_TOKENS = re.compile(r'"(?:\\.|[^"\\])*"|#.*|[()\[\]{},]')


def packed(line: str, indent: str | None = None) -> str:
    """The line, broken inside its longest brackets if it is too long."""
    indent = line[: len(line) - len(line.lstrip())] if indent is None else indent
    if len(indent + line.lstrip()) <= WIDTH or not (groups := _brackets(line)):
        return line
    cuts = max(groups, key=lambda cuts: cuts[-1] - cuts[0])
    items = [line[start + 1 : end].strip() for start, end in pairwise(cuts)]
    inner, rows = indent + INDENT, list[str]()
    if len(items) == 1:
        rows = [packed(items[0], inner)]
    for item in filter(None, items if len(items) > 1 else ()):
        if rows and "\n" not in rows[-1] and len(f"{inner}{rows[-1]} {item},") <= WIDTH:
            rows[-1] += f" {item},"
        else:
            rows.append(packed(f"{item},", inner))
    if len(rows) == 1 and len(items) > 1 and line[cuts[0]] == "(":
        rows[0] = rows[0].removesuffix(",")
    return "\n".join([line[: cuts[0] + 1], *(inner + row for row in rows), indent + line[cuts[-1] :]])


def _brackets(line: str) -> list[list[int]]:
    """For each outermost pair, the positions of its opener, its own commas and its closer."""
    groups: list[list[int]] = []
    depth = 0
    for token in _TOKENS.finditer(line):
        if token[0] in ("(", "[", "{"):
            groups += [] if depth else [[token.start()]]
            depth += 1
        elif token[0] in (")", "]", "}", ","):
            if depth == 1:
                groups[-1].append(token.start())
            depth -= token[0] != ","
    return groups
