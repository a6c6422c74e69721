"""Rules for norms, and for the other layers that have a weight for each channel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from netdsl.importer.lifting.elementwise import binary, where
from netdsl.importer.lifting.layout import reshaped
from netdsl.importer.lifting.table import fixed, lifts, owned, require_equal, sizes_of
from netdsl.importer.trace import StaysFrozen, StaysUncounted, Stored, Trace, Untranslatable, Value
from netdsl.shapes.dims import Dim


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
    if training and path not in t.counting | t.uncounted:
        raise StaysUncounted(path)
    t.counting.discard(path)
    if (counter := f"{path}.num_batches_tracked".lstrip(".")) in t.tensors:
        statistics["num_batches_tracked"] = Stored(counter)
    options: dict[str, Any] = {"eps": eps, "momentum": momentum}
    if path in t.uncounted:
        options["count_batches"] = False
    elif getattr(t.module.get_submodule(path), "momentum", 0) is None:
        # For a plain average, torch passes on the share of this one batch.
        options["momentum"] = None
    require_equal(t, x.shape[1], running_mean.shape[0])
    return _channel_norm("batch_norm", t, x, weight, bias, **options, statistics=statistics)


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
