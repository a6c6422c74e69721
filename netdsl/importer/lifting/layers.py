"""Rules for layers with weights, pooling, resampling, dropout and attention."""

from collections.abc import Sequence
from functools import partial
from math import inf, sqrt
from typing import Any

import torch
import torch.nn.functional as F

from netdsl.importer.lifting.elementwise import binary, where
from netdsl.importer.lifting.indexing import getitem
from netdsl.importer.lifting.layout import expand, reshaped, unsqueeze, with_rank
from netdsl.importer.lifting.reductions import einsum
from netdsl.importer.lifting.table import RULES, cast, fixed, lifts, owned, per_axis, require_equal, sizes_of
from netdsl.importer.trace import StaysFrozen, Stored, Trace, Untranslatable, Value, operands
from netdsl.shapes.dims import Dim, Poly


@lifts("weight_norm")
def weight_norm(t: Trace, v: Value, g: Value, dim: int = 0) -> Value:
    axes = tuple(axis for axis in range(v.rank) if axis != dim)
    return binary(t, "*", v, binary(t, "/", g, v.then("norm", 2.0, dim=axes, keepdim=True)))


def _own_weights(weight: Value, bias: Value | None) -> tuple[dict[str, Stored] | None, dict[str, Any]]:
    """Those of a linear layer or a convolution, and its arguments if they come from `weight_norm`."""
    match operands(weight, "*"):
        case [Value() as v, gain] if len(quotient := operands(gain, "/")) == 2:
            g, length = quotient
            if operands(length, "norm") == [v, 2.0] and isinstance(g, Value) and g.shape == length.shape:
                kept = [axis for axis in range(v.rank) if axis not in length.node.keywords["dim"]]
                parts = {"parametrizations.weight.original0": g, "parametrizations.weight.original1": v}
                if len(kept) == 1 and g.rank == v.rank and (v.rank > 2 or kept == [0]):
                    axis = {"weight_norm_dim": kept[0]} if kept[0] else {}
                    return owned(**parts, bias=bias), {"weight_norm": True, **axis}
    return owned(weight=weight, bias=bias), {}


