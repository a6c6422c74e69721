"""Arithmetic on tensors, as operators and in the notation `+ - * / @`."""

import operator

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Field
from netdsl.operators.axes import Stretch, broadcast, example_axes, same_rank
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, Port, call, infix, method, negate, new
from netdsl.operators.pattern import FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Dim, Poly, product

from ._base import BuiltIn, declare
from ._dtypes import Element, check_float16, dtype_of, element, scalar
from ._extremes import follow_each, follow_pairs

_NAMES = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_ON_INTS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def same_dtype(rules: Rules, a: Port, b: Port) -> None:
    if a.dtype != b.dtype:
        odd = a if b.dtype == rules.dtype else b
        advice = Advice(f"convert the {odd.dtype} one with `cast()`", insert="cast()", slot=odd.slot)
        message = f"both sides must have one dtype, but they are {a.dtype} and {b.dtype}"
        rules.refuse(message, code="E_DTYPE", advice=advice)


class PairArgs(Args):
    a: Port
    b: Port


class Elementwise(BuiltIn[PairArgs]):
    ports = "a[*]:number, b[*]:number -> out[*]"
    sign: str
    stretch: Stretch = "none"
    mixes = ()

    def solve(self, a: PairArgs, rules: Rules) -> None:
        same_rank(rules, a.a, a.b)
        same_dtype(rules, a.a, a.b)
        if self.sign == "/":
            floats_only(rules, a.a, "`/`")
        a.out = broadcast(rules, a.a, a.b, stretch=self.stretch)
        if a.a.dtype not in FLOATS:
            follow_pairs(a, rules, a.a, a.b, _ON_INTS[self.sign])

    def memory(self, a: PairArgs) -> Memory:
        return Memory("nothing" if self.sign in "+-" else "factors" if self.sign == "*" else "inputs")

    def torch(self, a: PairArgs) -> Lowering:
        return infix(a.a, self.sign, a.b)


def floats_only(rules: Rules, port: Port, what: str) -> None:
    if port.dtype not in FLOATS:
        advice = Advice("convert it with `cast()`", insert="cast()", slot=port.slot)
        rules.refuse(f"{what} needs a float tensor, not {port.dtype}", code="E_DTYPE", advice=advice)


_SAME_SHAPE = {
    "+": (
        "Adds two tensors of one shape.\n\n"
        "`out = a + b`. The notation `a + b` also stretches axes of size 1, on one side.",
        "input: [B, T, 7]\nadd(x, linear())",
    ),
    "-": ("Subtracts two tensors of one shape.\n\n`out = a - b`.", "input: [B, 7]\nsub(x, linear())"),
    "*": (
        "Multiplies two tensors of one shape, element by element.\n\n`out = a * b`.",
        "input: [B, 7]\nmul(x, sigmoid(linear()))",
    ),
}
SAME_SHAPE = [
    declare(__name__, Elementwise, _NAMES[sign], doc, sign=sign, examples=(example,))
    for sign, (doc, example) in _SAME_SHAPE.items()
]
BROADCASTING = [
    declare(
        __name__,
        Elementwise,
        f"broadcast_{_NAMES[sign]}",
        f"{verb} two tensors of one rank, stretching axes of size 1 on both sides.\n\n"
        f"`[B, N, 1] {sign} [B, 1, M]` is `[B, N, M]`.",
        sign=sign,
        stretch="all",
        examples=(example,),
    )
    for sign, verb, example in (
        ("+", "Adds", "input a: [B, N, 1]\ninput b: [B, 1, 7]\nbroadcast_add(a, b)"),
        ("*", "Multiplies", "input: [B, 5, H, W]\nbroadcast_mul(x, adaptive_avg_pool(1))"),
    )
]


class EitherArgs(Args):
    """Two sides, each a tensor or a number."""

    _ = KEYWORD_ONLY
    a_value = Element.field(None, "A number that is passed as `a`.", alias="a")
    b_value = Element.field(None, "A number that is passed as `b`.", alias="b")
    a: Port | None
    b: Port | None
    sides: tuple[Port | float | Poly, ...]


