"""Layers that standardise or rescale activations."""

from collections.abc import Iterator

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, REQUIRED, Field, Flag, Float, Int, Size, when
from netdsl.operators.declaration import Memory, Weights, linear_weights
from netdsl.operators.lowering import Lowering, Port, call, new, unless
from netdsl.operators.meanings import Mistake
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Dim, Shape, product, show_shape

from ._axes import OVER_BATCH, Axis, longer_axis, mixed_axis
from ._base import BuiltIn, ChannelArgs, WidthArgs
from ._spatial import spatial_sizes

TORCH_EPS = 1e-5
#: By the input's rank.
_BATCH_NORMS = {2: "nn.BatchNorm1d", 3: "nn.BatchNorm1d", 4: "nn.BatchNorm2d", 5: "nn.BatchNorm3d"}
_INSTANCE_NORMS = {3: "nn.InstanceNorm1d", 4: "nn.InstanceNorm2d", 5: "nn.InstanceNorm3d"}
AFFINE = Flag.field(True, "Learn a gain and a bias for each feature.")
NEEDS_AFFINE = when(affine=True)
_REMOVE_IT = Advice("remove it, or put it before the layer that narrows the tensor", instead="")


def eps_argument(default: float) -> Field[float]:
    return Float.field(default, "Keeps the divisor away from zero.", above=0, sample=(0.01,))


def affine_weights(width: Dim, affine: bool) -> Weights:
    return {"weight": (width,), "bias": (width,)} if affine else {}


def require_spread(rules: Rules, layer: str, values: Dim) -> None:
    """torch refuses to take the statistics of a single value."""
    rules.at_least(values, 2, f"{layer} needs at least 2 values to take statistics over, but has {{0}}")


def single_value(layer: str, x: Port, values: Dim, left: str, advice: Advice | str) -> Iterator[Mistake]:
    """`left` is what remains of a value that is normalised by itself."""
    if values == 1:
        message = f"`{layer}` normalises each value of {show_shape(x.shape)} by itself, which leaves {left}"
        yield Mistake("W_SINGLE", message, advice)


class LayerNormArgs(WidthArgs):
    _ = KEYWORD_ONLY
    eps = eps_argument(TORCH_EPS)
    affine = AFFINE
    bias = Flag.field(True, "Learn the bias as well as the gain.", needs=NEEDS_AFFINE)
    axes = Int.field(1, "How many of the last axes are standardised together.", high=15, sample=(2,))
    normalized: Shape


class LayerNorm(BuiltIn[LayerNormArgs]):
    """Standardises the last axis.

    `out = (x - mean) / sqrt(variance + eps) * weight + bias`, with the statistics in at least float32.

    Parameters: `2 * D`, or `D` without the bias, or none with `affine=False`. With `axes`, `D` is the product
    of their sizes.
    """

    identity = "layer_norm@1"
    ignores_sizes = True
    ports = "x[B, ..., D] -> out[B, ..., D]"
    examples = ("input: [B, T, 7]\nlayer_norm()",)
    works_on = "last"
    mixes = (-1,)

    def pattern(self, a: LayerNormArgs) -> str:
        return self.ports if a.axes == 1 else "x[*] -> out[*]"

    def solve(self, a: LayerNormArgs, rules: Rules) -> None:
        a.normalized = a.x.shape[-a.axes :]
        if a.axes > 1:
            rules.axis(a.x, "axes", -a.axes)
            a.out, a.mixes = a.x.shape, tuple(range(-a.axes, 0))

    def weights(self, a: LayerNormArgs) -> Weights:
        return dict.fromkeys(("weight", "bias") if a.bias else ("weight",), a.normalized) if a.affine else {}

    def mistakes(self, a: LayerNormArgs) -> Iterator[Mistake]:
        return single_value(self.name, a.x, product(a.normalized), "0", _REMOVE_IT)

    def memory(self, a: LayerNormArgs) -> Memory:
        statistics = 2 * product(a.x.shape[: -a.axes])
        return Memory(saved=statistics, scratch=statistics, recipes="gives" if a.affine else None)

    def torch(self, a: LayerNormArgs) -> Lowering:
        eps = unless(a.eps, TORCH_EPS)
        if not a.affine:
            return call("F.layer_norm", a.x, a.normalized, eps=eps)
        return new("nn.LayerNorm", a.D if a.axes == 1 else a.normalized, eps=eps, bias=unless(a.bias, True))


