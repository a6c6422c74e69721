"""Blocks that transform every position of a sequence."""

from typing import TypeVar

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Field, Flag, Float, Int, Size, when
from netdsl.operators.axes import AxisRole, Roles, linear_roles
from netdsl.operators.declaration import Memory, Record, Weights, linear_weights
from netdsl.operators.lowering import Lowering, new, reference
from netdsl.operators.record import Group
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import called_with
from netdsl.shapes.dims import Dim, evaluate, product

from ._attention import (
    BIAS,
    EQUALIZED,
    MASKS,
    SELF_ATTENTION_PORTS,
    HeadArgs,
    PositionArgs,
    solve_self_attention,
)
from ._base import BuiltIn, WidthArgs
from ._leading import with_leading_axes

ACTIVATIONS = {
    "gelu": "F.gelu",
    "gelu_tanh": "impl/feed_forward.py:gelu_tanh",
    "relu": "F.relu",
    "silu": "F.silu",
    "quick_gelu": "impl/activation.py:quick_gelu",
}
#: The activations that each gated block can have; the first is its default.
GATES = {"swiglu": ("silu",), "geglu": ("gelu", "gelu_tanh"), "reglu": ("relu",)}
_KINDS = ("mlp", *GATES)
_GAIN_LIMIT = 65504  # The largest float16.
_ACTIVATION = Choice.field("gelu", "The hidden layer's activation.", tuple(ACTIVATIONS))
_DROPOUT = Float.field(0.0, "Dropout rate of the hidden layer.", low=0, below=1, sample=(0.25,))
_GATE_MODULES = {
    "silu": new("nn.SiLU"),
    "gelu": new("nn.GELU"),
    "gelu_tanh": new("nn.GELU", "tanh"),
    "relu": new("nn.ReLU"),
}


class BlockArgs(WidthArgs):
    hidden: Field[Dim]
    bias: Field[bool]


def _block_weights(a: BlockArgs, gated: bool, prefix: str = "") -> Weights:
    return (
        (linear_weights(f"{prefix}gate", a.D, a.hidden, a.bias) if gated else {})
        | linear_weights(f"{prefix}up", a.D, a.hidden, a.bias)
        | linear_weights(f"{prefix}down", a.hidden, a.D, a.bias)
    )


def _block_roles(a: BlockArgs, gated: bool) -> Roles:
    hidden = AxisRole(0, "hidden", a.hidden)
    gate = linear_roles("gate", hidden, a.bias) if gated else {}
    return gate | linear_roles("up", hidden, a.bias) | {"down.weight": AxisRole(1, "hidden", a.hidden)}


#: As `NARROWEST` in impl/products.py, which only torch code may import.
_NARROWEST_RECOMPUTED = 64


def _block_memory(a: BlockArgs, activation: str, gated: bool, dropout: float = 0.0) -> Memory:
    hidden = product((*a.x.shape[:-1], a.hidden))
    # ReLU saves only its result; the others their input too, and quick GELU its sigmoid as well.
    activated = {"relu": 1, "quick_gelu": 3}.get(activation, 2)
    saved = activated + 2 if gated else activated
    if dropout:
        saved += 2 if activation == "relu" else 1
    peak = (3 if gated or activation == "quick_gelu" else 2) * hidden
    # A wide hidden layer has its peak before the result exists.
    scratch = peak - product(a.x.shape) if evaluate(a.hidden - a.D, {}) >= 0 else hidden
    is_wide = evaluate(a.D, {}) >= _NARROWEST_RECOMPUTED
    has_recipe = is_wide and activation != "quick_gelu" and not dropout
    return Memory(
        "factors",
        saved=saved * hidden,
        scratch=scratch,
        for_weights=hidden if gated or dropout or activation != "relu" else 0,
        input_copies=2 if gated else 1,
        optimized=(2 if gated else 1) * hidden if has_recipe else None,
        recipes="takes" if is_wide else None,
    )


