"""Rules for functions that move elements about without computing."""

from collections.abc import Sequence
from typing import Any

from netdsl.importer.lifting.promotion import promoted
from netdsl.importer.lifting.table import (
    axes_of,
    axis_of,
    element,
    fixed,
    lifts,
    listed,
    require_equal,
    sizes_of,
)
from netdsl.importer.trace import Trace, Untranslatable, Value
from netdsl.shapes.dims import Dim, Poly, Shape, product, show_shape

WHOLE = slice(None)


def reshaped(x: Value, shape: Sequence[Dim]) -> Value:
    """For a shape that is known to fit."""
    shape = tuple(map(x.trace.solver.final, shape))
    if shape == x.shape:
        return x
    return x.trace.add_typed("reshape", [(shape, x.dtype)], x, *shape).outputs[0]


def permuted(x: Value, order: Sequence[int]) -> Value:
    if list(order) == list(range(x.rank)):
        return x
    return x.trace.add_typed(
        "permute", [(tuple(x.shape[axis] for axis in order), x.dtype)], x, *order
    ).outputs[0]


def expanded(x: Value, shape: Sequence[Dim]) -> Value:
    """For a shape that is known to fit. The input gets the same rank first."""
    x, shape = with_rank(x, len(shape)), tuple(map(x.trace.solver.final, shape))
    return x if x.shape == shape else x.trace.add_typed("expand", [(shape, x.dtype)], x, *shape).outputs[0]


def with_rank(x: Value, rank: int) -> Value:
    return reshaped(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Value, axis: int, item: Any) -> Value:
    """Indexes one axis."""
    return x.then("[]", tuple(item if at == axis else WHOLE for at in range(x.rank)))


@lifts("reshape view")
def reshape(t: Trace, x: Value, *shape: Any, size: Any = None, **named: Any) -> Value:
    wanted, sizes, count = listed(shape or [size or named.get("shape", ())]), sizes_of(t), product(x.shape)
    if not all(isinstance(each, int | Poly) for each in wanted):
        raise Untranslatable("a shape comes from a tensor, or a view has another dtype")
    known = product(each for each in wanted if each != -1)
    if sizes.value(count) % sizes.value(known) or (
        -1 not in wanted and sizes.value(count) != sizes.value(known)
    ):
        # Other sizes of the input may fit, and the failed requirement says which.
        whole = product(x.shape[1:]) if wanted[0] == -1 else count
        if isinstance(whole, Poly) and whole.symbols - sizes.batches:
            sizes.require(whole, "%" if -1 in wanted[1:] else "==", known, None)
        raise Untranslatable(_misfit(x, wanted), is_mistake=True)
    if -1 not in wanted:
        require_equal(t, count, known)
        return reshaped(x, wanted)
    for size in wanted:
        if isinstance(size, Poly):
            count, known = sizes.quotient(count, size), sizes.quotient(known, size)
    # The other axes should divide by themselves, or the rows of the result would mix examples.
    batch = x.shape[0] if x.rank and wanted[0] == -1 and count == product(x.shape) else 1
    each = sizes.quotient(count, batch)
    keeps_last_axes = len(wanted) > 1 and x.shape[1 - len(wanted) :] == wanted[1:]
    if batch != 1 and not keeps_last_axes and isinstance(each, Poly) and sizes.value(each) == known:
        require_equal(t, each, known)
    sizes.require(each if not sizes.value(each) % sizes.value(known) else count, "%", known, None)
    return reshaped(x, [sizes.quotient(count, known) if size == -1 else size for size in wanted])


def _misfit(x: Value, wanted: Shape) -> str:
    message = f"{show_shape(x.shape)} cannot be reshaped to {show_shape(wanted)}"
    return f"{message}: each example has {product(x.shape[1:])} elements" if x.rank > 1 else message


@lifts("view_as reshape_as")
def reshape_as(t: Trace, x: Value, other: Value) -> Value:
    return reshape(t, x, other.shape)


@lifts("flatten ravel")
def flatten(t: Trace, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshaped(x, (*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]))