class RMSNormArgs(WidthArgs):
    _ = KEYWORD_ONLY
    eps = eps_argument(1e-6)
    affine = Flag.field(True, "Learn a gain for each feature.")
    zero_centered = Flag.field(False, "Use the gain `1 + weight`, from a weight of 0.", needs=NEEDS_AFFINE)


class RMSNorm(BuiltIn[RMSNormArgs]):
    """Divides the last axis by its root mean square.

    `out = x / sqrt(mean(x ** 2) + eps) * weight`, with the statistics in at least float32.

    Parameters: `D`, or none with `affine=False`.
    """

    identity = "rms_norm@1"
    ignores_sizes = True
    ports = "x[B, ..., D] -> out[B, ..., D]"
    examples = ("input: [B, T, 7]\nrms_norm()",)
    works_on = "last"
    mixes = (-1,)

    def weights(self, a: RMSNormArgs) -> Weights:
        return {"weight": (a.D,)} if a.affine else {}

    def mistakes(self, a: RMSNormArgs) -> Iterator[Mistake]:
        return single_value(self.name, a.x, a.D, "only its sign", _REMOVE_IT)

    def memory(self, a: RMSNormArgs) -> Memory:
        size, rows = product(a.x.shape), product(a.x.shape[:-1])
        unscaled = size if a.affine else 0
        if a.x.dtype in ("float16", "bfloat16"):  # It works on a float32 copy.
            saved, scratch = 2 * (size + unscaled + rows), 4 * size + 2 * unscaled
            memory = Memory("nothing", saved, scratch, for_weights=2 * unscaled, optimized=size)
        else:
            memory = Memory(saved=unscaled + rows, scratch=unscaled + rows, for_weights=unscaled, optimized=0)
        return memory._replace(recipes="gives") if a.affine else memory._replace(optimized=None)

    def torch(self, a: RMSNormArgs) -> Lowering:
        if not a.affine:
            return call("F.rms_norm", a.x, (a.D,), eps=a.eps)
        return new("impl/normalization.py:RMSNorm", a.D, eps=a.eps, zero_centered=a.zero_centered)


class Momentum(Float):
    type = "float or None"

    def accepts(self, value: object) -> bool:
        return value is None or super().accepts(value)

    def normalize(self, value: float | None) -> float | None:
        return None if value is None else float(value)


class BatchNormArgs(Args):
    _ = KEYWORD_ONLY
    eps = eps_argument(TORCH_EPS)
    momentum = Momentum.field(
        0.1,
        "The share of each batch in the running statistics. None gives all batches an equal one.",
        low=0,
        high=1,
        needs=when(track_running_stats=True),
        sample=(0.5,),
    )
    affine = AFFINE
    track_running_stats = Flag.field(True, "Keep running statistics. If not, evaluation uses the batch's.")
    count_batches = Flag.field(
        True,
        "Advance `num_batches_tracked` in training, which a call of `F.batch_norm` does not.",
        needs=when(track_running_stats=True),
    )
    num_features = Size.field(INFERRED, "The number of channels.")
    axis = Axis.field(1, "The axis that holds the channels.", sample=(-1,))
    #: `axis`, counted from 0.
    channel_axis: int


class BatchNorm(BuiltIn[BatchNormArgs]):
    """Standardises each channel over the batch and every position.

    `out = (x - mean) / sqrt(variance + eps) * weight + bias`. Training uses the batch's statistics, so torch
    then needs more than one value for each channel. Evaluation uses the running statistics.

    Parameters: `2 * C`, or none with `affine=False`.
    """

    identity = "batch_norm@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    examples = ("input: [B, 3, H, W]\nbatch_norm()", "input: [B, T, 7]\nbatch_norm(axis=-1)")

    def solve(self, a: BatchNormArgs, rules: Rules) -> None:
        a.channel_axis = rules.axis(a.x, "axis")
        a.works_on = None if rules.given("axis") else "channels"
        a.mixes = () if a.track_running_stats else None  # Generation runs in eval mode.
        message = f"num_features is {{0}}, but axis {a.channel_axis} has {{1}} channels"
        rules.equal(a.num_features, a.x.shape[a.channel_axis], message, "num_features")
        if a.momentum is None and not a.count_batches:
            rules.refuse("`momentum=None` needs the count of batches", advice="give a `momentum`")
        if not a.track_running_stats:
            require_spread(
                rules, self.name, product(a.x.shape[: a.channel_axis] + a.x.shape[a.channel_axis + 1 :])
            )

    def effective_arguments(self, a: BatchNormArgs) -> dict[str, object]:
        return {"axis": a.channel_axis}

    def weights(self, a: BatchNormArgs) -> Weights:
        return affine_weights(a.num_features, a.affine)

    def buffers(self, a: BatchNormArgs) -> Weights:
        if not a.track_running_stats:
            return {}
        channels = (a.num_features,)
        return {"running_mean": channels, "running_var": channels, "num_batches_tracked": ()}

    def torch(self, a: BatchNormArgs) -> Lowering:
        options = {
            "eps": unless(a.eps, TORCH_EPS),
            "momentum": unless(a.momentum, 0.1),
            "affine": unless(a.affine, True),
            "track_running_stats": unless(a.track_running_stats, True),
        }
        if a.channel_axis == 1 and a.x.rank in _BATCH_NORMS and a.count_batches and not a.for_any_input:
            return new(_BATCH_NORMS[a.x.rank], a.num_features, **options)
        axis = a.axis if a.for_any_input else a.channel_axis
        if not a.count_batches:
            return new("impl/normalization.py:UncountedBatchNorm", a.num_features, axis=axis, **options)
        return new("impl/normalization.py:AxisBatchNorm", a.num_features, axis=axis, **options)