@lifts("linear")
def linear(t: Trace, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank != 2:
        raise Untranslatable("the weight of `linear` is not a matrix")
    weights, normed = _own_weights(weight, bias)
    if weights is None:
        return x.then("linear", weight, *([bias] if bias else []))
    outputs, inputs = weight.shape
    return t.add_layer("linear", weights, x, outputs, in_features=inputs, bias=bias is not None, **normed)


@lifts("bilinear")
def bilinear(t: Trace, input1: Value, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    result = einsum(t, "...i,oij,...j->...o", input1, weight, input2)
    return binary(t, "+", result, bias) if bias else result


def _convolution(name: str, t: Trace, x: Value, weight: Value, bias: Value | None, **options: Any) -> Value:
    if x.rank < weight.rank:
        result = _convolution(name, t, unsqueeze(t, x, 0), weight, bias, **options)
        return reshaped(result, result.shape[1:])
    name += {3: "1d", 4: "", 5: "3d"}[weight.rank]
    options = {key: per_axis(t, value) for key, value in options.items()}
    weights, normed = _own_weights(weight, bias)
    if weights is None:
        return x.then(name, weight, *([bias] if bias else []), **options)
    whole, grouped = weight.shape[0], weight.shape[1] * options["groups"]
    outputs, inputs = (grouped, whole) if name.startswith("deconv") else (whole, grouped)
    kernel = per_axis(t, weight.shape[2:])
    return t.add_layer(
        name, weights, x, outputs, kernel, in_channels=inputs, **options, bias=bias is not None, **normed
    )


@lifts("conv1d conv2d conv3d")
def conv(
    t: Trace,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    return _convolution(
        "conv", t, x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


@lifts("conv_transpose1d conv_transpose2d conv_transpose3d")
def deconv(
    t: Trace,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    options = {"stride": stride, "padding": padding, "output_padding": output_padding}
    return _convolution("deconv", t, x, weight, bias, **options, dilation=dilation, groups=groups)


@lifts(F.embedding)
def embedding(
    t: Trace,
    x: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if max_norm is not None or scale_grad_by_freq:
        raise Untranslatable("`embedding` has no `max_norm` or `scale_grad_by_freq`")
    if (weights := owned(weight=weight)) is None:
        return getitem(t, weight, x)
    padding = {} if padding_idx is None else {"padding_idx": padding_idx}
    return t.add_layer("embedding", weights, x, *weight.shape, **padding)


@lifts("prelu")
def prelu(t: Trace, x: Value, weight: Value) -> Value:
    if (weights := owned(weight=weight)) and weight.rank == 1:
        if weight.shape != (1,):
            require_equal(t, x.shape[1], weight.shape[0])
        return t.add_layer("prelu", weights, x, weight.shape[0])
    return where(t, binary(t, ">", x, 0), x, binary(t, "*", x, per_channel(x, weight)))


def per_channel(x: Value, vector: Value) -> Value:
    return reshaped(vector, vector.shape + (1,) * (x.rank - 2))


def _scaled(t: Trace, x: Value, weight: Value | None, bias: Value | None, *, channels: bool = False) -> Value:
    for sign, vector in (("*", weight), ("+", bias)):
        x = binary(t, sign, x, per_channel(x, vector) if channels else vector) if vector else x
    return x


def _channel_norm(
    name: str, t: Trace, x: Value, weight: Value | None, bias: Value | None, *args: Any, **options: Any
) -> Value:
    require_equal(t, x.shape[1], weight.shape[0] if weight else sizes_of(t).value(x.shape[1]))
    statistics: dict[str, Stored] = options.pop("statistics", {})
    weights = weight and bias and owned(weight=weight, bias=bias)
    if weights and weight:
        options["num_channels" if name == "group_norm" else "num_features"] = weight.shape[0]
        return t.add_layer(name, weights | statistics, x, *args, **options, affine=True)
    return _scaled(
        t, t.add_layer(name, statistics, x, *args, **options, affine=False), weight, bias, channels=True
    )


@lifts(F.batch_norm)
def batch_norm(
    t: Trace,
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not (running_mean and running_var):
        return _channel_norm("batch_norm", t, x, weight, bias, eps=eps, track_running_stats=False)
    named = {"running_mean": running_mean, "running_var": running_var}
    statistics = {
        name: value.node.weights[""] for name, value in named.items() if value.node and value.op == "buffer"
    }
    path = statistics["running_mean"].key.rpartition(".")[0] if len(statistics) == 2 else None
    if path is not None and path not in t.frozen and training != t.module.training:
        if training:
            raise Untranslatable("a batch norm stays in training mode")
        raise StaysFrozen(path)
    if path is None or path in t.frozen:
        if training:
            raise Untranslatable("a batch norm updates statistics that are not buffers")
        # The statistics stay as they are in training.
        gain = binary(t, "+", running_var, eps).then("rsqrt")
        gain = binary(t, "*", gain, weight) if weight else gain
        return _scaled(t, binary(t, "-", x, per_channel(x, running_mean)), gain, bias, channels=True)
    owner = t.module.get_submodule(path)
    if (counter := f"{path}.num_batches_tracked".lstrip(".")) in t.tensors:
        statistics["num_batches_tracked"] = Stored(counter)
    # For a plain average, torch passes on the share of this one batch.
    momentum = None if getattr(owner, "momentum", 0) is None else momentum
    require_equal(t, x.shape[1], running_mean.shape[0])
    return _channel_norm("batch_norm", t, x, weight, bias, eps=eps, momentum=momentum, statistics=statistics)


@lifts(F.instance_norm)
def instance_norm(
    t: Trace,
    x: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if running_mean:
        raise Untranslatable("`instance_norm` keeps no running statistics")
    return _channel_norm("instance_norm", t, x, weight, bias, eps=eps)


@lifts(F.group_norm, "group_norm")
def group_norm(
    t: Trace, x: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *flags: bool
) -> Value:
    return _channel_norm("group_norm", t, x, weight, bias, fixed(t, num_groups), eps=eps)


def _fit_last_axes(t: Trace, x: Value, normalized_shape: Sequence[Dim]) -> dict[str, int]:
    for size, wanted in zip(x.shape[::-1], normalized_shape[::-1], strict=False):
        require_equal(t, size, wanted)
    return {"axes": len(normalized_shape)} if len(normalized_shape) > 1 else {}


@lifts("layer_norm")
def layer_norm(
    t: Trace,
    x: Value,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *flags: bool,
) -> Value:
    axes = _fit_last_axes(t, x, normalized_shape)
    if weight and (weights := owned(weight=weight, bias=bias)):
        return t.add_layer("layer_norm", weights, x, eps=eps, bias=bias is not None, **axes)
    return _scaled(t, x.then("layer_norm", eps=eps, affine=False, **axes), weight, bias)


@lifts("rms_norm")
def rms_norm(
    t: Trace, x: Value, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Value:
    eps = torch.finfo(getattr(torch, x.dtype)).eps if eps is None else eps
    if _fit_last_axes(t, x, normalized_shape):
        squares = binary(t, "**", x, 2).then(
            "mean", dim=tuple(range(x.rank))[-len(normalized_shape) :], keepdim=True
        )
        return _scaled(t, binary(t, "*", x, binary(t, "+", squares, eps).then("rsqrt")), weight, None)
    if weight and (weights := owned(weight=weight)):
        return t.add_layer("rms_norm", weights, x, eps=eps)
    return _scaled(t, x.then("rms_norm", eps=eps, affine=False), weight, None)


@lifts(F.local_response_norm)
def local_response_norm(
    t: Trace, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
) -> Value:
    return x.then("local_response_norm", size, alpha=alpha, beta=beta, k=float(k))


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


def rate_in_training(t: Trace, rate: float, is_on: bool) -> float:
    """Ours follows the model's mode."""
    if rate and is_on and not t.module.training:
        raise Untranslatable(
            "its dropout stays on in eval mode; pass `training=self.training` if that is not meant"
        )
    return float(rate) if is_on or not t.module.training else 0.0


@lifts("dropout")
def dropout(t: Trace, x: Value, p: float, train: bool) -> Value:
    return x.then("dropout", rate) if (rate := rate_in_training(t, p, train)) else x


@lifts("feature_dropout")
def feature_dropout(t: Trace, x: Value, p: float, train: bool) -> Value:
    return x.then("dropout", rate, channels=True) if (rate := rate_in_training(t, p, train)) else x


@lifts("scaled_dot_product_attention")
def scaled_dot_product(
    t: Trace,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if attn_mask and query.rank < 4:
        q, k, v, mask = (unsqueeze(t, with_rank(x, 3), 1) for x in (query, key, value, attn_mask))
        result = scaled_dot_product(t, q, k, v, mask, dropout_p, is_causal, scale)
        return reshaped(result, query.shape[:-1] + result.shape[-1:])
    rank = max(query.rank, 3)
    q, k, v = (with_rank(x, rank) for x in (query, key, value))
    options: dict[str, Any] = {}
    if is_causal:
        require_equal(t, q.shape[-2], k.shape[-2])
        options["causal"] = True
    if attn_mask:
        mask = expand(t, attn_mask, (*with_rank(attn_mask, rank).shape[:-1], k.shape[-2]))
        if mask.dtype != "bool":
            options["score_bias"] = mask
        elif mask.shape[-3] == 1:
            options["mask"] = reshaped(mask, mask.shape[:-3] + mask.shape[-2:])
        else:
            options["score_bias"] = cast(where(t, mask, 0.0, -inf), q.dtype)
    if scale is not None and abs((scale := fixed(t, scale)) * sqrt(fixed(t, q.shape[-1])) - 1) > 1e-12:
        options["scale"] = float(scale)
    if dropout_p:
        options["dropout"] = rate_in_training(t, dropout_p, True)
    fixed(t, q.shape[-1])
    result = q.then("scaled_dot_product", k, v, **options)
    return reshaped(result, result.shape[rank - query.rank :])
