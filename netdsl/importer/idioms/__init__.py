"""Finds our operators in a trace, by what it computes."""

from collections import defaultdict
from collections.abc import Collection

from netdsl.importer.idioms import (
    attention,
    dot_product,
    experts,
    feed_forward,
    images,
    masks,
    moves,
    norms,
    pointwise,
    position_biases,
    projections,
    rotary,
    tokens,
)
from netdsl.importer.idioms.tidying import tidy
from netdsl.importer.rewriting import Readers, Rewrite, rewrite
from netdsl.importer.trace import Node, Stored, Trace, Value, upstream

#: One pass each, from small parts to the layers that are made of them.
_PASSES: tuple[tuple[Rewrite, ...], ...] = (
    (pointwise.activation_by_hand, norms.norm_by_hand, norms.unit_length, norms.global_response_norm),
    (projections.linear_by_hand, images.same_padding, dot_product.without_only_head),
    (norms.gain_of_norm, rotary.rope_by_hand, dot_product.attention_by_hand, images.squeeze_excite),
    (projections.bias_by_hand, rotary.partial_rope, dot_product.scale_in_kernel, images.global_avg_pool),
    (
        tokens.patch_embed,
        tokens.cls_token,
        tokens.pos_embed,
        tokens.sinusoidal_positions,
        tokens.sinusoidal_embed,
    ),
    (dot_product.heads_out_of_batch, norms.feature_scale, experts.mixture_of_experts),
    (dot_product.shared_heads, position_biases.relative_bias),
    (masks.plain_masks,),
    (attention.attention_layer, feed_forward.gated_block, feed_forward.feed_forward),
)


def recognise(trace: Trace) -> None:
    """A weight with several uses must stay one tensor. If it does not, this starts again without it."""
    tidy(trace)
    calls = {node: (node.args, node.keywords) for node in trace.nodes()}
    outputs, kept = trace.outputs, set[str]()
    while True:
        for rules in _PASSES:
            if rewrite(trace, *(_guarded(rule, kept) for rule in rules)):
                tidy(trace)
        if not (untied := _untied_weights(trace, calls) - kept):
            rewrite(trace, moves.as_chunks(), moves.stack, moves.reduced_stack, moves.without_kept_axes)
            return
        kept |= untied
        trace.outputs = outputs
        for node, call in calls.items():
            node.args, node.keywords = call


def _guarded(rule: Rewrite, kept: set[str]) -> Rewrite:
    """The rule, except where it takes a weight that is to be kept."""

    def attempt(node: Node, readers: Readers) -> Value | None:
        found = rule(node, readers)
        if found and kept:
            added = upstream(found, known=dict.fromkeys(upstream(*node.inputs)))
            if any(stored.key in kept for each in added for stored in each.weights.values()):
                return None
        return found

    return attempt


def _untied_weights(trace: Trace, captured: Collection[Node]) -> set[str]:
    """Those that a new layer holds in another way than some other node does."""
    users: defaultdict[str, list[Node]] = defaultdict(list)
    for node in trace.nodes():
        for key in {stored.key for stored in node.weights.values()}:
            users[key].append(node)
    return {
        key
        for key, nodes in users.items()
        if any(node not in captured for node in nodes)
        and any((node.op, node.weights) != (nodes[0].op, nodes[0].weights) for node in nodes)
        and not all(_can_be_tied(node, key) for node in nodes)
    }


def _can_be_tied(node: Node, key: str) -> bool:
    return all(
        stored == Stored(key) and "." not in name
        for name, stored in node.weights.items()
        if stored.key == key
    )
