"""Rules for reading and writing parts of a tensor."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from netdsl.importer.lifting.creation import filled
from netdsl.importer.lifting.elementwise import binary, masked_fill, where
from netdsl.importer.lifting.layout import (
    WHOLE,
    along,
    concat,
    expand,
    expanded,
    flatten,
    reshaped,
    unsqueeze,
)
from netdsl.importer.lifting.table import axis_of, cast, fixed, lifts, require_equal, sizes_of
from netdsl.importer.trace import Trace, Untranslatable, Value
from netdsl.shapes.dims import Dim, Poly


def _position(t: Trace, bound: Dim | None, size: Dim, otherwise: Dim) -> Dim:
    """A slice's bound counted from the start. Python cuts it off at the ends of the axis."""
    sizes = sizes_of(t)
    if bound is None:
        return otherwise
    if isinstance(bound, Value):
        raise Untranslatable("a slice's bound is a tensor")
    if sizes.holds(bound, ">="):
        return bound if sizes.holds(size, ">=", bound) else size
    return bound + size if sizes.holds(bound + size, ">=") else 0


def _bounds(t: Trace, item: slice, size: Dim) -> tuple[Dim, Dim]:
    return _position(t, item.start, size, 0), _position(t, item.stop, size, size)


def _cut(t: Trace, item: slice, size: Dim) -> slice | None:
    """The slice in its plainest spelling, or None if it is empty."""
    (start, stop), step = _bounds(t, item, size), fixed(t, item.step)
    if not sizes_of(t).holds(stop - start, ">=", 1):
        return None

    def spelt(bound: Dim, written: Dim | None) -> Dim:
        is_from_end = isinstance(bound - size, int) and (isinstance(size, Poly) or written == bound - size)
        return bound - size if is_from_end else bound

    first = None if start == 0 else spelt(start, item.start)
    return slice(first, None if stop == size else spelt(stop, item.stop), None if step == 1 else step)


def _every_axis(t: Trace, x: Value, index: Any) -> list[Any]:
    """One item for each axis, and None for each new one."""
    is_sequence = isinstance(index, list) and not all(isinstance(item, int) for item in index)
    items = list(index) if isinstance(index, tuple) or is_sequence else [index]
    for at, item in enumerate(items):
        if isinstance(item, bool) or (isinstance(item, Value) and item.dtype in ("bool", "uint8")):
            raise Untranslatable("it indexes by a mask, so the shape depends on the data")
        if isinstance(item, list | tuple | range):
            items[at] = t.add_constant(list(fixed(t, list(item))))
    rest = [WHOLE] * (x.rank - sum(item is not None and item is not ... for item in items))
    at = items.index(...) if ... in items else len(items)
    return [*items[:at], *rest, *items[at + 1 :]]


@lifts("getitem")
def getitem(t: Trace, x: Value, index: Any) -> Value:
    items = _every_axis(t, x, index)
    cuts = [item for item in items if item is not None]
    if any(isinstance(item, Value) for item in items):
        return _picked(t, x, items)
    cuts = [
        _cut(t, cut, size) if isinstance(cut, slice) else cut for cut, size in zip(cuts, x.shape, strict=True)
    ]
    if None in cuts:
        filled_in = iter(WHOLE if cut is None else cut for cut in cuts)
        shape = getitem(t, x, tuple(item if item is None else next(filled_in) for item in items)).shape
        kept = iter(cut for cut in cuts if not isinstance(cut, int | Poly))
        axes = [WHOLE if item is None else next(kept) for item in items if not isinstance(item, int | Poly)]
        shape = tuple(0 if cut is None else size for cut, size in zip(axes, shape, strict=True))
        return t.add_typed("empty", [(shape, x.dtype)]).outputs[0]
    if all(cut == WHOLE or (size == 1 and cut in (0, -1)) for cut, size in zip(cuts, x.shape, strict=True)):
        lengths = iter([size for cut, size in zip(cuts, x.shape, strict=True) if cut == WHOLE])
    else:
        x = x.then("[]", tuple(cuts))
        lengths = iter(x.shape)
    return reshaped(
        x, [1 if item is None else next(lengths) for item in items if not isinstance(item, int | Poly)]
    )


