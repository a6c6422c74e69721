"""Blocks that transform every position of a sequence."""

from collections.abc import Sequence
from types import MappingProxyType

from netdsl.operators import (
    KEYWORD_ONLY,
    REQUIRED,
    Args,
    Argument,
    Choice,
    Dim,
    Flag,
    Float,
    Int,
    Lowering,
    Operator,
    Rules,
    Size,
    Weights,
    linear_weights,
    new,
    product,
    reference,
)
from netdsl.operators.declaration import Memory

from ._attention import (
    BIAS,
    EQUALIZED,
    HEAD_OPTIONS,
    HEADS,
    MASK_PORTS,
    POSITION_OPTIONS,
    solve_self_attention,
)

ACTIVATIONS = {
    "gelu": "F.gelu",
    "gelu_tanh": "impl/feed_forward.py:gelu_tanh",
    "relu": "F.relu",
    "silu": "F.silu",
    "quick_gelu": "impl/activation.py:quick_gelu",
}
#: The activations that each gated block can have; the first is its default.
GATES = {"swiglu": ("silu",), "geglu": ("gelu", "gelu_tanh"), "reglu": ("relu",)}
_GAIN_LIMIT = 65504  # The largest float16.
_ACTIVATION = Choice("activation", "gelu", "The hidden layer's activation.", tuple(ACTIVATIONS))


def _block_weights(a: Args, gated: bool, prefix: str = "") -> Weights:
    return (
        (linear_weights(f"{prefix}gate", a.D, a.hidden, a.bias) if gated else {})
        | linear_weights(f"{prefix}up", a.D, a.hidden, a.bias)
        | linear_weights(f"{prefix}down", a.hidden, a.D, a.bias)
    )


def _block_memory(a: Args, activation: str, gated: bool, dropout: float = 0.0) -> Memory:
    hidden = product((*a.x.shape[:-1], a.hidden))
    # ReLU saves only its result; the others their input too, and quick GELU its sigmoid as well.
    activated = {"relu": 1, "quick_gelu": 3}.get(activation, 2)
    saved = activated + 2 * gated + (2 - (activation != "relu") if dropout else 0)
    peak = (3 if gated or activation == "quick_gelu" else 2) * hidden
    # A wide hidden layer has its peak before the result exists.
    scratch = peak - product(a.x.shape) if a.hidden >= a.D else hidden
    return Memory(saved=saved * hidden, scratch=scratch)


def _kind_arguments(kind: str, help: str) -> tuple[Choice, Choice]:
    """The choice of a plain or a gated block, and the activation, which a gated block has built in."""
    applies = (
        f'{kind}="mlp"',
        lambda a: getattr(a, kind) == "mlp" or a.activation in GATES[getattr(a, kind)],
    )
    activation = Choice("activation", "gelu", _ACTIVATION.help, _ACTIVATION.words, needs=applies)
    return activation, Choice(kind, "mlp", help, ("mlp", *GATES))


class PositionWise(Operator):
    ports = "x[B, ..., D] -> out[B, ..., D]"
    works_on = "last"
    features = -1
    mixes = (-1,)


class Gated(PositionWise):
    arguments: Sequence[Argument] = (
        Size("hidden", REQUIRED, "Width of the gate and up projections."),
        KEYWORD_ONLY,
        Flag("bias", False, "Give all three projections a bias."),
    )
    optimized = MappingProxyType(
        {"impl/feed_forward.py:GatedFeedForward": "impl/lean_feed_forward.py:LeanGatedFeedForward"}
    )

    def activation(self, a: Args) -> str:
        return GATES[self.name][0]

    def weights(self, a: Args) -> Weights:
        return _block_weights(a, gated=True)

    def macs(self, a: Args) -> Dim:
        return product((3, *a.x.shape, a.hidden))

    def memory(self, a: Args) -> Memory:
        return _block_memory(a, self.activation(a), gated=True)

    def torch(self, a: Args) -> Lowering:
        activation = reference(ACTIVATIONS[self.activation(a)])
        return new("impl/feed_forward.py:GatedFeedForward", a.D, a.hidden, activation, bias=a.bias)