class GroupNormArgs(ChannelArgs):
    num_groups = Size.field(REQUIRED, "How many groups the channels form.")
    _ = KEYWORD_ONLY
    num_channels = Size.field(INFERRED, "The number of channels.", dim="C")
    eps = eps_argument(TORCH_EPS)
    affine = AFFINE


class GroupNorm(BuiltIn[GroupNormArgs]):
    """Standardises each group of channels within each example.

    `out = (x - mean) / sqrt(variance + eps) * weight + bias`, with the statistics taken over a group's
    channels and every position.

    Parameters: `2 * C`, or none with `affine=False`.
    """

    identity = "group_norm@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    examples = ("input: [B, 6, H, W]\ngroup_norm(3)",)
    works_on = "channels"

    def solve(self, a: GroupNormArgs, rules: Rules) -> None:
        size = rules.quotient(a.C, a.num_groups, "{0} channels do not split into {1} groups", "num_groups")
        require_spread(rules, self.name, product((a.B, size, *a.between)))

    def mistakes(self, a: GroupNormArgs) -> Iterator[Mistake]:
        advice = _REMOVE_IT if a.C == 1 else Advice("use fewer groups", {"num_groups": 1})
        return single_value(self.name, a.x, product((a.C // a.num_groups, *a.between)), "0", advice)

    def weights(self, a: GroupNormArgs) -> Weights:
        return affine_weights(a.C, a.affine)

    def torch(self, a: GroupNormArgs) -> Lowering:
        eps = unless(a.eps, TORCH_EPS)
        if not a.affine:
            return call("F.group_norm", a.x, a.num_groups, eps=eps)
        return new("nn.GroupNorm", a.num_groups, a.C, eps=eps)


class InstanceNormArgs(ChannelArgs):
    _ = KEYWORD_ONLY
    eps = eps_argument(TORCH_EPS)
    affine = Flag.field(False, AFFINE.help)
    num_features = Size.field(INFERRED, "The number of channels.", dim="C")


class InstanceNorm(BuiltIn[InstanceNormArgs]):
    """Standardises each channel of each example, over 1 to 3 spatial axes.

    `out = (x - mean) / sqrt(variance + eps)`, then a gain and a bias with `affine=True`. It keeps no running
    statistics.

    Parameters: none, or `2 * C` with `affine=True`.
    """

    identity = "instance_norm@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    examples = ("input: [B, 3, 5, 7]\ninstance_norm()", "input: [B, 3, L]\ninstance_norm(affine=True)")
    works_on = "channels"

    def solve(self, a: InstanceNormArgs, rules: Rules) -> None:
        require_spread(rules, self.name, product(spatial_sizes(a.x, rules)))

    def weights(self, a: InstanceNormArgs) -> Weights:
        return affine_weights(a.C, a.affine)

    def torch(self, a: InstanceNormArgs) -> Lowering:
        eps = unless(a.eps, TORCH_EPS)
        if not a.affine:
            return call("F.instance_norm", a.x, eps=eps)
        if a.for_any_input:
            # A group for each channel is the same function with the same weights, at any rank.
            return new("nn.GroupNorm", a.C, a.C, eps=eps)
        return new(_INSTANCE_NORMS[a.x.rank], a.C, eps=eps, affine=True)


class L2NormArgs(Args):
    dim = Axis.field(-1, "The axis along which the vectors lie.", sample=(1,))
    _ = KEYWORD_ONLY
    eps = eps_argument(1e-6)
    over_batch = OVER_BATCH


class L2Norm(BuiltIn[L2NormArgs]):
    """Scales the vectors along one axis to unit length.

    `out = x / max(norm(x), eps)`, with the norm in at least float32. It has no parameters.
    """

    identity = "l2_norm@1"
    ports = "x[B, ...] -> out[B, ...]"
    examples = ("input: [B, T, 7]\nl2_norm()",)

    def solve(self, a: L2NormArgs, rules: Rules) -> None:
        mixed_axis(a, rules, "dim", batch=a.over_batch)

    def mistakes(self, a: L2NormArgs) -> Iterator[Mistake]:
        return single_value(self.name, a.x, a.x.shape[a.dim], "only its sign", longer_axis(a.x) or _REMOVE_IT)

    def torch(self, a: L2NormArgs) -> Lowering:
        return call("impl/normalization.py:unit_length", a.x, dim=a.dim, eps=a.eps)


class LocalResponseArgs(Args):
    size = Int.field(REQUIRED, "How many neighbouring channels are averaged.")
    alpha = Float.field(1e-4, "Multiplies their mean square.", low=0, sample=(0.5,))
    beta = Float.field(0.75, "The exponent.", sample=(0.5,))
    k = Float.field(1.0, "Keeps the divisor away from zero.", above=0, sample=(2.0,))


class LocalResponseNorm(BuiltIn[LocalResponseArgs]):
    """AlexNet's normalisation over neighbouring channels.

    `out = x / (k + alpha * mean(x ** 2)) ** beta`, where channels beyond the ends count as 0. It has no
    parameters.
    """

    identity = "local_response_norm@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    examples = ("input: [B, 7, H, W]\nlocal_response_norm(5)", "input: [B, 3, L]\nlocal_response_norm(2)")
    works_on = "channels"
    mixes = (1,)

    def solve(self, a: LocalResponseArgs, rules: Rules) -> None:
        spatial_sizes(a.x, rules)

    def memory(self, a: LocalResponseArgs) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=2 * size, scratch=2 * size)

    def torch(self, a: LocalResponseArgs) -> Lowering:
        return call(
            "impl/normalization.py:local_response_norm", a.x, a.size, alpha=a.alpha, beta=a.beta, k=a.k
        )


class AdaptiveNormArgs(Args):
    _ = KEYWORD_ONLY
    eps = eps_argument(1e-5)
    params: Port
    P: Dim


class AdaptiveNorm(BuiltIn[AdaptiveNormArgs]):
    """Standardises, then applies a scale and a shift that each example brings (AdaIN).

    `out = normalized * (1 + scale) + shift`, where `params` holds `C` scales and then `C` shifts. An image
    or volume `[B, C, ...]` is standardised over each channel's positions. A sequence `[B, T, C]` is
    standardised over its last axis. It has no parameters.
    """

    identity = "adaptive_norm@1"
    ports = "x[B, ...], params[B, P] -> out[B, ...]"
    examples = (
        "input x: [B, 3, H, W]\ninput style: [B, 5]\nadaptive_norm(x, linear(style))",
        "input x: [B, T, 7]\ninput params: [B, 14]\nadaptive_norm(x, params)",
    )

    def solve(self, a: AdaptiveNormArgs, rules: Rules) -> None:
        rules.rank(a.x, 4, 3, 5)
        sequence = a.x.rank == 3
        a.works_on, a.mixes = (None, (-1,)) if sequence else ("channels", None)
        message = "params must hold a scale and a shift for each channel, {1} values, but has {0}"
        rules.equal(a.P, 2 * a.x.shape[-1 if sequence else 1], message)

    def mistakes(self, a: AdaptiveNormArgs) -> Iterator[Mistake]:
        return single_value(self.name, a.x, product(a.x.shape[2:]), "0", _REMOVE_IT.text)

    def memory(self, a: AdaptiveNormArgs) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=size, scratch=size)

    def torch(self, a: AdaptiveNormArgs) -> Lowering:
        if a.x.rank == 3:
            return call("impl/normalization.py:adaptive_layer_norm", a.x, a.params, eps=a.eps)
        return call("impl/normalization.py:adaptive_instance_norm", a.x, a.params, eps=a.eps)


class AdaLNZeroArgs(WidthArgs):
    _ = KEYWORD_ONLY
    eps = eps_argument(1e-6)
    gate = Flag.field(True, "Also return the gate.")
    C: Dim


class AdaLNZero(BuiltIn[AdaLNZeroArgs]):
    """DiT's layer norm, whose shift, scale and residual gate come from a conditioning vector.

    `shift, scale, gate = proj(silu(cond))` and `out = layer_norm(x) * (1 + scale) + shift`. The projection
    starts at zero, so a branch that is multiplied by `gate` starts switched off.

    Parameters: `3 * D * (C + 1)`, or `2 * D * (C + 1)` with `gate=False`.
    """

    identity = "adaln_zero@1"
    ignores_sizes = True
    ports = "x[B, T, D], cond[B, C] -> out[B, T, D], gate[B, T, D]"
    examples = (
        "input x: [B, T, 7]\ninput cond: [B, 5]\nh, gate = adaln_zero(x, cond)\nx + gate * linear(h)",
        "input x: [B, T, 7]\ninput cond: [B, 5]\nadaln_zero(x, cond, gate=False)",
    )
    features = -1
    mixes = (-1,)

    def pattern(self, a: AdaLNZeroArgs) -> str:
        return self.ports if a.gate else self.ports.removesuffix(", gate[B, T, D]")

    def weights(self, a: AdaLNZeroArgs) -> Weights:
        return linear_weights("proj", a.C, (3 if a.gate else 2) * a.D, bias=True)

    def mistakes(self, a: AdaLNZeroArgs) -> Iterator[Mistake]:
        return single_value(self.name, a.x, a.D, "0", _REMOVE_IT.text)

    def macs(self, a: AdaLNZeroArgs) -> Dim:
        return product((a.B, *self.weights(a)["proj.weight"]))

    def memory(self, a: AdaLNZeroArgs) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=size + a.B * a.D, scratch=size, stored=(size, 3 * a.B * a.D))

    def torch(self, a: AdaLNZeroArgs) -> Lowering:
        return new("impl/normalization.py:AdaLNZero", a.D, a.C, eps=a.eps, gate=a.gate)


