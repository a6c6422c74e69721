"""Puts inferred widths into the values that an operator keeps."""

from typing import Any

from netdsl.shapes.dims import Poly
from netdsl.shapes.solver import Solver

_PLAIN = frozenset({int, float, bool, str, type(None)})


def resolved(solver: Solver, value: Any, found: list[Poly] | None = None) -> Any:
    """The value with its dimensions in their final form. Those still symbolic are added to `found`."""
    kind = type(value)
    if kind is Poly:
        if value.unknowns or value.has_floors:
            value = solver.facts.simplify(solver.resolve(value))
        if found is not None and type(value) is Poly:
            found.append(value)
        return value
    if kind is dict:
        return {
            k: item if type(item) in _PLAIN else resolved(solver, item, found) for k, item in value.items()
        }
    if isinstance(value, (tuple, list)):
        items = [item if type(item) in _PLAIN else resolved(solver, item, found) for item in value]
        return kind(items) if kind is tuple or kind is list else kind._make(items)
    if kind is slice:
        return slice(*resolved(solver, (value.start, value.stop, value.step), found))
    return value