class SwiGLU(Gated):
    """A feed-forward block with a SiLU gate.

    `out = down(silu(gate(x)) * up(x))` on the last axis, at every position independently. It has no
    dropout, normalisation or state, and computes in the incoming dtype.

    Parameters: `3 * D * hidden`, plus `2 * hidden + D` with biases.
    """

    identity = "swiglu@1"
    ignores_sizes = True
    examples = ("input: [B, T, 24]\nswiglu(64)", "input: [B, 256]\nswiglu(glu_width(256), bias=True)")


class GeGLU(Gated):
    """A feed-forward block with a GELU gate.

    `out = down(gelu(gate(x)) * up(x))`, and otherwise as `swiglu`.

    Parameters: `3 * D * hidden`, plus `2 * hidden + D` with biases.
    """

    identity = "geglu@1"
    ignores_sizes = True
    arguments = (
        *Gated.arguments,
        Choice("approximate", "none", 'Gemma and T5 1.1 use the "tanh" form of GELU.', ("none", "tanh")),
    )
    examples = ("input: [B, T, 7]\ngeglu(19)",)

    def activation(self, a: Args) -> str:
        return "gelu_tanh" if a.approximate == "tanh" else "gelu"


class ReGLU(Gated):
    """A feed-forward block with a ReLU gate.

    `out = down(relu(gate(x)) * up(x))`, and otherwise as `swiglu`.

    Parameters: `3 * D * hidden`, plus `2 * hidden + D` with biases.
    """

    identity = "reglu@1"
    ignores_sizes = True
    examples = ("input: [B, T, 7]\nreglu(19)",)


class FeedForward(PositionWise):
    """The Transformer's two-layer feed-forward block.

    `out = down(dropout(activation(up(x))))` on the last axis, at every position independently.

    Parameters: `2 * D * hidden`, plus `hidden + D` with biases.
    """

    identity = "feed_forward@1"
    ignores_sizes = True
    arguments = (
        Size("hidden", REQUIRED, "Width of the hidden layer."),
        KEYWORD_ONLY,
        _ACTIVATION,
        Float("dropout", 0.0, "Dropout rate of the hidden layer.", low=0, below=1, sample=(0.25,)),
        BIAS,
        EQUALIZED,
    )
    examples = ("input: [B, T, 7]\nfeed_forward(29)", 'input: [B, 5]\nfeed_forward(11, activation="relu")')
    optimized = MappingProxyType(
        {"impl/feed_forward.py:FeedForward": "impl/lean_feed_forward.py:LeanFeedForward"}
    )

    def weights(self, a: Args) -> Weights:
        return _block_weights(a, gated=False)

    def macs(self, a: Args) -> Dim:
        return product((2, *a.x.shape, a.hidden))

    def memory(self, a: Args) -> Memory:
        return _block_memory(a, a.activation, gated=False, dropout=a.dropout)

    def torch(self, a: Args) -> Lowering:
        options = {"linear": reference("impl/dense.py:EqualizedLinear")} if a.equalized else {}
        activation = reference(ACTIVATIONS[a.activation])
        target = "impl/feed_forward.py:FeedForward"
        return new(target, a.D, a.hidden, activation, bias=a.bias, dropout=a.dropout, **options)


