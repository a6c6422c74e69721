"""Follows the least and greatest of constant ints through layers, so that indices can be checked.

They are elements that the tensor really has. So where a layer makes the true extremes unknown, an index may
go unchecked, but no valid one is refused. Of a small tensor of a fixed size, all elements are followed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

from netdsl.operators.lowering import Port
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape, product

Extremes: TypeAlias = tuple[Dim, ...] | None
_MOST_KEPT = 4
_LARGEST_TABLE = 1024


def among(rules: Rules, elements: Iterable[Dim | None]) -> Extremes:
    """Those that may be the least or the greatest. With free sizes, several may be."""
    lowest: list[Dim] = []
    highest: list[Dim] = []
    for element in dict.fromkeys(elements):
        for kept, sign in ((lowest, -1), (highest, 1)):
            if element is not None and not any(rules.proves(sign * each, sign * element) for each in kept):
                others = [each for each in kept if not rules.proves(sign * element, sign * each)]
                kept[:] = [*others, element][:_MOST_KEPT]
    return (*lowest, *highest) or None


def joined(rules: Rules, ports: Sequence[Port]) -> Extremes:
    return among(rules, [element for port in ports for element in rules.extremes(port) or ()])


def follow_each(a: Args, rules: Rules, function: Callable[[Any], Dim | None]) -> None:
    """For a function of each element of `a.x`. It may give None for a formula, if its value is unknown."""
    if (table := _small_table(rules, a.x)) is not None and isinstance(function(1), int):
        set_table(a, _each(table, function))
    else:
        a.out_extremes = among(rules, map(function, rules.extremes(a.x) or ()))


def follow_pairs(a: Args, rules: Rules, left: Port, right: Port, function: Callable[[Any, Any], Dim]) -> None:
    """Short of tables, each element of one side must meet each of the other, as in a table of distances."""
    ours, theirs = rules.extremes(left), rules.extremes(right)
    if not (ours and theirs):
        return
    tables = [_small_table(rules, port) for port in (left, right)]
    if None not in tables and _is_small(a.out):
        for at, port in enumerate((left, right)):
            for _ in range(len(a.out) - port.rank):
                tables[at] = (tables[at],)
        set_table(a, _zipped(tables[0], tables[1], function))
    elif all(1 in pair for pair in zip(reversed(left.shape), reversed(right.shape), strict=False)):
        a.out_extremes = among(rules, [function(one, other) for one in ours for other in theirs])


def follow_running(a: Args, rules: Rules, axis: int, function: Callable[[int, int], int]) -> None:
    """For a running total or product along an axis of `a.x`."""

    def along(part: Any, depth: int) -> Any:
        if depth < axis:
            return tuple([along(row, depth + 1) for row in part])
        return tuple(accumulate(part, partial(_zipped, function=function)))

    if (table := _small_table(rules, a.x)) is not None:
        set_table(a, along(table, 0))


def set_table(a: Args, table: Any) -> None:
    a.out_table, a.out_extremes = table, _of_table(table)


def _is_small(shape: Shape) -> bool:
    return isinstance(size := product(shape), int) and size <= _LARGEST_TABLE


def _small_table(rules: Rules, port: Port) -> Any:
    table = rules.table(port)
    return table if table is not None and _is_small(port.shape) else None


def _each(table: Any, function: Callable[[int], Dim | None]) -> Any:
    return function(table) if isinstance(table, int) else tuple([_each(row, function) for row in table])


def _zipped(one: Any, other: Any, function: Callable[[int, int], Dim]) -> Any:
    """Tables of one rank. An axis of size 1 stretches."""
    if isinstance(one, int):
        return function(one, other)
    size = max(len(one), len(other))
    return tuple([_zipped(one[at % len(one)], other[at % len(other)], function) for at in range(size)])


def clamped(rules: Rules, element: Dim, low: float | None, high: float | None) -> Dim | None:
    if low is not None and not rules.proves(element, int(low)):
        return int(low) if rules.proves(int(low), element) else None
    if high is not None and not rules.proves(int(high), element):
        return int(high) if rules.proves(element, int(high)) else None
    return element


def cut_from(table: Any, items: Sequence[int | slice | None]) -> Any:
    """Part of nested tuples, given an item for each of their axes and None for a new one."""
    if not items:
        return table
    first, *rest = items
    if first is None:
        return (cut_from(table, rest),)
    if isinstance(first, int) or not rest:
        return cut_from(table[first], rest)
    return tuple([cut_from(row, rest) for row in table[first]])


def _of_table(table: Any) -> Extremes:
    def ends(part: Any) -> Iterator[int]:
        if isinstance(part, int):
            yield int(part)
        else:
            for item in (part[0], part[-1]) if isinstance(part, range) else part:
                yield from ends(item)

    return min(ends(table)), max(ends(table))
