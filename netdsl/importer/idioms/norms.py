"""Norms and gains that are written out."""

from collections import Counter
from collections.abc import Collection
from itertools import permutations
from math import isclose
from typing import Any

from netdsl.importer.idioms.layouts import MOVES, Layout, View
from netdsl.importer.idioms.matching import (
    add_layer,
    cast_like,
    chained,
    depends_on_input,
    is_private,
    on,
    options,
)
from netdsl.importer.idioms.projections import vector
from netdsl.importer.lifting.layout import permuted
from netdsl.importer.rewriting import Readers, either_order, is_number, made_by, uncast
from netdsl.importer.trace import Node, Value, is_float

_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


def _factors(item: Any, depth: int = 6, whole: Collection[Value] = ()) -> tuple[float, dict[Value, float]]:
    """A product as a number and the powers of tensors. Those in `whole` are not taken apart."""
    if not isinstance(item, Value):
        return (item, {}) if is_number(item) and item > 0 else (float("nan"), {})
    item = uncast(item)
    node = made_by(item, "*", "/", "**", "pow", *_ROOTS) if depth and item not in whole else None
    if node is None:
        return 1.0, {item: 1}
    parts: list[tuple[Any, Any]]
    if node.op in ("*", "/"):
        parts = [(node.args[0], 1), (node.args[1], 1 if node.op == "*" else -1)]
    elif node.op in _ROOTS:
        parts = [(node.args[0], _ROOTS[node.op])]
    else:
        parts = [(node.args[0], node.args[1] if node.op == "**" else options(node)["exponent"])]
    if not is_number(parts[0][1]) or abs(parts[0][1]) > 2:
        return 1.0, {item: 1}
    number, powers = 1.0, Counter[Value]()
    for part, power in parts:
        own_number, own = _factors(part, depth - 1, whole)
        if power % 1 and any(exponent % 2 == 0 for exponent in own.values()):
            return 1.0, {item: 1}  # The root of a square is not the number itself.
        number *= own_number**power
        powers.update({value: exponent * power for value, exponent in own.items()})
    return number, dict(powers)


def _reduction(value: Value, *ops: str) -> tuple[Node, int] | None:
    """The node and the axis of a statistic that keeps its one axis."""
    node = made_by(uncast(value), *ops)
    given = options(node) if node else {}
    if node and given["keepdim"] and given["dim"] is not None and len(given["dim"]) == 1:
        return node, given["dim"][0]
    return None


def _uncentred(value: Value, axis: int) -> Value | None:
    """The x of `x - mean(x)`."""
    minus = made_by(value, "-")
    if minus and len(minus.inputs) == 2 and (mean := _reduction(minus.args[1], "mean")):
        x = uncast(minus.args[0])
        if uncast(mean[0].args[0]) is x and mean[1] == axis:
            return x
    return None


def _mean_square(value: Value) -> tuple[Value, int, bool] | None:
    """The tensor and the axis of a mean of squares, and whether the tensor is centred first."""
    number, powers = _factors(value)
    if len(powers) != 1:
        return None
    ((statistic, power),) = powers.items()
    if (found := _reduction(statistic, "mean", "sum", "var", "std", "norm")) is None:
        return None
    node, axis = found
    x, size = uncast(node.args[0]), node.args[0].shape[axis]
    if not isinstance(size, int) or power != (2 if node.op in ("std", "norm") else 1):
        return None
    if not isclose(number, 1 / size if node.op in ("sum", "norm") else 1):
        return None
    if node.op in ("var", "std"):
        return (x, axis, True) if options(node)["correction"] == 0 else None
    if node.op == "norm":
        return (x, axis, False) if options(node)["p"] == 2 else None
    for depth in (1, 2):
        number, squares = _factors(x, depth)
        if number == 1 and list(squares.values()) == [2]:
            (x,) = squares
            source = _uncentred(x, axis)
            return source or x, axis, source is not None
    return None


def _deviation(value: Value) -> tuple[Value, int, bool, float] | None:
    """`_mean_square` plus an epsilon, with that epsilon."""
    for statistic, eps in either_order(node) if (node := made_by(value, "+")) else ():
        if is_number(eps) and eps > 0 and (found := _mean_square(statistic)):
            return *found, eps
    return None


@on("*", "/")
def norm_by_hand(node: Node, readers: Readers) -> Value | None:
    """Gives a norm without weights, times the gain if that was in the same product."""
    result = node.outputs[0]
    for depth in range(2, 5) if is_float(result) and len(node.inputs) == 2 else ():
        divisors = [value for value, power in _factors(result, depth)[1].items() if power == -0.5]
        if len(divisors) != 1 or (found := _deviation(divisors[0])) is None:
            continue
        x, axis, is_centred, eps = found
        number, powers = _factors(result, depth, whole=[x])
        rest = [value for value, power in powers.items() if power == 1]
        tops = [value for value in rest if (_uncentred(value, axis) if is_centred else value) is x]
        if len(tops) != 1 or len(rest) != len(powers) - 1 or x.dtype != x.trace.dtype or axis == 0:
            continue
        rest.remove(tops[0])
        if number != 1 or powers.get(divisors[0]) != -0.5 or not is_private(node, readers, x, *rest):
            continue
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        normed = permuted(x, order).then("layer_norm" if is_centred else "rms_norm", eps=eps, affine=False)
        normed = cast_like(permuted(normed, [order.index(at) for at in range(x.rank)]), result)
        for gain in rest:
            normed = normed.then("*", cast_like(gain, result))
        return normed
    return None


