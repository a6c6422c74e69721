"""Rules for functions that the language lacks, in terms of those that it has."""

from collections.abc import Sequence
from typing import Any

from netdsl.importer.lifting.creation import eye, filled, linspace
from netdsl.importer.lifting.elementwise import binary, clamp, extreme, masked_fill, signum, where
from netdsl.importer.lifting.indexing import getitem, scatter
from netdsl.importer.lifting.layers import deconv
from netdsl.importer.lifting.layout import (
    WHOLE,
    along,
    expanded,
    flatten,
    flip,
    movedim,
    reshape,
    reshaped,
    stack,
    transpose,
    unfold,
    unsqueeze,
)
from netdsl.importer.lifting.pooling import max_pool
from netdsl.importer.lifting.promotion import as_float
from netdsl.importer.lifting.reductions import einsum
from netdsl.importer.lifting.table import axes_of, axis_of, cast, fixed, lifts, per_axis, require_equal
from netdsl.importer.trace import Trace, Untranslatable, Value
from netdsl.shapes.dims import Dim, product


def _main_diagonal(offset: int) -> None:
    if offset:
        raise Untranslatable("only the main diagonal has a translation")


@lifts("diagonal")
def diagonal(t: Trace, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    _main_diagonal(offset)
    require_equal(t, x.shape[dim1], x.shape[dim2])
    rows = flatten(t, movedim(t, x, (dim1, dim2), (-2, -1)), -2)
    return along(rows, rows.rank - 1, t.add("arange", x.shape[dim1]).then("*", x.shape[dim1] + 1))


@lifts("diag_embed")
def diag_embed(t: Trace, x: Value) -> Value:
    return where(t, eye(t, x.shape[-1], dtype=bool), unsqueeze(t, x, -1), 0)


@lifts("diag")
def diag(t: Trace, x: Value, diagonal_: int = 0) -> Value:
    _main_diagonal(diagonal_)
    return diag_embed(t, x) if x.rank == 1 else diagonal(t, x)


@lifts("trace")
def trace(t: Trace, x: Value) -> Value:
    return diagonal(t, x).then("sum", dim=(0,))


@lifts("fill_diagonal")
def fill_diagonal(t: Trace, x: Value, fill_value: Any) -> Value:
    rows, columns = x.shape
    return masked_fill(t, x, eye(t, rows, columns, bool), fill_value)


@lifts("index_fill")
def index_fill(t: Trace, x: Value, dim: int, index: Value, value: Any) -> Value:
    axis = axis_of(x, dim)
    listed = binary(t, "%", flatten(t, index), x.shape[axis])
    hit = binary(t, "==", unsqueeze(t, t.add("arange", x.shape[axis]), 1), listed).then("any", dim=(1,))
    return masked_fill(t, x, reshaped(hit, hit.shape + (1,) * (x.rank - axis - 1)), value)


@lifts("fliplr")
def fliplr(t: Trace, x: Value) -> Value:
    return flip(t, x, 1)


@lifts("rot90")
def rot90(t: Trace, x: Value, k: int = 1, dims: Sequence[int] = (0, 1)) -> Value:
    for _ in range(k % 4):
        x = transpose(t, flip(t, x, dims[1]), *dims)
    return x


@lifts("tensordot")
def tensordot(t: Trace, x: Value, other: Value, own_axes: Sequence[int], other_axes: Sequence[int]) -> Value:
    left = [chr(ord("a") + axis) for axis in range(x.rank)]
    right = [chr(ord("A") + axis) for axis in range(other.rank)]
    for own, theirs in zip(own_axes, other_axes, strict=True):
        right[theirs] = left[own]
    kept = [name for name in (*left, *right) if (name in left) != (name in right)]
    return einsum(t, f"{''.join(left)},{''.join(right)}->{''.join(kept)}", x, other)


@lifts("count_nonzero")
def count_nonzero(t: Trace, x: Value, dim: Any = None) -> Value:
    return cast(cast(x, bool), int).then("sum", dim=axes_of(x, dim))


@lifts("median")
def median(t: Trace, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """As in torch, the lower of two middle values."""
    axis = axis_of(x, dim)
    middle = (x.shape[axis] - 1) // 2
    index = (*[WHOLE] * axis, slice(middle, middle + 1) if keepdim else middle)
    return [getitem(t, each, index) for each in t.add_node("sort", x, dim=axis).outputs]


@lifts("bucketize")
def bucketize(t: Trace, x: Value, boundaries: Value, right: bool = False) -> Value:
    passed = binary(t, ">=" if right else ">", unsqueeze(t, x, -1), boundaries)
    return cast(passed, int).then("sum", dim=(x.rank,))


@lifts("logit")
def logit(t: Trace, x: Value, eps: float | None = None) -> Value:
    x = x if eps is None else clamp(t, x, eps, 1 - eps)
    return binary(t, "/", x, binary(t, "-", 1, x)).then("log")


@lifts("erfc")
def erfc(t: Trace, x: Value) -> Value:
    return binary(t, "-", 1, as_float(x).then("erf"))


@lifts("logaddexp")
def logaddexp(t: Trace, x: Value, other: Value) -> Value:
    gap = binary(t, "-", x, other).then("abs")
    return binary(t, "+", extreme("maximum", t, x, other), gap.then("neg").then("softplus"))


@lifts("hardshrink")
def hardshrink(t: Trace, x: Value, lambd: float = 0.5) -> Value:
    return masked_fill(t, x, binary(t, "<=", x.then("abs"), lambd), 0)


@lifts("softshrink")
def softshrink(t: Trace, x: Value, lambd: float = 0.5) -> Value:
    return binary(t, "*", signum(t, x), binary(t, "-", x.then("abs"), lambd).then("relu"))


@lifts("uniform")
def uniform(t: Trace, x: Value, low: float = 0.0, high: float = 1.0) -> Value:
    return cast(t.add("rand", *x.shape), x.dtype).then("*", high - low).then("+", low)


@lifts("affine_grid_generator")
def affine_grid(t: Trace, theta: Value, size: Sequence[Dim], align_corners: bool) -> Value:
    sides = size[2:]
    coordinates = []
    for axis, side in reversed(list(enumerate(sides))):
        centres = cast(t.add("arange", 1 - side, side, 2), theta.dtype).then("/", side)
        line = cast(linspace(t, -1, 1, side), theta.dtype) if align_corners and side != 1 else centres
        coordinates.append(expanded(reshaped(line, (side,) + (1,) * (len(sides) - axis - 1)), sides))
    grid = stack(t, [*coordinates, filled(t, sides, 1, theta.dtype)], -1)
    letters = "dhw"[-len(sides) :]
    return einsum(t, f"{letters}k,bck->b{letters}c", grid, theta)


@lifts("max_pool2d_with_indices")
def max_pool_with_indices(
    t: Trace,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    kernel, step = per_axis(t, kernel_size), per_axis(t, stride or kernel_size)
    if (per_axis(t, padding), per_axis(t, dilation), ceil_mode) != (0, 1, False) or tuple in map(
        type, (kernel, step)
    ):
        raise Untranslatable("a pool gives indices only for plain, square windows")
    windows = flatten(t, unfold(t, unfold(t, x, x.rank - 2, kernel, step), x.rank - 1, kernel, step), -2)
    best = windows.then("argmax", dim=x.rank)
    top, left = (t.add("arange", count).then("*", step) for count in best.shape[-2:])
    row, column = (
        best.then("//", kernel).then("+", unsqueeze(t, top, 1)),
        best.then("%", kernel).then("+", left),
    )
    return [max_pool(2, t, x, kernel, step), row.then("*", x.shape[-1]).then("+", column)]


@lifts("max_unpool2d")
def max_unpool(t: Trace, x: Value, indices: Value, output_size: Sequence[Dim]) -> Value:
    zeros = filled(t, (*x.shape[:-2], product(output_size)), 0, x.dtype)
    return reshaped(
        scatter(t, zeros, -1, flatten(t, indices, -2), flatten(t, x, -2)), (*x.shape[:-2], *output_size)
    )


@lifts("col2im")
def fold(
    t: Trace, x: Value, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Value:
    """Adding up overlapping patches is a transposed convolution whose kernels each hold a single one."""
    area = product(kernel_size)
    spans = [
        size + 2 * pad - gap * (k - 1) - 1
        for size, pad, gap, k in zip(output_size, padding, dilation, kernel_size, strict=True)
    ]
    grid = [span // step + 1 for span, step in zip(spans, stride, strict=True)]
    rest = [fixed(t, span % step) for span, step in zip(spans, stride, strict=True)]
    ones = reshaped(eye(t, area, dtype=x.dtype), (area, 1, *kernel_size))
    images = deconv(t, reshape(t, x, -1, area, *grid), ones, None, stride, padding, rest, 1, dilation)
    return reshaped(images, (x.shape[0], x.shape[1] // area, *output_size))
