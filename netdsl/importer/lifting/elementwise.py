"""Rules for arithmetic, activations and the other functions of single elements."""

from functools import partial
from math import isinf
from typing import Any

import torch.nn.functional as F

from netdsl.importer.lifting.creation import filled
from netdsl.importer.lifting.promotion import as_float, common_dtype
from netdsl.importer.lifting.table import RULES, axis_of, cast, element, fixed, lifts
from netdsl.importer.rewriting import made_by
from netdsl.importer.sizes import Quotient
from netdsl.importer.trace import Trace, Untranslatable, Value, is_float
from netdsl.shapes.dims import Poly

_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ON_BOOLS = {"+": "|", "*": "&"}


def _plain(side: Any) -> Any:
    """A scalar that only holds a number is that number."""
    if not (node := made_by(side, "full")) or side.rank:
        return side
    value = node.keywords["value"]
    return float(value) if isinstance(value, str) else value


def _operands(t: Trace, left: Any, right: Any, dtype: str) -> list[Any]:
    """In this dtype, and with at least one tensor."""
    sides = (
        [left, _plain(right)]
        if isinstance(left, Value) and (left.rank or _plain(left) is left)
        else [_plain(left), right]
    )
    for at, side in enumerate(sides):
        if isinstance(side, Value):
            sides[at] = cast(side, dtype)
        elif isinstance(side, Quotient) or not isinstance(sides[1 - at], Value):
            sides[at] = filled(t, (), side, dtype)
        elif not isinstance(side, Poly):
            sides[at] = bool(side) if dtype == "bool" else side if isinstance(side, float) else int(side)
            sides[at] = sides[at] if dtype.startswith(("float", "bfloat", "bool")) else int(side)
    return sides


def binary(t: Trace, sign: str, left: Any, right: Any) -> Value:
    if isinstance(right, Quotient) and sign in "*/":
        above, below = right if sign == "*" else right[::-1]
        scaled = as_float(left) if above == 1 else binary(t, "*", as_float(left), above)
        return scaled if below == 1 else binary(t, "/", scaled, below)
    dtype = common_dtype(left, right)
    left, right = _operands(t, left, right, dtype)
    if sign == "/":
        left, right = (as_float(side) if isinstance(side, Value) else side for side in (left, right))
    if sign in _MIRRORED:
        if not isinstance(left, Value):
            left, sign, right = right, _MIRRORED[sign], left
        return t.add(sign, left, element(right))
    left, right = (
        filled(t, (), side, dtype) if isinstance(side, float) and isinf(side) else side
        for side in (left, right)
    )
    return t.add(_ON_BOOLS.get(sign, sign) if dtype == "bool" else sign, left, right)


def _sign(sign: str, t: Trace, x: Any, other: Any = None, *, alpha: float = 1, exponent: Any = None) -> Value:
    other = exponent if other is None else other
    if alpha != 1:
        other = binary(t, "*", other, alpha) if isinstance(other, Value) else other * alpha
    return binary(t, sign, x, other)


def _logical(sign: str, t: Trace, x: Value, other: Value) -> Value:
    return binary(t, sign, cast(x, bool), cast(other, bool))


_SIGNS = {
    "+": "add radd",
    "-": "sub subtract",
    "*": "mul rmul multiply",
    "/": "true_divide truediv",
    "//": "floor_divide floordiv",
    "%": "remainder mod",
    "**": "pow",
    "==": "eq",
    "!=": "ne not_equal",
    "<": "lt less",
    "<=": "le less_equal",
    ">": "gt greater",
    ">=": "ge greater_equal",
    "&": "and bitwise_and",
    "|": "or bitwise_or",
    "^": "xor bitwise_xor",
}
for _symbol, _names in _SIGNS.items():
    lifts(_names)(partial(_sign, _symbol))
for _symbol, _name in {"&": "and", "|": "or", "^": "xor"}.items():
    RULES[f"logical_{_name}"] = partial(_logical, _symbol)


@lifts("rsub")
def rsub(t: Trace, x: Value, other: Any) -> Value:
    return binary(t, "-", other, x)


