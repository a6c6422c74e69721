"""Puts inferred widths into the values that an operator keeps."""

from collections.abc import Callable
from typing import Any

from netdsl.shapes.dims import Dim, Poly
from netdsl.shapes.solver import Solver

_PLAIN = frozenset({int, float, bool, str, type(None)})


def resolved(solver: Solver, value: Any, found: list[Poly] | None = None) -> Any:
    """The value with its dimensions in their final form. Those still symbolic are added to `found`."""

    def final(poly: Poly) -> Dim:
        dim = solver.final(poly) if poly.unknowns or poly.has_floors else poly
        if found is not None and type(dim) is Poly:
            found.append(dim)
        return dim

    return with_dims(value, final)


def with_dims(value: Any, change: Callable[[Poly], Dim]) -> Any:
    """A copy in which each symbolic dimension is changed."""
    kind = type(value)
    if kind is Poly:
        return change(value)
    if kind is dict:
        return {key: item if type(item) in _PLAIN else with_dims(item, change) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [item if type(item) in _PLAIN else with_dims(item, change) for item in value]
        return kind(items) if kind is tuple or kind is list else kind._make(items)
    if kind is slice:
        return slice(*with_dims((value.start, value.stop, value.step), change))
    return value
