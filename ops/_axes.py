"""Shared by the operators that take axes as arguments or move them about."""

from collections.abc import Sequence
from typing import Any, TypeVar

from netdsl import limits
from netdsl.operators.arguments import Extents, Flag, IntKind, Spatial
from netdsl.operators.axes import BATCH, batch_of, example_axes
from netdsl.operators.lowering import Port
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Shape

Item = TypeVar("Item")
OVER_BATCH = Flag.field(False, "Let `dim` be the batch, which is otherwise taken for a mistake.")


class _AxisKind(IntKind[Item]):
    def __init__(self, name: str, default: object, help: str, **options: Any) -> None:
        super().__init__(name, default, help, low=-limits.RANK, high=limits.RANK - 1, **options)


class Axis(_AxisKind[int]):
    """An axis, counted from the end if it is negative. `Rules.axis` checks it against a tensor."""


class Axes(_AxisKind[int | tuple[int, ...]], Spatial):
    """One axis, or a tuple of them."""


class Sizes(Extents):
    """One int, or a tuple of them, that other positional arguments may follow."""

    type = "int or tuple of ints"
    variadic = False


def distinct_axes(
    rules: Rules, port: Port, argument: str, listed: int | tuple[int, ...], *, batch: bool = False
) -> list[int]:
    """The axes that an argument lists, counted from 0."""
    axes = [
        rules.axis(port, argument, axis, batch=batch)
        for axis in (listed if isinstance(listed, tuple) else (listed,))
    ]
    for axis in axes:
        if axes.count(axis) > 1:
            rules.refuse(f"`{argument}` lists axis {axis} twice", code="E_ARGUMENT", argument=argument)
    return axes


def mixed_axis(a: Args, rules: Rules, argument: str, *, batch: bool = True) -> int:
    """The axis of `x` along which a layer reads other positions, counted from 0. It may be the batch."""
    axis = rules.axis(a.x, argument, batch=batch)
    a.mixes, a.crosses_batch = (axis,), a.x.has_batch and axis == BATCH
    return axis


def inserted_axis(rules: Rules, port: Port, argument: str, listed: int) -> int:
    """The place of a new axis, counted from 0. A negative argument counts from the end of the result."""
    axis = listed + port.rank + 1 if listed < 0 else listed
    if axis not in (*example_axes(port), port.rank):
        first = example_axes(port).start
        places = f"at {first} to {port.rank} or {first - port.rank - 1} to -1, not at {listed}"
        message = f"a new axis goes after the batch, {places}" if first else f"a new axis goes {places}"
        rules.refuse(message, code="E_ARGUMENT", argument=argument)
    return axis


def take_axes(a: Args, port: Port, order: Sequence[int | None]) -> None:
    """Makes the result hold these axes of `port`, and the features follow theirs. None is a new axis of 1."""
    a.out = tuple(1 if axis is None else port.shape[axis] for axis in order)
    a.features = order.index(port.features) if port.features is not None and port.features in order else None


def longer_axis(port: Port) -> Advice | None:
    """For a layer whose `dim` has size 1: the last axis that has more."""
    axes = [axis for axis in example_axes(port) if port.shape[axis] != 1]
    return Advice(f"run it along axis {axes[-1]}", {"dim": axes[-1]}) if axes else None


def replaced(items: Sequence[Item], index: int, item: Item) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index + 1 :])


def inserted(items: Sequence[Item], index: int, item: Item) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index:])


def require_sizes(rules: Rules, sizes: Shape) -> None:
    for size in sizes:
        rules.at_least(size, 1, "a size must be at least 1, but one is {0}")


def open_shape(rules: Rules, port: Port, sizes: Shape) -> Shape:
    """The batch and the argument `shape`, then an inferred size for each further axis that is required."""
    require_sizes(rules, sizes)
    listed = (*batch_of(port), *sizes)
    rank = rules.open_rank(max(len(listed), len(batch_of(port)) + 1))
    further = [rules.unknown(f"the size of axis {axis}") for axis in range(len(listed), rank)]
    rules.infer("shape", (*sizes, *further))
    return (*listed, *further)
