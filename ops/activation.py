"""Activations and other functions that keep their input's shape."""

from collections.abc import Iterator
from functools import partial

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Float, Size
from netdsl.operators.axes import example_axes
from netdsl.operators.declaration import Memory, Record, Weights
from netdsl.operators.lowering import Lowering, Port, call, infix, method, new, reference, unless
from netdsl.operators.meanings import Kind, Meaning, Mistake, Need
from netdsl.operators.pattern import DTYPES
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import called_with
from netdsl.shapes.dims import Dim, is_open, product, show_shape

from ._axes import OVER_BATCH, Axis, longer_axis, mixed_axis
from ._base import BuiltIn, declare
from ._dtypes import TORCH_DTYPES, check_float16, scalar
from ._extremes import clamped, follow_each


class Elementwise(BuiltIn[Record]):
    ports = "x[B, ...] -> out[B, ...]"
    mixes: tuple[int, ...] | None = ()


class Function(Elementwise[Record]):
    """A torch function whose keywords and defaults are the operator's arguments."""

    function: str

    def solve(self, a: Record, rules: Rules) -> None:
        for name in self.by_name:
            if isinstance(value := vars(a)[name], float):
                scalar(rules, name, value, a.x.dtype)

    def torch(self, a: Record) -> Lowering:
        keywords = {name: unless(vars(a)[name], default) for name, default in self.defaults.items()}
        return call(self.function, a.x, **keywords)


class Activation(Function[Record]):
    gives: Kind | None = "bounded"


class Composed(Function[Args]):
    """It holds one more tensor of its input's size."""

    def memory(self, a: Args) -> Memory:
        size = product(a.x.shape)
        return Memory(self.keeps or "nothing", saved=size, scratch=size)


class Logistic(Function[Args]):
    gives = "probabilities"

    def needs(self, a: Args) -> Iterator[Need]:
        yield Need(a.x, "unsquashed")


def declare_function(
    module: str, example: str, base: type, function: str, doc: str, **others: object
) -> type:
    """A torch function without arguments. Its name fills the `{}` of `example`."""
    name = function.rpartition(".")[2]
    examples = (f"input: [B, T, 7]\n{example.format(name)}",)
    return declare(module, base, name, doc, function=function, examples=examples, **others)


_plain = partial(declare_function, __name__, "{}()")
_bounded, _logistic = partial(_plain, Activation), partial(_plain, Logistic)
_of_positive = partial(declare_function, __name__, "softplus()\n{}()", Function)
FUNCTIONS = [
    _bounded("torch.relu", "The rectified linear unit.\n\n`out = max(x, 0)`.", keeps="result"),
    _bounded("F.relu6", "A ReLU that saturates at 6.\n\n`out = min(max(x, 0), 6)`."),
    _bounded("F.silu", "The sigmoid linear unit, also called swish.\n\n`out = x * sigmoid(x)`."),
    _bounded("F.mish", "A smooth, self-gated activation.\n\n`out = x * tanh(softplus(x))`."),
    _bounded("F.hardswish", "A piecewise approximation of SiLU.\n\n`out = x * relu6(x + 3) / 6`."),
    _bounded(
        "torch.tanh",
        "The hyperbolic tangent, from -1 to 1.\n\n`out = (exp(x) - exp(-x)) / (exp(x) + exp(-x))`.",
        keeps="result",
    ),
    _logistic(
        "F.hardsigmoid", "A piecewise linear approximation of the sigmoid.\n\n`out = relu6(x + 3) / 6`."
    ),
    _logistic(
        "torch.sigmoid", "The logistic function, from 0 to 1.\n\n`out = 1 / (1 + exp(-x))`.", keeps="result"
    ),
    _plain(
        Function,
        "F.selu",
        "The self-normalising exponential linear unit.\n\n`out = 1.0507 * elu(x, alpha=1.6733)`.",
        gives="activated",
    ),
    _plain(Composed, "F.softsign", "A slow tanh.\n\n`out = x / (1 + abs(x))`."),
    _plain(Composed, "F.tanhshrink", "What tanh takes away.\n\n`out = x - tanh(x)`.", keeps="nothing"),
    _plain(Composed, "F.logsigmoid", "The logarithm of the sigmoid.\n\n`out = -softplus(-x)`."),
    _plain(Function, "torch.exp", "The exponential function.\n\n`out = e ** x`.", keeps="result"),
    _of_positive(
        "torch.log", "The natural logarithm.\n\n`out = ln(x)`, which is NaN below 0 and minus infinity at 0."
    ),
    _of_positive("torch.sqrt", "The square root.\n\n`out = x ** 0.5`, which is NaN below 0.", keeps="result"),
]