@on("*")
def gain_of_norm(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    for x, other in either_order(node) if len(node.inputs) == 2 else ():
        view = View.through(x, *MOVES)
        norm = made_by(view.source, "rms_norm", "layer_norm")
        if norm is None or norm.weights or "axes" in norm.keywords or x.shape != result.shape:
            continue
        gain, keywords = vector(other), {"bias": False} if norm.op == "layer_norm" else {}
        if (plus := made_by(uncast(other), "+")) and norm.op == "rms_norm" and 1 in plus.args:
            gain, keywords = vector(plus.inputs[0]), {"zero_centered": True}
        layout = view.layout
        if gain is None or layout is None or not is_private(node, readers, norm.args[0], other):
            continue
        if layout.axes[gain.axis] == Layout.whole(view.source).axes[-1]:
            eps = options(norm)["eps"]
            normed = add_layer(node, norm.op, {"weight": gain.stored}, norm.args[0], eps=eps, **keywords)
            return cast_like(view.of_another(normed), result)
    return None


@on("*")
def feature_scale(node: Node, readers: Readers) -> Value | None:
    for x, other in either_order(node):
        gain = vector(other)
        if not (gain and gain.axis == -1 and isinstance(x, Value) and x.shape == node.outputs[0].shape):
            continue
        if x.rank > 1 and x.dtype == x.trace.dtype and depends_on_input(x):
            return add_layer(node, "feature_scale", {"weight": gain.stored}, x)
    return None


@on("/")
def unit_length(node: Node, readers: Readers) -> Value | None:
    """`x / norm(x)`, which differs from `l2_norm` only where it is 0 / 0."""
    x, length = node.args
    if len(node.inputs) != 2 or x.shape != node.outputs[0].shape:
        return None
    eps = 1e-12
    if (clamp := made_by(length, "clamp")) and options(clamp)["max"] is None:
        length, eps = clamp.args[0], options(clamp)["min"]
    number, powers = _factors(length, 1)
    if number != 1 or len(powers) != 1 or eps <= 0:
        return None
    ((statistic, power),) = powers.items()
    if (found := _reduction(statistic, "norm" if power == 1 else "sum")) is None:
        return None
    reduction, axis = found
    if power == 1:
        is_length = reduction.args[0] is x and options(reduction)["p"] == 2
    else:
        is_length = power == 0.5 and _factors(reduction.args[0], 1) == (1, {x: 2})
    if not is_length or axis == 0 or not is_private(node, readers, x):
        return None
    return node.outputs[0].trace.add("l2_norm", x, dim=axis, eps=eps)


def _responding(value: Value) -> tuple[Value, float] | None:
    """The image and the epsilon of `n / (mean(n) + eps)`, where n is the norm of each channel."""
    ratio = made_by(value, "/")
    norm, plus = (made_by(ratio.args[0], "norm"), made_by(ratio.args[1], "+")) if ratio else (None, None)
    if not (norm and plus) or len(plus.inputs) != 1 or not (mean := _reduction(plus.inputs[0], "mean")):
        return None
    settings, eps = options(norm), next(filter(is_number, plus.args), 0)
    channels = {(2, 3): 1, (1, 2): 3}.get(settings["dim"])
    if norm.args[0].rank != 4 or settings["p"] != 2 or not settings["keepdim"] or eps <= 0:
        return None
    return (norm.args[0], eps) if (mean[0].args[0], mean[1]) == (norm.outputs[0], channels) else None


@on("+")
def global_response_norm(node: Node, readers: Readers) -> Value | None:
    terms = chained(node.outputs[0], "+", 2)
    for x, scaled, offset in permutations(terms) if len(terms) == 3 and node.outputs[0].rank == 4 else ():
        factors, bias = chained(scaled, "*", 2), vector(offset)
        for image, response, other in permutations(factors) if len(factors) == 3 else ():
            found, gain = _responding(response), vector(other)
            if not (found and gain and bias) or image is not x or found[0] is not x:
                continue
            axis = 1 if response.shape[1] != 1 else 3
            if {gain.axis, bias.axis} == {axis - 4} and is_private(node, readers, x):
                weights = {"weight": gain.stored, "bias": bias.stored}
                first = permuted(x, (0, 3, 1, 2)) if axis == 3 else x
                normed = add_layer(node, "grn", weights, first, eps=found[1])
                return permuted(normed, (0, 2, 3, 1)) if axis == 3 else normed
    return None
