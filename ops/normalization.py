"""Layers that standardise or rescale activations."""

from types import MappingProxyType

from netdsl.operators import (
    INFERRED,
    KEYWORD_ONLY,
    REQUIRED,
    Args,
    Dim,
    Flag,
    Float,
    Int,
    Lowering,
    Operator,
    Rules,
    Size,
    Weights,
    call,
    linear_weights,
    new,
    product,
    reference,
    unless,
)
from netdsl.operators.declaration import Memory
from netdsl.operators.stepping import CACHE, uncalled

from ._spatial import spatial_sizes

TORCH_EPS = 1e-5
AFFINE = Flag("affine", True, "Learn a gain and a bias for each feature.")
NEEDS_AFFINE = ("affine=True", lambda a: a.affine)


def eps_argument(default: float) -> Float:
    return Float("eps", default, "Keeps the divisor away from zero.", above=0, sample=(0.01,))


def affine_weights(width: Dim, affine: bool) -> Weights:
    return {"weight": (width,), "bias": (width,)} if affine else {}


def require_spread(rules: Rules, layer: str, values: Dim) -> None:
    """torch refuses to take the statistics of a single value."""
    rules.at_least(values, 2, f"{layer} needs at least 2 values to take statistics over, but has {{0}}")


class LayerNorm(Operator):
    """Standardises the last axis.

    `out = (x - mean) / sqrt(variance + eps) * weight + bias`, with the statistics in at least float32.

    Parameters: `2 * D`, or `D` without the bias, or none with `affine=False`.
    """

    identity = "layer_norm@1"
    ignores_sizes = True
    ports = "x[B, ..., D] -> out[B, ..., D]"
    arguments = (
        KEYWORD_ONLY,
        eps_argument(TORCH_EPS),
        AFFINE,
        Flag("bias", True, "Learn the bias as well as the gain.", needs=NEEDS_AFFINE),
    )
    examples = ("input: [B, T, 7]\nlayer_norm()",)
    works_on = "last"
    mixes = (-1,)
    optimized = MappingProxyType({"nn.LayerNorm": "impl/lean_norms.py:LeanLayerNorm"})

    def weights(self, a: Args) -> Weights:
        return {"weight": (a.D,)} if a.affine and not a.bias else affine_weights(a.D, a.affine)

    def memory(self, a: Args) -> Memory:
        statistics = 2 * product(a.x.shape[:-1])
        return Memory(saved=statistics, scratch=statistics)

    def torch(self, a: Args) -> Lowering:
        eps = unless(a.eps, TORCH_EPS)
        if not a.affine:
            return call("F.layer_norm", a.x, (a.D,), eps=eps)
        return new("nn.LayerNorm", a.D, eps=eps, bias=unless(a.bias, True))


class RMSNorm(Operator):
    """Divides the last axis by its root mean square.

    `out = x / sqrt(mean(x ** 2) + eps) * weight`, with the statistics in at least float32.

    Parameters: `D`, or none with `affine=False`.
    """

    identity = "rms_norm@1"
    ignores_sizes = True
    ports = "x[B, ..., D] -> out[B, ..., D]"
    arguments = (
        KEYWORD_ONLY,
        eps_argument(1e-6),
        Flag("affine", True, "Learn a gain for each feature."),
        Flag("zero_centered", False, "Use the gain `1 + weight`, from a weight of 0.", needs=NEEDS_AFFINE),
    )
    examples = ("input: [B, T, 7]\nrms_norm()",)
    works_on = "last"
    mixes = (-1,)
    optimized = MappingProxyType({"impl/normalization.py:RMSNorm": "impl/lean_norms.py:LeanRMSNorm"})

    def weights(self, a: Args) -> Weights:
        return {"weight": (a.D,)} if a.affine else {}

    def memory(self, a: Args) -> Memory:
        size, rows = product(a.x.shape), product(a.x.shape[:-1])
        if a.x.dtype in ("float16", "bfloat16"):  # It works on a float32 copy.
            return Memory(
                "nothing", saved=(2 + 2 * a.affine) * size + 2 * rows, scratch=(4 + 2 * a.affine) * size
            )
        return Memory(saved=a.affine * size + rows, scratch=a.affine * size + rows)

    def torch(self, a: Args) -> Lowering:
        if not a.affine:
            return call("F.rms_norm", a.x, (a.D,), eps=a.eps)
        return new("impl/normalization.py:RMSNorm", a.D, eps=a.eps, zero_centered=a.zero_centered)

    def cached(self, a: Args, time: Dim) -> Lowering | None:
        """It has no state, but a step of one token has a shorter way."""
        if not a.affine or a.zero_centered:
            return None
        find = reference("impl/shortcuts.py:quick_norm")
        return call("impl/shortcuts.py:by_shortcut", uncalled(self.torch(a)), a.x, CACHE, find)