def _plain_activation(kind: str) -> Field[str]:
    """The activation beside the argument `kind`. A gated block has its own built in."""
    applies = (f'{kind}="mlp"', lambda a: vars(a)[kind] == "mlp" or a.activation in GATES[vars(a)[kind]])
    return Choice.field("gelu", _ACTIVATION.help, _ACTIVATION.words, needs=applies)


class PositionWise(BuiltIn[Record]):
    ports = "x[B, ..., D] -> out[B, ..., D]"
    works_on = "last"
    features = -1
    mixes = (-1,)


class GatedArgs(BlockArgs):
    hidden = Size.field(REQUIRED, "Width of the gate and up projections.")
    _ = KEYWORD_ONLY
    bias = Flag.field(False, "Give all three projections a bias.")
    dropout = _DROPOUT


GatedRecord = TypeVar("GatedRecord", bound=GatedArgs)


class Gated(PositionWise[GatedRecord]):
    ignores_sizes = True

    def activation(self, a: GatedRecord) -> str:
        return GATES[self.name][0]

    def weights(self, a: GatedRecord) -> Weights:
        return _block_weights(a, gated=True)

    def weight_roles(self, a: GatedRecord) -> Roles:
        return _block_roles(a, gated=True)

    def macs(self, a: GatedRecord) -> Dim:
        return product((3, *a.x.shape, a.hidden))

    def memory(self, a: GatedRecord) -> Memory:
        return _block_memory(a, self.activation(a), gated=True, dropout=a.dropout)

    def torch(self, a: GatedRecord) -> Lowering:
        activation = reference(ACTIVATIONS[self.activation(a)])
        if a.dropout:  # Dropping a factor drops the product.
            activation = new("nn.Sequential", _GATE_MODULES[self.activation(a)], new("nn.Dropout", a.dropout))
        return new("impl/feed_forward.py:GatedFeedForward", a.D, a.hidden, activation, bias=a.bias)


class SwiGLU(Gated[GatedArgs]):
    """A feed-forward block with a SiLU gate.

    `out = down(silu(gate(x)) * up(x))` on the last axis, at every position independently. `dropout`
    applies before `down`. It has no normalisation or state, and computes in the incoming dtype.

    Parameters: `3 * D * hidden`, plus `2 * hidden + D` with biases.
    """

    identity = "swiglu@1"
    examples = ("input: [B, T, 24]\nswiglu(64)", "input: [B, 256]\nswiglu(glu_width(256), bias=True)")


class GeGLUArgs(GatedArgs):
    _ = KEYWORD_ONLY
    approximate = Choice.field("none", 'Gemma and T5 1.1 use the "tanh" form of GELU.', ("none", "tanh"))


class GeGLU(Gated[GeGLUArgs]):
    """A feed-forward block with a GELU gate.

    `out = down(gelu(gate(x)) * up(x))`, and otherwise as `swiglu`.

    Parameters: `3 * D * hidden`, plus `2 * hidden + D` with biases.
    """

    identity = "geglu@1"
    examples = ("input: [B, T, 7]\ngeglu(19)",)

    def activation(self, a: GeGLUArgs) -> str:
        return "gelu_tanh" if a.approximate == "tanh" else "gelu"


class ReGLU(Gated[GatedArgs]):
    """A feed-forward block with a ReLU gate.

    `out = down(relu(gate(x)) * up(x))`, and otherwise as `swiglu`.

    Parameters: `3 * D * hidden`, plus `2 * hidden + D` with biases.
    """

    identity = "reglu@1"
    examples = ("input: [B, T, 7]\nreglu(19)",)


class FeedForwardArgs(BlockArgs):
    hidden = Size.field(REQUIRED, "Width of the hidden layer.")
    _ = KEYWORD_ONLY
    activation = _ACTIVATION
    dropout = _DROPOUT
    bias = BIAS
    equalized = EQUALIZED


