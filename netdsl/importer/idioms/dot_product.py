"""`softmax(q @ k.T) @ v` by hand becomes `scaled_dot_product`, which takes over the steps around it."""

from dataclasses import dataclass, replace
from itertools import permutations
from math import inf, isclose
from typing import Any

import torch

from netdsl.importer.idioms.elements import einsum_axes
from netdsl.importer.idioms.layouts import MOVES, View, again, arranged, is_view, matching_runs, swapped
from netdsl.importer.idioms.masks import LOW, total, with_heads, without_heads
from netdsl.importer.idioms.matching import cast_like, given, is_private, on
from netdsl.importer.lifting.layout import expanded, permuted, reshaped, with_rank
from netdsl.importer.rewriting import Readers, either_order, is_number, made_by, unscaled
from netdsl.importer.trace import Node, Value
from netdsl.shapes.dims import Shape, evaluate, product

#: Added to a score, it leaves nothing of that, even in float64. So it does what a fill does.
_ABSORBING = -1e30


@dataclass(frozen=True)
class _Scores:
    """What lies between a product and the softmax. Each bias and condition has the shape that it met."""

    scale: float = 1.0
    cap: float | None = None
    biases: tuple[tuple[Value, float, Shape], ...] = ()
    #: A condition, whether it keeps or hides, and whether the fill is -inf. The last one applied is first.
    fills: tuple[tuple[Value, bool, bool, Shape], ...] = ()
    shape: Shape = ()
    product: Node | None = None


def _is_regrouping(node: Node) -> bool:
    return node.op == "reshape" and node.args[0].shape[-2:] == node.outputs[0].shape[-2:]


def _scores(value: Value, later: _Scores, depth: int = 12) -> _Scores | None:
    source, factor = unscaled(value)
    node, shape = source.node, source.shape
    if node is None or factor <= 0 or not depth or source.rank < 3:
        return None
    found = replace(later, scale=later.scale * factor, shape=max(later.shape, shape, key=len))
    if node.op in ("@", "einsum"):
        return replace(found, product=node)
    ways = _earlier_scores(node, found) if found.cap is None else []
    if _is_regrouping(node):
        ways = [(node.args[0], found)]
    for x, each in ways:
        is_as_large = isinstance(x, Value) and product(x.shape) == product(shape)
        if is_as_large and (whole := _scores(x, each, depth - 1)):
            return whole
    return None


def _earlier_scores(node: Node, later: _Scores) -> list[tuple[Any, _Scores]]:
    """The operands that may be the scores, each with what then follows it."""
    shape = node.outputs[0].shape

    def biased(bias: Value, sign: int) -> _Scores:
        return replace(later, biases=(*later.biases, (bias, sign * later.scale, shape)))

    def filled(x: Any, cond: Value, keeps: bool, fill: Any) -> list[tuple[Any, _Scores]]:
        level = float(fill) * later.scale if isinstance(fill, str) or is_number(fill) else 0
        fills = (*later.fills, (cond, keeps, level == -inf, shape))
        return [(x, replace(later, fills=fills))] if level <= LOW and cond.dtype == "bool" else []

    match node.op, node.args:
        case "tanh", [x]:
            return [(x, replace(later, cap=later.scale))]
        case "+", [Value(), Value()]:
            return [(x, biased(bias, 1)) for x, bias in either_order(node)]
        case "-", [Value() as x, Value() as other]:
            return [(x, later if _is_row_maximum(other, x) else biased(other, -1))]
        case "masked_fill", [x, cond, fill]:
            return filled(x, cond, False, fill)
        case "where", [cond, first, second]:
            return filled(first, cond, True, second) + filled(second, cond, False, first)
    return []


def _is_row_maximum(value: Value, scores: Value) -> bool:
    """It is taken away only to keep the exponentials small."""
    maximum = made_by(View.through(value, "detach").source, "amax")
    if maximum is None or View.through(maximum.args[0], "detach").source is not scores:
        return False
    return bool(maximum.keywords["dim"] == (scores.rank - 1,) and maximum.keywords["keepdim"])


