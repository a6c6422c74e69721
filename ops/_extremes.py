"""Follows the least and greatest of constant ints through layers, so that indices can be checked.

They are elements that the tensor really has. So where a layer makes the true extremes unknown, an index may
go unchecked, but no valid one is refused.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from netdsl.operators.lowering import Port
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim

Extremes: TypeAlias = tuple[Dim, ...] | None
_MOST_KEPT = 4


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


def mapped(rules: Rules, port: Port, function: Callable[[Any], Dim | None]) -> Extremes:
    """For a function of each element, which gives None where its value is unknown."""
    return among(rules, map(function, rules.extremes(port) or ()))


def paired(rules: Rules, left: Port, right: Port, function: Callable[[Any, Any], Dim]) -> Extremes:
    """Known only if each element of one side meets each of the other, as in a table of distances."""
    ours, theirs = rules.extremes(left), rules.extremes(right)
    sizes = zip(reversed(left.shape), reversed(right.shape), strict=False)
    if not (ours and theirs and all(1 in pair for pair in sizes)):
        return None
    return among(rules, [function(one, other) for one in ours for other in theirs])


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


def of_table(table: Any) -> Extremes:
    def ends(part: Any) -> Iterator[int]:
        if isinstance(part, int):
            yield int(part)
        else:
            for item in (part[0], part[-1]) if isinstance(part, range) else part:
                yield from ends(item)

    return min(ends(table)), max(ends(table))
