"""Tells a reshape that splits and merges axes from one that stands where a transpose was meant."""

from collections.abc import Iterator
from itertools import accumulate, combinations, pairwise, permutations
from operator import mul
from typing import NamedTuple

from netdsl.operators.axes import example_axes
from netdsl.operators.lowering import Port
from netdsl.operators.meanings import Mistake
from netdsl.operators.rules import Advice, Written
from netdsl.shapes.dims import Poly, Shape, show_shape

#: Every order of the axes that change is tried, so there is no search among more than these.
_MOST_AXES = 5


class _Reading(NamedTuple):
    """An order for the axes of one side that makes the reshape plain. The least is the likeliest."""

    broken_axes: int
    swaps: int
    reorders_fewer_axes: bool
    reorders_result: bool
    order: tuple[int, ...]


def _whole_axes(old: Shape, new: Shape) -> int | None:
    """How many axes a reshape leaves whole, or None unless it only splits and merges the others."""
    old_ends, new_ends = (list(accumulate([size for size in side if size != 1], mul)) for side in (old, new))
    shared = [(at + 1, new_ends.index(end) + 1) for at, end in enumerate(old_ends[:-1]) if end in new_ends]
    cuts = [(0, 0), *shared, (len(old_ends), len(new_ends))]
    groups = [(b - a, d - c) for (a, c), (b, d) in pairwise(cuts)]
    return groups.count((1, 1)) if all(min(group) <= 1 for group in groups) else None


def _readings(old: Shape, new: Shape) -> Iterator[_Reading]:
    # Fixed sizes may fit by chance, so there the evidence is an axis that arrives whole.
    least = 0 if any(isinstance(size, Poly) for size in old) else 1
    for reorders_result, moved, other in ((False, old, new), (True, new, old)):
        for order in permutations(range(len(moved))) if len(moved) <= _MOST_AXES else ():
            whole = _whole_axes(tuple(moved[axis] for axis in order), other)
            if whole is not None and whole >= least:
                swaps = sum(left > right for left, right in combinations(order, 2))
                yield _Reading(len(old) - whole, swaps, len(moved) < len(other), reorders_result, order)


def _moving(order: list[int], first: int) -> str:
    """The layer that puts axes in this order. `first` is the first that is not the batch."""
    moved = [axis for axis, source in enumerate(order) if axis != source]
    name, axes = ("transpose", moved) if len(moved) == 2 else ("permute", order[first:])
    return f"{name}({', '.join(map(str, axes))})"


def scrambled(x: Port, shape: Shape, listed: Shape) -> Iterator[Mistake]:
    """`shape` is the result's, and `listed` the sizes that the call gave."""
    first = start = example_axes(x).start
    if _whole_axes(x.shape[first:], shape[first:]) is not None:
        return
    old, new = x.shape[first:], shape[first:]
    while old and new and old[0] == new[0]:
        old, new, start = old[1:], new[1:], start + 1
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    if (reading := min(_readings(old, new), default=None)) is None:
        return
    order = list(range(len(shape) if reading.reorders_result else x.rank))
    order[start : start + len(reading.order)] = [start + axis for axis in reading.order]
    if reading.reorders_result:
        layer = _moving([order.index(axis) for axis in range(len(order))], first)
        plain = tuple(shape[axis] for axis in order)
        is_written = len(listed) == len(shape) - first
        sizes = tuple(Written(axis - first) for axis in order[first:]) if is_written else plain[first:]
        advice = Advice(f"reshape to {show_shape(plain)}, and then `{layer}`", {"shape": sizes}, then=layer)
    elif (layer := _moving(order, first)) and tuple(x.shape[axis] for axis in order) == shape:
        advice = Advice(f"use `{layer}`", instead=layer)
    else:
        advice = Advice(f"`{layer}` it first", insert=layer)
    message = (
        f"from {show_shape(x.shape)} to {show_shape(shape)}, `reshape` scrambles the axes: "
        "it keeps the elements in order, and does not transpose"
    )
    yield Mistake("W_RESHAPE", message, advice)
