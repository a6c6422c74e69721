"""Rules for pooling and resampling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F

from netdsl.importer.lifting.layout import reshaped, unsqueeze
from netdsl.importer.lifting.table import RULES, fixed, lifts, per_axis, sizes_of
from netdsl.importer.trace import Trace, Untranslatable, Value
from netdsl.shapes.dims import Poly


def _pooled(name: str, axes: int, t: Trace, x: Value, *args: Any, **options: Any) -> Value:
    """torch also takes one example without a batch, whose channels are pooled apart all the same."""
    if x.rank > axes + 1:
        return x.then(name, *args, **options)
    result = unsqueeze(t, x, 1).then(name, *args, **options)
    return reshaped(result, result.shape[:1] + result.shape[2:])


def _windows(
    name: str, axes: int, t: Trace, x: Value, kernel: Any, stride: Any, padding: Any, **options: Any
) -> Value:
    window = tuple(kernel) if isinstance(kernel, Sequence) else (kernel,)
    window *= axes // len(window)
    is_global = any(isinstance(size, Poly) for size in window) and per_axis(t, padding) == 0
    if is_global and all(sizes_of(t).holds(a, "==", b) for a, b in zip(x.shape[-axes:], window, strict=True)):
        whole = tuple(range(x.rank - axes, x.rank))
        return x.then("mean" if name == "avg_pool" else "amax", dim=whole, keepdim=True)
    kernel, stride = per_axis(t, kernel), per_axis(t, stride or kernel)
    steps = {} if stride == kernel else {"stride": stride}
    return _pooled(name, axes, t, x, kernel, **steps, padding=per_axis(t, padding), **options)


def max_pool(
    axes: int,
    t: Trace,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    options = {"dilation": per_axis(t, dilation), "ceil_mode": bool(ceil_mode)}
    return _windows("max_pool", axes, t, x, kernel_size, stride, padding, **options)


def avg_pool(
    axes: int,
    t: Trace,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override:
        raise Untranslatable("`avg_pool` has no `divisor_override`")
    options = {"ceil_mode": bool(ceil_mode)} | ({} if count_include_pad else {"count_include_pad": False})
    return _windows("avg_pool", axes, t, x, kernel_size, stride, padding, **options)


def adaptive_pool(
    kind: str, axes: int, t: Trace, x: Value, output_size: Any, return_indices: bool = False
) -> Value:
    if return_indices:
        raise Untranslatable("a pool gives no indices")
    wanted = list(output_size) if isinstance(output_size, Sequence) else [output_size] * axes
    sizes = tuple(old if new is None else new for old, new in zip(x.shape[-axes:], wanted, strict=True))
    if set(sizes) == {1}:
        return x.then(
            "mean" if kind == "avg" else "amax", dim=tuple(range(x.rank - axes, x.rank)), keepdim=True
        )
    is_square = len(set(sizes)) == 1 and isinstance(sizes[0], int)
    return _pooled(f"adaptive_{kind}_pool", axes, t, x, sizes[0] if is_square else sizes)


for _axes in (1, 2, 3):
    RULES[f"max_pool{_axes}d"], RULES[f"avg_pool{_axes}d"] = (
        partial(max_pool, _axes),
        partial(avg_pool, _axes),
    )
    for _kind in ("avg", "max"):
        RULES[getattr(F, f"adaptive_{_kind}_pool{_axes}d")] = partial(adaptive_pool, _kind, _axes)
        RULES[f"adaptive_{_kind}_pool{_axes}d"] = partial(adaptive_pool, _kind, _axes)


@lifts(F.interpolate)
def interpolate(
    t: Trace,
    x: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    options = {"mode": mode} | {
        name: True for name, on in (("align_corners", align_corners), ("antialias", antialias)) if on
    }
    if size is None:
        factors = fixed(
            t, scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * (x.rank - 2)
        )
        if not recompute_scale_factor:
            whole = [int(factor) if factor == int(factor) else factor for factor in factors]
            return x.then("upsample", per_axis(t, whole), **options)
        size = x.then("upsample", per_axis(t, factors)).shape[2:]
    sizes = size if isinstance(size, Sequence) else [size] * (x.rank - 2)
    return x if tuple(sizes) == x.shape[2:] else x.then("interpolate", *sizes, **options)


@lifts(F.grid_sample)
def grid_sample(
    t: Trace,
    x: Value,
    grid: Value,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: Any = None,
) -> Value:
    return x.then(
        "grid_sample", grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners)
    )
