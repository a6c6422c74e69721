"""Mathematical functions of each element, and choices between elements."""

from netdsl.operators.arguments import REQUIRED, Float
from netdsl.operators.axes import broadcast
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, Port, call, infix, method
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Poly, product, show_shape

from ._base import BuiltIn, declare
from ._dtypes import Element, element
from .activation import Function, declare_function
from .arithmetic import EitherArgs, PairArgs, fit_sides
from .notation import check_exponent

_FUNCTIONS = {
    "torch.sin": ("inputs", "The sine.\n\n`x` is in radians."),
    "torch.cos": ("inputs", "The cosine.\n\n`x` is in radians."),
    "torch.tan": ("result", "The tangent.\n\n`x` is in radians."),
    "torch.atan": ("inputs", "The inverse tangent.\n\nThe result is in radians."),
    "torch.asin": ("inputs", "The inverse sine.\n\nThe result is in radians, and NaN outside -1 to 1."),
    "torch.acos": ("inputs", "The inverse cosine.\n\nThe result is in radians, and NaN outside -1 to 1."),
    "torch.sinh": ("inputs", "The hyperbolic sine.\n\n`out = (exp(x) - exp(-x)) / 2`."),
    "torch.cosh": ("inputs", "The hyperbolic cosine.\n\n`out = (exp(x) + exp(-x)) / 2`."),
    "torch.rsqrt": ("result", "The reciprocal of the square root.\n\n`out = 1 / sqrt(x)`."),
    "torch.erf": ("inputs", "The error function.\n\nIt rises from -1 to 1."),
    "torch.log2": ("inputs", "The logarithm to base 2.\n\n`out = log(x) / log(2)`."),
    "torch.log10": ("inputs", "The logarithm to base 10.\n\n`out = log(x) / log(10)`."),
    "torch.exp2": ("result", "The power of 2.\n\n`out = 2 ** x`."),
    "torch.log1p": ("inputs", "The logarithm of 1 plus a value.\n\nIt stays exact near 0."),
    "torch.expm1": ("result", "The exponential function, less 1.\n\nIt stays exact near 0."),
    "torch.floor": ("nothing", "Rounds down to a whole number.\n\nThe result is still a float."),
    "torch.ceil": ("nothing", "Rounds up to a whole number.\n\nThe result is still a float."),
    "torch.round": ("nothing", "Rounds to the nearest whole number.\n\nHalves go to the even one."),
    "torch.trunc": ("nothing", "Rounds towards 0.\n\nThe result is still a float."),
    "torch.sign": ("nothing", "The sign of each element.\n\nIt is -1, 0 or 1."),
}
FUNCTIONS = [
    declare_function(__name__, "{}(sigmoid() / 4 + 0.125)", Function, function, doc, keeps=keeps)
    for function, (keeps, doc) in _FUNCTIONS.items()
]


class Predicate(Function[Args]):
    ports = "x[B, ...]:any -> out[B, ...]:bool"
    keeps = "nothing"


_PREDICATES = {"torch.isnan": "NaN", "torch.isinf": "infinite", "torch.isfinite": "neither NaN nor infinite"}
PREDICATES = [
    declare_function(
        __name__, "{}()", Predicate, function, f"Whether each element is {words}.\n\nThe result is bool."
    )
    for function, words in _PREDICATES.items()
]


class NanToNumArgs(Args):
    nan = Float.field(0.0, "What takes the place of NaN.", sample=(1.0,))
    posinf = Float.field(None, "For infinity; by default the dtype's greatest number.", sample=(9.0,))
    neginf = Float.field(None, "For minus infinity; by default its least.", sample=(-9.0,))


class NanToNum(Function[NanToNumArgs]):
    """Replaces NaN and the infinities with numbers.

    The other elements pass unchanged.
    """

    identity = "nan_to_num@1"
    function = "torch.nan_to_num"
    examples = ("input: [B, T, 7]\nnan_to_num()",)