class Absolute(Function[Args]):
    """The absolute value.

    `out = max(x, -x)`.
    """

    identity = "abs@1"
    function = "torch.abs"
    ports = "x[B, ...]:number -> out[B, ...]"
    examples = ("input left: [B, 7]\ninput right: [B, 7]\nabs(left - right)",)

    def solve(self, a: Args, rules: Rules) -> None:
        follow_each(a, rules, lambda n: n if rules.proves(n, 0) else -n if rules.proves(0, n) else None)


class QuickGELU(Composed):
    """CLIP's sigmoid approximation of GELU.

    `out = x * sigmoid(1.702 * x)`.
    """

    identity = "quick_gelu@1"
    gives = "bounded"
    function = "impl/activation.py:quick_gelu"
    examples = ("input: [B, T, 7]\nquick_gelu()",)


class GELUArgs(Args):
    approximate = Choice.field("none", 'GPT-2\'s approximation is "tanh".', ("none", "tanh"))


class GELU(Activation[GELUArgs]):
    """The Gaussian error linear unit.

    `out = x * (1 + erf(x / sqrt(2))) / 2`.
    """

    identity = "gelu@1"
    function = "F.gelu"
    examples = ("input: [B, T, 7]\ngelu()",)


class ELUArgs(Args):
    alpha = Float.field(1.0, "The output tends to `-alpha` for negative inputs.", sample=(0.5,))


class ELU(Function[ELUArgs]):
    """The exponential linear unit.

    `out = x` above 0, and `alpha * (exp(x) - 1)` elsewhere.
    """

    identity = "elu@1"
    gives = "activated"
    function = "F.elu"
    examples = ("input: [B, T, 7]\nelu()",)


class CELUArgs(Args):
    alpha = Float.field(1.0, "The output tends to `-alpha` for negative inputs.", above=0, sample=(0.5,))


class CELU(Function[CELUArgs]):
    """An ELU whose slope is continuous for any `alpha`.

    `out = x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere.
    """

    identity = "celu@1"
    gives = "activated"
    function = "F.celu"
    examples = ("input: [B, T, 7]\ncelu()",)


class LeakyReLUArgs(Args):
    negative_slope = Float.field(0.01, "The slope below 0.")


class LeakyReLU(Function[LeakyReLUArgs]):
    """A ReLU with a fixed slope below 0.

    `out = x` above 0, and `negative_slope * x` elsewhere.
    """

    identity = "leaky_relu@1"
    gives = "activated"
    function = "F.leaky_relu"
    examples = ("input: [B, 3, H, W]\nleaky_relu(0.2)",)


class SoftplusArgs(Args):
    beta = Float.field(1.0, "Sharpness of the bend at 0.", above=0, sample=(2.0,))
    _ = KEYWORD_ONLY
    threshold = Float.field(20.0, "The result is `x` where `beta * x` is above this.", sample=(5.0,))


class Softplus(Activation[SoftplusArgs]):
    """A smooth ReLU whose output is positive.

    `out = log(1 + exp(beta * x)) / beta`.
    """

    identity = "softplus@1"
    function = "F.softplus"
    examples = ("input: [B, T, 7]\nsoftplus()",)


