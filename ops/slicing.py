"""The notation `x[:, 0]`, `x[..., ::-1]` and `x[index]`."""

from collections.abc import Iterator
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard

from netdsl import limits
from netdsl.operators.arguments import REQUIRED, TENSOR_INDEX, Field
from netdsl.operators.axes import BATCH, broadcast, keep_batch
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, Port, call, method, subscript
from netdsl.operators.meanings import Need
from netdsl.operators.pattern import DTYPE_CLASSES
from netdsl.operators.positions import Cut
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import CACHE, mentions
from netdsl.shapes.dims import Dim, Poly, Shape, product, show_shape

from ._base import BuiltIn
from ._extremes import among, cut_from, set_table

Item: TypeAlias = Dim | slice | list[int] | Port | None
_WHOLE = slice(None)


def _is_position(value: object) -> bool:
    return isinstance(value, Poly) or (type(value) is int and abs(value) < 2**63)


def _is_mask(item: object) -> TypeGuard[list[bool]]:
    return isinstance(item, list) and all(type(flag) is bool for flag in item)


class Items(Field[tuple[Item | EllipsisType | str, ...]]):
    type = "list of ints, slices, lists of ints, None and ..."
    symbolic = runtime = True

    def accepts(self, value: Any) -> bool:
        return len(value) <= 2 * limits.RANK and all(map(self.accepts_item, value))

    def accepts_item(self, item: object) -> bool:
        if isinstance(item, list):
            return all(map(_is_position, item)) or _is_mask(item)
        if not isinstance(item, slice):
            return item in (None, ..., TENSOR_INDEX) or _is_position(item)
        has_step = item.step is None or (type(item.step) is int and 0 < abs(item.step) <= limits.SIZE)
        return has_step and all(end is None or _is_position(end) for end in (item.start, item.stop))


class SliceArgs(Args):
    subscript = Items.field(REQUIRED, "What stands between the brackets.")
    indices: tuple[Port, ...] = ()
    #: The subscript as torch takes it, once the axes `flipped` have been reversed.
    items: tuple[Item | EllipsisType, ...]
    flipped: tuple[int, ...]
    #: The item for each axis of the input.
    cuts: tuple[Item, ...]