class FeedForward(PositionWise[FeedForwardArgs]):
    """The Transformer's two-layer feed-forward block.

    `out = down(dropout(activation(up(x))))` on the last axis, at every position independently.

    Parameters: `2 * D * hidden`, plus `hidden + D` with biases.
    """

    identity = "feed_forward@1"
    ignores_sizes = True
    examples = ("input: [B, T, 7]\nfeed_forward(29)", 'input: [B, 5]\nfeed_forward(11, activation="relu")')

    def weights(self, a: FeedForwardArgs) -> Weights:
        return _block_weights(a, gated=False)

    def weight_roles(self, a: FeedForwardArgs) -> Roles:
        return _block_roles(a, gated=False)

    def macs(self, a: FeedForwardArgs) -> Dim:
        return product((2, *a.x.shape, a.hidden))

    def memory(self, a: FeedForwardArgs) -> Memory:
        return _block_memory(a, a.activation, gated=False, dropout=a.dropout)

    def torch(self, a: FeedForwardArgs) -> Lowering:
        options = {"linear": reference("impl/dense.py:EqualizedLinear")} if a.equalized else {}
        activation = reference(ACTIVATIONS[a.activation])
        target = "impl/feed_forward.py:FeedForward"
        return new(target, a.D, a.hidden, activation, bias=a.bias, dropout=a.dropout, **options)


class ExpertArgs(BlockArgs):
    experts = Int.field(REQUIRED, "Number of experts.", high=16384)
    hidden = Size.field(REQUIRED, "Hidden width of each expert.")
    top_k = Int.field(2, "Experts that each token runs.", sample=(1, 3))
    _ = KEYWORD_ONLY
    activation = _plain_activation("expert_kind")
    expert_kind = Choice.field("mlp", "The experts' block.", _KINDS)
    bias = Flag.field(True, "Give the experts' projections a bias.")
    scoring = Choice.field("softmax", "Turns the router's logits into scores.", ("softmax", "sigmoid"))
    routed_scaling_factor = Float.field(1.0, "Multiplies a token's weights.", above=0, sample=(2.5,))
    norm_topk_prob = Flag.field(True, "Rescale the chosen scores to sum to 1. Qwen's and OLMoE's do not.")
    return_logits = Flag.field(False, "Also give the router's logits, `[B, ..., experts]`.")
    gated: bool
    #: `activation`, or else the one that a gated expert has built in.
    expert_activation: str