@lifts("unflatten")
def unflatten(t: Trace, x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    axis = axis_of(x, dim)
    return reshape(t, x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@lifts("unsqueeze")
def unsqueeze(t: Trace, x: Value, dim: int) -> Value:
    axis = dim % (x.rank + 1)
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@lifts("squeeze")
def squeeze(t: Trace, x: Value, dim: Any = None) -> Value:
    axes = axes_of(x, dim)
    return reshaped(
        x,
        [
            size
            for axis, size in enumerate(x.shape)
            if axis not in axes or not sizes_of(t).holds(size, "==", 1)
        ],
    )


@lifts("permute")
def permute(t: Trace, x: Value, *order: Any, dims: Any = None) -> Value:
    return permuted(x, [axis_of(x, dim) for dim in dims or listed(order)])


@lifts("transpose swapaxes swapdims")
def transpose(t: Trace, x: Value, dim0: int, dim1: int) -> Value:
    first, second = axis_of(x, dim0), axis_of(x, dim1)
    return permuted(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


@lifts("t T")
def reverse_axes(t: Trace, x: Value) -> Value:
    return permuted(x, range(x.rank)[::-1])


@lifts("mT")
def matrix_transpose(t: Trace, x: Value) -> Value:
    return transpose(t, x, -1, -2)


@lifts("movedim moveaxis")
def movedim(t: Trace, x: Value, source: Any, destination: Any) -> Value:
    moved = {
        axis_of(x, to): axis_of(x, start)
        for start, to in zip(listed([source]), listed([destination]), strict=True)
    }
    rest = (axis for axis in range(x.rank) if axis not in moved.values())
    return permuted(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.rank)])


@lifts("expand broadcast_to")
def expand(t: Trace, x: Value, *shape: Any, size: Any = None) -> Value:
    wanted = listed(shape or [size])
    own = with_rank(x, len(wanted)).shape
    for old, new in zip(own, wanted, strict=True):
        if old != 1 and new != -1:
            require_equal(t, old, new)
    return expanded(x, [old if new == -1 else new for old, new in zip(own, wanted, strict=True)])


@lifts("expand_as")
def expand_as(t: Trace, x: Value, other: Value) -> Value:
    return expand(t, x, other.shape)


def common_shape(*values: Value) -> Shape:
    rank = max(value.rank for value in values)
    shapes = [(1,) * (rank - value.rank) + value.shape for value in values]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))


@lifts("broadcast_tensors")
def broadcast_tensors(t: Trace, tensors: Sequence[Value]) -> list[Value]:
    return [expand(t, x, common_shape(*tensors)) for x in tensors]


@lifts("meshgrid")
def meshgrid(t: Trace, *tensors: Any, indexing: str | None = None) -> list[Value]:
    lines = listed(tensors)
    axes = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else range(len(lines))
    spread = [
        reshaped(line, [product(line.shape) if at == axis else 1 for at in range(len(lines))])
        for line, axis in zip(lines, axes, strict=True)
    ]
    return broadcast_tensors(t, spread)


@lifts("repeat tile")
def repeat(t: Trace, x: Value, *times: Any, dims: Any = None, repeats: Any = None) -> Value:
    counts = listed(times or [dims or repeats])
    x, counts = with_rank(x, len(counts)), (1,) * (x.rank - len(counts)) + counts
    if all(1 in pair for pair in zip(x.shape, counts, strict=True)):
        return expanded(x, [size * count for size, count in zip(x.shape, counts, strict=True)])
    for axis, count in enumerate(counts):
        x = x if count == 1 else x.then("repeat", count, dim=axis)
    return x


@lifts("repeat_interleave")
def repeat_interleave(
    t: Trace, x: Value, repeats: Dim, dim: int | None = None, output_size: Any = None
) -> Value:
    if isinstance(repeats, Value):
        raise Untranslatable("the counts of `repeat_interleave` are a tensor")
    x, axis = (flatten(t, x), 0) if dim is None else (x, axis_of(x, dim))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = expanded(unsqueeze(t, x, axis + 1), (*before, size, repeats, *after))
    return reshaped(copies, (*before, size * repeats, *after))