def _as_matrices(node: Node, left_letters: str | None = None) -> tuple[Value, Value, list[int]] | None:
    """The operands of `@` for a product, and the order that its result's axes then need.

    The axes of an einsum follow those of its result, or those of the operand with the given letters.
    """
    if len(node.inputs) != 2:
        return None
    if node.op == "@":
        return node.args[0], node.args[1], list(range(node.outputs[0].rank))
    *terms, result = einsum_axes(node)
    summed = set(terms[0] + terms[1]) - set(result)
    if len(summed) != 1 or len(result) < 3 or any(len(term) != len(result) for term in terms):
        return None
    (inner,) = summed
    leading, row = (left_letters or result)[:-2], (left_letters or result)[-2]
    for (left, left_term), (right, right_term) in permutations(zip(node.inputs, terms, strict=True)):
        columns = "".join(set(result) - set(left_term))
        wanted = leading + row + inner, leading + inner + columns
        fits = [sorted(left_term), sorted(right_term)] == [sorted(term) for term in wanted]
        if fits and left_letters in (None, wanted[0]) and len(set(left_term)) == len(left_term):
            left = permuted(left, [left_term.index(letter) for letter in wanted[0]])
            right = permuted(right, [right_term.index(letter) for letter in wanted[1]])
            return left, right, [(leading + row + columns).index(letter) for letter in result]
    return None


def regrouped(value: Value, before: Shape, after: Shape) -> Value:
    """For a tensor that broadcasts against one shape, the like for a reshape of that."""
    own = with_rank(value, len(before)).shape
    wide, result = list(own), list(after)
    for old, new in matching_runs(before, after):
        if product(own[old]) == 1:
            result[new] = [1] * len(after[new])
        else:
            wide[old] = before[old]
    return value if before == after else reshaped(expanded(value, wide), result)


def _bias_terms(scores: _Scores, like: Value) -> list[Value] | None:
    terms = []
    for bias, factor, shape in scores.biases[::-1]:
        bias = bias if isclose(factor, 1) else bias.then("*", factor)
        terms.append(cast_like(regrouped(bias, shape, scores.shape), like))
    are_infinite = [is_infinite for _, _, is_infinite, _ in scores.fills]
    # A finite fill would undo some of an infinite one.
    if are_infinite != sorted(are_infinite, reverse=True):
        return None
    lowest = max(_ABSORBING, torch.finfo(getattr(torch, like.dtype)).min)
    for kind, fill in ((False, lowest), (True, "-inf")):
        kept = [
            regrouped(cond if keeps else cond.then("~"), shape, scores.shape)
            for cond, keeps, is_infinite, shape in scores.fills
            if is_infinite == kind
        ]
        if keep := total("&", kept, len(scores.shape)):
            terms.append(cast_like(keep.then("where", 0.0, fill), like))
    return terms


def _scale(scale: float, q: Value) -> dict[str, float]:
    """The keyword, unless it has its default."""
    width = q.shape[-1]
    is_default = isinstance(width, int) and isclose(scale, width**-0.5, rel_tol=1e-6)
    return {} if is_default else {"scale": float(f"{scale:.12g}")}


@on("@", "einsum")
def attention_by_hand(node: Node, readers: Readers) -> Value | None:
    for at, weights in enumerate(node.inputs):
        if is_transposed := node.op == "@" and at == 1:  # `v @ weights.T` has the features first.
            turn = made_by(weights, "permute")
            *others, rows, columns = range(max(weights.rank, 2))
            if turn is None or turn.args[1:] != [*others, columns, rows]:
                continue
            weights = turn.args[0]
        view = View.of(
            weights, lambda step: _is_regrouping(step) or (step.op == "dropout" and not step.keywords)
        )
        rates = [step.args[1] for step in view.steps if step.op == "dropout"]
        softmax = made_by(view.source, "softmax")
        if softmax is None or softmax.keywords["dim"] != view.source.rank - 1 or len(rates) > 1 or 1 in rates:
            continue
        scores = _scores(softmax.args[0], _Scores())
        scoring = _as_matrices(scores.product) if scores and scores.product else None
        mixing = _as_matrices(node, einsum_axes(node)[at] if node.op == "einsum" else None)
        if not (scores and scores.product and scoring and mixing):
            continue
        (q, keys, _), (_, v, order) = scoring, mixing
        if is_transposed:
            v, order = swapped(node.args[0], -2, -1), [*order[:-2], order[-1], order[-2]]
        operands = [*scores.product.inputs, node.inputs[1 - at]]
        extras = [each[0] for each in scores.biases] + [each[0] for each in scores.fills]
        # Broadcasting is left to the code, except that one head of keys and values may serve all.
        leading = scores.product.outputs[0].shape[:-2]
        is_shared = q.rank > 3 and keys.shape[:-2] == v.shape[:-2] == (*leading[:-1], 1)
        is_shared &= leading == scores.shape[:-2] == weights.shape[:-2]
        if not (q.shape[:-2] == leading and isinstance(q.shape[-1], int) and q.dtype == v.dtype):
            continue
        if not is_shared and (keys.shape[:-2], v.shape[:-2]) != (leading, weights.shape[:-2]):
            continue
        if not is_private(node, readers, *operands, *extras) or (terms := _bias_terms(scores, q)) is None:
            continue
        k = swapped(keys, -2, -1)
        if not is_shared:
            q, k, v = (reshaped(x, scores.shape[:-2] + x.shape[-2:]) for x in (q, k, v))
        bias = total("+", terms, q.rank)
        keywords = given(
            score_bias=with_heads(bias) if bias and q.rank == 3 else bias,
            dropout=rates[0] if rates else None,
            logit_softcap=scores.cap,
        )
        if bias and bias.shape[-1] != k.shape[-2]:
            continue
        mixed = q.then("scaled_dot_product", k, v, **keywords, **_scale(scores.scale, q))
        return permuted(reshaped(mixed, weights.shape[:-1] + v.shape[-1:]), order)
    return None


