"""Layers that act only while training, most of them by adding noise."""

from netdsl.operators.arguments import KEYWORD_ONLY, Flag, Float, Int
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, Port, call, new
from netdsl.operators.positions import SamePosition
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import product

from ._axes import Axis
from ._base import BuiltIn
from ._spatial import spatial_sizes
from .arithmetic import PairArgs, same_dtype

#: By the input's rank.
_CHANNEL_DROPOUTS = {3: "nn.Dropout1d", 4: "nn.Dropout2d", 5: "nn.Dropout3d"}


class DropoutArgs(Args):
    p = Float.field(0.1, "Probability of zeroing an element.", low=0, high=1, sample=(0.0, 1.0))
    _ = KEYWORD_ONLY
    channels = Flag.field(
        False, "Zero whole channels of `[B, C, ...]`, as `nn.Dropout1d` to `nn.Dropout3d` do."
    )


class Dropout(BuiltIn[DropoutArgs]):
    """Zeroes random elements while training.

    Each element is zeroed with probability `p`, and the others are scaled by `1 / (1 - p)`. In eval mode
    the input passes unchanged.
    """

    identity = "dropout@1"
    ports = "x[B, ...] -> out[B, ...]"
    examples = ("input: [B, T, 7]\nlinear(11)\ndropout(0.2)",)
    passes = "all"
    mixes = ()

    def solve(self, a: DropoutArgs, rules: Rules) -> None:
        if a.channels:
            spatial_sizes(a.x, rules)
            a.works_on = "channels"

    def reads(self, a: DropoutArgs) -> SamePosition:
        return SamePosition(packs=not a.channels)

    def memory(self, a: DropoutArgs) -> Memory:
        mask = product(a.x.shape[:2] if a.channels else a.x.shape) if a.p else 0
        return Memory("nothing", saved=mask, view="in_inference" if a.p else True)

    def torch(self, a: DropoutArgs) -> Lowering:
        return new(_CHANNEL_DROPOUTS[a.x.rank] if a.channels else "nn.Dropout", a.p)


class DropPathArgs(Args):
    drop_prob = Float.field(0.0, "Probability of zeroing an example.", low=0, high=1, sample=(0.0, 1.0))
    _ = KEYWORD_ONLY
    scale_by_keep = Flag.field(True, "Scale the kept examples by `1 / (1 - drop_prob)`.")


class DropPath(BuiltIn[DropPathArgs]):
    """Zeroes whole examples while training: stochastic depth for a residual branch.

    Each example is zeroed with probability `drop_prob`. In eval mode the input passes unchanged.
    """

    identity = "drop_path@1"
    ports = "x[B, ...] -> out[B, ...]"
    examples = ("input: [B, T, 7]\nx + drop_path(linear(7), 0.1)",)
    passes = "all"
    mixes = ()

    def solve(self, a: DropPathArgs, rules: Rules) -> None:
        if not a.x.rank:
            rules.refuse("`drop_path` drops examples, and a scalar has none", advice="use `dropout`")

    def reads(self, a: DropPathArgs) -> SamePosition:
        return SamePosition(packs=False)

    def memory(self, a: DropPathArgs) -> Memory:
        return Memory("nothing", view="in_inference" if a.drop_prob else True)

    def torch(self, a: DropPathArgs) -> Lowering:
        return new("impl/regularization.py:DropPath", a.drop_prob, scale_by_keep=a.scale_by_keep)


class JitterArgs(Args):
    amount = Float.field(0.01, "How far a factor may lie from 1.", low=0, sample=(0.0, 0.5))


class Jitter(BuiltIn[JitterArgs]):
    """Multiplies each element by a random factor near 1 while training, as Mixtral does before its router.

    The factors are uniform from `1 - amount` to `1 + amount`. In eval mode the input passes unchanged.
    """

    identity = "jitter@1"
    ports = "x[B, ...] -> out[B, ...]"
    examples = ("input: [B, T, 7]\nlinear(11)\njitter(0.1)",)
    passes = "all"
    mixes = ()

    def reads(self, a: JitterArgs) -> SamePosition:
        return SamePosition(packs=False)

    def memory(self, a: JitterArgs) -> Memory:
        return Memory("nothing", saved=product(a.x.shape), view="in_inference")

    def torch(self, a: JitterArgs) -> Lowering:
        return new("impl/regularization.py:Jitter", a.amount)


class MaskSpansArgs(Args):
    p = Float.field(0.05, "The share of the axis that the spans add up to.", low=0, high=1, sample=(0.5,))
    length = Int.field(10, "The length of a span.", sample=(1, 2))
    _ = KEYWORD_ONLY
    min_spans = Int.field(0, "The least number of spans in an example.", low=0, sample=(1,))
    axis = Axis.field(-1, "The axis that the spans lie on.", sample=(1,))
    mask: Port | None
    #: `axis`, counted from 0.
    span_axis: int