@lifts("div divide")
def div(t: Trace, x: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode != "trunc":
        return binary(t, "//" if rounding_mode else "/", x, other)
    if is_float(x) or isinstance(other, float) or (isinstance(other, Value) and is_float(other)):
        return binary(t, "/", x, other).then("trunc")
    signs = binary(
        t, "*", signum(t, x), signum(t, other) if isinstance(other, Value) else 1 if other > 0 else -1
    )
    return binary(
        t,
        "*",
        binary(t, "//", x.then("abs"), other.then("abs") if isinstance(other, Value) else abs(other)),
        signs,
    )


@lifts("sign sgn")
def signum(t: Trace, x: Value) -> Value:
    return x.then("sign") if is_float(x) else x.then("clamp", min=-1, max=1)


def _function(name: str, t: Trace, x: Value) -> Value:
    return as_float(x).then(name)


def _rounding(name: str, t: Trace, x: Value) -> Value:
    return x.then(name) if is_float(x) else x


for _name in [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "erf",
    "sigmoid",
    "silu",
    "mish",
    "relu6",
    "hardswish",
    "hardsigmoid",
    "selu",
    "isnan",
    "isinf",
]:
    RULES[_name] = partial(_function, _name)
for _name in ("floor", "ceil", "round", "trunc"):
    RULES[_name] = partial(_rounding, _name)
RULES["log_sigmoid"], RULES["expit"] = partial(_function, "logsigmoid"), RULES["sigmoid"]
RULES[F.softsign], RULES[F.tanhshrink] = partial(_function, "softsign"), partial(_function, "tanhshrink")
for _names, _operator in {
    "neg negative": "neg",
    "abs absolute": "abs",
    "invert bitwise_not": "~",
}.items():
    lifts(_names)(lambda t, x, operator=_operator: x.then(operator))


@lifts("logical_not")
def logical_not(t: Trace, x: Value) -> Value:
    return cast(x, bool).then("~")


@lifts("isfinite")
def isfinite(t: Trace, x: Value) -> Value:
    return binary(t, "<", as_float(x).then("abs"), float("inf"))


@lifts("square")
def square(t: Trace, x: Value) -> Value:
    return binary(t, "**", x, 2)


@lifts("reciprocal")
def reciprocal(t: Trace, x: Value) -> Value:
    return binary(t, "/", 1, x)


@lifts("atan2 arctan2")
def atan2(t: Trace, x: Value, other: Value) -> Value:
    return t.add("atan2", as_float(x), as_float(other))


@lifts("addcmul")
def addcmul(t: Trace, x: Value, tensor1: Value, tensor2: Value, value: float = 1) -> Value:
    return _sign("+", t, x, binary(t, "*", tensor1, tensor2), alpha=value)


@lifts("lerp")
def lerp(t: Trace, x: Value, end: Value, weight: Any) -> Value:
    return binary(t, "+", x, binary(t, "*", binary(t, "-", end, x), weight))


@lifts("nan_to_num")
def nan_to_num(t: Trace, x: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    given = {"nan": nan, "posinf": posinf, "neginf": neginf}
    return x.then("nan_to_num", **{name: float(value) for name, value in given.items() if value is not None})


@lifts("relu")
def relu(t: Trace, x: Value) -> Value:
    return x.then("relu") if is_float(x) else x.then("clamp", min=0)


@lifts("gelu")
def gelu(t: Trace, x: Value, approximate: str = "none") -> Value:
    return x.then("gelu", approximate=approximate)


@lifts("leaky_relu")
def leaky_relu(t: Trace, x: Value, negative_slope: float = 0.01) -> Value:
    return x.then("leaky_relu", float(negative_slope))


@lifts("elu")
def elu(t: Trace, x: Value, alpha: float = 1.0) -> Value:
    return x.then("elu", float(alpha))


@lifts("celu")
def celu(t: Trace, x: Value, alpha: float = 1.0) -> Value:
    return x.then("elu") if alpha == 1 else x.then("/", alpha).then("elu").then("*", alpha)


@lifts("softplus")
def softplus(t: Trace, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return x.then("softplus", float(beta), threshold=float(threshold))


@lifts("hardtanh")
def hardtanh(t: Trace, x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return x.then("relu6") if (min_val, max_val) == (0, 6) else clamp(t, x, min_val, max_val)


@lifts("threshold")
def threshold(t: Trace, x: Value, threshold: float, value: float) -> Value:
    return where(t, binary(t, "<=", x, threshold), value, x)


@lifts("glu")
def glu(t: Trace, x: Value, dim: int = -1) -> Value:
    axis, half = axis_of(x, dim), fixed(t, x.shape[dim]) // 2
    first, second = (
        x.then("[]", tuple(part if at == axis else slice(None) for at in range(x.rank)))
        for part in (slice(half), slice(half, None))
    )
    return first.then("*", second.then("sigmoid"))


def extreme(name: str, t: Trace, x: Value, other: Any) -> Value:
    return t.add(name, *map(element, _operands(t, x, other, common_dtype(x, other))))


RULES["maximum"], RULES["minimum"] = partial(extreme, "maximum"), partial(extreme, "minimum")


@lifts("clamp clip clamp_min")
def clamp(t: Trace, x: Value, min: Any = None, max: Any = None) -> Value:
    bounds = {name: bound for name, bound in {"min": min, "max": max}.items() if bound is not None}
    if all(isinstance(bound, int | float) for bound in bounds.values()):
        for bound in bounds.values():
            x = cast(x, common_dtype(x, bound))
        finite = {name: bound for name, bound in bounds.items() if not isinf(bound)}
        return x.then("clamp", **finite) if finite else x
    for name, bound in bounds.items():
        x = extreme("maximum" if name == "min" else "minimum", t, x, bound)
    return x


@lifts("clamp_max")
def clamp_max(t: Trace, x: Value, max: Any) -> Value:
    return clamp(t, x, max=max)


@lifts("where")
def where(t: Trace, condition: Value, x: Any = None, other: Any = None) -> Value:
    if other is None:
        raise Untranslatable("it lists the true positions of a mask, so the shape depends on the data")
    dtype = common_dtype(x, other)
    sides = [_plain(x), _plain(other)]
    if any(isinstance(side, Value | Quotient) for side in sides):
        sides = _operands(t, x, other, dtype)
    elif dtype.startswith(("float", "bfloat")):
        sides = [side if isinstance(side, Poly) else float(side) for side in sides]
    return cast(t.add("where", cast(condition, bool), *map(element, sides)), dtype)


@lifts("masked_fill")
def masked_fill(t: Trace, x: Value, mask: Value, value: Any) -> Value:
    value = _plain(value)
    if isinstance(value, Value | Quotient):
        return t.add("where", mask, filled(t, (), value, x.dtype), x)
    if not isinstance(value, Poly):
        value = float(value) if is_float(x) else bool(value) if x.dtype == "bool" else int(value)
    # The mask may stretch the tensor too.
    if mask.rank > x.rank or any(
        a == 1 and b != 1 for a, b in zip(x.shape[::-1], mask.shape[::-1], strict=False)
    ):
        return t.add("where", mask, element(value), x)
    return x.then("masked_fill", mask, element(value))