class SoftmaxArgs(Args):
    dim = Axis.field(-1, "The axis of the scores.", sample=(1,))
    _ = KEYWORD_ONLY
    over_batch = OVER_BATCH


class Softmax(Elementwise[SoftmaxArgs]):
    """Turns scores into probabilities along one axis.

    `out = exp(x) / sum(exp(x), dim)`.
    """

    identity = "softmax@1"
    gives: Kind = "probabilities"
    function = "softmax"
    examples = ("input: [B, T, 7]\nsoftmax()",)
    keeps = "result"

    def solve(self, a: SoftmaxArgs, rules: Rules) -> None:
        mixed_axis(a, rules, "dim", batch=a.over_batch)

    def meaning(self, a: SoftmaxArgs) -> Meaning:
        return Meaning(self.gives, a.dim % a.x.rank)

    def needs(self, a: SoftmaxArgs) -> Iterator[Need]:
        yield Need(a.x, "unsquashed", a.dim % a.x.rank)

    def mistakes(self, a: SoftmaxArgs) -> Iterator[Mistake]:
        if a.x.shape[a.dim] == 1:
            is_log, where = self.gives != "probabilities", f"axis {a.dim} of {show_shape(a.x.shape)}"
            message = f"{where} has one element, so `{self.name}` always gives {0 if is_log else 1}"
            advice = Advice(
                "for one score of yes or no, use `sigmoid()`", instead=None if is_log else "sigmoid()"
            )
            yield Mistake("W_SINGLE", message, longer_axis(a.x) or advice)

    def torch(self, a: SoftmaxArgs) -> Lowering:
        return method(a.x, self.function, dim=a.dim)


class LogSoftmax(Softmax):
    """Turns scores into log-probabilities along one axis.

    `out = x - log(sum(exp(x), dim))`, which is more exact than `log(softmax())`.
    """

    identity = "log_softmax@1"
    gives = "log-probabilities"
    function = "log_softmax"
    examples = ("input: [B, T, 7]\nlog_softmax()",)


def channel_axis(rules: Rules, x: Port, channels: Dim, version: int) -> int:
    """The axis of size `channels`: axis 1 or the last. If both match, version 1 ignores the features."""
    if not example_axes(x):
        what = "has only a batch axis" if x.has_batch else "is a scalar"
        rules.refuse(f"the input {what}, so it has no channels", argument="channels")
    if x.rank == 1:
        rules.equal(channels, x.shape[0], "`channels` is {0}, but the vector has {1} entries", "channels")
        return 0
    if version > 1 and x.features == x.rank - 1 and x.shape[-1] == channels:
        return x.rank - 1
    may_match = is_open(x.shape[1]) and x.features != x.rank - 1 and x.shape[-1] != channels
    axis = 1 if x.shape[1] == channels or may_match else x.rank - 1
    message = "`channels` is {0}, but neither axis 1 nor the last axis has that size"
    rules.equal(channels, x.shape[axis], message, "channels")
    return axis


class PReLUArgs(Args):
    channels = Size.field(1, "Number of slopes: 1, or one for each channel.", alias="num_parameters")
    _ = KEYWORD_ONLY
    init_value = Float.field(0.25, "The initial slope.", sample=(0.1,))
    axis: int


