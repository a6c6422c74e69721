"""Arithmetic on tensors, as operators and in the notation `+ - * / @`."""

from netdsl.operators.arguments import REQUIRED, Field
from netdsl.operators.axes import example_axes, example_of
from netdsl.operators.declaration import Memory, Operator
from netdsl.operators.lowering import Lowering, Port, call, infix, negate
from netdsl.operators.pattern import FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Dim, Poly, Shape, product, show_shape

from ._base import BuiltIn
from ._dtypes import scalar

_NAMES = {"+": "add", "-": "sub", "*": "mul", "/": "div", "@": "matmul"}


def same_dtype(rules: Rules, a: Port, b: Port) -> None:
    if a.dtype != b.dtype:
        odd = a if b.dtype == rules.dtype else b
        advice = Advice(f"convert the {odd.dtype} one with `cast()`", insert="cast()", slot=odd.slot)
        message = f"both sides must have one dtype, but they are {a.dtype} and {b.dtype}"
        rules.refuse(message, code="E_DTYPE", advice=advice)


def same_rank(rules: Rules, *ports: Port) -> None:
    """Ranks are never stretched: `[B] - [B, 1]` would silently be `[B, B]`."""
    low, high = min(ports, key=lambda port: port.rank), max(ports, key=lambda port: port.rank)
    if low.rank == high.rank:
        return
    rules.offer_rank(low, high.rank)
    advice: Advice | str = "give the smaller one axes of size 1 with `unsqueeze` or `reshape`"
    if high.rank == low.rank + 1 and 1 in example_of(high):
        layer = f"squeeze({high.shape.index(1, 1)})"
        advice = Advice(f"remove the axis of size 1 with `{layer}`", insert=layer, slot=high.slot)
    elif high.rank == low.rank + 1:
        fitting = (
            at for at in example_axes(high) if high.shape[1:at] + high.shape[at + 1 :] == example_of(low)
        )
        layer = f"unsqueeze({next(fitting, 1)})"
        advice = Advice(f"add an axis of size 1 with `{layer}`", insert=layer, slot=low.slot)
    rules.refuse(
        f"the shapes {show_shape(low.shape)} and {show_shape(high.shape)} differ in rank", advice=advice
    )


def joint_shape(rules: Rules, a: Shape, b: Shape, stretch: int) -> Shape:
    """The shape of an elementwise result. Axes of size 1 may stretch on `stretch` of the two sides."""
    pairs = list(zip(a, b, strict=True))
    stretched = {pair.index(1) for pair in pairs if pair.count(1) == 1} if stretch else set()
    if len(stretched) > stretch:
        message = f"{show_shape(a)} and {show_shape(b)} would both have to stretch"
        rules.refuse(message, advice="if that is meant, use `broadcast_add` or `broadcast_mul`")
    for axis, (left, right) in enumerate(pairs):
        if not (stretch and 1 in (left, right)):
            rules.equal(left, right, f"the two sides differ on axis {axis}: {{0}} and {{1}}")
    return tuple([right if left == 1 else left for left, right in pairs])


class PairArgs(Args):
    a: Port
    b: Port


class Elementwise(BuiltIn[PairArgs]):
    ports = "a[*]:number, b[*]:number -> out[*]"
    sign: str
    #: On how many sides axes of size 1 may stretch.
    stretch = 0
    mixes = ()

    def solve(self, a: PairArgs, rules: Rules) -> None:
        same_rank(rules, a.a, a.b)
        same_dtype(rules, a.a, a.b)
        if self.sign == "/":
            floats_only(rules, a.a, "`/`")
        a.out = joint_shape(rules, a.a.shape, a.b.shape, self.stretch)

    def memory(self, a: PairArgs) -> Memory:
        return Memory("nothing" if self.sign in "+-" else "factors" if self.sign == "*" else "inputs")

    def torch(self, a: PairArgs) -> Lowering:
        return infix(a.a, self.sign, a.b)


def floats_only(rules: Rules, port: Port, what: str) -> None:
    if port.dtype not in FLOATS:
        advice = Advice("convert it with `cast()`", insert="cast()", slot=port.slot)
        rules.refuse(f"{what} needs a float tensor, not {port.dtype}", code="E_DTYPE", advice=advice)


class Add(Elementwise):
    """Adds two tensors of one shape.

    `out = a + b`. The notation `a + b` also stretches axes of size 1, on one side.
    """

    identity = "add@1"
    sign = "+"
    examples = ("input: [B, T, 7]\nadd(x, linear())",)


class Sub(Elementwise):
    """Subtracts two tensors of one shape.

    `out = a - b`.
    """

    identity = "sub@1"
    sign = "-"
    examples = ("input: [B, 7]\nsub(x, linear())",)


class Mul(Elementwise):
    """Multiplies two tensors of one shape, element by element.

    `out = a * b`.
    """

    identity = "mul@1"
    sign = "*"
    examples = ("input: [B, 7]\nmul(x, sigmoid(linear()))",)


class BroadcastAdd(Elementwise):
    """Adds two tensors of one rank, stretching axes of size 1 on both sides.

    `[B, N, 1] + [B, 1, M]` is `[B, N, M]`.
    """

    identity = "broadcast_add@1"
    sign = "+"
    stretch = 2
    examples = ("input a: [B, N, 1]\ninput b: [B, 1, 7]\nbroadcast_add(a, b)",)


