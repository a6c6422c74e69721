"""Sizes as the module's own code sees them during a capture: formulas that also have a value.

Arithmetic gives formulas. A comparison is answered from the values, and its answer becomes a requirement.
A use that needs a plain int starts the capture again with that dimension fixed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch

from netdsl.importer.places import Place, innermost_place, users_place, users_scope
from netdsl.importer.shown import is_calling_cache
from netdsl.importer.trace import Stop
from netdsl.shapes.dims import Dim, NotDivisible, Poly, evaluate, product, substitute, symbol, symbols_of
from netdsl.shapes.solver import Conflict, Relation, Solver, formula_of, is_met

#: A float is exact in a formula only if it has few binary digits, as 0.5 has and 0.1 has not.
_LARGEST_DENOMINATOR = 1024
#: A `while` whose test always gets one answer never ends.
MOST_FORCED_ANSWERS = 2000
_AS_TEXT = "the code turns it into text that may be more than a message"
_BY_LAYER = "a layer takes no other size"


class Restart(Stop):
    """Free dimensions must take these values."""

    def __init__(self, values: Mapping[str, Dim], reason: str) -> None:
        self.values, self.reason, self.place = values, reason, users_place()
        #: The comparison that led to it, if one did.
        self.decision: Decision | None = None
        #: Whether a layer's own shapes asked for it.
        self.is_by_layer = reason == _BY_LAYER
        #: The globals of the code that asked for a plain int, if that led to it.
        self.scope: dict[str, Any] | None = None
        #: The inputs and axes that it fixed.
        self.axes: list[tuple[str, int]] = []
        #: A condition that the example does not meet, if that led to it.
        self.unmet: Decision | None = None


class Unhashable(TypeError):
    """Libraries such as einops catch this and do without their cache."""

    def __init__(self, dim: Dim) -> None:
        super().__init__("unhashable type: a free size")
        self.dim = dim


class Decision(NamedTuple):
    """The module asked whether `formula relation 0`, and that depends on the sizes."""

    place: Place | None
    formula: Dim
    relation: Relation
    answer: bool

    def holds_at(self, values: Mapping[str, int]) -> bool:
        return is_met(evaluate(self.formula, values), self.relation) == self.answer


class Sizes(Solver):
    """The solver of a capture, which knows the example's `values` of the free dimensions."""

    def __init__(
        self, values: Mapping[str, int], batches: Iterable[str], forced: Mapping[Place | None, bool]
    ) -> None:
        super().__init__()
        self.example, self.batches = values, frozenset(batches)
        #: Comparisons at these places get these answers, whatever the sizes.
        self.forced = forced
        #: Those that added a requirement, and those that were forced.
        self.decisions: list[Decision] = []
        #: What a function's rule took from the example, such as that a slice ends inside its axis.
        self.assumptions: list[Decision] = []
        self.latest: Decision | None = None
        #: Whether what the running line takes out of the capture can steer nothing.
        self.is_only_shown: Callable[[], bool] = lambda: True

    def value(self, dim: Dim) -> int:
        return evaluate(dim, self.example)

    def wrap(self, dim: Dim) -> "int | Size":
        dim = self.final(dim)
        return dim if isinstance(dim, int) else Size(dim, self)

    def fix(self, dim: Dim, reason: str) -> int:
        """The plain int, which there is only if the size is not free. The batch is fixed last."""
        dim = self.final(dim)
        if isinstance(dim, int):
            return dim
        raise self._fixing(dim, reason)

    def _fixing(self, dim: Poly, reason: str) -> Restart:
        return Restart(
            {name: self.example[name] for name in dim.symbols - self.batches or dim.symbols}, reason
        )

    def require(self, left: Dim, relation: Relation, right: Dim, blame: Any) -> Conflict | None:
        """Where the checker would refuse to tie free dimensions down, this does so."""
        exact, joint = formula_of(left, relation, right), len(self.joint)
        formula = left + right if exact is None else self.final(exact)
        if isinstance(formula, int) or formula.unknowns:
            return super().require(left, relation, right, blame)
        if exact is not None and not is_met(self.value(formula), relation):
            restart = self._fixing(formula, "a layer needs it")
            restart.unmet = Decision(None, formula, relation, True)
            raise restart
        conflict = super().require(left, relation, right, blame)
        if not conflict and len(self.joint) == joint:
            return None
        others = {name: self._solved_for(name, formula) for name in reversed(list(self.example))}
        is_exact = relation in ("==", ">=") and self.value(formula) == 0
        for name, other in others.items():
            # With `S >= T` and both alike in the example, they are taken for one dimension.
            if is_exact and isinstance(other, Poly) and (relation == "==" or other.lone_symbol):
                raise Restart({name: other}, "")
        if conflict or relation in ("==", "%"):
            self._tie(formula, _BY_LAYER)
        return None

    def _tie(self, formula: Poly, reason: str) -> NoReturn:
        """It may be enough to fix one dimension, or to take two that are equal in the example for one."""
        for name in reversed([name for name in self.example if name in formula.symbols - self.batches]):
            if self.final(substitute(formula, {name: self.example[name]})) == 0:
                raise Restart({name: self.example[name]}, reason)
        for first, second in combinations([name for name in self.example if name in formula.symbols], 2):
            is_alike = (first in self.batches) == (second in self.batches)
            if is_alike and self.example[first] == self.example[second]:
                raise Restart({second: symbol(first)}, "")
        raise self._fixing(formula, reason)

    def _solved_for(self, name: str, formula: Poly) -> Dim | None:
        factor = formula.terms.get((name,), 0)
        rest = formula - factor * symbol(name)
        return -factor * rest if abs(factor) == 1 and name not in symbols_of(rest) else None

    def holds(self, left: Dim, relation: Relation, right: Dim = 0) -> bool:
        """The answer at the example's sizes, which is required from then on. `relation` is `==` or `>=`."""
        formula = self.final(left - right)
        answer = is_met(self.value(formula), relation)
        decision = Decision(None, formula, relation, answer)
        if not isinstance(formula, int) and self.restricts(decision):
            self.assumptions.append(decision)
        return answer

    def assume(self, decision: Decision) -> None:
        _, formula, relation, answer = decision
        if isinstance(formula, int):
            return
        if answer:
            self.require(formula, relation, 0, None)
        elif relation == "==":
            self.require(formula, "!=", 0, None)
        else:
            self.require(-formula, ">=", 1, None)

    def decide(self, formula: Dim, relation: Relation) -> bool:
        """Answers a comparison in the module's own code."""
        formula = self.final(formula)
        answer = is_met(self.value(formula), relation)
        if isinstance(formula, int):
            return answer
        place = innermost_place()
        if place in self.forced:
            if len(self.decisions) > MOST_FORCED_ANSWERS:
                raise RecursionError("the loop does not end")
            self.decisions.append(Decision(place, formula, relation, self.forced[place]))
            return self.forced[place]
        self.latest = decision = Decision(place, formula, relation, answer)
        try:
            if self.restricts(decision):
                self.decisions.append(decision)
        except Restart as restart:
            restart.decision, restart.reason = decision, restart.reason and "the code tests it"
            raise
        return answer

    def restricts(self, decision: Decision) -> bool:
        """Assumes it, and tells whether that rules out any sizes."""
        before = self._state()
        self.assume(decision)
        return self._state() != before

    def _state(self) -> object:
        return [self.facts.domains[name] for name in self.example], len(self.joint)

    def quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        """`dividend // divisor`."""
        dividend, divisor = self.final(dividend), self.final(divisor)
        if isinstance(divisor, int):
            return dividend // divisor
        exact = self.facts.divide(dividend, divisor)
        if exact is None:
            if len(self.batches & symbols_of(divisor, dividend)) > 1:
                self._tie(divisor + dividend, "the code divides by it")  # type: ignore[arg-type]
            raise self._fixing(divisor, "the code divides by it")
        return exact


