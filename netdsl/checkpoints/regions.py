"""Which region of a weight each of the tensors that are joined or stacked into it takes."""

from collections.abc import Mapping
from typing import NamedTuple

from netdsl.checkpoints.key_routes import Part, Routing, Shape
from netdsl.ir.key_rules import Join


class Region(NamedTuple):
    #: For the first axes of the weight, an index, or the start and stop of a range.
    cuts: tuple[int | tuple[int, int], ...]
    shape: Shape

    @property
    def subscript(self) -> tuple[int | slice, ...]:
        return tuple([cut if isinstance(cut, int) else slice(*cut) for cut in self.cuts])


class Regions:
    def __init__(self, routing: Routing, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        #: The shape of each stored tensor that is joined as it is, by its key and position.
        self._joined: dict[tuple[str | None, int], Shape] = {
            (part.key, slot.position): routing.transposed_shape(source)
            for source, route in routing.routes.items()
            for part in route.parts
            for slot in part.slots
            if isinstance(slot, Join) and not route.split and not route.reshape
        }

    def of(self, part: Part) -> Region | None:
        """None if the network has no such weight, or no such place in it."""
        if (shape := self._shapes.get(part.key or "")) is None:
            return None
        if not part.slots:
            return Region((), shape)
        indexes: list[int] = []
        ranges = [(0, size) for size in shape]
        for slot in reversed(part.slots):
            axis = slot.axis if isinstance(slot, Join) else 0
            if axis >= len(ranges):
                return None
            start, stop = ranges[axis]
            if isinstance(slot, Join):
                sizes = self._sizes(part.key, slot, axis - len(ranges), stop)
                ranges[axis] = sum(sizes[: slot.position]), sum(sizes[: slot.position + 1])
            elif start + slot < stop:
                indexes.append(start + slot)
                del ranges[0]
            else:
                return None
        return Region((*indexes, *ranges), tuple([stop - start for start, stop in ranges]))

    def _sizes(self, key: str | None, join: Join, axis_from_end: int, total: int) -> list[int]:
        """Those of the stored tensors if they add up, and else equal ones."""
        shapes = [self._joined.get((key, position), ()) for position in range(join.parts)]
        sizes = [shape[axis_from_end] for shape in shapes if len(shape) >= -axis_from_end]
        return (
            sizes if len(sizes) == join.parts and sum(sizes) == total else [total // join.parts] * join.parts
        )