class MixtureOfExperts(PositionWise):
    """A mixture of feed-forward experts, of which each token runs `top_k`.

    The bias-free `router` scores the experts by softmax or sigmoid. The `top_k` highest scores are
    renormalised to sum to `routed_scaling_factor`, and weigh those experts' results. With `top_k=1` that
    weight is constant, and the router learns from the gradient of the chosen expert's log-score. No token is
    dropped, and there is no balancing loss.

    Parameters: `experts * D`, plus `experts` times those of a `feed_forward` or gated block.
    """

    identity = "moe@1"
    ignores_sizes = True
    arguments = (
        Int("experts", REQUIRED, "Number of experts.", high=16384),
        Size("hidden", REQUIRED, "Hidden width of each expert."),
        Int("top_k", 2, "Experts that each token runs.", sample=(1, 3)),
        KEYWORD_ONLY,
        *_kind_arguments("expert_kind", "The experts' block."),
        Flag("bias", True, "Give the experts' projections a bias."),
        Choice("scoring", "softmax", "Turns the router's logits into scores.", ("softmax", "sigmoid")),
        Float("routed_scaling_factor", 1.0, "The sum of a token's weights.", above=0, sample=(2.5,)),
    )
    examples = (
        "input: [B, T, 7]\nmoe(5, 11)",
        'input: [B, 13]\nmoe(7, 5, 3, expert_kind="swiglu", bias=False, scoring="sigmoid")',
    )

    def solve(self, a: Args, rules: Rules) -> None:
        rules.at_least(a.experts, a.top_k, "a token cannot choose {1} of {0} experts", "top_k")
        a.gated = a.expert_kind != "mlp"
        if a.gated and a.activation not in GATES[a.expert_kind]:
            a.activation = GATES[a.expert_kind][0]

    def weights(self, a: Args) -> Weights:
        weights = linear_weights("router", a.D, a.experts, bias=False)
        for index in range(a.experts):
            weights |= _block_weights(a, a.gated, f"experts.{index}.")
        return weights

    def active_parameters(self, a: Args) -> int:
        expert = sum(product(shape) for shape in _block_weights(a, a.gated).values())
        return int(a.experts * a.D + a.top_k * expert)

    def macs(self, a: Args) -> Dim:
        return product((*a.x.shape, a.experts + a.top_k * (3 if a.gated else 2) * a.hidden))

    def memory(self, a: Args) -> Memory:
        expert, size = _block_memory(a, a.activation, a.gated), product(a.x.shape)
        # The load is taken to be even. The peak is in the last expert, or in mixing the experts' results.
        in_expert = (2 * a.experts - 1) * a.D + (3 if a.gated else 2) * a.hidden
        per_token = max(a.top_k * in_expert // a.experts, max(3 * a.top_k, 4) * a.D)
        scratch = product((*a.x.shape[:-1], per_token - a.D))
        return Memory(saved=a.top_k * (expert.saved + 3 * size), scratch=scratch)

    def torch(self, a: Args) -> Lowering:
        expert = "impl/feed_forward.py:GatedFeedForward" if a.gated else "impl/feed_forward.py:FeedForward"
        return new(
            "impl/experts.py:MixtureOfExperts",
            a.D,
            a.hidden,
            experts=a.experts,
            top_k=a.top_k,
            expert=reference(expert),
            activation=reference(ACTIVATIONS[a.activation]),
            bias=a.bias,
            sigmoid=a.scoring == "sigmoid",
            scale=a.routed_scaling_factor,
        )


class Hopfield(PositionWise):
    """A modern Hopfield layer: retrieves from learned patterns.

    `x = softmax(beta * x @ stored.T) @ stored`, repeated `steps` times. With `normalize`, the state and the
    patterns are compared after a layer norm without weights.

    Parameters: `patterns * D`.
    """

    identity = "hopfield@1"
    arguments = (
        Size("patterns", REQUIRED, "Number of stored patterns."),
        KEYWORD_ONLY,
        Float("beta", 1.0, "Inverse temperature: higher retrieves single patterns.", above=0),
        Int("steps", 1, "Number of updates.", high=1000, sample=(3,)),
        Flag("normalize", True, "Normalise the state and the patterns before comparing them."),
    )
    examples = ("input: [B, T, 7]\nhopfield(11)",)

    def weights(self, a: Args) -> Weights:
        return {"stored": (a.patterns, a.D)}

    def macs(self, a: Args) -> Dim:
        return product((2, a.steps, *a.x.shape, a.patterns))

    def memory(self, a: Args) -> Memory:
        size, scores = product(a.x.shape), product((*a.x.shape[:-1], a.patterns))
        saved = a.steps * (scores + (1 + a.normalize) * size) - size
        return Memory(saved=saved, scratch=2 * scores + (a.steps > 1) * size)

    def torch(self, a: Args) -> Lowering:
        target = "impl/hopfield.py:Hopfield"
        return new(target, a.D, a.patterns, beta=a.beta, steps=a.steps, normalize=a.normalize)


class FeatureScale(PositionWise):
    """Multiplies each feature by its own learned gain (LayerScale).

    `out = x * weight` on the last axis.

    Parameters: `D`.
    """

    identity = "feature_scale@1"
    arguments = (
        KEYWORD_ONLY,
        Float("init_value", 1.0, "The gains' first value.", low=-_GAIN_LIMIT, high=_GAIN_LIMIT),
    )
    examples = ("input: [B, T, 7]\nfeature_scale(init_value=1e-5)",)

    def weights(self, a: Args) -> Weights:
        return {"weight": (a.D,)}

    def torch(self, a: Args) -> Lowering:
        return new("impl/activation.py:LearnedScale", a.D, init_value=a.init_value)


class TransformerBlock(Operator):
    """Attention and a feed-forward block, each with a norm and a residual connection.

    `x = x + attn(norm1(x))`, then `x = x + ffn(norm2(x))`. With `post_norm` each norm follows its sum, as in
    BERT. `layer_scale` multiplies the branches by the gains `scale1` and `scale2`. It takes every option of
    `attention`. `bias` covers the attention, the feed-forward block and layer norms; `eps` covers `qk_norm`
    too; `dropout` and `equalized` also apply to a plain feed-forward block.

    Parameters: those of its four layers, plus `2 * D` with `layer_scale`.
    """

    identity = "transformer_block@1"
    ports = f"x[B, T, D]:compute, {MASK_PORTS} -> out[B, T, D]"
    block = "sequence.net:transformer_block"
    arguments = (
        HEADS,
        KEYWORD_ONLY,
        Float(
            "mlp_ratio",
            4.0,
            "The hidden width as a multiple of `D`, rounded down.",
            above=0,
            high=1024,
            needs=("no `hidden`", lambda a: a.hidden is None),
            sample=(1.5,),
        ),
        Size("hidden", None, "The hidden width itself.", sample=(17,)),
        *_kind_arguments("ffn_kind", "The feed-forward block."),
        Choice("norm", "layer_norm", "The two norms.", ("layer_norm", "rms_norm")),
        Float("eps", 1e-5, "Epsilon of the norms.", above=0),
        Flag("layer_scale", False, "Learn a gain for each feature of each branch."),
        Float(
            "layer_scale_init",
            1e-5,
            "The gains' first value.",
            low=-_GAIN_LIMIT,
            high=_GAIN_LIMIT,
            needs=("layer_scale=True", lambda a: a.layer_scale),
        ),
        Flag(
            "zero_centered",
            False,
            "The norms' gains are `1 + weight`.",
            needs=('norm="rms_norm"', lambda a: a.norm == "rms_norm"),
        ),
        Flag("post_norm", False, "Normalise after each residual sum, and not before each branch."),
        *HEAD_OPTIONS,
        *POSITION_OPTIONS,
    )
    features = -1
    examples = (
        "input: [B, T, 12]\ntransformer_block(3)",
        "input: [B, T, 16]\n"
        'transformer_block(4, kv_heads=2, rope=True, ffn_kind="swiglu", norm="rms_norm", bias=False)',
    )

    def solve(self, a: Args, rules: Rules) -> None:
        solve_self_attention(a, rules)
        if a.hidden is None:
            # In whole parts, because `D` may still be open. 8/3 and short decimals are exact.
            parts = 63 * 2**10 * 10**4
            a.hidden = a.D * round(a.mlp_ratio * parts) // parts
            rules.at_least(a.hidden, 1, "`mlp_ratio` leaves a hidden width of {0}", "mlp_ratio")