def fit_sides(a: EitherArgs, rules: Rules, dtype: str) -> None:
    if a.a and a.b:
        same_dtype(rules, a.a, a.b)
    sides: list[Port | float | Poly] = []
    for port, name, value in ((a.a, "a_value", a.a_value), (a.b, "b_value", a.b_value)):
        if value is not None and port:
            rules.refuse(f"`{name[0]}` is given twice", code="E_ARGUMENT", argument=name)
        sides.append(port or element(rules, name, value or 0, dtype))
    a.sides = tuple(sides)


class WhereArgs(EitherArgs):
    cond: Port


class Where(BuiltIn[WhereArgs]):
    """Takes each element from `a` where `cond` holds, and from `b` elsewhere.

    `a` and `b` may be numbers, and axes of size 1 stretch. Two numbers give the compute dtype, unless both
    are ints or bools. A `cond` that is not bool holds where it is above zero.
    """

    identity = "where@1"
    ports = "cond[*]:any, a[*]:any, b[*]:any -> out[*]"
    examples = (
        "input: [B, T, 7]\ninput keep: bool[B, T, 1]\nwhere(keep, x, linear())",
        "input: [B, 7]\nwhere(x, linear(), linear())",
        "input: [B, T, 7]\nwhere(x > 0, x, 0) + where(x < 1, 0.1, -0.1)",
    )
    mixes = ()

    def solve(self, a: WhereArgs, rules: Rules) -> None:
        tensors = [side for side in (a.a, a.b) if side]
        same_rank(rules, a.cond, *tensors)
        a.out_dtype = tensors[0].dtype if tensors else dtype_of([a.a_value, a.b_value], rules.dtype)
        fit_sides(a, rules, a.out_dtype)
        a.out = broadcast(rules, a.cond, *tensors, stretch="all")
        if a.a and a.b:
            # An omitted width matches the other side, even if that is 1.
            for sizes in zip(reversed(a.a.shape), reversed(a.b.shape), strict=False):
                if 1 in sizes:
                    rules.prefer(product(sizes), 1)

    def memory(self, a: WhereArgs) -> Memory:
        return Memory("nothing", saved_bytes=product(a.cond.shape))

    def torch(self, a: WhereArgs) -> Lowering:
        cond = a.cond if a.cond.dtype == "bool" else infix(a.cond, ">", 0)
        if a.a or a.b or a.out_dtype not in FLOATS:
            return call("torch.where", cond, *a.sides)
        # Two numbers would give float32, whatever the model's dtype has become.
        otherwise = call("torch.full_like", new("impl/constants.py:CastToCompute"), a.sides[1])
        return method(otherwise, "masked_fill", cond, a.sides[0])


class MatmulArgs(PairArgs):
    N: Dim
    M: Dim


class Matmul(BuiltIn[MatmulArgs]):
    """The matrix product over the last two axes.

    `out[..., n, m] = sum(a[..., n, k] * b[..., k, m] for k in range(K))`. The notation `a @ b` also
    stretches leading axes of size 1, on one side.
    """

    identity = "matmul@1"
    ports = "a[B, ..., N, K]:number, b[B, ..., K, M]:number -> out[B, ..., N, M]"
    examples = ("input: [B, T, 7]\nmatmul(x, transpose(linear(), 1, 2))",)
    keeps = "factors"

    def solve(self, a: MatmulArgs, rules: Rules) -> None:
        same_dtype(rules, a.a, a.b)
        a.features = self.feature_axis(a)
        a.out = (a.B, *a.between, a.N, a.M)

    def feature_axis(self, a: MatmulArgs) -> int | None:
        return -1 if a.b.features == a.b.rank - 1 else -2 if a.a.features == a.a.rank - 2 else None

    def macs(self, a: MatmulArgs) -> Dim:
        return product((*a.out, a.a.shape[-1]))

    def torch(self, a: MatmulArgs) -> Lowering:
        return infix(a.a, "@", a.b) if a.a.dtype in FLOATS else call("impl/dense.py:integer_matmul", a.a, a.b)

    def causal(self, a: MatmulArgs, time: Dim) -> bool:
        return a.a.shape[-1] != time