class MaskSpans(BuiltIn[MaskSpansArgs]):
    """Zeroes random spans along one axis while training: SpecAugment, as `transformers` has it.

    An example with `n` positions gets `p * n / length` spans, rounded up or down at random, or `min_spans`
    if that is more, as far as they fit. They start at different positions, and may overlap. `mask` is
    `[B, n]` and False at padding, which must come last: spans then cover only what comes before it. In eval
    mode the input passes unchanged.
    """

    identity = "mask_spans@1"
    ports = "x[B, ...], mask?[B, N]:bool -> out[B, ...]"
    examples = (
        "input: [B, 5, T]\nmask_spans(0.3, 2)",
        "input x: [B, T, 5]\ninput keep: bool[B, T]\nmask_spans(x, 0.3, 2, axis=1, mask=keep)",
    )
    passes = "all"
    mixes = ()

    def solve(self, a: MaskSpansArgs, rules: Rules) -> None:
        a.span_axis = rules.axis(a.x, "axis")
        if a.span_axis == 0:
            rules.refuse("`mask_spans` works within each example, so `axis` cannot be the first")
        if a.mask:
            message = "the mask has {0} positions, but the axis has {1}"
            rules.equal(a.mask.shape[1], a.x.shape[a.span_axis], message, "mask")

    def reads(self, a: MaskSpansArgs) -> None:
        """The spans depend on the length of the whole axis, so no position can be skipped."""

    def memory(self, a: MaskSpansArgs) -> Memory:
        return Memory("nothing", view="in_inference")

    def torch(self, a: MaskSpansArgs) -> Lowering:
        return new("impl/regularization.py:MaskSpans", a.p, a.length, a.min_spans, a.span_axis)


class SampleNormalArgs(Args):
    _ = KEYWORD_ONLY
    in_eval = Flag.field(False, "Draw in eval mode too.")
    mean: Port


class SampleNormal(BuiltIn[SampleNormalArgs]):
    """Draws from a diagonal Gaussian, with gradients for its mean and variance.

    `out = mean + exp(log_var / 2) * noise` with standard normal noise: the reparameterisation of a
    variational autoencoder. In eval mode the result is `mean`, unless `in_eval=True`.
    """

    identity = "sample_normal@1"
    ports = "mean[B, ...], log_var[B, ...] -> out[B, ...]"
    examples = ("input: [B, 13]\nsample_normal(linear(5), linear())",)
    mixes = ()

    def reads(self, a: SampleNormalArgs) -> SamePosition:
        return SamePosition(packs=False)

    def memory(self, a: SampleNormalArgs) -> Memory:
        size = product(a.mean.shape)
        if a.in_eval:
            return Memory("nothing", saved=2 * size, scratch=2 * size)
        return Memory("nothing", saved=2 * size, view="in_inference")

    def torch(self, a: SampleNormalArgs) -> Lowering:
        return new("impl/regularization.py:SampleNormal", in_eval=a.in_eval)


class IfTraining(BuiltIn[PairArgs]):
    """Gives `a` while training, and `b` in eval mode.

    Both are computed in both modes. Only the one that is given gets a gradient.
    """

    identity = "if_training@1"
    ports = "a[...]:any, b[...]:any -> out[...]"
    examples = ("input: [B, 7]\nh = linear(5)\nif_training(h, softmax(h))",)
    mixes = ()
    keeps = "nothing"

    def solve(self, a: PairArgs, rules: Rules) -> None:
        same_dtype(rules, a.a, a.b)

    def reads(self, a: PairArgs) -> SamePosition:
        return SamePosition(packs=False)

    def torch(self, a: PairArgs) -> Lowering:
        return new("impl/regularization.py:IfTraining")


class AlsoRunArgs(Args):
    other: Port


class AlsoRun(BuiltIn[AlsoRunArgs]):
    """Passes `x` on, and has `other` computed although nothing reads it.

    That is for a call that is made for its effect, as a batch norm updates its running statistics.
    What ends in `unused(...)` does not run.
    """

    identity = "also_run@1"
    ports = "x[...]:any, other[*]:any -> out[...]"
    examples = ("input: [B, 7]\nalso_run(linear(x, 5), batch_norm(x))",)
    keeps = "nothing"
    returns_view = True

    def solve(self, a: AlsoRunArgs, rules: Rules) -> None:
        a.has_batch = a.x.has_batch

    def torch(self, a: AlsoRunArgs) -> Lowering:
        return call("impl/regularization.py:also_run", a.x, a.other)