class PReLU(Elementwise[PReLUArgs]):
    """A ReLU with a learned slope below 0.

    `out = x` above 0, and `weight * x` elsewhere. The channels are on axis 1 or on the last axis, whichever
    has their size. If both have, they are on axis 1 unless the features are known to be last.

    Parameters: `channels`.
    """

    identity = "prelu@2"
    gives = "activated"
    examples = ("input: [B, 7]\nprelu()", "input: [B, 3, H, W]\nprelu(3)", "input: [B, T, 7]\nprelu(7)")

    def solve(self, a: PReLUArgs, rules: Rules) -> None:
        scalar(rules, "init_value", a.init_value, rules.dtype)
        a.axis = 1 if a.channels == 1 else channel_axis(rules, a.x, a.channels, self.version)

    def weights(self, a: PReLUArgs) -> Weights:
        return {"weight": (a.channels,)}

    def torch(self, a: PReLUArgs) -> Lowering:
        if a.axis == 0:  # A vector without a batch.
            module = new("nn.PReLU", a.channels, init=unless(a.init_value, 0.25))
            return method(called_with(module, method(a.x, "unsqueeze", 0)), "squeeze", 0)
        target = "nn.PReLU" if a.axis == 1 else "impl/activation.py:LastAxisPReLU"
        return new(target, a.channels, init=unless(a.init_value, 0.25))


class SnakeArgs(Args):
    channels = Size.field(1, "Number of frequencies: 1, or one for each channel.", alias="dim")
    _ = KEYWORD_ONLY
    alpha = Float.field(1.0, "The initial frequency.", above=0, sample=(0.5,))
    eps = Float.field(1e-9, "Keeps the divisor away from 0.", low=0)
    trailing: int


class Snake(Elementwise[SnakeArgs]):
    """A periodic activation with a learned frequency, used in audio models.

    `out = x + sin(alpha * x) ** 2 / (alpha + eps)`. The channels are on axis 1 or on the last axis, whichever
    has their size. If both have, they are on axis 1 unless the features are known to be last.

    Parameters: `channels`.
    """

    identity = "snake@2"
    examples = ("input: [B, 7]\nsnake()", "input: [B, 3, L]\nsnake(3)", "input: [B, T, 7]\nsnake(7)")

    def solve(self, a: SnakeArgs, rules: Rules) -> None:
        scalar(rules, "alpha", a.alpha, rules.dtype)
        if not a.x.rank:
            rules.rank(a.x, 1)
        a.trailing = (
            0 if a.channels == 1 else a.x.rank - 1 - channel_axis(rules, a.x, a.channels, self.version)
        )

    def weights(self, a: SnakeArgs) -> Weights:
        return {"alpha": (a.channels,)}

    def memory(self, a: SnakeArgs) -> Memory:
        size = product(a.x.shape)
        return Memory(saved=3 * size, scratch=size)

    def torch(self, a: SnakeArgs) -> Lowering:
        return new("impl/activation.py:Snake", a.channels, trailing=a.trailing, alpha=a.alpha, eps=a.eps)


class FirstPReLU(PReLU):
    """The channels are on axis 1 if its size matches, and otherwise on the last axis."""

    identity = "prelu@1"


class FirstSnake(Snake):
    """The channels are on axis 1 if its size matches, and otherwise on the last axis."""

    identity = "snake@1"


class ScaleArgs(Args):
    factor = Float.field(REQUIRED, "The multiplier.")


class Scale(Elementwise[ScaleArgs]):
    """Multiplies by a fixed number.

    `out = x * factor`.
    """

    identity = "scale@1"
    passes = "scaled"
    examples = ("input: [B, T, 7]\nscale(0.5)",)
    keeps = "nothing"

    def solve(self, a: ScaleArgs, rules: Rules) -> None:
        check_float16(rules, a.factor, a.x.dtype)

    def torch(self, a: ScaleArgs) -> Lowering:
        return infix(a.x, "*", a.factor)


class LearnedScaleArgs(Args):
    _ = KEYWORD_ONLY
    init_value = Float.field(0.0, "The initial multiplier.", sample=(1.0,))


class LearnedScale(Elementwise[LearnedScaleArgs]):
    """Multiplies by one learned number.

    `out = x * weight`. Starting at 0, it lets a residual branch fade in (ReZero).

    Parameters: 1.
    """

    identity = "learned_scale@1"
    examples = ("input: [B, T, 7]\nx + learned_scale(linear(7))",)
    keeps = "factors"

    def solve(self, a: LearnedScaleArgs, rules: Rules) -> None:
        scalar(rules, "init_value", a.init_value, rules.dtype)

    def weights(self, a: LearnedScaleArgs) -> Weights:
        return {"weight": (1,)}

    def torch(self, a: LearnedScaleArgs) -> Lowering:
        scaled = new("impl/activation.py:LearnedScale", init_value=a.init_value)
        # The weight has one axis, which a scalar would gain.
        return scaled if a.x.rank else method(scaled, "squeeze", 0)