@lifts("cat concat concatenate")
def concat(t: Trace, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = promoted(*[x for x in tensors if 0 not in x.shape] or tensors)
    return parts[0] if len(parts) == 1 else t.add("concat", *parts, axis=axis_of(parts[0], dim))


@lifts("stack")
def stack(t: Trace, tensors: Sequence[Value], dim: int = 0) -> Value:
    return concat(t, [unsqueeze(t, x, dim) for x in tensors], dim)


@lifts("hstack")
def hstack(t: Trace, tensors: Sequence[Value]) -> Value:
    return concat(t, tensors, int(tensors[0].rank > 1))


@lifts("vstack")
def vstack(t: Trace, tensors: Sequence[Value]) -> Value:
    return concat(t, [with_rank(x, 2) for x in tensors])


@lifts("roll")
def roll(t: Trace, x: Value, shifts: Any, dims: Any = None) -> Value:
    if dims is None:
        return reshaped(roll(t, flatten(t, x), shifts, 0), x.shape)
    pairs = zip(fixed(t, listed([shifts])), listed([dims]), strict=True)
    moves = [(shift, axis_of(x, dim)) for shift, dim in pairs if shift]
    return x.then("roll", tuple(m[0] for m in moves), dims=tuple(m[1] for m in moves)) if moves else x


@lifts("flip")
def flip(t: Trace, x: Value, *axes: Any, dims: Any = None) -> Value:
    return x.then("flip", *axes_of(x, dims or listed(axes)))


@lifts("pad constant_pad_nd")
def pad(t: Trace, x: Value, pad: Sequence[Dim], mode: Any = "constant", value: Any = None) -> Value:
    if not isinstance(mode, str):
        mode, value = "constant", mode
    amounts = list(pad)
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    if not amounts:
        return x
    if mode != "constant":
        return x.then("pad", *amounts, mode=mode)
    if isinstance(element(value), str):
        inside = t.add("full", x.shape, value=True).then("pad", *amounts)
        return t.add("where", inside, x.then("pad", *amounts), element(value))
    return x.then("pad", *amounts, **({"value": float(value)} if value else {}))


@lifts("unfold")
def unfold(t: Trace, x: Value, dimension: int, size: Dim, step: Dim) -> Value:
    return x.then("unfold", axis_of(x, dimension), *fixed(t, (size, step)))


@lifts("im2col")
def im2col(t: Trace, x: Value, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    x = pad(t, x, [amount for amount in padding[::-1] for _ in range(2)])
    for axis, (size, gap, step) in enumerate(zip(kernel_size, dilation, stride, strict=True), start=2):
        x = unfold(t, x, axis, gap * (size - 1) + 1, step)
        x = along(x, x.rank - 1, slice(None, None, gap)) if gap > 1 else x
    batch, channels, height, width, *kernel = x.shape
    return reshaped(permuted(x, (0, 1, 4, 5, 2, 3)), (batch, channels * product(kernel), height * width))


@lifts("pixel_shuffle")
def pixel_shuffle(t: Trace, x: Value, upscale_factor: int) -> Value:
    return x.then("pixel_shuffle", upscale_factor)


@lifts("pixel_unshuffle")
def pixel_unshuffle(t: Trace, x: Value, downscale_factor: int) -> Value:
    return x.then("pixel_unshuffle", downscale_factor)


@lifts("channel_shuffle")
def channel_shuffle(t: Trace, x: Value, groups: int) -> Value:
    return reshaped(transpose(t, unflatten(t, x, 1, (groups, -1)), 1, 2), x.shape)


@lifts("contiguous clone cpu cuda positive requires_grad alias resolve_conj")
def same(t: Trace, x: Value, *options: Any, **named: Any) -> Value:
    return x


@lifts("detach data")
def detach(t: Trace, x: Value) -> Value:
    return x.then("detach") if x.has_gradient else x