class BatchNorm(Operator):
    """Standardises each channel over the batch and every position.

    `out = (x - mean) / sqrt(variance + eps) * weight + bias`. Training uses the batch's statistics, so torch
    then needs more than one value for each channel. Evaluation uses the running statistics.

    Parameters: `2 * C`, or none with `affine=False`.
    """

    identity = "batch_norm@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    arguments = (
        KEYWORD_ONLY,
        eps_argument(TORCH_EPS),
        Float(
            "momentum",
            0.1,
            "The share of each batch in the running statistics.",
            low=0,
            high=1,
            needs=("track_running_stats=True", lambda a: a.track_running_stats),
            sample=(0.5,),
        ),
        AFFINE,
        Flag("track_running_stats", True, "Keep running statistics. If not, evaluation uses the batch's."),
        Size("num_features", INFERRED, "The number of channels."),
        Int("axis", 1, "The axis that holds the channels.", low=-16, high=15, sample=(-1,)),
    )
    examples = ("input: [B, 3, H, W]\nbatch_norm()", "input: [B, T, 7]\nbatch_norm(axis=-1)")

    def solve(self, a: Args, rules: Rules) -> None:
        a.axis = rules.axis(a.x, "axis")
        a.works_on = None if rules.given("axis") else "channels"
        a.mixes = () if a.track_running_stats else None  # Generation runs in eval mode.
        message = f"num_features is {{0}}, but axis {a.axis} has {{1}} channels"
        rules.equal(a.num_features, a.x.shape[a.axis], message, "num_features")
        if not a.track_running_stats:
            require_spread(rules, self.name, product(a.x.shape[: a.axis] + a.x.shape[a.axis + 1 :]))

    def weights(self, a: Args) -> Weights:
        return affine_weights(a.num_features, a.affine)

    def buffers(self, a: Args) -> Weights:
        if not a.track_running_stats:
            return {}
        channels = (a.num_features,)
        return {"running_mean": channels, "running_var": channels, "num_batches_tracked": ()}

    def torch(self, a: Args) -> Lowering:
        options = {
            "eps": unless(a.eps, TORCH_EPS),
            "momentum": unless(a.momentum, 0.1),
            "affine": unless(a.affine, True),
            "track_running_stats": unless(a.track_running_stats, True),
        }
        if a.axis == 1 and a.x.rank <= 5:
            return new(f"nn.BatchNorm{max(1, a.x.rank - 2)}d", a.num_features, **options)
        return new("impl/normalization.py:AxisBatchNorm", a.num_features, axis=a.axis, **options)