class BroadcastMul(Elementwise):
    """Multiplies two tensors of one rank, stretching axes of size 1 on both sides.

    `[B, N, 1] * [B, 1, M]` is `[B, N, M]`.
    """

    identity = "broadcast_mul@1"
    sign = "*"
    stretch = 2
    examples = ("input: [B, 5, H, W]\nbroadcast_mul(x, adaptive_avg_pool(1))",)


class WhereArgs(PairArgs):
    cond: Port


class Where(BuiltIn[WhereArgs]):
    """Takes each element from `a` where `cond` holds, and from `b` elsewhere.

    `a` and `b` have one shape, and the axes of size 1 in `cond` stretch to it. A `cond` that is not bool
    holds where it is above zero.
    """

    identity = "where@1"
    ports = "cond[*]:any, a[*]:any, b[*]:any -> out[*]"
    examples = (
        "input: [B, T, 7]\ninput keep: bool[B, T, 1]\nwhere(keep, x, linear())",
        "input: [B, 7]\nwhere(x, linear(), linear())",
    )
    mixes = ()

    def solve(self, a: WhereArgs, rules: Rules) -> None:
        same_rank(rules, a.cond, a.a, a.b)
        same_dtype(rules, a.a, a.b)
        a.out, a.out_dtype = joint_shape(rules, a.a.shape, a.b.shape, 0), a.a.dtype
        for axis, (size, wanted) in enumerate(zip(a.cond.shape, a.out, strict=True)):
            if size != 1:
                rules.equal(size, wanted, f"`cond` has size {{0}} on axis {axis}, but `a` and `b` have {{1}}")

    def memory(self, a: WhereArgs) -> Memory:
        return Memory("nothing", saved_bytes=product(a.cond.shape))

    def torch(self, a: WhereArgs) -> Lowering:
        return call("torch.where", a.cond if a.cond.dtype == "bool" else infix(a.cond, ">", 0), a.a, a.b)


class MatmulArgs(PairArgs):
    N: Dim
    M: Dim


class Matmul(BuiltIn[MatmulArgs]):
    """The matrix product over the last two axes.

    `out[..., n, m] = sum(a[..., n, k] * b[..., k, m] for k in range(K))`. The notation `a @ b` also
    stretches leading axes of size 1, on one side.
    """

    identity = "matmul@1"
    ports = "a[B, ..., N, K], b[B, ..., K, M] -> out[B, ..., N, M]"
    examples = ("input: [B, T, 7]\nmatmul(x, transpose(linear(), 1, 2))",)
    keeps = "factors"

    def solve(self, a: MatmulArgs, rules: Rules) -> None:
        a.features = -1 if a.b.features == a.b.rank - 1 else -2 if a.a.features == a.a.rank - 2 else None
        a.out = (a.B, *a.between, a.N, a.M)

    def macs(self, a: MatmulArgs) -> Dim:
        return product((*a.out, a.a.shape[-1]))

    def torch(self, a: MatmulArgs) -> Lowering:
        return infix(a.a, "@", a.b)

    def causal(self, a: MatmulArgs, time: Dim) -> bool:
        return a.a.shape[-1] != time


class MatmulNotation(Matmul):
    identity = "matmul@1"
    notation = "tensor @ tensor"
    ports = "a[*], b[*] -> out[*]"

    def solve(self, a: MatmulArgs, rules: Rules) -> None:
        same_rank(rules, a.a, a.b)
        if len(example_axes(a.a)) < 2:
            rules.refuse(
                "`@` needs two matrix axes after the batch",
                advice="for a dot product, write `sum(a * b, -1)`",
            )
        rules.equal(a.a.shape[-1], a.b.shape[-2], "the left side has {0} columns, but the right has {1} rows")
        leading = joint_shape(rules, a.a.shape[:-2], a.b.shape[:-2], 1)
        a.B, a.between = leading[0], leading[1:]
        a.N, a.M = a.a.shape[-2], a.b.shape[-1]
        super().solve(a, rules)


class Negate(BuiltIn[Args]):
    identity = "neg@1"
    notation = "-tensor"
    ports = "x[B, ...]:number -> out[B, ...]"
    mixes = ()
    keeps = "nothing"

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
            # torch converts an int to 64 bits before anything else.
            a.number = float(a.operand) if abs(a.operand) >= 2**63 else a.operand

    def memory(self, a: WithNumberArgs) -> Memory:
        return Memory("both" if self.notation == "number / tensor" else "nothing")

    def torch(self, a: WithNumberArgs) -> Lowering:
        assert self.notation is not None
        left, sign, _ = self.notation.split()
        return infix(a.x, sign, a.number) if left == "tensor" else infix(a.number, sign, a.x)


def _notation(base: type[Operator], notation: str, **attributes: object) -> type:
    identity = f"{_NAMES[notation.split()[1]]}@1"
    return type(
        base.__name__,
        (base,),
        {"__module__": __name__, "identity": identity, "notation": notation, **attributes},
    )


NOTATIONS = [
    declaration
    for sign in "+-*/"
    for declaration in (
        _notation(Elementwise, f"tensor {sign} tensor", sign=sign, stretch=1),
        _notation(WithNumber, f"tensor {sign} number"),
        _notation(WithNumber, f"number {sign} tensor"),
    )
]
