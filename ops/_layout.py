"""Shared by the operators that take axes as arguments or move them about."""

from collections.abc import Sequence
from typing import Any

from netdsl import limits
from netdsl.operators import Args, Int, Port, Rules, Shape, Spatial


class Axis(Int):
    """An axis, counted from the end if it is negative. `Rules.axis` checks it against a tensor."""

    def __init__(self, name: str, default: object, help: str, **options: Any) -> None:
        super().__init__(name, default, help, low=-limits.RANK, high=limits.RANK - 1, **options)


class Axes(Axis, Spatial):
    """One axis, or a tuple of them."""


def distinct_axes(a: Args, rules: Rules, argument: str) -> list[int]:
    """The axes of `a.x` that an argument lists, counted from 0."""
    listed = getattr(a, argument)
    axes = [rules.axis(a.x, argument, axis) for axis in (listed if isinstance(listed, tuple) else (listed,))]
    for axis in axes:
        if axes.count(axis) > 1:
            rules.refuse(f"`{argument}` lists axis {axis} twice", code="E_ARGUMENT", argument=argument)
    return axes


def inserted_axis(a: Args, rules: Rules, port: Port, argument: str) -> int:
    """The place of a new axis, counted from 0. A negative argument counts from the end of the result."""
    listed: int = getattr(a, argument)
    axis = listed + port.rank + 1 if listed < 0 else listed
    if not 1 <= axis <= port.rank:
        rules.refuse(
            f"a new axis goes after the batch, at 1 to {port.rank} or -{port.rank} to -1, not at {listed}",
            code="E_ARGUMENT",
            argument=argument,
        )
    return axis


def take_axes(a: Args, port: Port, order: Sequence[int | None]) -> None:
    """Makes the result hold these axes of `port`, and the features follow theirs. None is a new axis of 1."""
    a.out = tuple(1 if axis is None else port.shape[axis] for axis in order)
    a.features = order.index(port.features) if port.features is not None and port.features in order else None


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def inserted(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index:])


def open_shape(a: Args, rules: Rules) -> Shape:
    """The batch and the sizes in `a.shape`, then an inferred size for each further axis that is required."""
    for size in a.shape:
        rules.at_least(size, 1, "a size must be at least 1, but one is {0}")
    listed = (a.B, *a.shape)
    rank = rules.open_rank(max(len(listed), 2))
    return (*listed, *[rules.unknown(f"the size of axis {axis}") for axis in range(len(listed), rank)])


def require_one_dtype(rules: Rules, ports: Sequence[Port]) -> None:
    for port in ports:
        if port.dtype != ports[0].dtype:
            message = f"the tensors must have one dtype, but there are {ports[0].dtype} and {port.dtype}"
            rules.refuse(message, code="E_DTYPE", advice="convert one with `cast`")
