"""A kernel between projections becomes `attention` or `cross_attention`."""

from typing import Any, NamedTuple

from netdsl.importer.idioms.layouts import (
    MOVES,
    Axis,
    Layout,
    Piece,
    View,
    again,
    arranged,
    is_view,
    joined,
)
from netdsl.importer.idioms.matching import given, is_private, on, options, owning_call
from netdsl.importer.idioms.position_biases import with_position_bias
from netdsl.importer.idioms.projections import Rows, projection, stored_parts, whole_projection
from netdsl.importer.rewriting import Readers, made_by
from netdsl.importer.trace import Node, Stored, Value
from netdsl.shapes.dims import Dim

_NORMS = ("rms_norm", "l2_norm")


class _Heads(NamedTuple):
    """Queries, keys or values, as a projection of some tokens."""

    source: Value
    #: Of the tokens in the source, as `[..., T, D]`.
    tokens: Layout
    rows: dict[str, Rows]
    heads: Dim
    norm: Node | None
    rope: Node | None


def _with_heads(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """A kernel of rank 3 has one head."""
    return axes if len(axes) > 3 else (axes[0], (), *axes[1:])


def _heads(name: str, value: Value) -> _Heads | None:
    view = View.of(value, lambda node: is_view(node) or node.op in (*_NORMS, "rope"))
    linear, layout = made_by(view.source, "linear"), view.layout
    if linear is None or layout is None or any(layout.offsets[:-1]):
        return None
    *leading, heads, tokens, features = _with_heads(layout.axes)
    norm = rope = None
    for at, step in enumerate(view.steps):
        if is_view(step):
            continue
        seen = view._replace(steps=view.steps[:at]).layout
        if seen is None or seen.axes[-1] != features or rope or (norm and step.op != "rope"):
            return None
        if step.op == "rope":
            rope = step
            if seen.axes[-2] != tokens or ("position_ids" in step.keywords and [seen.axes[0]] != leading):
                return None
        else:
            norm = step
            if step.op == "l2_norm" and options(step)["dim"] not in (-1, len(seen.axes) - 1):
                return None
    x, last = linear.args[0], view.source.rank - 1
    rows = projection(name, view.source, heads + features, layout.offsets[-1])
    if rows is None or any(piece.axis in (None, last) for axis in (*leading, tokens) for piece in axis):
        return None
    own = Layout((*leading, tokens, joined([Piece(last, x.shape[-1])])), (0,) * x.rank)
    return _Heads(x, own, rows, value.shape[-3] if value.rank > 3 else 1, norm, rope)


def _norm_options(q: Node | None, k: Node | None) -> tuple[dict[str, Any], dict[str, Stored]] | None:
    if not (q and k):
        return None if q or k else ({}, {})
    kinds = [(norm.op, options(norm)["eps"], norm.keywords.get("zero_centered", False)) for norm in (q, k)]
    op, eps, is_zero_centred = kinds[0]
    if kinds[0] != kinds[1] or (op == "rms_norm" and not (q.weights and k.weights)):
        return None
    weights = {
        f"{name}.weight": norm.weights["weight"]
        for name, norm in (("q_norm", q), ("k_norm", k))
        if norm.weights
    }
    if len(set(weights.values())) < len(weights):
        return None
    return {"qk_norm": "zero_centered_rms_norm" if is_zero_centred else op, "eps": eps}, weights


def _rope_options(q: Node | None, k: Node | None) -> dict[str, Any] | None:
    if not (q and k):
        return None if q or k else {}
    keywords = {"rope_theta" if name == "theta" else name: item for name, item in q.keywords.items()}
    return {"rope": True, **keywords} if q.keywords == k.keywords else None


def _bias_options(weights: dict[str, Stored]) -> dict[str, bool] | None:
    q, k, v, out = (f"{name}_proj.bias" in weights for name in "qkvo")
    if not (q or k or v or out):
        return {"bias": False}
    return given(qkv_bias=q, k_bias=None if k == q else k, out_bias=out) if q == v else None


def _merged(node: Node) -> tuple[Node, Layout] | None:
    """The kernel whose heads a `linear` reads side by side, and the layout of its result in the layer's."""
    view = View.through(node.args[0], *MOVES)
    kernel, layout = made_by(view.source, "scaled_dot_product"), view.layout
    if kernel is None or layout is None:
        return None
    rank = view.source.rank
    *_, heads, _, features = _with_heads(Layout.whole(view.source).axes)
    if layout.axes[-1] != heads + features:
        return None
    own_rank = max(rank - 1, 3)
    axes = [
        tuple(piece._replace(axis=own_rank - 2) if piece.axis == rank - 2 else piece for piece in axis)
        for axis in layout.axes[:-1]
    ]
    width = joined([Piece(own_rank - 1, node.outputs[0].shape[-1])])
    return kernel, Layout((*axes, width), (0,) * own_rank)


@on("linear")
def attention_layer(node: Node, readers: Readers) -> Value | None:
    if (merged := _merged(node)) is None:
        return None
    kernel, layout = merged
    q, k, v = (_heads(f"{name}_proj", value) for name, value in zip("qkv", kernel.args, strict=True))
    if not (q and k and v) or k[:2] != v[:2] or v.norm or v.rope:
        return None
    head_dim, width, is_self = kernel.args[0].shape[-1], q.source.shape[-1], q[:2] == k[:2]
    if (kernel.args[2].shape[-1], node.outputs[0].shape[-1]) != (head_dim, width):
        return None
    if not is_self and (q.rope or "causal" in kernel.keywords or "window_size" in kernel.keywords):
        return None
    weights = stored_parts(q.rows, k.rows, v.rows, whole_projection("o_proj", node.outputs[0]))
    norms, rope = _norm_options(q.norm, k.norm), _rope_options(q.rope, k.rope)
    biases = _bias_options(weights or {})
    if weights is None or norms is None or rope is None or biases is None:
        return None
    extras = [item for item in (*kernel.keywords.values(), *rope.values()) if isinstance(item, Value)]
    if not is_private(node, readers, q.source, k.source, *extras):
        return None
    with q.source.trace.at(kernel):
        scoring, table = with_position_bias(kernel) if is_self else (kernel.keywords, {})
    if table and rope:  # The grid would become that of the rotation too.
        scoring, table = kernel.keywords, {}
    weights |= norms[1] | table
    with q.source.trace.at(node, owning_call(node, weights)):
        inputs = [arranged(each.source, each.tokens) for each in ((q,) if is_self else (q, k))]
        if None in inputs:
            return None
        sizes = given(
            kv_heads=None if k.heads == q.heads else k.heads,
            head_dim=None if q.heads * head_dim == width else head_dim,
        )
        keywords = sizes | scoring | norms[0] | rope | biases
        if reshape := made_by(keywords.get("mask"), "reshape"):
            # In the layer's own module it cancels against the reshape that the layer's mask needs.
            keywords["mask"] = again(reshape, {})
        op = "attention" if is_self else "cross_attention"
        return arranged(q.source.trace.add_layer(op, weights, *inputs, q.heads, **keywords), layout)
