"""Recurrent layers. They are torch's own, so they run on its fused kernels and load its checkpoints."""

from typing import TypeVar

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, Choice, Flag, Float, Int, Size
from netdsl.operators.declaration import Memory, Weights
from netdsl.operators.lowering import Lowering, Port, call, new, subscript, unless
from netdsl.operators.meanings import Meaning
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import CACHE, called_with, uncalled
from netdsl.shapes.dims import Dim, Shape, evaluate, product, show_shape

from ._base import BuiltIn, TokenArgs


class RecurrentArgs(TokenArgs):
    hidden = Size.field(INFERRED, "Width of the state in each direction.", alias="hidden_size")
    _ = KEYWORD_ONLY
    layers = Int.field(1, "Number of stacked layers.", high=1024, alias="num_layers", sample=(2,))
    bidirectional = Flag.field(False, "Also run backwards, and join both results on the last axis.")
    dropout = Float.field(
        0.0,
        "Dropout between the stacked layers.",
        low=0,
        high=1,
        needs=("layers > 1", lambda a: a.layers > 1),
    )
    bias = Flag.field(True, "Give the input and state projections a bias each.")
    return_state = Flag.field(False, "Also give the state after the last token.")
    state: Port | None
    mask: Port | None
    D_out: Dim
    #: The shape of a state.
    final_state: Shape


RecurrentRecord = TypeVar("RecurrentRecord", bound=RecurrentArgs)


class Recurrent(BuiltIn[RecurrentRecord]):
    ports = "x[B, T, D], state?[*], mask?[B, T]:bool -> out[B, T, D_out]"
    features = -1
    gates: int
    module: str
    #: The axes of a state between the batch and the layers.
    state_parts: Shape = ()

    def pattern(self, a: RecurrentRecord) -> str:
        return f"{self.ports}, final_state[*]" if a.return_state else self.ports

    def solve(self, a: RecurrentRecord, rules: Rules) -> None:
        directions = 2 if a.bidirectional else 1
        a.D_out = a.hidden * directions
        a.final_state = (a.B, *self.state_parts, a.layers * directions, a.hidden)
        if a.state is not None:
            self.match_state(a, a.state, rules)

    def match_state(self, a: RecurrentRecord, state: Port, rules: Rules) -> None:
        axes = ["the batch", *("`h` and `c`" for _ in self.state_parts), "layers * directions", "`hidden`"]
        if state.rank != len(axes):
            rules.offer_rank(state, len(axes))
            message = f"`state` must be {show_shape(a.final_state)}, not {show_shape(state.shape)}"
            rules.refuse(
                message, advice=f"its axes are for {', '.join(axes)}, as `return_state=True` gives it"
            )
        for axis, (found, wanted) in enumerate(zip(state.shape, a.final_state, strict=True)):
            rules.equal(
                found, wanted, f"axis {axis} of `state` is {{0}}, but must be {{1}}, for {axes[axis]}"
            )

    def weights(self, a: RecurrentRecord) -> Weights:
        rows = self.gates * a.hidden
        weights: Weights = {}
        for layer in range(a.layers):
            for suffix in (f"l{layer}", f"l{layer}_reverse")[: 2 if a.bidirectional else 1]:
                weights[f"weight_ih_{suffix}"] = (rows, a.D_out if layer else a.D)
                weights[f"weight_hh_{suffix}"] = (rows, a.hidden)
                if a.bias:
                    weights[f"bias_ih_{suffix}"] = weights[f"bias_hh_{suffix}"] = (rows,)
        return weights

    def meaning(self, a: RecurrentRecord) -> Meaning:
        return Meaning("both directions" if a.bidirectional else "scores")

    def macs(self, a: RecurrentRecord) -> Dim:
        matrices = [shape for shape in self.weights(a).values() if len(shape) == 2]
        return product((a.B, a.T, sum(map(product, matrices))))

    def options(self, a: RecurrentRecord) -> dict[str, object]:
        return {
            "num_layers": unless(a.layers, 1),
            "bias": unless(a.bias, True),
            "batch_first": True,
            "dropout": unless(a.dropout, 0.0),
            "bidirectional": unless(a.bidirectional, False),
        }

    def network(self, a: RecurrentRecord) -> Lowering:
        return new(self.module, a.D, a.hidden, **self.options(a))

    def memory(self, a: RecurrentRecord) -> Memory:
        tokens, directions = a.B * a.T, 2 if a.bidirectional else 1
        between = a.D + (a.D_out if a.layers > 1 else 0) + (a.D_out if a.bidirectional else 0)
        inputs = [a.D, *[a.D_out] * (a.layers - 1)]
        saved = sum(inputs) + directions * sum(self.saved_per_step(a, width) for width in inputs)
        masks = 2 * (a.layers - 1) * a.D_out if a.dropout else 0
        # What moving the tokens of a masked row takes, as measured.
        moved = a.hidden if a.mask else 0
        scratch = between + self.gate_scratch(a) + moved
        return Memory("nothing", saved=tokens * (saved + masks + moved), scratch=tokens * scratch)

    def saved_per_step(self, a: RecurrentRecord, width: Dim) -> Dim:
        return product((3 * self.gates - 2, a.hidden))

    def gate_scratch(self, a: RecurrentRecord) -> Dim:
        """The inputs' share of every gate is computed at once, and the steps' results are stacked."""
        return product((self.gates + 1, a.hidden))

    def state_shapes(self, a: RecurrentRecord) -> dict[str, Shape]:
        return {} if a.bidirectional else {"hidden": (a.layers, a.B, a.hidden)}

    def torch(self, a: RecurrentRecord) -> Lowering:
        network = self.network(a)
        if a.mask is not None:
            state = [a.state] if a.state else []
            if not (a.return_state or a.bidirectional):
                return call("impl/recurrent.py:run_masked", uncalled(network), a.x, a.mask, *state)
            both = call("impl/recurrent.py:run_packed", uncalled(network), a.x, a.mask, *state)
            return both if a.return_state else subscript(both, 0)
        if a.state is not None:
            network = called_with(network, a.x, call("impl/recurrent.py:torch_state", a.state))
        return call("impl/recurrent.py:with_state", network) if a.return_state else subscript(network, 0)

    def causal(self, a: RecurrentRecord, time: Dim) -> bool | Advice:
        return Advice("remove `bidirectional=True`", {"bidirectional": None}) if a.bidirectional else True

    def cached(self, a: RecurrentRecord, time: Dim) -> Lowering:
        network = uncalled(self.network(a))
        if a.mask is None and a.state is None:
            return call("impl/cached_recurrence.py:recur", network, a.x, CACHE)
        return call("impl/recurrent.py:resume", network, a.x, CACHE, mask=a.mask, state=a.state)