class ClampArgs(Args):
    min = Float.field(None, "The lower bound.")
    max = Float.field(None, "The upper bound.")
    low: float | None
    high: float | None


class Clamp(BuiltIn[ClampArgs]):
    """Limits values to a range.

    Values below `min` become `min`, and values above `max` become `max`. One bound may be omitted.
    """

    identity = "clamp@1"
    passes = "all"
    ports = "x[B, ...]:number -> out[B, ...]"
    examples = ("input: [B, T, 7]\nclamp(-1, 1)", "input: int64[B, T]\nclamp(max=99)")
    mixes = ()

    def solve(self, a: ClampArgs, rules: Rules) -> None:
        if a.min is None and a.max is None:
            rules.refuse("`clamp` needs `min`, `max` or both", code="E_ARGUMENT")
        if a.min is not None and a.max is not None and a.min > a.max:
            rules.refuse(f"min={a.min:g} is above max={a.max:g}", code="E_ARGUMENT", argument="min")
        a.low, a.high = scalar(rules, "min", a.min, a.x.dtype), scalar(rules, "max", a.max, a.x.dtype)
        follow_each(a, rules, lambda element: clamped(rules, element, a.low, a.high))

    def torch(self, a: ClampArgs) -> Lowering:
        return method(a.x, "clamp", min=unless(a.low, None), max=unless(a.high, None))


class CastArgs(Args):
    dtype = Choice.field("compute", "The dtype of the result.", ("compute", *DTYPES))


class Cast(BuiltIn[CastArgs]):
    """Converts to another dtype.

    `"compute"` is the dtype of the model's weights, and follows `.half()` and `.to()`.
    """

    identity = "cast@1"
    passes = "all"
    ports = "x[B, ...]:any -> out[B, ...]:any"
    examples = ("input: int64[B, 7]\ncast()",)
    mixes = ()

    def solve(self, a: CastArgs, rules: Rules) -> None:
        a.out_dtype = rules.dtype if a.dtype == "compute" else a.dtype
        a.out_extremes = rules.extremes(a.x)

    def memory(self, a: CastArgs) -> Memory:
        return Memory("nothing", view=a.out_dtype == a.x.dtype)

    def torch(self, a: CastArgs) -> Lowering:
        if a.dtype == "compute":
            return new("impl/constants.py:CastToCompute")
        return method(a.x, "to", reference(TORCH_DTYPES[a.dtype]))


class Detach(BuiltIn[Args]):
    """Stops gradients.

    The values pass unchanged, and no gradient flows back through them.
    """

    identity = "detach@1"
    passes = "all"
    ports = "x[B, ...]:any -> out[B, ...]"
    examples = ("input: [B, 7]\nx + detach(tanh(x) - x)",)
    mixes = ()

    def solve(self, a: Args, rules: Rules) -> None:
        a.out_extremes = rules.extremes(a.x)

    def memory(self, a: Args) -> Memory:
        return Memory("nothing", view=True, differentiable=False)

    def torch(self, a: Args) -> Lowering:
        return method(a.x, "detach")


class Identity(BuiltIn[Args]):
    """Passes its input on unchanged.

    It makes a tensor the current one, or gives it a name to hook on.
    """

    identity = "identity@1"
    ports = "x[B, ...]:any -> out[B, ...]"
    examples = ("input: [B, T, 7]\nidentity()",)
    mixes = ()
    returns_view = True

    def torch(self, a: Args) -> Lowering:
        return new("nn.Identity")