def _unscaled_view(value: Value) -> tuple[Value, float]:
    view = View.of(value, lambda node: is_view(node) or node.op == "rope")
    source, factor = unscaled(view.source)
    if factor == 1 or factor < 0 or source.dtype != value.dtype:
        return value, 1.0
    return view.of_another(source), factor


@on("scaled_dot_product")
def scale_in_kernel(node: Node, readers: Readers) -> Value | None:
    q, k, v = node.args
    (q, q_factor), (k, k_factor) = _unscaled_view(q), _unscaled_view(k)
    if q_factor == k_factor == 1:
        return None
    keywords = dict(node.keywords)
    scale = keywords.pop("scale", evaluate(q.shape[-1], {}) ** -0.5) * q_factor * k_factor
    return q.then(node.op, k, v, **keywords, **_scale(scale, q))


@on("scaled_dot_product")
def without_only_head(node: Node, readers: Readers) -> Value | None:
    q = node.args[0]
    if q.rank != 4 or q.shape[1] != 1 or not all(made_by(x, "reshape") for x in node.args):
        return None
    return with_heads(q.trace.add(node.op, *map(without_heads, node.args), **node.keywords))


@on("scaled_dot_product")
def heads_out_of_batch(node: Node, readers: Readers) -> Value | None:
    """Code for `bmm` folds the heads into the batch."""
    q = node.args[0]
    view = View.of(q)
    if q.rank != 3 or (layout := view.layout) is None or len(layout.axes[0]) < 2:
        return None
    *rows, heads = layout.axes[0]
    if heads.axis != view.source.rank - 1 or not isinstance(heads.size, int):
        return None
    leading = (product(piece.size for piece in rows), heads.size)
    scores = (q.shape[1], node.args[1].shape[1])
    keywords, before, after = dict(node.keywords), (q.shape[0], 1, *scores), leading + scores
    if bias := keywords.get("score_bias"):
        keywords["score_bias"] = regrouped(bias, before, after)
    if mask := keywords.pop("mask", None):
        # Whether it differs from head to head is for `plain_masks` to find out.
        hiding = cast_like(regrouped(with_heads(mask), before, after).then("where", 0.0, "-inf"), q)
        keywords["score_bias"] = keywords["score_bias"].then("+", hiding) if bias else hiding
    parted = [reshaped(x, leading + x.shape[1:]) for x in node.args]
    return reshaped(q.trace.add(node.op, *parted, **keywords), node.outputs[0].shape)


def _unrepeated(value: Value) -> Value | None:
    view = View.through(value, *MOVES, "expand")
    layout = view.layout
    if layout is None or not layout.axes[-3] or layout.axes[-3][-1].axis is not None:
        return None
    axes = list(layout.axes)
    axes[-3] = axes[-3][:-1]
    return arranged(view.source, layout._replace(axes=tuple(axes)))


@on("scaled_dot_product")
def shared_heads(node: Node, readers: Readers) -> Value | None:
    """The kernel shares each head of keys and values among the queries, so they need no copies."""
    q, k, v = node.args
    keys, values = (_unrepeated(k), _unrepeated(v)) if q.rank > 3 else (None, None)
    if keys and values and keys.shape[-3] == values.shape[-3] and keys.dtype == values.dtype == q.dtype:
        return again(node, {k: keys, v: values})
    return None
