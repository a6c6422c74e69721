"""Puts inferred widths into the values that an operator keeps."""

from typing import Any

from netdsl.shapes.dims import Poly
from netdsl.shapes.solver import Solver

_PLAIN = frozenset({int, float, bool, str, type(None)})


def resolved(solver: Solver, value: Any, found: list[Poly] | None = None) -> Any:
    """The value with its dimensions in their final form. Those that are still symbolic are added to `found`."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Poly):
        value = solver.facts.simplify(solver.resolve(value))
        if found is not None and isinstance(value, Poly):
            found.append(value)
        return value
    if isinstance(value, dict):
        return {
            key: item if type(item) in _PLAIN else resolved(solver, item, found)
            for key, item in value.items()
        }
    if isinstance(value, tuple | list):
        items = [item if type(item) in _PLAIN else resolved(solver, item, found) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, slice):
        return slice(*resolved(solver, (value.start, value.stop, value.step), found))
    return value