class GroupNorm(Operator):
    """Standardises each group of channels within each example.

    `out = (x - mean) / sqrt(variance + eps) * weight + bias`, with the statistics taken over a group's
    channels and every position.

    Parameters: `2 * C`, or none with `affine=False`.
    """

    identity = "group_norm@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    arguments = (
        Size("num_groups", REQUIRED, "How many groups the channels form."),
        KEYWORD_ONLY,
        Size("num_channels", INFERRED, "The number of channels.", dim="C"),
        eps_argument(TORCH_EPS),
        AFFINE,
    )
    examples = ("input: [B, 6, H, W]\ngroup_norm(3)",)
    works_on = "channels"

    def solve(self, a: Args, rules: Rules) -> None:
        size = rules.quotient(a.C, a.num_groups, "{0} channels do not split into {1} groups", "num_groups")
        require_spread(rules, self.name, product((a.B, size, *a.between)))

    def weights(self, a: Args) -> Weights:
        return affine_weights(a.C, a.affine)

    def torch(self, a: Args) -> Lowering:
        eps = unless(a.eps, TORCH_EPS)
        if not a.affine:
            return call("F.group_norm", a.x, a.num_groups, eps=eps)
        return new("nn.GroupNorm", a.num_groups, a.C, eps=eps)


class InstanceNorm(Operator):
    """Standardises each channel of each example, over 1 to 3 spatial axes.

    `out = (x - mean) / sqrt(variance + eps)`, then a gain and a bias with `affine=True`. It keeps no running
    statistics.

    Parameters: none, or `2 * C` with `affine=True`.
    """

    identity = "instance_norm@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    arguments = (
        KEYWORD_ONLY,
        eps_argument(TORCH_EPS),
        Flag("affine", False, AFFINE.help),
        Size("num_features", INFERRED, "The number of channels.", dim="C"),
    )
    examples = ("input: [B, 3, 5, 7]\ninstance_norm()", "input: [B, 3, L]\ninstance_norm(affine=True)")
    works_on = "channels"

    def solve(self, a: Args, rules: Rules) -> None:
        require_spread(rules, self.name, product(spatial_sizes(a.x, rules)))

    def weights(self, a: Args) -> Weights:
        return affine_weights(a.C, a.affine)

    def torch(self, a: Args) -> Lowering:
        eps = unless(a.eps, TORCH_EPS)
        if not a.affine:
            return call("F.instance_norm", a.x, eps=eps)
        return new(f"nn.InstanceNorm{a.x.rank - 2}d", a.C, eps=eps, affine=True)


class L2Norm(Operator):
    """Scales the vectors along one axis to unit length.

    `out = x / max(norm(x), eps)`, with the norm in at least float32. It has no parameters.
    """

    identity = "l2_norm@1"
    ports = "x[B, ...] -> out[B, ...]"
    arguments = (
        Int("dim", -1, "The axis along which the vectors lie.", low=-16, high=15, sample=(1,)),
        KEYWORD_ONLY,
        eps_argument(1e-6),
    )
    examples = ("input: [B, T, 7]\nl2_norm()",)

    def solve(self, a: Args, rules: Rules) -> None:
        a.mixes = (rules.axis(a.x, "dim"),)

    def torch(self, a: Args) -> Lowering:
        return call("impl/normalization.py:unit_length", a.x, dim=a.dim, eps=a.eps)


class AdaptiveNorm(Operator):
    """Standardises, then applies a scale and a shift that each example brings (AdaIN).

    `out = normalized * (1 + scale) + shift`, where `params` holds `C` scales and then `C` shifts. An image
    or volume `[B, C, ...]` is standardised over each channel's positions. A sequence `[B, T, C]` is
    standardised over its last axis. It has no parameters.
    """

    identity = "adaptive_norm@1"
    ports = "x[B, ...], params[B, P] -> out[B, ...]"
    arguments = (KEYWORD_ONLY, eps_argument(1e-5))
    examples = (
        "input x: [B, 3, H, W]\ninput style: [B, 5]\nadaptive_norm(x, linear(style))",
        "input x: [B, T, 7]\ninput params: [B, 14]\nadaptive_norm(x, params)",
    )

    def solve(self, a: Args, rules: Rules) -> None:
        rules.rank(a.x, 4, 3, 5)
        sequence = a.x.rank == 3
        a.works_on, a.mixes = (None, (-1,)) if sequence else ("channels", None)
        message = "params must hold a scale and a shift for each channel, {1} values, but has {0}"
        rules.equal(a.P, 2 * a.x.shape[-1 if sequence else 1], message)

    def memory(self, a: Args) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=size, scratch=size)

    def torch(self, a: Args) -> Lowering:
        kind = "layer" if a.x.rank == 3 else "instance"
        return call(f"impl/normalization.py:adaptive_{kind}_norm", a.x, a.params, eps=a.eps)