class DynamicTanhArgs(WidthArgs):
    dim = Size.field(INFERRED, "Width of the last axis.", dim="D")
    _ = KEYWORD_ONLY
    init_alpha = Float.field(1.0, "The starting value of alpha.", sample=(0.5,))
    affine = AFFINE


class DynamicTanh(BuiltIn[DynamicTanhArgs]):
    """A scaled tanh that stands in for a layer norm, with no statistics (DyT).

    `out = tanh(alpha * x) * weight + bias`, with one `alpha`, and the gain and bias on the last axis.

    Parameters: `2 * D + 1`, or 1 with `affine=False`.
    """

    identity = "dy_tanh@1"
    ports = "x[B, ..., D] -> out[B, ..., D]"
    examples = ("input: [B, T, 7]\ndy_tanh()",)
    mixes = ()

    def weights(self, a: DynamicTanhArgs) -> Weights:
        return {"alpha": (1,), **affine_weights(a.D, a.affine)}

    def memory(self, a: DynamicTanhArgs) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=size, scratch=size)

    def torch(self, a: DynamicTanhArgs) -> Lowering:
        width = (a.D,) if a.affine else ()
        return new("impl/normalization.py:DynamicTanh", *width, init_alpha=a.init_alpha)


class GlobalResponseNormArgs(ChannelArgs):
    _ = KEYWORD_ONLY
    eps = eps_argument(1e-6)


class GlobalResponseNorm(BuiltIn[GlobalResponseNormArgs]):
    """ConvNeXt V2's global response normalisation, which makes channels compete.

    With `n` the norm of each channel over its positions, `out = x + weight * x * n / (mean(n) + eps) + bias`.
    The weight and the bias start at zero, so it starts as the identity.

    Parameters: `2 * C`.
    """

    identity = "grn@1"
    ports = "x[B, C, H, W] -> out[B, C, H, W]"
    examples = ("input: [B, 3, H, W]\ngrn()",)
    works_on = "channels"

    def weights(self, a: GlobalResponseNormArgs) -> Weights:
        return affine_weights(a.C, affine=True)

    def torch(self, a: GlobalResponseNormArgs) -> Lowering:
        return new("impl/normalization.py:GlobalResponseNorm", a.C, eps=a.eps)
