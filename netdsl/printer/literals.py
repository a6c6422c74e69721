"""Compile-time values as a program writes them."""

import keyword
import re
from itertools import groupby
from typing import Any

from netdsl.codegen.printing import literal as plain_literal
from netdsl.ir.names import identifier
from netdsl.shapes.dims import Poly


class Code(str):
    """Text that is written as it is, where any other string is quoted."""


def literal(value: Any) -> str:
    if isinstance(value, Poly | Code):
        return str(value)
    if isinstance(value, tuple | list):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, slice):
        bounds = ["" if each is None else literal(each) for each in (value.start, value.stop, value.step)]
        return ":".join(bounds).removesuffix(":") if value.step is None else ":".join(bounds)
    return "..." if value is ... else plain_literal(value)


def as_name(text: str) -> str:
    name = text if text.isidentifier() else identifier(text.replace(".", "_"))
    return f"{name}_" if keyword.iskeyword(name) else name


def atom(text: str) -> str:
    """In parentheses, unless it is a name or a number, with any calls and subscripts."""
    outline, count = text, 1
    while count:
        outline, count = re.subn(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", "_", outline)
    return text if re.fullmatch(r"-?[\w.]+(?:(?<=\de)-\d+)?", outline) else f"({text})"


def short_list(rows: list[str]) -> str:
    """A list, in which a row that repeats often stands once."""
    pieces = []
    counted = [(row, len(list(group))) for row, group in groupby(rows)]
    for is_long, group in groupby(counted, lambda pair: pair[1] > 4):
        if is_long:
            pieces += [f"[{row}] * {count}" for row, count in group]
        else:
            pieces.append(f"[{', '.join(row for row, count in group for _ in range(count))}]")
    return " + ".join(pieces)
