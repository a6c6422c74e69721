"""Rules for recurrent networks and their cells."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from netdsl.importer.lifting.dropout import rate_in_training
from netdsl.importer.lifting.elementwise import binary
from netdsl.importer.lifting.indexing import chunk, select
from netdsl.importer.lifting.layers import linear
from netdsl.importer.lifting.layout import movedim, stack, transpose
from netdsl.importer.lifting.table import RULES, lifts, owned, require_equal
from netdsl.importer.trace import Trace, Untranslatable, Value


def _is_zeros(x: Value) -> bool:
    return x.node is not None and x.op == "full" and x.node.keywords["value"] == 0


def _network(
    name: str,
    options: dict[str, Any],
    t: Trace,
    x: Value,
    start: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if not isinstance(has_biases, bool):
        raise Untranslatable("it runs on a packed sequence")
    keys = [
        f"{kind}_{side}_l{layer}{direction}"
        for layer in range(layers)
        for direction in ("", "_reverse")[: 1 + bidirectional]
        for kind in ("weight", "bias")[: 1 + has_biases]
        for side in ("ih", "hh")
    ]
    if len(keys) != len(parameters) or not (weights := owned(**dict(zip(keys, parameters, strict=True)))):
        raise Untranslatable(f"`{name}` has no projections, and no computed weights")
    x = x if batch_first else transpose(t, x, 0, 1)
    require_equal(t, x.shape[2], parameters[0].shape[1])
    options = options | {"layers": layers, "bidirectional": bidirectional, "bias": has_biases}
    if layers > 1:
        options["dropout"] = rate_in_training(t, dropout, train)
    parts = [start] if isinstance(start, Value) else list(start)
    for part in parts:
        require_equal(t, part.shape[1], x.shape[0])
    if not all(map(_is_zeros, parts)):
        options["state"] = movedim(t, stack(t, parts) if len(parts) > 1 else parts[0], -2, 0)
    node = t.add_node(name, x, parameters[1].shape[1], **options, return_state=True)
    node.own(weights)
    out, state = node.outputs
    ends = [select(t, state, 1, at) for at in range(2)] if len(parts) > 1 else [state]
    return [out if batch_first else transpose(t, out, 0, 1), *(transpose(t, end, 0, 1) for end in ends)]


RULES["lstm"], RULES["gru"] = partial(_network, "lstm", {}), partial(_network, "gru", {})
for _name in ("tanh", "relu"):
    RULES[f"rnn_{_name}"] = partial(_network, "rnn", {"nonlinearity": _name})


def _projections(t: Trace, x: Value, hidden: Value, weights: Sequence[Any]) -> tuple[Value, Value]:
    """`weights` has both matrices, and then both biases if there are any."""
    return linear(t, x, *weights[0::2]), linear(t, hidden, *weights[1::2])


@lifts("lstm_cell")
def lstm_cell(t: Trace, x: Value, state: Sequence[Value], *weights: Any) -> list[Value]:
    admit, forget, new, emit = chunk(t, binary(t, "+", *_projections(t, x, state[0], weights)), 4, -1)
    cell = (
        forget.then("sigmoid")
        .then("*", state[1])
        .then("+", admit.then("sigmoid").then("*", new.then("tanh")))
    )
    return [emit.then("sigmoid").then("*", cell.then("tanh")), cell]


@lifts("gru_cell")
def gru_cell(t: Trace, x: Value, hidden: Value, *weights: Any) -> Value:
    of_input, of_state = (chunk(t, each, 3, -1) for each in _projections(t, x, hidden, weights))
    reset, update = (of_input[at].then("+", of_state[at]).then("sigmoid") for at in range(2))
    new = of_input[2].then("+", reset.then("*", of_state[2])).then("tanh")
    return new.then("+", update.then("*", hidden.then("-", new)))


def _plain_cell(activation: str, t: Trace, x: Value, hidden: Value, *weights: Any) -> Value:
    return binary(t, "+", *_projections(t, x, hidden, weights)).then(activation)


for _name in ("tanh", "relu"):
    RULES[f"rnn_{_name}_cell"] = partial(_plain_cell, _name)