class Atan2(BuiltIn[PairArgs]):
    """The angle of the point whose coordinates are `b` across and `a` up.

    It is in radians, from `-pi` to `pi`. Axes of size 1 stretch on both sides.
    """

    identity = "atan2@1"
    ports = "a[*], b[*] -> out[*]"
    examples = ("input: [B, T, 7]\natan2(x, exp())",)
    mixes = ()

    def solve(self, a: PairArgs, rules: Rules) -> None:
        a.out = broadcast(rules, a.a, a.b, stretch="all")

    def torch(self, a: PairArgs) -> Lowering:
        return call("torch.atan2", a.a, a.b)


class PowArgs(Args):
    exponent = Element.field(REQUIRED, "The power.", sample=(3,))
    power: float | Poly


class Pow(BuiltIn[PowArgs]):
    """Raises to a fixed power.

    `out = x ** exponent`. The notation also takes a tensor as the exponent, and a number as the base.
    """

    identity = "pow@1"
    ports = "x[B, ...]:number -> out[B, ...]"
    examples = ("input: [B, T, 7]\npow(2)", "input: int64[B, T]\npow(2)")
    mixes = ()

    def solve(self, a: PowArgs, rules: Rules) -> None:
        a.power = element(rules, "exponent", a.exponent, a.x.dtype)
        check_exponent(rules, a.x, a.power)

    def torch(self, a: PowArgs) -> Lowering:
        return infix(a.x, "**", a.power)


class Extreme(BuiltIn[EitherArgs]):
    ports = "a[*]:number, b[*]:number -> out[*]"
    mixes = ()
    function: str
    #: The keyword of `clamp` that does the same with a number.
    bound: str

    def solve(self, a: EitherArgs, rules: Rules) -> None:
        if not (tensors := [side for side in (a.a, a.b) if side]):
            rules.refuse(f"`{self.name}` needs a tensor on one side", code="E_ARGUMENT")
        fit_sides(a, rules, tensors[0].dtype)
        a.out = broadcast(rules, *tensors, stretch="all")

    def torch(self, a: EitherArgs) -> Lowering:
        if a.a and a.b:
            return call(self.function, a.a, a.b)
        tensor, number = a.sides if a.a else reversed(a.sides)
        assert isinstance(tensor, Port)
        return method(tensor, "clamp", **{self.bound: number})


EXTREMES = [
    declare(
        __name__,
        Extreme,
        name,
        f"The {word} of two values, element by element.\n\n"
        "One may be a number. Axes of size 1 stretch on both sides.",
        function=function,
        bound=bound,
        examples=(f"input: [B, T, 7]\n{name}(x, linear(7))", f"input: int64[B, T]\n{name}(x, 3)"),
    )
    for name, function, word, bound in (
        ("maximum", "torch.maximum", "larger", "min"),
        ("minimum", "torch.minimum", "smaller", "max"),
    )
]


class MaskedFillArgs(Args):
    value = Element.field(REQUIRED, "What takes the place of those elements.")
    #: Not `mask`, which everywhere else is True for what is kept.
    cond: Port
    fill: float | Poly


class MaskedFill(BuiltIn[MaskedFillArgs]):
    """Replaces the elements where `cond` is True.

    The axes of size 1 in `cond` stretch to the shape of `x`. Before a softmax, the value `"-inf"` suits every
    float dtype.
    """

    identity = "masked_fill@1"
    ports = "x[*]:any, cond[*]:bool -> out[*]"
    examples = ("input: [B, T, 7]\ninput keep: bool[B, T, 1]\nmasked_fill(x, ~keep, 0)",)
    mixes = ()

    def solve(self, a: MaskedFillArgs, rules: Rules) -> None:
        a.fill = element(rules, "value", a.value, a.x.dtype)
        a.out = broadcast(rules, a.x, a.cond, stretch="all")
        message = f"the mask {show_shape(a.cond.shape)} is larger than the tensor {show_shape(a.x.shape)}"
        if len(a.out) > a.x.rank:
            rules.refuse(message, advice="`where` stretches both")
        for size, wanted in zip(a.x.shape, a.out, strict=True):
            rules.equal(size, wanted, message)

    def memory(self, a: MaskedFillArgs) -> Memory:
        return Memory("nothing", saved_bytes=product(a.cond.shape))

    def torch(self, a: MaskedFillArgs) -> Lowering:
        return method(a.x, "masked_fill", a.cond, a.fill)
