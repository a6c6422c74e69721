"""Lays generated statements out in lines."""

import re
from itertools import pairwise

#: That of the torch code which is copied into the same file.
WIDTH = 110
INDENT = "    "
_MARKS = re.compile(r'"(?:[^"\\]|\\.)*"|[()\[\]{},]')


def indented(lines: list[str], depth: int = 1) -> list[str]:
    return [line and INDENT * depth + line for line in lines]


def wrapped(line: str) -> list[str]:
    """Breaks a long line inside its longest bracket, as code formatters do."""
    if len(line) <= WIDTH:
        return [line]
    code, mark, comment = line.rpartition("  # ") if re.search(r'  # [^"]*$', line) else (line, "", "")
    margin = code[: len(code) - len(code.lstrip())]
    if len(code) <= WIDTH or not (bracket := _longest_bracket(code)):
        return [f"{margin}# {comment}", code] if mark else [line]
    inner = code[bracket[0] + 1 : bracket[-1]].rstrip(",")
    items = [code[start + 1 : end].strip() for start, end in pairwise(bracket)]
    is_list = code[bracket[0]] in "[{" and len(items) > 1
    if len(items) == 1 or (len(margin + INDENT + inner) <= WIDTH and not is_list and all(items)):
        body = wrapped(margin + INDENT + inner)
    else:
        body = [part for item in items if item for part in wrapped(f"{margin}{INDENT}{item},")]
    return [code[: bracket[0] + 1], *body, margin + code[bracket[-1] :] + mark + comment]


def _longest_bracket(code: str) -> list[int]:
    """The offsets of an outermost bracket's opening, its own commas and its closing."""
    brackets: list[list[int]] = []
    depth = 0
    for mark in _MARKS.finditer(code):
        if mark[0] in "([{":
            depth += 1
            if depth == 1:
                brackets.append([mark.start()])
        elif mark[0] in ")]}," and depth:
            if depth == 1:
                brackets[-1].append(mark.start())
            depth -= mark[0] != ","
    longest = max(brackets, key=lambda offsets: offsets[-1] - offsets[0], default=[0])
    return longest if longest[-1] - longest[0] > 1 else []