class Quotient(NamedTuple):
    """A float that depends on the sizes."""

    numerator: Dim
    denominator: Dim


Operand: TypeAlias = "int | float | Size | Ratio"


class _Number:
    """The arithmetic of sizes and their ratios. Both are quotients, and that of a size has no denominator."""

    sizes: Sizes
    quotient: Quotient

    def _plain(self, reason: str) -> Any:
        numerator, denominator = (self.sizes.fix(dim, reason) for dim in self.quotient)
        return numerator if isinstance(self, Size) else numerator / denominator

    def _quotient_of(self, other: Any) -> Quotient:
        if isinstance(other, _Number):
            return other.quotient
        if not math.isfinite(other) or (exact := Fraction(float(other))).denominator > _LARGEST_DENOMINATOR:
            self._plain("the code computes floats from it")
        return Quotient(exact.numerator, exact.denominator)

    def _combined(self, left: Any, sign: str, right: Any) -> Any:
        if not all(_is_number(side) for side in (left, right)):
            if sign == "*" and isinstance(left if right is self else right, list | tuple | str):
                return (left if right is self else right) * self._plain("the code repeats a list by it")
            return NotImplemented
        (a, b), (c, d) = self._quotient_of(left), self._quotient_of(right)
        if sign == "%":
            return left - left // right * right
        results = {"+": (a * d + c * b, b * d), "-": (a * d - c * b, b * d), "*": (a * c, b * d)}
        numerator, denominator = results.get(sign, (a * d, b * c))
        if sign == "//":
            numerator, denominator = self.sizes.quotient(numerator, denominator), 1
        if sign != "/" and not any(isinstance(side, float | Ratio) for side in (left, right)):
            return self.sizes.wrap(numerator)
        return _ratio(self.sizes, numerator, denominator)

    def _compared(self, other: Any, sign: str) -> Any:
        if not _is_number(other):
            return NotImplemented
        if not isinstance(other, _Number) and math.isinf(other):
            return sign != "==" and (other < 0) == (">" in sign)
        (a, b), (c, d) = self.quotient, self._quotient_of(other)
        excess = a * d - c * b
        formula = {"==": excess, ">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1}[sign]
        return self.sizes.decide(formula, "==" if sign == "==" else ">=")

    def __eq__(self, other: object) -> Any:
        return self._compared(other, "==")

    def __ne__(self, other: object) -> Any:
        return not self._compared(other, "==") if _is_number(other) else NotImplemented

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        if is_calling_cache():
            raise Unhashable(self.quotient.numerator + self.quotient.denominator)
        return hash(self._plain("the code looks it up"))

    def __neg__(self) -> Any:
        return self._combined(0, "-", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self._compared(0, ">=") else -self

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(self, Size) and type(exponent) is int and exponent >= 0:
            return self.sizes.wrap(product([self.dim] * exponent))
        if isinstance(self, Size) and type(exponent) in (int, float):
            return Power(self, exponent)
        return self._plain("the code takes a power of it") ** exponent

    def __rpow__(self, base: Any) -> Any:
        return base ** self._plain("the code uses it as an exponent")

    def __floor__(self) -> Any:
        return self.sizes.wrap(self.sizes.quotient(*self.quotient))

    def __ceil__(self) -> Any:
        return -(-self).__floor__()

    def __trunc__(self) -> Any:
        if isinstance(self, Size):
            return self
        return self.__floor__() if self._compared(0, ">=") else self.__ceil__()

    def __round__(self, digits: int | None = None) -> Any:
        return self if isinstance(self, Size) else round(self._taken_out("the code rounds it"), digits)

    def _taken_out(self, reason: str) -> Any:
        """A message may have the example's value, and the size stays free."""
        return self.example if self.sizes.is_only_shown() else self._plain(reason)

    def __int__(self) -> int:
        return int(self._converted("int"))

    def __float__(self) -> float:
        return float(self._converted("float"))

    def _converted(self, kind: str) -> Any:
        try:
            return self._taken_out(f"the code needs it as a plain {kind}")
        except Restart as restart:
            restart.scope = users_scope()
            raise

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __repr__(self) -> str:
        return repr(self._taken_out(_AS_TEXT))

    def __format__(self, specification: str) -> str:
        return format(self._taken_out(_AS_TEXT), specification)

    @property
    def example(self) -> float:
        numerator, denominator = map(self.sizes.value, self.quotient)
        return numerator if isinstance(self, Size) else numerator / denominator


def _add_operators() -> None:
    def method(sign: str, is_reflected: bool) -> Any:
        if is_reflected:
            return lambda self, other: self._combined(other, sign, self)
        return lambda self, other: self._combined(self, sign, other)

    for name, sign in {
        "add": "+",
        "sub": "-",
        "mul": "*",
        "truediv": "/",
        "floordiv": "//",
        "mod": "%",
    }.items():
        setattr(_Number, f"__{name}__", method(sign, False))
        setattr(_Number, f"__r{name}__", method(sign, True))
    for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
        setattr(_Number, f"__{name}__", lambda self, other, sign=sign: self._compared(other, sign))


_add_operators()


class Size(_Number, torch.SymInt):
    """torch's functions take it wherever they take its own symbolic ints."""

    #: `isinstance(size, int)` holds, so that the code takes the path that it takes on plain sizes.
    __class__ = property(lambda self: int)

    def __init__(self, dim: Poly, sizes: Sizes) -> None:
        self.dim, self.sizes, self.quotient = dim, sizes, Quotient(dim, 1)

    def __index__(self) -> int:
        return self.__int__()


class Ratio(_Number, torch.SymFloat):
    __class__ = property(lambda self: float)

    def __init__(self, quotient: Quotient, sizes: Sizes) -> None:
        self.quotient, self.sizes = quotient, sizes

    def is_integer(self) -> bool:
        return bool(self == self.__floor__())


class Power(Ratio):
    """Such as `T ** 0.5`. It stays free as a tensor's factor or divisor, and any other use fixes it."""

    def __init__(self, base: Size, exponent: float) -> None:
        self.base, self.exponent, self.sizes = base, exponent, base.sizes

    @property
    def quotient(self) -> Quotient:  # type: ignore[override]
        return self._quotient_of(self._plain(""))

    def _plain(self, reason: str) -> Any:
        return self.base._plain("the code takes a power of it") ** self.exponent

    def __rtruediv__(self, other: Any) -> Any:
        is_one = type(other) in (int, float) and other == 1
        return Power(self.base, -self.exponent) if is_one else self._combined(other, "/", self)

    @property
    def example(self) -> float:
        return float(self.base.example**self.exponent)


def _is_number(value: object) -> bool:
    return isinstance(value, _Number) or (not isinstance(value, torch.Tensor) and hasattr(value, "__float__"))


def _ratio(sizes: Sizes, numerator: Dim, denominator: Dim) -> "float | Ratio":
    """In lowest terms where there is a formula for them, with a positive denominator."""
    numerator, denominator = sizes.final(numerator), sizes.final(denominator)
    if not sizes.holds(denominator, ">="):
        numerator, denominator = -numerator, -denominator
    if isinstance(denominator, Poly):
        try:
            factor = math.gcd(*denominator.terms.values())
            numerator, denominator = numerator // (denominator // factor), factor
        except NotDivisible:
            pass
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator / denominator
    return Ratio(Quotient(numerator, denominator), sizes)
