"""Finds where the size of each free dimension can be read off the input tensors."""

from collections.abc import Mapping
from typing import NamedTuple

from netdsl.shapes.dims import Dim, Poly, Shape, symbol, symbols_of


class Reading(NamedTuple):
    """The free dimension is `(input.shape[axis] - offset) // factor`."""

    input: str
    axis: int
    factor: int
    offset: Dim


def recover_sizes(shapes: Mapping[str, Shape]) -> dict[str, Reading]:
    """In an order in which each offset uses only earlier dimensions. Plain axes are preferred."""
    found: dict[str, Reading] = {}
    axes = [
        (name, at, dim)
        for name, shape in shapes.items()
        for at, dim in enumerate(shape)
        if isinstance(dim, Poly)
    ]
    axes.sort(key=lambda axis: not axis[2].lone_symbol)
    while True:
        before = len(found)
        for name, at, dim in axes:
            if len(missing := dim.symbols - found.keys()) == 1:
                (free,) = missing
                factor = dim.terms.get((free,), 0)
                offset = dim - factor * symbol(free)
                if factor and free not in symbols_of(offset):
                    found[free] = Reading(name, at, factor, offset)
        if len(found) == before:
            return found