def _picked(t: Trace, x: Value, items: list[Any]) -> Value:
    """As torch does, it applies all else first, and then the tensors."""
    x = getitem(t, x, tuple(WHOLE if isinstance(item, Value) else item for item in items))
    indices = [
        item if isinstance(item, Value) else WHOLE for item in items if not isinstance(item, int | Poly)
    ]
    for axis in reversed(range(len(indices))):
        if isinstance(index := indices[axis], Value) and index.rank == 0:
            picked = along(x, axis, unsqueeze(t, index, 0))
            del indices[axis]
            x = reshaped(picked, picked.shape[:axis] + picked.shape[axis + 1 :])
    return x.then("[]", tuple(indices)) if any(isinstance(index, Value) for index in indices) else x


@lifts("setitem")
def setitem(t: Trace, x: Value, index: Any, new: Any) -> Value:
    """The whole tensor after `x[index] = new`."""
    if isinstance(index, Value) and index.dtype == "bool" and not (isinstance(new, Value) and new.rank):
        return masked_fill(t, x, reshaped(index, index.shape + (1,) * (x.rank - index.rank)), new)
    written = _every_axis(t, x, index)
    items = [item for item in written if item is not None]
    if any(isinstance(item, Value) for item in items):
        raise Untranslatable("it assigns to positions that a tensor lists")
    if 0 in (part := getitem(t, x, index)).shape:
        return x
    items = [
        item if isinstance(item, slice) else slice(item, None if item == -1 else item + 1) for item in items
    ]
    if not isinstance(new, Value):
        inside = [_inside(t, x, axis, item) for axis, item in enumerate(items) if item != WHOLE]
        for each in inside[1:]:
            inside[0] = binary(t, "&", inside[0], each)
        return masked_fill(t, x, inside[0], new) if inside else filled(t, x.shape, new, x.dtype)
    new = reshaped(new, new.shape[max(new.rank - part.rank, 0) :])
    new = reshaped(expand(t, cast(new, x.dtype), part.shape), getitem(t, x, tuple(items)).shape)
    return _replaced(t, x, items, new)


def _inside(t: Trace, x: Value, axis: int, item: slice) -> Value:
    """Which positions of an axis the slice covers."""
    size = x.shape[axis]
    (start, stop), positions = _bounds(t, item, size), t.add("arange", size)
    tests = [binary(t, ">=", positions, start)] if start != 0 or stop == size else []
    if stop != size:
        tests.append(binary(t, "<", positions, stop))
    if (step := fixed(t, item.step or 1)) > 1:
        tests.append(binary(t, "==", binary(t, "%", binary(t, "-", positions, start), step), 0))
    for each in tests[1:]:
        tests[0] = binary(t, "&", tests[0], each)
    return reshaped(tests[0], (size,) + (1,) * (x.rank - axis - 1))


def _replaced(t: Trace, x: Value, items: list[slice], new: Value) -> Value:
    """Joins the new part and the rest, along one axis after another."""
    axis = next((axis for axis, item in enumerate(items) if item != WHOLE), None)
    if axis is None:
        return new

    def piece(item: slice) -> Value:
        return getitem(t, x, (*[WHOLE] * axis, item))

    item, size = items[axis], x.shape[axis]
    new = _replaced(t, piece(item), [*items[:axis], WHOLE, *items[axis + 1 :]], new)
    (start, stop), step = _bounds(t, item, size), fixed(t, item.step or 1)
    if step == 1:
        return concat(t, [piece(slice(None, start)), new, piece(slice(stop, None))], axis)
    sources = binary(t, "//", binary(t, "-", t.add("arange", size), start), step)
    return where(t, _inside(t, x, axis, item), along(new, axis, binary(t, "%", sources, new.shape[axis])), x)


