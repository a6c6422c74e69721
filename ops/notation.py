"""The notation for comparisons, logic, powers and whole division."""

from functools import partial
from typing import Any

from netdsl.operators.arguments import REQUIRED
from netdsl.operators.axes import broadcast
from netdsl.operators.declaration import Memory, Record
from netdsl.operators.lowering import Lowering, Port, infix, invert, method
from netdsl.operators.pattern import FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Poly

from ._base import BuiltIn, declare
from ._dtypes import Element, element
from ._extremes import follow_each
from .arithmetic import PairArgs, floats_only, same_dtype

_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_LOGIC = {"&": "bitwise_and", "|": "bitwise_or", "^": "bitwise_xor"}
_ARITHMETIC = {"**": "pow", "//": "floor_divide", "%": "remainder"}


class Sign(BuiltIn[Record]):
    sign: str
    mixes = ()

    def check_dtype(self, rules: Rules, port: Port) -> None:
        if self.sign in _ARITHMETIC and port.dtype == "bool":
            floats_only(rules, port, f"`{self.sign}`")
        if self.sign in (*_LOGIC, "~") and port.dtype in FLOATS:
            advice = "compare it first, in brackets: `~(x > 0)`, `(x > 0) & (x < 1)`"
            rules.refuse(
                f"`{self.sign}` takes bools or ints, not {port.dtype}", code="E_DTYPE", advice=advice
            )

    def memory(self, a: Record) -> Memory:
        if self.sign in ("**", "%"):
            return Memory("both" if self.sign == "**" and self.notation != "tensor ** number" else "inputs")
        return Memory("nothing", differentiable=False)

    def lower(self, left: Any, right: Any) -> Lowering:
        if self.sign == "//":
            # Its gradient is 0, but torch raises an error in the backward pass.
            left, right = without_gradient(left), without_gradient(right)
        return infix(left, self.sign, right)


def without_gradient(side: Any) -> Any:
    return method(side, "detach") if isinstance(side, Port) and side.dtype in FLOATS else side


def check_exponent(rules: Rules, x: Port, exponent: float | Poly) -> None:
    if x.dtype not in FLOATS and not isinstance(exponent, float):
        rules.at_least(exponent, 0, "an int tensor has no negative power, such as {0}")


class Invert(Sign[Args]):
    identity = "bitwise_not@1"
    notation = "~tensor"
    ports = "x[B, ...]:any -> out[B, ...]"
    sign = "~"

    def solve(self, a: Args, rules: Rules) -> None:
        self.check_dtype(rules, a.x)

    def torch(self, a: Args) -> Lowering:
        return invert(a.x)


class WithTensor(Sign[PairArgs]):
    ports = "a[*]:any, b[*]:any -> out[*]"

    def solve(self, a: PairArgs, rules: Rules) -> None:
        self.check_dtype(rules, a.a)
        self.check_dtype(rules, a.b)
        same_dtype(rules, a.a, a.b)
        # A mask of pairs is made by stretching both sides.
        a.out = broadcast(rules, a.a, a.b, stretch="some" if self.sign in _ARITHMETIC else "all")
        a.out_dtype = "bool" if self.sign in _COMPARISONS else None

    def torch(self, a: PairArgs) -> Lowering:
        return self.lower(a.a, a.b)


class WithNumberArgs(Args):
    operand = Element.field(REQUIRED, "The other side.")
    number: float | Poly


class WithNumber(Sign[WithNumberArgs]):
    ports = "x[B, ...]:any -> out[B, ...]"
    number_is_first = False

    def solve(self, a: WithNumberArgs, rules: Rules) -> None:
        self.check_dtype(rules, a.x)
        if self.sign in _ARITHMETIC and isinstance(a.operand, float):
            floats_only(rules, a.x, f"arithmetic with {a.operand}")
        a.number = element(rules, "operand", a.operand, a.x.dtype)
        if self.sign in _COMPARISONS:
            a.out_dtype = "bool"
        elif self.sign in _ARITHMETIC and not self.number_is_first:
            self.check_right_side(rules, a.x, a.number)
            if self.sign != "**" and isinstance(a.number, int):
                follow_each(a, rules, partial(self.divided, a.number))

    def divided(self, divisor: int, element: Dim) -> Dim | None:
        if isinstance(element, int):
            return element // divisor if self.sign == "//" else element % divisor
        return element // divisor if self.sign == "//" and divisor > 0 else None

    def check_right_side(self, rules: Rules, x: Port, number: float | Poly) -> None:
        if self.sign == "**":
            check_exponent(rules, x, number)
        elif isinstance(number, Poly):
            rules.at_least(number, 1, "a divisor that is a formula must be at least 1, but it is {0}")
        elif number == 0:
            rules.refuse("division by zero", code="E_ARGUMENT")

    def torch(self, a: WithNumberArgs) -> Lowering:
        return self.lower(a.number, a.x) if self.number_is_first else self.lower(a.x, a.number)


# The evaluator writes `0 < x` as `x > 0`.
NOTATIONS = [
    declare(__name__, base, name, notation=form.format(sign), sign=sign, number_is_first=form[0] == "n")
    for sign, name in (_COMPARISONS | _LOGIC | _ARITHMETIC).items()
    for base, form in (
        (WithTensor, "tensor {} tensor"),
        (WithNumber, "tensor {} number"),
        (WithNumber, "number {} tensor"),
    )
    if sign not in _COMPARISONS or form.startswith("tensor")
]