class MixtureOfExperts(PositionWise[ExpertArgs]):
    """A mixture of feed-forward experts, of which each token runs `top_k`.

    The bias-free `router` scores the experts by softmax or sigmoid. The `top_k` highest scores are
    renormalised to sum to 1, unless `norm_topk_prob=False`. Times `routed_scaling_factor`, they weigh those
    experts' results. One renormalised score is constant, so the router then learns from the gradient of the
    chosen expert's log-score. Of experts with equal logits the first is chosen. No token is dropped.

    `y, logits = moe(..., return_logits=True)` also gives what `balancing_loss` takes.

    Parameters: `experts * D`, plus `experts` times those of a `feed_forward` or gated block.
    """

    identity = "moe@1"
    ignores_sizes = True
    examples = (
        "input: [B, T, 7]\nmoe(5, 11)",
        'input: [B, 13]\nmoe(7, 5, 3, expert_kind="swiglu", bias=False, scoring="sigmoid")',
    )

    def pattern(self, a: ExpertArgs) -> str:
        return f"{self.ports}, logits[B, ..., experts]" if a.return_logits else self.ports

    def solve(self, a: ExpertArgs, rules: Rules) -> None:
        if a.x.rank == 1:
            rules.rank(a.x, 2)
        rules.at_least(a.experts, a.top_k, "a token cannot choose {1} of {0} experts", "top_k")
        a.gated = a.expert_kind != "mlp"
        allowed = GATES.get(a.expert_kind, (a.activation,))
        a.expert_activation = a.activation if a.activation in allowed else allowed[0]

    def effective_arguments(self, a: ExpertArgs) -> dict[str, object]:
        return {"activation": a.expert_activation}

    def weights(self, a: ExpertArgs) -> Weights:
        weights = linear_weights("router", a.D, a.experts, bias=False)
        for index in range(a.experts):
            weights |= _block_weights(a, a.gated, f"experts.{index}.")
        return weights

    def weight_roles(self, a: ExpertArgs) -> Roles:
        roles = _block_roles(a, a.gated).items()
        return {f"experts.{index}.{key}": role for index in range(a.experts) for key, role in roles}

    def active_parameters(self, a: ExpertArgs) -> int:
        expert = sum(product(shape) for shape in _block_weights(a, a.gated).values())
        return evaluate(a.experts * a.D + a.top_k * expert, {})

    def macs(self, a: ExpertArgs) -> Dim:
        return product((*a.x.shape, a.experts + a.top_k * (3 if a.gated else 2) * a.hidden))

    def memory(self, a: ExpertArgs) -> Memory:
        expert, size = _block_memory(a, a.expert_activation, a.gated), product(a.x.shape)
        # The load is taken to be even. The peak is in the last expert, or in mixing the experts' results.
        in_expert = evaluate((2 * a.experts - 1) * a.D + (3 if a.gated else 2) * a.hidden, {})
        per_token = max(a.top_k * in_expert // a.experts, max(3 * a.top_k, 4) * evaluate(a.D, {}))
        scratch = product((*a.x.shape[:-1], per_token - a.D))
        lean = None if expert.optimized is None else a.top_k * (expert.optimized + 3 * size)
        routed = 3 * a.top_k * size
        saved, ranking = a.top_k * expert.saved + routed, 8 * product((*a.x.shape[:-1], a.experts))
        return Memory(saved=saved, scratch=scratch, saved_bytes=ranking, optimized=lean, unsplit=routed)

    def torch(self, a: ExpertArgs) -> Lowering:
        expert = "impl/feed_forward.py:GatedFeedForward" if a.gated else "impl/feed_forward.py:FeedForward"
        module = new(
            "impl/experts.py:MixtureOfExperts" if a.norm_topk_prob else "impl/experts.py:UnnormalizedExperts",
            a.D,
            a.hidden,
            experts=a.experts,
            top_k=a.top_k,
            expert=reference(expert),
            activation=reference(ACTIVATIONS[a.expert_activation]),
            bias=a.bias,
            sigmoid=a.scoring == "sigmoid",
            scale=a.routed_scaling_factor,
        )
        return called_with(module, a.x, return_logits=True) if a.return_logits else module


class HopfieldArgs(WidthArgs):
    patterns = Size.field(REQUIRED, "Number of stored patterns.")
    _ = KEYWORD_ONLY
    beta = Float.field(1.0, "Inverse temperature: higher retrieves single patterns.", above=0)
    steps = Int.field(1, "Number of updates.", high=1000, sample=(3,))
    normalize = Flag.field(True, "Normalise the state and the patterns before comparing them.")


class Hopfield(PositionWise[HopfieldArgs]):
    """A modern Hopfield layer: retrieves from learned patterns.

    `x = softmax(beta * x @ stored.T) @ stored`, repeated `steps` times. With `normalize`, the state and the
    patterns are compared after a layer norm without weights.

    Parameters: `patterns * D`.
    """

    identity = "hopfield@1"
    examples = ("input: [B, T, 7]\nhopfield(11)",)

    def weights(self, a: HopfieldArgs) -> Weights:
        return {"stored": (a.patterns, a.D)}

    def macs(self, a: HopfieldArgs) -> Dim:
        return product((2, a.steps, *a.x.shape, a.patterns))

    def memory(self, a: HopfieldArgs) -> Memory:
        size, scores = product(a.x.shape), product((*a.x.shape[:-1], a.patterns))
        saved = a.steps * (scores + (2 if a.normalize else 1) * size) - size
        return Memory(saved=saved, scratch=2 * scores + (size if a.steps > 1 else 0))

    def torch(self, a: HopfieldArgs) -> Lowering:
        target = "impl/hopfield.py:Hopfield"
        return new(target, a.D, a.patterns, beta=a.beta, steps=a.steps, normalize=a.normalize)


class FeatureScaleArgs(WidthArgs):
    _ = KEYWORD_ONLY
    init_value = Float.field(1.0, "The gains' first value.", low=-_GAIN_LIMIT, high=_GAIN_LIMIT)


class FeatureScale(PositionWise[FeatureScaleArgs]):
    """Multiplies each feature by its own learned gain (LayerScale).

    `out = x * weight` on the last axis.

    Parameters: `D`.
    """

    identity = "feature_scale@1"
    examples = ("input: [B, T, 7]\nfeature_scale(init_value=1e-5)",)

    def weights(self, a: FeatureScaleArgs) -> Weights:
        return {"weight": (a.D,)}

    def torch(self, a: FeatureScaleArgs) -> Lowering:
        return new("impl/activation.py:LearnedScale", a.D, init_value=a.init_value)


class TransformerBlockArgs(WidthArgs):
    _ = KEYWORD_ONLY
    mlp_ratio = Float.field(
        4.0,
        "The hidden width as a multiple of `D`, rounded down.",
        above=0,
        high=1024,
        needs=("no `hidden`", lambda a: a.hidden is None),
        sample=(1.5,),
    )
    hidden = Size.field(None, "The hidden width itself.", sample=(17,))
    activation = _plain_activation("ffn_kind")
    ffn_kind = Choice.field("mlp", "The feed-forward block.", _KINDS)
    norm = Choice.field("layer_norm", "The two norms.", ("layer_norm", "rms_norm"))
    eps = Float.field(1e-5, "Epsilon of the norms.", above=0)
    layer_scale = Flag.field(False, "Learn a gain for each feature of each branch.")
    layer_scale_init = Float.field(
        1e-5, "The gains' first value.", low=-_GAIN_LIMIT, high=_GAIN_LIMIT, needs=when(layer_scale=True)
    )
    zero_centered = Flag.field(False, "The norms' gains are `1 + weight`.", needs=when(norm="rms_norm"))
    post_norm = Flag.field(False, "Normalise after each residual sum, and not before each branch.")
    residual_dropout = Float.field(
        0.0, "Dropout rate of each branch's result.", low=0, below=1, sample=(0.25,)
    )
    ffn_dropout = Float.field(
        None,
        "Overrides `dropout` for the hidden layer.",
        low=0,
        below=1,
        needs=when(ffn_kind="mlp"),
        sample=(0.25,),
    )
    attention = Group(HeadArgs)
    positions = Group(PositionArgs)
    #: `hidden`, or what `mlp_ratio` makes it.
    hidden_width: Dim


class TransformerBlock(BuiltIn[TransformerBlockArgs]):
    """Attention and a feed-forward block, each with a norm and a residual connection.

    `x = x + attn(norm1(x))`, then `x = x + ffn(norm2(x))`. With `post_norm` each norm follows its sum, as in
    BERT. `layer_scale` multiplies the branches by the gains `scale1` and `scale2`. It takes every option of
    `attention`. `bias` covers the attention, the feed-forward block and layer norms; `eps` covers `qk_norm`
    too; `dropout` and `equalized` also apply to a plain feed-forward block.

    Parameters: those of its four layers, plus `2 * D` with `layer_scale`.
    """

    identity = "transformer_block@1"
    ports = f"x[B, T, D]:compute, {SELF_ATTENTION_PORTS} -> out[B, T, D]"
    omittable = (*MASKS, "position_ids")
    block = "sequence.net:transformer_block"
    works_on = "last"
    features = -1
    examples = (
        "input: [B, T, 12]\ntransformer_block(3)",
        "input: [B, T, 16]\n"
        'transformer_block(4, kv_heads=2, rope=True, ffn_kind="swiglu", norm="rms_norm", bias=False)',
    )

    def pattern(self, a: TransformerBlockArgs) -> str:
        return with_leading_axes(self.ports, a.x)

    def solve(self, a: TransformerBlockArgs, rules: Rules) -> None:
        solve_self_attention(a.attention, a.positions, rules, a.eps)
        if a.hidden is not None:
            a.hidden_width = a.hidden
        else:
            # In whole parts, because `D` may still be open. 8/3 and short decimals are exact.
            parts = 63 * 2**10 * 10**4
            a.hidden_width = a.D * round(a.mlp_ratio * parts) // parts
            rules.at_least(a.hidden_width, 1, "`mlp_ratio` leaves a hidden width of {0}", "mlp_ratio")