class AdaLNZero(Operator):
    """DiT's layer norm, whose shift, scale and residual gate come from a conditioning vector.

    `shift, scale, gate = proj(silu(cond))` and `out = layer_norm(x) * (1 + scale) + shift`. The projection
    starts at zero, so a branch that is multiplied by `gate` starts switched off.

    Parameters: `3 * D * (C + 1)`, or `2 * D * (C + 1)` with `gate=False`.
    """

    identity = "adaln_zero@1"
    ignores_sizes = True
    ports = "x[B, T, D], cond[B, C] -> out[B, T, D], gate[B, T, D]"
    arguments = (KEYWORD_ONLY, eps_argument(1e-6), Flag("gate", True, "Also return the gate."))
    examples = (
        "input x: [B, T, 7]\ninput cond: [B, 5]\nh, gate = adaln_zero(x, cond)\nx + gate * linear(h)",
        "input x: [B, T, 7]\ninput cond: [B, 5]\nadaln_zero(x, cond, gate=False)",
    )
    features = -1
    mixes = (-1,)

    def pattern(self, a: Args) -> str:
        return self.ports if a.gate else self.ports.removesuffix(", gate[B, T, D]")

    def weights(self, a: Args) -> Weights:
        return linear_weights("proj", a.C, (3 if a.gate else 2) * a.D, bias=True)

    def macs(self, a: Args) -> Dim:
        return product((a.B, *self.weights(a)["proj.weight"]))

    def memory(self, a: Args) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=size + a.B * a.D, scratch=size, stored=(size, 3 * a.B * a.D))

    def torch(self, a: Args) -> Lowering:
        return new("impl/normalization.py:AdaLNZero", a.D, a.C, eps=a.eps, gate=a.gate)


class DynamicTanh(Operator):
    """A scaled tanh that stands in for a layer norm, with no statistics (DyT).

    `out = tanh(alpha * x) * weight + bias`, with one `alpha`, and the gain and bias on the last axis.

    Parameters: `2 * D + 1`, or 1 with `affine=False`.
    """

    identity = "dy_tanh@1"
    ports = "x[B, ..., D] -> out[B, ..., D]"
    arguments = (
        Size("dim", INFERRED, "Width of the last axis.", dim="D"),
        KEYWORD_ONLY,
        Float("init_alpha", 1.0, "The starting value of alpha.", sample=(0.5,)),
        AFFINE,
    )
    examples = ("input: [B, T, 7]\ndy_tanh()",)
    mixes = ()

    def weights(self, a: Args) -> Weights:
        return {"alpha": (1,), **affine_weights(a.D, a.affine)}

    def memory(self, a: Args) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=size, scratch=size)

    def torch(self, a: Args) -> Lowering:
        width = (a.D,) if a.affine else ()
        return new("impl/normalization.py:DynamicTanh", *width, init_alpha=a.init_alpha)


class GlobalResponseNorm(Operator):
    """ConvNeXt V2's global response normalisation, which makes channels compete.

    With `n` the norm of each channel over its positions, `out = x + weight * x * n / (mean(n) + eps) + bias`.
    The weight and the bias start at zero, so it starts as the identity.

    Parameters: `2 * C`.
    """

    identity = "grn@1"
    ports = "x[B, C, H, W] -> out[B, C, H, W]"
    arguments = (KEYWORD_ONLY, eps_argument(1e-6))
    examples = ("input: [B, 3, H, W]\ngrn()",)
    works_on = "channels"

    def weights(self, a: Args) -> Weights:
        return affine_weights(a.C, affine=True)

    def torch(self, a: Args) -> Lowering:
        return new("impl/normalization.py:GlobalResponseNorm", a.C, eps=a.eps)
