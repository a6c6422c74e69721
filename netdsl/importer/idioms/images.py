"""Pooling over a whole image, squeeze and excitation, and TensorFlow's padding."""

from typing import Any

from netdsl.importer.idioms.layouts import again, unreshaped
from netdsl.importer.idioms.matching import add_layer, is_private, on, options, per_axis
from netdsl.importer.idioms.pointwise import activation_name
from netdsl.importer.rewriting import Readers, either_order, made_by
from netdsl.importer.trace import Node, Stored, Value

_CONVOLUTIONS = ("conv1d", "conv", "conv3d")
_SQUEEZED = ("relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "mish", "hardswish", "relu6", "tanh")


def _pooled(value: Value) -> Value | None:
    """The tensor whose channels these are the means of."""
    mean = made_by(value, "mean")
    if mean is None or not 3 <= (x := mean.inputs[0]).rank <= 5:
        return None
    return x if mean.keywords["dim"] == tuple(range(2, x.rank)) else None


@on("mean", "reshape")
def global_avg_pool(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    means = unreshaped(result)
    x = _pooled(means)
    if x is None or result.shape != x.shape[:2] or not is_private(node, readers, x):
        return None
    # The last axis of a sequence may well be its features, and then this name would mislead.
    if x.rank == 3 and means is result:
        return None
    with x.trace.at(node, means.node.call if means.node else None):
        return x.then("global_avg_pool")


def _channel_map(value: Value, name: str) -> tuple[Value, dict[str, Stored]] | None:
    """The input and the weights of a `linear`, or of a convolution that is one, on a vector per example."""
    layer = made_by(unreshaped(value), "linear", *_CONVOLUTIONS)
    if layer is None or list(layer.weights) != ["weight", "bias"]:
        return None
    x, result = layer.args[0], layer.outputs[0]
    if any(each.shape[0] != value.shape[0] or set(each.shape[2:]) - {1} for each in (x, result)):
        return None
    if layer.op == "linear" and x.rank != 2:
        return None
    if layer.op != "linear" and (options(layer)["kernel_size"], options(layer)["groups"]) != (1, 1):
        return None
    weight = layer.weights["weight"]._replace(is_reshaped=layer.op != "linear")
    return unreshaped(x), {f"{name}.weight": weight, f"{name}.bias": layer.weights["bias"]}


@on("*")
def squeeze_excite(node: Node, readers: Readers) -> Value | None:
    for x, scales in either_order(node) if len(node.inputs) == 2 else ():
        if x.rank < 3 or scales.shape != (*x.shape[:2], *[1] * (x.rank - 2)):
            continue
        gate = made_by(unreshaped(scales), "sigmoid", "hardsigmoid")
        up = _channel_map(gate.args[0], "up") if gate else None
        activation = made_by(up[0], *_SQUEEZED) if up else None
        down = _channel_map(activation.args[0], "down") if activation else None
        if not (gate and up and activation and down) or _pooled(down[0]) != x:
            continue
        weights = down[1] | up[1]
        if activation_name(activation) not in _SQUEEZED or not is_private(node, readers, x):
            continue
        if len({stored.key for stored in weights.values()}) < 4 or gate.args[0].shape[0] != x.shape[0]:
            continue
        hidden = x.trace.tensors[weights["down.bias"].key].shape[0]
        keywords = {"hidden": hidden, "activation": activation_name(activation), "gate": gate.op}
        return add_layer(node, "squeeze_excite", weights, x, **keywords)
    return None


@on(*_CONVOLUTIONS)
def same_padding(node: Node, readers: Readers) -> Value | None:
    padded = node.args[0]
    if (pad := made_by(padded, "pad")) is None or pad.keywords or not node.weights:
        return None
    x, *amounts = pad.args
    axes, settings = x.rank - 2, options(node)
    amounts += [0] * (2 * axes - len(amounts))
    windows = [per_axis(settings[name], axes) for name in ("kernel_size", "stride", "dilation")]
    wanted: list[Any] = []
    for size, kernel, stride, dilation in zip(x.shape[2:], *windows, strict=True):
        span = dilation * (kernel - 1) + 1
        total = span - 1 - (size - 1) % stride
        if span < stride:
            return None
        wanted = [total // 2, total - total // 2, *wanted]
    final = x.trace.solver.final
    if settings["padding"] != 0 or list(map(final, amounts)) != list(map(final, wanted)):
        return None
    return again(node, {padded: x}, padding="same")