class Slice(BuiltIn[SliceArgs]):
    """As in Python, a slice of a fixed size stops at its end. A free size must be long enough instead."""

    identity = "slice@1"
    notation = "tensor[items]"
    ports = "x[B, ...]:any -> out[*]"
    passes = "all"
    returns_view = True

    def solve(self, a: SliceArgs, rules: Rules) -> None:
        indices = iter(a.indices)
        written = [next(indices) if isinstance(item, str) else item for item in a.subscript]
        items = self.every_axis(a, rules, written)
        a.cuts = tuple(item for item in items if item is not None)
        a.flipped = tuple(axis for axis, cut in enumerate(a.cuts) if _runs_backwards(cut))
        a.items = tuple(map(_for_torch, written))
        changed = [axis for axis, item in enumerate(items) if item != _WHOLE and not isinstance(item, Port)]
        advice = "start it with `:`, as in `x[:, 0]`"
        keep_batch(rules, a.x, changed, "a slice leaves axis 0, the batch, whole", advice=advice)
        shape: list[Dim] = []
        #: Each list or tensor of positions, and how many axes of the result come before it.
        picks: list[tuple[Port, int]] = []
        axes, a.features = iter(enumerate(a.x.shape)), None
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis, size = next(axes)
            if isinstance(item, slice):
                if axis == a.x.features:
                    a.features = len(shape)
                cut = _mirrored(item) if axis in a.flipped else item
                shape.append(size if cut == _WHOLE else self.length(rules, cut, size, axis))
            elif isinstance(item, Port):
                _check_index(rules, item, size)
                if item.rank:
                    picks.append((item, len(shape)))
            elif isinstance(item, list):
                picks.append((self.listed(rules, item, size, axis), len(shape)))
            else:
                self.check_range(rules, item, size, axis)
        a.out = self.with_picks(a, rules, shape, picks) if picks else tuple(shape)
        if not picks and a.x.has_batch and a.cuts[BATCH] != _WHOLE:
            a.has_batch, a.crosses_batch = False, True
        if not picks and not a.indices and (table := rules.table(a.x)) is not None:
            self.follow_table(a, rules, table, items)

    def listed(self, rules: Rules, item: list[int], size: Dim, axis: int) -> Port:
        """The tensor of positions that a list stands for."""
        count = len(item)
        if _is_mask(item):
            rules.equal(count, size, f"the mask has {{0}} entries, but axis {axis} has size {{1}}")
            rules.at_least(count := sum(item), 1, f"the mask leaves nothing of axis {axis}")
        else:
            self.check_range(rules, min(item), size, axis)
            self.check_range(rules, max(item), size, axis)
        return Port((count,), "int64", None, 0, has_batch=False)

    def follow_table(self, a: SliceArgs, rules: Rules, table: object, items: list[Any]) -> None:
        if not any(isinstance(item, Poly) or _has_formula(item) for item in items):
            set_table(a, cut_from(table, items))
        elif isinstance(table, range) and isinstance(cut := a.cuts[0], slice) and not a.flipped:
            first, step = table.start + table.step * (cut.start or 0), table.step * (cut.step or 1)
            if rules.proves(cut.start or 0, 0):
                a.out_extremes = among(rules, [first, first + step * (product(a.out) - 1)])

    def check_range(self, rules: Rules, index: Dim, size: Dim, axis: int) -> None:
        least = -index if _counts_from_end(rules, index) else self.position(rules, index, 0) + 1
        rules.at_least(size, least, f"index {index} is out of range for axis {axis}, of size {{0}}")

    def with_picks(
        self, a: SliceArgs, rules: Rules, shape: list[Dim], picks: list[tuple[Port, int]]
    ) -> Shape:
        """As in torch, the indices broadcast. If they stand apart, their axes come first."""
        indices, places = [index for index, _ in picks], {place for _, place in picks}
        picked, at = broadcast(rules, *indices, stretch="all"), min(places) if len(places) == 1 else 0
        keeps_rows = a.x.has_batch and a.cuts[BATCH] == _WHOLE
        if keeps_rows and at == BATCH:
            message = "indices with a slice between them would put their axes before the batch"
            rules.refuse(message, advice="`transpose` the axes that they index next to each other")
        has_rows = any(index.has_batch for index in indices)
        a.has_batch = keeps_rows or (has_rows and at == BATCH)
        a.crosses_batch = (a.x.has_batch and not keeps_rows) or (has_rows and at != BATCH)
        if keeps_rows and has_rows and isinstance(a.B, Poly) and picked[BATCH] == a.B:
            message = f"every example is read at the positions of all {a.B} examples"
            rules.warn("W_AXIS", message, f"for its own positions use `gather`, or `x[arange({a.B}), index]`")
        if a.features is not None and a.features >= at:
            a.features += len(picked)
        return (*shape[:at], *picked, *shape[at:])

    def every_axis(self, a: SliceArgs, rules: Rules, written: list[Item | EllipsisType]) -> list[Item]:
        """The subscript with `...` spelt out."""
        items = list(written)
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
        if isinstance(size, int) and not _has_formula(item):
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

    def needs(self, a: SliceArgs) -> Iterator[Need]:
        """For one step of a sequence. Whoever also cuts the features has thought of both directions."""
        if a.x.rank != 3 or a.indices or (steps := a.x.shape[1]) == 1:
            return
        if a.cuts[1] in (0, slice(1), slice(0, 1)):
            yield Need(a.x, "first step")
        elif a.cuts[1] in (-1, steps - 1, slice(-1, None), slice(steps - 1, None)) and a.cuts[2] == _WHOLE:
            layer = "mean(1, keepdim=True)" if isinstance(a.cuts[1], slice) else 'pool_tokens("mean")'
            yield Need(a.x, "last step", advice=Advice(f"pool all the steps with `{layer}`", instead=layer))

    def memory(self, a: SliceArgs) -> Memory:
        is_copy = a.flipped or any(isinstance(cut, Port | list) for cut in a.cuts)
        return Memory("nothing", saved_bytes=sum(8 * product(x.shape) for x in a.indices), view=not is_copy)

    def torch(self, a: SliceArgs) -> Lowering | Port:
        x = method(a.x, "flip", *a.flipped) if a.flipped else a.x
        for axis, cut in enumerate(a.cuts):
            if isinstance(cut, Port) and not cut.rank:
                # torch would read a scalar into Python, which waits for the GPU and cannot be exported.
                x = subscript(x, *[_WHOLE] * axis, method(cut, "unsqueeze", 0))
        is_done = isinstance(x, Lowering) and all(item in (_WHOLE, ...) for item in a.items)
        return x if is_done else subscript(x, *a.items)

    def reads(self, a: SliceArgs) -> Cut | None:
        is_basic = all(type(cut) in (int, slice) for cut in a.cuts) and None not in a.items and not a.flipped
        if not (is_basic and a.x.has_batch and a.x.rank >= 2):
            return None
        cut, is_whole = a.cuts[1], all(other == _WHOLE for other in a.cuts[2:])
        if isinstance(cut, slice) and not any(isinstance(end, Poly) for end in (cut.start, cut.stop)):
            return Cut(cut, is_whole)
        return Cut(cut, is_whole) if isinstance(cut, int) else None

    def causal(self, a: SliceArgs, time: Dim) -> bool:
        leading = (_WHOLE,) if a.indices or a.flipped else (_WHOLE, slice(time), slice(0, time))
        return time in a.out and all(
            cut in leading
            for cut, size in zip(a.cuts, a.x.shape, strict=True)
            if mentions(size if isinstance(cut, Port) else (cut, size), time)
        )

    def state_shapes(self, a: SliceArgs) -> dict[str, Shape]:
        return {}

    def cached(self, a: SliceArgs, time: Dim) -> Lowering | None:
        """`table[:, :T]` reads a table of positions, so a step starts where the last one ended."""
        if time in a.x.shape or a.indices:
            return None
        axis = next(axis for axis, cut in enumerate(a.cuts) if mentions(cut, time))
        return subscript(call("impl/cache.py:rest_of_table", a.x, CACHE, axis), *a.items)


