"""Port patterns, such as `x[B, ..., D], mask?[B, T]:bool -> out[B, ..., 2*D]`.

A name stands for the same dimension wherever it appears, and `...` for the same run of axes. `[*]` is a
shape that the operator's `solve` checks or computes itself. `name?` is an optional, keyword-only input and
`*name` takes any number of tensors. The dtype is `float` (the default), `any`, `number`, `index` (int32 or
int64), `compute`, or one dtype by name. `[]` is a scalar, and a pattern that starts with `->` has no input.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from netdsl.shapes.dims import Dim, product

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DTYPES = (*FLOATS, *INTEGERS, "bool")
DTYPE_CLASSES = {"float": FLOATS, "any": DTYPES, "number": FLOATS + INTEGERS, "index": ("int64", "int32")}
_PORT = r"\s*(\*?)(\w+)(\??)\[([^\]]*)\](?::(\w+))?\s*(?:,|$)"


class PortPattern(NamedTuple):
    name: str
    #: Names, sums of products of names and ints, or "..."; None for `[*]`.
    axes: tuple[str, ...] | None
    dtype: str | None
    optional: bool
    variadic: bool
    #: The one rank that this port takes, if there is only one.
    rank: int | None
    shape_text: str

    def names_by_axis(self, rank: int) -> list[str]:
        """The pattern's entry for each axis of a tensor of this rank."""
        axes = ["..."] if self.axes is None else list(self.axes)
        if "..." in axes:
            at = axes.index("...")
            axes[at : at + 1] = ["..."] * (rank - len(axes) + 1)
        return axes


class Pattern(NamedTuple):
    inputs: tuple[PortPattern, ...]
    outputs: tuple[PortPattern, ...]


@cache
def parse_pattern(text: str) -> Pattern:
    inputs, _, outputs = text.partition("->")
    if not re.fullmatch(f"(?:{_PORT})*", inputs) or not re.fullmatch(f"(?:{_PORT})+", outputs):
        raise ValueError(f"cannot read the port pattern {text!r}")
    return Pattern(_ports(inputs), _ports(outputs))


def _ports(text: str) -> tuple[PortPattern, ...]:
    ports = []
    for star, name, optional, listed, dtype in re.findall(_PORT, text):
        axes = None if listed == "*" else tuple(axis.strip() for axis in listed.split(",") if listed)
        rank = None if axes is None or "..." in axes else len(axes)
        shape_text = "[*]" if axes is None else f"[{', '.join(axes)}]"
        ports.append(PortPattern(name, axes, dtype or None, bool(optional), bool(star), rank, shape_text))
    return tuple(ports)


def axis_value(axis: str, values: Mapping[str, Any]) -> Dim:
    """Evaluates one entry of a pattern. A name without a value raises KeyError."""
    total: Dim = 0
    for term in axis.replace(" ", "").split("+"):
        total = total + product(int(word) if word.isdigit() else values[word] for word in term.split("*"))
    return total