class MatmulNotation(Matmul):
    identity = "matmul@1"
    notation = "tensor @ tensor"
    ports = "a[*]:number, b[*]:number -> out[*]"

    def solve(self, a: MatmulArgs, rules: Rules) -> None:
        left, right = a.a, a.b
        same_dtype(rules, left, right)
        if left.has_batch and right.has_batch:
            same_rank(rules, left, right)
        # The batch may be the rows of the left side, if one matrix or vector serves all of them.
        left_axes = 2 if left.has_batch and (right.has_batch or right.rank > 2) else 1
        right_axes = 2 if right.has_batch else 1
        if len(example_axes(left)) < left_axes or len(example_axes(right)) < right_axes:
            message = "`@` needs two matrix axes after the batch"
            advice = "for a dot product, write `sum(a * b, -1)`; to cross the batch, use `einsum`"
            rules.refuse(message if left.rank and right.rank else "`@` takes no scalar", advice=advice)
        inner = right.shape[-2:][0]
        rules.equal(left.shape[-1], inner, "the left side has {0} columns, but the right has {1} rows")
        if (left.has_batch and 2 < left.rank < right.rank) or (right.has_batch and right.rank < left.rank):
            same_rank(rules, left, right)
        stacks = [port._replace(shape=port.shape[:-2]) for port in (left, right) if port.rank > 2]
        columns = right.shape[-1:] if right.rank > 1 else ()
        a.out = (*(broadcast(rules, *stacks) if stacks else ()), *left.shape[-2:-1], *columns)
        if min(left.rank, right.rank) == 1:
            a.features = None
        else:
            a.features = self.feature_axis(a) if right.has_batch else -1


class Negate(BuiltIn[Args]):
    identity = "neg@1"
    notation = "-tensor"
    ports = "x[B, ...]:number -> out[B, ...]"
    mixes = ()
    keeps = "nothing"

    def solve(self, a: Args, rules: Rules) -> None:
        follow_each(a, rules, operator.neg)

    def torch(self, a: Args) -> Lowering:
        return negate(a.x)


class Number(Field[float | Poly]):
    type = "number"
    symbolic = runtime = True

    def accepts(self, value: object) -> bool:
        return type(value) in (int, float, Poly)


class WithNumberArgs(Args):
    operand = Number.field(REQUIRED, "The other side.")
    number: float | Poly


class WithNumber(BuiltIn[WithNumberArgs]):
    ports = "x[B, ...]:number -> out[B, ...]"
    mixes = ()

    def solve(self, a: WithNumberArgs, rules: Rules) -> None:
        assert self.notation is not None
        if "/" in self.notation or isinstance(a.operand, float):
            floats_only(rules, a.x, "`/`" if "/" in self.notation else f"arithmetic with {a.operand}")
        if self.notation == "tensor / number" and a.operand == 0:
            rules.refuse("division by zero", code="E_ARGUMENT")
        a.number = a.operand
        if not isinstance(a.operand, Poly):
            scalar(rules, "operand", a.operand, "float32" if a.x.dtype in FLOATS[1:3] else a.x.dtype)
            check_float16(rules, a.operand, a.x.dtype, is_divisor=self.notation == "tensor / number")
            # torch converts an int to 64 bits before anything else.
            a.number = float(a.operand) if abs(a.operand) >= 2**63 else a.operand
        if a.x.dtype not in FLOATS:
            left, sign, _ = self.notation.split()
            function = _ON_INTS[sign]
            follow_each(
                a, rules, lambda n: function(n, a.operand) if left == "tensor" else function(a.operand, n)
            )

    def memory(self, a: WithNumberArgs) -> Memory:
        return Memory("both" if self.notation == "number / tensor" else "nothing")

    def torch(self, a: WithNumberArgs) -> Lowering:
        assert self.notation is not None
        left, sign, _ = self.notation.split()
        return infix(a.x, sign, a.number) if left == "tensor" else infix(a.number, sign, a.x)


NOTATIONS = [
    declare(__name__, base, name, notation=notation, **attributes)
    for sign, name in _NAMES.items()
    for base, notation, attributes in (
        (Elementwise, f"tensor {sign} tensor", {"sign": sign, "stretch": "some"}),
        (WithNumber, f"tensor {sign} number", {"passes": "scaled"} if sign in "*/" else {}),
        (WithNumber, f"number {sign} tensor", {"passes": "scaled"} if sign == "*" else {}),
    )
]