class Index(Slice):
    identity = "index@1"
    notation = "tensor[indices]"
    ports = "x[B, ...]:any, *indices[*]:any -> out[*]"
    returns_view = False


def _check_index(rules: Rules, index: Port, size: Dim) -> None:
    if index.dtype not in DTYPE_CLASSES["index"]:
        advice = 'convert it with `cast("int64")`'
        if index.dtype == "bool":
            advice = (
                "a mask would make the shape depend on the data: use `where` or `masked_fill`, "
                "or for a loss `where(mask, labels, -100)`"
            )
        rules.refuse(f"an index is int64 or int32, not {index.dtype}", code="E_DTYPE", advice=advice)
    rules.index_within(index, size, from_end=True)


def _has_formula(item: object) -> bool:
    return isinstance(item, slice) and Poly in (type(item.start), type(item.stop))


def _for_torch(item: Item | EllipsisType) -> Item | EllipsisType:
    """An item, for a tensor whose axes have been reversed and cut down to what scalars pick."""
    if _is_mask(item):
        return [at for at, flag in enumerate(item) if flag]
    if isinstance(item, Port) and not item.rank:
        return 0
    return _mirrored(item) if _runs_backwards(item) else item


def _runs_backwards(item: object) -> TypeGuard[slice]:
    return isinstance(item, slice) and (item.step or 1) < 0


def _mirrored(item: slice) -> slice:
    """torch has no negative step. This reads the same positions of the reversed axis."""
    start, stop = (None if end is None else -1 - end for end in (item.start, item.stop))
    return slice(start, stop, None if item.step == -1 else -item.step)


def _counts_from_end(rules: Rules, index: Dim) -> bool:
    if isinstance(index, int):
        return index < 0
    return all(factor < 0 for factor in index.terms.values()) or rules.proves(0, index)
