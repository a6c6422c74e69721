"""The two kinds of feed-forward block."""

from typing import Any

from netdsl.importer.idioms.matching import add_layer, is_private, on, options
from netdsl.importer.idioms.pointwise import activation_name
from netdsl.importer.idioms.projections import sliced_projection, stored_parts, whole_projection
from netdsl.importer.rewriting import Readers, either_order, made_by, uncast
from netdsl.importer.trace import Node, Stored, Value

_ACTIVATIONS = ("gelu", "relu", "silu", "quick_gelu")
GATED: dict[str, tuple[str, dict[str, Any]]] = {
    "silu": ("swiglu", {}),
    "relu": ("reglu", {}),
    "gelu": ("geglu", {}),
    "gelu_tanh": ("geglu", {"approximate": "tanh"}),
}


def _block_weights(node: Node, readers: Readers, **branches: Value) -> tuple[Value, dict[str, Stored]] | None:
    """The input and the weights, if the branches are projections of one tensor of the result's shape."""
    found = [each for name, branch in branches.items() if (each := sliced_projection(name, branch))]
    if len(found) < len(branches) or len({x for x, _ in found}) > 1:
        return None
    x, result = found[0][0], node.outputs[0]
    weights = stored_parts(*(rows for _, rows in found), whole_projection("down", result))
    if weights is None or x.shape != result.shape or not is_private(node, readers, x):
        return None
    biases = sum(name.endswith("bias") for name in weights)
    return (x, weights) if biases in (0, len(branches) + 1) else None


@on("linear")
def feed_forward(node: Node, readers: Readers) -> Value | None:
    hidden = node.args[0]
    dropout = made_by(hidden, "dropout")
    activation = made_by(dropout.args[0] if dropout else hidden, *_ACTIVATIONS)
    if activation is None or (found := _block_weights(node, readers, up=activation.args[0])) is None:
        return None
    x, weights = found
    rate = options(dropout)["p"] if dropout else 0.0
    # In a stack of layers that happen to have one width, no pair is a block.
    is_in_stack = any(reader and reader.op in _ACTIVATIONS for reader in readers[node.outputs[0]])
    if is_in_stack or x.op in _ACTIVATIONS or (dropout and (dropout.keywords or rate == 1)):
        return None
    keywords = {"activation": activation_name(activation), "dropout": rate, "bias": "up.bias" in weights}
    return add_layer(node, "feed_forward", weights, x, hidden.shape[-1], **keywords)


@on("linear")
def gated_block(node: Node, readers: Readers) -> Value | None:
    hidden = uncast(node.args[0])
    for gate, up in either_order(product) if (product := made_by(hidden, "*")) else ():
        activation = made_by(gate, *_ACTIVATIONS)
        if activation is None or activation_name(activation) not in GATED or not isinstance(up, Value):
            continue
        if gate.shape == up.shape and (
            found := _block_weights(node, readers, gate=activation.args[0], up=up)
        ):
            x, weights = found
            op, keywords = GATED[activation_name(activation)]
            return add_layer(node, op, weights, x, hidden.shape[-1], bias="up.bias" in weights, **keywords)
    return None
