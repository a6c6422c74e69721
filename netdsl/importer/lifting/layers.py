"""Rules for linear layers, convolutions and embeddings."""

from typing import Any

import torch.nn.functional as F

from netdsl.importer.lifting.elementwise import binary, where
from netdsl.importer.lifting.indexing import getitem
from netdsl.importer.lifting.layout import reshaped, unsqueeze
from netdsl.importer.lifting.reductions import einsum
from netdsl.importer.lifting.table import lifts, owned, per_axis
from netdsl.importer.rewriting import made_by
from netdsl.importer.trace import Stored, Trace, Untranslatable, Value


@lifts("weight_norm")
def weight_norm(t: Trace, v: Value, g: Value, dim: int = 0) -> Value:
    axes = tuple(axis for axis in range(v.rank) if axis != dim)
    return binary(t, "*", v, binary(t, "/", g, v.then("norm", 2.0, dim=axes, keepdim=True)))


def _own_weights(weight: Value, bias: Value | None) -> tuple[dict[str, Stored] | None, dict[str, Any]]:
    """Those of a linear layer or a convolution, and its arguments if they come from `weight_norm`."""
    product = made_by(weight, "*")
    quotient = product and made_by(product.args[1], "/")
    norm = quotient and made_by(quotient.args[1], "norm")
    if product and quotient and norm and norm.args == [product.args[0], 2.0]:
        v, g = product.args[0], quotient.args[0]
        kept = [axis for axis in range(v.rank) if axis not in norm.keywords["dim"]]
        is_gain = isinstance(g, Value) and g.shape == norm.outputs[0].shape and g.rank == v.rank
        if is_gain and len(kept) == 1 and (v.rank > 2 or kept == [0]):
            parts = {"parametrizations.weight.original0": g, "parametrizations.weight.original1": v}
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
        rows = getitem(t, weight, x)
        if padding_idx is None or not rows.has_gradient:
            return rows
        is_padding = binary(t, "==", unsqueeze(t, x, -1), padding_idx % weight.shape[0])
        return where(t, is_padding, rows.then("detach"), rows)
    padding = {} if padding_idx is None else {"padding_idx": padding_idx}
    return t.add_layer("embedding", weights, x, *weight.shape, **padding)