@lifts("narrow")
def narrow(t: Trace, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    axis = axis_of(x, dim)
    start = _position(t, start, x.shape[axis], 0)
    sizes_of(t).holds(x.shape[axis], ">=", start + length)
    return getitem(t, x, (*[WHOLE] * axis, slice(start, start + length)))


@lifts("select")
def select(t: Trace, x: Value, dim: int, index: Dim) -> Value:
    return getitem(t, x, (*[WHOLE] * axis_of(x, dim), index))


@lifts("index_select")
def index_select(t: Trace, x: Value, dim: int, index: Value) -> Value:
    return along(x, axis_of(x, dim), flatten(t, index))


@lifts("unbind")
def unbind(t: Trace, x: Value, dim: int = 0) -> list[Value]:
    count = sizes_of(t).fix(x.shape[dim], "the code loops over it")
    return [select(t, x, dim, at) for at in range(count)]


@lifts("split split_with_sizes")
def split(t: Trace, x: Value, split_size: Any, dim: int = 0) -> list[Value]:
    size, sizes = x.shape[dim], sizes_of(t)
    if not isinstance(split_size, Sequence):
        count = -(-sizes.value(size) // sizes.value(split_size))
        sizes.holds(count * split_size, ">=", size)
        split_size = [split_size] * (count - 1) + [size - (count - 1) * split_size]
    require_equal(t, sum(split_size), size)
    ends = pairwise([0, *accumulate(split_size)])
    return [getitem(t, x, (*[WHOLE] * axis_of(x, dim), slice(start, stop))) for start, stop in ends]


@lifts("chunk")
def chunk(t: Trace, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    chunks = fixed(t, chunks)
    return split(t, x, (x.shape[dim] + chunks - 1) // chunks, dim)


@lifts("tensor_split")
def tensor_split(t: Trace, x: Value, indices: Any, dim: int = 0) -> list[Value]:
    if isinstance(indices, int):
        require_equal(t, x.shape[dim] % indices, 0)
        return chunk(t, x, indices, dim)
    ends = pairwise([None, *indices, None])
    return [getitem(t, x, (*[WHOLE] * axis_of(x, dim), slice(start, stop))) for start, stop in ends]


@lifts("diff")
def diff(t: Trace, x: Value, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x, axis = concat(t, [each for each in (prepend, x, append) if each is not None], dim), axis_of(x, dim)
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(None, -1))
        x = binary(t, "^" if x.dtype == "bool" else "-", later, earlier)
    return x


@lifts("gather")
def gather(t: Trace, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    axis = axis_of(x, dim)
    # torch lets the index be smaller on the other axes.
    cuts = [WHOLE if at == axis else slice(size) for at, size in enumerate(index.shape)]
    for size, wanted in zip(
        x.shape[:axis] + x.shape[axis + 1 :], index.shape[:axis] + index.shape[axis + 1 :], strict=True
    ):
        sizes_of(t).holds(size, ">=", wanted)
    return getitem(t, x, tuple(cuts)).then("gather", axis, index)


@lifts("take_along_dim")
def take_along_dim(t: Trace, x: Value, indices: Value, dim: int) -> Value:
    shape = [
        index if at == axis_of(x, dim) else size
        for at, (size, index) in enumerate(zip(x.shape, indices.shape, strict=True))
    ]
    return gather(t, x, dim, expand(t, indices, shape))


def _source(t: Trace, x: Value, index: Value, source: Any) -> Value:
    if isinstance(source, Value) and source.rank:
        return getitem(t, source, tuple(map(slice, index.shape)))
    return (
        expanded(source, index.shape)
        if isinstance(source, Value)
        else filled(t, index.shape, source, x.dtype)
    )


@lifts("scatter")
def scatter(t: Trace, x: Value, dim: int, index: Value, src: Any = None, value: Any = None) -> Value:
    return x.then("scatter", axis_of(x, dim), index, _source(t, x, index, value if src is None else src))


@lifts("scatter_add")
def scatter_add(t: Trace, x: Value, dim: int, index: Value, src: Value) -> Value:
    return x.then("scatter_add", axis_of(x, dim), index, _source(t, x, index, src))


@lifts("index_add")
def index_add(t: Trace, x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    return x.then(
        "index_add", axis_of(x, dim), index, source if alpha == 1 else binary(t, "*", source, alpha)
    )


@lifts("one_hot")
def one_hot(t: Trace, x: Value, num_classes: Dim = -1) -> Value:
    if num_classes == -1:
        raise Untranslatable("the number of classes of `one_hot` depends on the data")
    return cast(x.then("one_hot", fixed(t, num_classes)), "int64")
