"""Lines of a program, with holes for the values that may differ from one run of a line to the next."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

from netdsl.codegen.printing import literal as plain_literal
from netdsl.ir.names import RUN
from netdsl.ir.nodes import Call, Loop
from netdsl.shapes.dims import Poly


class Hole(NamedTuple):
    text: str
    #: A name for the variable that it may become.
    hint: str
    #: The value that it would have if it were left out.
    default: str | None = None
    #: It stands beside an arithmetic sign, so a formula needs parentheses.
    is_operand: bool = False
    #: It is a whole keyword argument, which is left out where it has its default.
    is_optional: bool = False


class LayerName(NamedTuple):
    """Where a call's `name=` goes, if its automatic name turns out to be another."""

    call: Call
    can_be_written: bool
    #: It stands in the `shared(...)` that makes the call's instance.
    is_instance: bool = False


Part: TypeAlias = str | Hole | LayerName


class Line(NamedTuple):
    parts: list[Part]
    #: Lines with different tags are never merged.
    tag: Hashable = None


class Iterations(NamedTuple):
    bodies: list[list["Item"]]
    #: None for a loop that calls no layer.
    loop: Loop | None = None


Item: TypeAlias = Line | Iterations


def is_automatic(name: str) -> bool:
    return bool(re.fullmatch(r"n\d+", name))


def is_listed(call: Call) -> bool:
    """Whether its run count is its place among the layers of its name."""
    return call.run is not None and RUN not in call.name


def whole_name(call: Call, number: str) -> str:
    """The f-string that names a layer of a loop, and so keeps it from gaining a run count."""
    return "f" + literal(call.name).replace(RUN, f"{{{number}}}")


def layer_of(call: Call) -> Hashable:
    """Equal for the runs of one layer in a block's loops."""
    return call.site if call.shared else call.name


def outline(parts: list[Part]) -> Hashable:
    """Equal for parts that differ only in their holes and automatic names."""
    found: list[Hashable] = []
    for part in parts:
        if isinstance(part, LayerName):
            found.append((part.can_be_written and not is_automatic(part.call.name) and part.call.name,))
        else:
            found.append(part if isinstance(part, str) else part[1:])
    return tuple(found)


def joined(items: list[list[Part]]) -> list[Part]:
    """With commas between them. Those that may be left out bring their own."""
    parts: list[Part] = []
    for item in items:
        is_optional = isinstance(item[0], LayerName) or (isinstance(item[0], Hole) and item[0].is_optional)
        parts += [", ", *item] if parts and not is_optional else item
    return parts


def literal(value: Any) -> str:
    if isinstance(value, Poly):
        return str(value)
    if isinstance(value, tuple | list):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return "..." if value is ... else plain_literal(value)


def atom(text: str) -> str:
    return text if re.fullmatch(r"-?[\w.]+(-\d+)?", text) else f"({text})"
