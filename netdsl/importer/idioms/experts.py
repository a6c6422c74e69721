"""A mixture of gated experts, in which each of a token's choices picks its weights from a stack."""

from typing import Any, NamedTuple

from netdsl.importer.idioms.feed_forward import GATED
from netdsl.importer.idioms.layouts import Layout, Piece, View, is_view, joined, unreshaped
from netdsl.importer.idioms.matching import add_layer, cast_like, is_private, on
from netdsl.importer.idioms.pointwise import activation_name
from netdsl.importer.rewriting import Readers, either_order, made_by, uncast, unscaled
from netdsl.importer.trace import Node, Stored, Value


class _Routing(NamedTuple):
    router: Node
    #: `[tokens, top_k]`: the numbers of the chosen experts.
    chosen: Value
    keywords: dict[str, Any]


def _over_choices(value: Value, op: str) -> Node | None:
    node = made_by(uncast(value), op)
    return node if node and value.rank == 2 and node.keywords["dim"] in (1, (1,)) else None


def _routing(weights: Value) -> _Routing | None:
    weights, factor = unscaled(weights)
    is_normalised, scoring = False, None
    if (ratio := made_by(weights, "/")) and len(ratio.inputs) == 2:
        total = _over_choices(ratio.args[1], "sum")
        if not (total and total.keywords["keepdim"] and total.args[0] is ratio.args[0]):
            return None
        weights, is_normalised = ratio.args[0], True
    elif softmax := _over_choices(weights, "softmax"):
        weights, is_normalised, scoring = uncast(softmax.args[0]), True, "softmax"
    top = _over_choices(weights, "topk")
    if top is None or not top.keywords.get("largest", True) or factor <= 0:
        return None
    logits, count = uncast(top.args[0]), top.args[1]
    if scoring is None:
        if (scores := _over_choices(logits, "softmax") or made_by(logits, "sigmoid")) is None:
            return None
        logits, scoring = uncast(scores.args[0]), scores.op
    router = made_by(logits, "linear")
    # One renormalised score is 1, and ours then gives the router a gradient where the original has none.
    if router is None or list(router.weights) != ["weight"] or (is_normalised and count == 1):
        return None
    keywords = {"scoring": scoring, "routed_scaling_factor": factor, "norm_topk_prob": is_normalised}
    return _Routing(router, top.outputs[1], keywords)


def _by_expert(value: Value, chosen: Value) -> tuple[Value, Value] | None:
    """The stack and the `[choices, D, 1]` operand of a product with each choice's own matrix."""
    product = made_by(value, "@")
    picked = made_by(product.args[0], "[]") if product else None
    if not (product and picked) or picked.args[0].op != "weight" or picked.args[0].rank != 3:
        return None
    stack, (ids, *rest) = picked.args
    is_by_choice = isinstance(ids, Value) and ids.rank == 1 and unreshaped(ids) is chosen
    if not is_by_choice or rest != [slice(None)] * 2:
        return None
    return (stack, product.args[1]) if product.args[1].shape == (ids.shape[0], stack.shape[2], 1) else None


def _half(value: Value) -> tuple[Value, int] | None:
    """The `[choices, 2 * hidden, 1]` tensor of whose features this is a half, and which half."""
    view, hidden = View.of(value), value.shape[-1]
    layout = view.layout
    if layout is None or value.rank != 2 or view.source.shape != (value.shape[0], 2 * hidden, 1):
        return None
    if layout.axes != Layout.whole(value).axes or layout.offsets[1] not in (0, hidden):
        return None
    return view.source, int(layout.offsets[1] != 0)


def _is_each_token_in_turn(copies: Value, tokens: Value, count: int) -> bool:
    view = View.of(copies, lambda step: is_view(step) and step.outputs[0] is not tokens)
    rows, features = Layout.whole(tokens).axes
    wanted = Layout((joined([*rows, Piece(None, count)]), features, ()), (0, 0))
    return view.source is tokens and view.layout == wanted


@on("sum")
def mixture_of_experts(node: Node, readers: Readers) -> Value | None:
    weighted = made_by(uncast(node.args[0]), "*")
    is_over_choices = node.args[0].rank == 3 and node.keywords == {"dim": (1,), "keepdim": False}
    if weighted is None or len(weighted.inputs) != 2 or not is_over_choices:
        return None
    for results, weights in either_order(weighted):
        routing = _routing(unreshaped(weights))
        if routing is None or weights.shape != (*routing.chosen.shape, 1):
            continue
        down = _by_expert(unreshaped(results), routing.chosen)
        gated = made_by(unreshaped(down[1]), "*") if down else None
        for gate, up in either_order(gated) if gated and len(gated.inputs) == 2 else ():
            if down and gate.node and (kind := GATED.get(activation_name(gate.node))) and not kind[1]:
                return _mixture(node, readers, routing, kind[0], gate.node.args[0], up, down[0])
    return None


def _mixture(
    node: Node, readers: Readers, routing: _Routing, kind: str, gate: Value, up: Value, down: Value
) -> Value | None:
    halves = _half(gate), _half(up)
    if not (halves[0] and halves[1]) or halves[0][0] is not halves[1][0] or halves[0][1] == halves[1][1]:
        return None
    tokens, result, count = routing.router.args[0], node.outputs[0], routing.chosen.shape[1]
    fused = _by_expert(halves[0][0], routing.chosen)
    if not (fused and fused[0].node and down.node and isinstance(count, int)) or tokens.shape != result.shape:
        return None
    experts = routing.router.outputs[0].shape[1]
    if not isinstance(experts, int) or {down.shape[0], fused[0].shape[0]} != {experts}:
        return None
    if not _is_each_token_in_turn(fused[1], tokens, count) or not is_private(node, readers, tokens):
        return None
    weights: dict[str, Stored] = {"router.weight": routing.router.weights["weight"]}
    for row in range(experts):
        for name, part in (("gate", halves[0][1]), ("up", halves[1][1])):
            weights[f"experts.{row}.{name}.weight"] = (
                fused[0].node.weights[""]._replace(row=row, part=part, parts=2)
            )
        weights[f"experts.{row}.down.weight"] = down.node.weights[""]._replace(row=row)
    keywords = {"expert_kind": kind, "bias": False, **routing.keywords}
    return cast_like(
        add_layer(node, "moe", weights, tokens, experts, gate.shape[-1], count, **keywords), result
    )