class LSTM(Recurrent[RecurrentArgs]):
    """A long short-term memory network.

    It gives the top layer's `h` at every position, of width `hidden`, or `2 * hidden` if it is
    bidirectional. `pool_tokens("last")` keeps only the final position.

    It starts from `state`, or from zeros, and `y, state = lstm(..., return_state=True)` also gives the state
    at the end. A state is one tensor `[B, 2, layers * directions, hidden]`: `state[:, 0]` is `h` and
    `state[:, 1]` is `c`, with the layers and directions in torch's order.

    `mask` is a bool `[B, T]` in which True marks a token. Other positions, at either end or in between, are
    skipped and give zeros, so each row has the results and the state that it would have alone.

    Parameters: `4 * hidden * (inputs + hidden + 2)` for each layer and direction, where `inputs` is `D` in
    the first layer and the output's width in the others.
    """

    identity = "lstm@1"
    gates = 4
    module = "nn.LSTM"
    state_parts = (2,)
    examples = (
        "input: [B, T, 7]\nlstm(5)",
        "input: [B, T, 7]\noutput: [B, T, 22]\nlstm(layers=2, bidirectional=True, dropout=0.1)",
        "input a: [B, S, 5]\ninput keep: bool[B, S]\ninput b: [B, T, 3]\n"
        "_, state = lstm(a, 7, mask=keep, return_state=True)\nlstm(b, 7, state=state)",
    )

    def saved_per_step(self, a: RecurrentArgs, width: Dim) -> Dim:
        """The workspace of oneDNN's fused kernel, as measured."""
        return 11 * a.hidden + 6 * max(evaluate(width, {}), evaluate(a.hidden, {}))

    def gate_scratch(self, a: RecurrentArgs) -> Dim:
        return 0

    def state_shapes(self, a: RecurrentArgs) -> dict[str, Shape]:
        shapes = super().state_shapes(a)
        return shapes and shapes | {"cell": shapes["hidden"]}


class GRU(Recurrent[RecurrentArgs]):
    """A gated recurrent unit network.

    Its results, `state` and `mask` are as in `lstm`, but a state is `[B, layers * directions, hidden]`.

    Parameters: `3 * hidden * (inputs + hidden + 2)` for each layer and direction.
    """

    identity = "gru@1"
    gates = 3
    module = "nn.GRU"
    examples = (
        "input: [B, T, 7]\ngru(5)",
        "input x: [B, T, 7]\ninput keep: bool[B, T]\ngru(x, 5, mask=keep)",
    )


class RNNArgs(RecurrentArgs):
    _ = KEYWORD_ONLY
    nonlinearity = Choice.field("tanh", "The activation.", ("tanh", "relu"))


class RNN(Recurrent[RNNArgs]):
    """An Elman network.

    `h[t] = tanh(linear(x[t]) + linear(h[t - 1]))`, and otherwise as `gru`.

    Parameters: `hidden * (inputs + hidden + 2)` for each layer and direction.
    """

    identity = "rnn@1"
    gates = 1
    module = "nn.RNN"
    examples = ("input: [B, T, 7]\nrnn(5)",)

    def options(self, a: RNNArgs) -> dict[str, object]:
        return super().options(a) | {"nonlinearity": unless(a.nonlinearity, "tanh")}

    def gate_scratch(self, a: RNNArgs) -> Dim:
        return product((3 if a.bidirectional else 1, a.hidden))
