"""The notation `x[:, 0]` and `x[..., :64]`."""

from types import EllipsisType
from typing import Any, TypeAlias

from netdsl import limits
from netdsl.operators.arguments import REQUIRED, Field
from netdsl.operators.axes import keep_batch
from netdsl.operators.lowering import Lowering, call, subscript
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import CACHE, mentions
from netdsl.shapes.dims import Dim, Poly, Shape, show_shape

from ._base import BuiltIn

Item: TypeAlias = Dim | slice | None
_WHOLE = slice(None)


def _is_position(value: object) -> bool:
    return isinstance(value, Poly) or (type(value) is int and abs(value) < 2**63)


class Items(Field[tuple[Item | EllipsisType, ...]]):
    type = "list of ints, slices with a positive step, None and ..."
    symbolic = runtime = True

    def accepts(self, value: Any) -> bool:
        return len(value) <= 2 * limits.RANK and all(map(self.accepts_item, value))

    def accepts_item(self, item: object) -> bool:
        if not isinstance(item, slice):
            return item is None or item is ... or _is_position(item)
        has_step = item.step is None or (type(item.step) is int and 0 < item.step <= limits.SIZE)
        return has_step and all(end is None or _is_position(end) for end in (item.start, item.stop))


class SliceArgs(Args):
    subscript = Items.field(REQUIRED, "What stands between the brackets.")
    #: The item for each axis of the input.
    cuts: tuple[Item, ...]


class Slice(BuiltIn[SliceArgs]):
    """As in Python, a slice of a fixed size stops at its end. A free size must be long enough instead."""

    identity = "slice@1"
    notation = "tensor[items]"
    ports = "x[B, ...]:any -> out[*]"
    returns_view = True

    def solve(self, a: SliceArgs, rules: Rules) -> None:
        items = self.every_axis(a, rules)
        a.cuts = tuple(item for item in items if item is not None)
        changed = [axis for axis, item in enumerate(items) if item != _WHOLE]
        advice = "start it with `:`, as in `x[:, 0]`"
        keep_batch(rules, a.x, changed, "a slice leaves axis 0, the batch, whole", advice=advice)
        shape: list[Dim] = []
        axes, a.features = iter(enumerate(a.x.shape)), None
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis, size = next(axes)
            if isinstance(item, slice):
                if axis == a.x.features:
                    a.features = len(shape)
                shape.append(size if item == _WHOLE else self.length(rules, item, size, axis))
            else:
                least = -item if _counts_from_end(rules, item) else self.position(rules, item, 0) + 1
                rules.at_least(size, least, f"index {item} is out of range for axis {axis}, of size {{0}}")
        a.out = tuple(shape)

    def every_axis(self, a: SliceArgs, rules: Rules) -> list[Item]:
        """The subscript with `...` spelt out."""
        items = list(a.subscript)
        if items.count(...) > 1:
            rules.refuse("a slice has at most one `...`", code="E_ARGUMENT")
        listed = len(items) - items.count(...) - items.count(None)
        if listed > a.x.rank:
            rules.offer_rank(a.x, listed)
            rules.refuse(f"this lists {listed} axes, but {show_shape(a.x.shape)} has {a.x.rank}")
        at = items.index(...) if ... in items else len(items)
        items[at:at] = [_WHOLE] * (a.x.rank - listed)
        return [item for item in items if not isinstance(item, EllipsisType)]

    def position(self, rules: Rules, index: Dim, size: Dim) -> Dim:
        """An index counted from the start."""
        if _counts_from_end(rules, index):
            rules.at_least(-index, 1, "an index from the end is at most -1, but this one comes to -{0}")
            return size + index
        rules.at_least(index, 0, "this index comes to {0}, but a formula must keep one sign")
        return index

    def length(self, rules: Rules, item: slice, size: Dim, axis: int) -> Dim:
        step = item.step or 1
        if not any(isinstance(part, Poly) for part in (size, item.start, item.stop)):
            assert isinstance(size, int)
            length: Dim = len(range(size)[item])
        else:
            start = self.position(rules, item.start or 0, size)
            stop = size if item.stop is None else self.position(rules, item.stop, size)
            # As in Python, a bound that is always beyond an end stands for that end.
            start = 0 if rules.proves(0, start) else start
            stop = size if rules.proves(stop, size) else stop
            rules.at_least(start, 0, f"the slice starts before axis {axis} does, at {{0}}")
            rules.at_least(size, stop, f"axis {axis} has size {{0}}, but the slice runs to {{1}}")
            length = (stop - start + step - 1) // step
        rules.at_least(length, 1, f"the slice leaves nothing of axis {axis}, of size {size}")
        return length

    def torch(self, a: SliceArgs) -> Lowering:
        return subscript(a.x, *a.subscript)

    def causal(self, a: SliceArgs, time: Dim) -> bool:
        leading = (_WHOLE, slice(time), slice(0, time))
        cuts = zip(a.cuts, a.x.shape, strict=True)
        return time in a.out and all(cut in leading for cut, size in cuts if mentions((cut, size), time))

    def state_shapes(self, a: SliceArgs) -> dict[str, Shape]:
        return {}

    def cached(self, a: SliceArgs, time: Dim) -> Lowering | None:
        """`table[:, :T]` reads a table of positions, so a step starts where the last one ended."""
        if time in a.x.shape:
            return None
        axis = next(axis for axis, cut in enumerate(a.cuts) if mentions(cut, time))
        return subscript(call("impl/cache.py:rest_of_table", a.x, CACHE, axis), *a.subscript)


def _counts_from_end(rules: Rules, index: Dim) -> bool:
    if isinstance(index, int):
        return index < 0
    return all(factor < 0 for factor in index.terms.values()) or rules.proves(0, index)
