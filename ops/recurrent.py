"""Recurrent layers. They are torch's own, so they run on its fused kernels and load its checkpoints."""

from typing import TypeVar

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, Choice, Flag, Float, Int, Size
from netdsl.operators.declaration import Memory, Weights
from netdsl.operators.lowering import Lowering, call, new, subscript, unless
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import CACHE, uncalled
from netdsl.shapes.dims import Dim, Shape, evaluate, product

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
    D_out: Dim


RecurrentRecord = TypeVar("RecurrentRecord", bound=RecurrentArgs)


class Recurrent(BuiltIn[RecurrentRecord]):
    ports = "x[B, T, D] -> out[B, T, D_out]"
    features = -1
    gates: int
    module: str

    def solve(self, a: RecurrentRecord, rules: Rules) -> None:
        a.D_out = a.hidden * (2 if a.bidirectional else 1)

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
        return Memory(
            "nothing", saved=tokens * (saved + masks), scratch=tokens * (between + self.gate_scratch(a))
        )

    def saved_per_step(self, a: RecurrentRecord, width: Dim) -> Dim:
        return product((3 * self.gates - 2, a.hidden))

    def gate_scratch(self, a: RecurrentRecord) -> Dim:
        """The inputs' share of every gate is computed at once, and the steps' results are stacked."""
        return product((self.gates + 1, a.hidden))

    def state_shapes(self, a: RecurrentRecord) -> dict[str, Shape]:
        return {} if a.bidirectional else {"hidden": (a.layers, a.B, a.hidden)}

    def torch(self, a: RecurrentRecord) -> Lowering:
        return subscript(self.network(a), 0)

    def causal(self, a: RecurrentRecord, time: Dim) -> bool | Advice:
        return Advice("remove `bidirectional=True`", {"bidirectional": None}) if a.bidirectional else True

    def cached(self, a: RecurrentRecord, time: Dim) -> Lowering:
        return call("impl/cached_recurrence.py:recur", uncalled(self.network(a)), a.x, CACHE)


class LSTM(Recurrent[RecurrentArgs]):
    """A long short-term memory network.

    It starts from a zero state and gives the top layer's state at every position, of width `hidden`, or
    `2 * hidden` if it is bidirectional. `pool_tokens("last")` keeps only the final position.

    Parameters: `4 * hidden * (inputs + hidden + 2)` for each layer and direction, where `inputs` is `D` in
    the first layer and the output's width in the others.
    """

    identity = "lstm@1"
    gates = 4
    module = "nn.LSTM"
    examples = (
        "input: [B, T, 7]\nlstm(5)",
        "input: [B, T, 7]\noutput: [B, T, 22]\nlstm(layers=2, bidirectional=True, dropout=0.1)",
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

    It starts from a zero state and gives the top layer's state at every position, as `lstm` does.

    Parameters: `3 * hidden * (inputs + hidden + 2)` for each layer and direction.
    """

    identity = "gru@1"
    gates = 3
    module = "nn.GRU"
    examples = ("input: [B, T, 7]\ngru(5)",)


class RNNArgs(RecurrentArgs):
    _ = KEYWORD_ONLY
    nonlinearity = Choice.field("tanh", "The activation.", ("tanh", "relu"))


class RNN(Recurrent[RNNArgs]):
    """An Elman network.

    `h[t] = tanh(linear(x[t]) + linear(h[t - 1]))` from a zero state, with the outputs of `lstm`.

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
