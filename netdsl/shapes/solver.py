"""Infers open widths from conditions. A condition that cannot be decided yet waits on its unknowns."""

from collections import defaultdict, deque
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, NamedTuple

from netdsl.shapes.dims import (
    Dim,
    Poly,
    Shape,
    divide_exactly,
    floors,
    from_terms,
    is_open,
    substitute,
    symbol,
    symbols_of,
)
from netdsl.shapes.domain import Undecided, direction, narrow
from netdsl.shapes.facts import Facts, Impossible
from netdsl.shapes.requirements import Requirement, from_formula

#: `left == right`, `left >= right`, `left % right == 0`, or, for free dimensions alone, `left != right`.
Relation = Literal["==", ">=", "%", "!="]
_MOST_JOINT_FACTS = 100
_NONE: frozenset[str] = frozenset()


class Condition:
    __slots__ = ("blame", "left", "relation", "right", "settled")

    def __init__(self, left: Dim, relation: Relation, right: Dim, blame: Any) -> None:
        self.left, self.relation, self.right, self.blame = left, relation, right, blame
        self.settled = False


class Conflict(NamedTuple):
    condition: Condition
    reason: str


def formula_of(left: Dim, relation: Relation, right: Dim) -> "Dim | None":
    """What must be zero, or for `>=` not negative. None while a divisor is not a number."""
    if relation != "%":
        return left - right
    return None if isinstance(right, Poly) else left % right if right > 0 else 1


def is_met(value: int, relation: Relation) -> bool:
    if relation == "!=":
        return value != 0
    return value >= 0 if relation == ">=" else value == 0


def _lone_unknown(dim: Dim) -> str:
    """The name of the unknown that is the whole dimension, or ""."""
    return dim.lone_symbol if isinstance(dim, Poly) and dim.unknowns and dim.lone_symbol else ""


def is_simple_equation(left: Dim, relation: Relation, right: Dim) -> bool:
    """Whether it equates an open width with a size or with another. `require` finds no conflict in those."""
    sides = [side >= 1 if isinstance(side, int) else _lone_unknown(side) for side in (left, right)]
    return relation == "==" and all(sides) and (is_open(left) or is_open(right))


class Solver:
    def __init__(self) -> None:
        self.facts = Facts()
        #: Whatever the creator of each unknown said about it, in order of creation.
        self.origins: dict[str, Any] = {}
        self.values: dict[str, Dim] = {}
        #: The condition that gave each unknown its value.
        self.deciders: dict[str, Condition] = {}
        self.waiting: defaultdict[str, dict[Condition, None]] = defaultdict(dict)
        #: Unknowns that stand for the result of an error. Conditions on them are dropped, so no more follow.
        self.poisoned: set[str] = set()
        #: Conditions that waited and then failed. The caller empties this.
        self.conflicts: list[Conflict] = []
        #: Conditions on several free dimensions at once, which stay requirements as they are.
        self.joint: dict[Requirement, Condition] = {}
        self.assumed: set[tuple[Poly, str]] = set()
        self._woken: deque[Condition] = deque()

    def unknown(self, origin: Any) -> Poly:
        name = f"?{len(self.origins)}"
        self.origins[name] = origin
        return symbol(name)

    def poison(self, *dims: Dim) -> None:
        for dim in map(self.resolve, dims):
            if isinstance(dim, Poly):
                self.poisoned |= dim.unknowns

    def failed_dim(self) -> Poly:
        dim = self.unknown(None)
        self.poisoned |= dim.unknowns
        return dim

    def is_poisoned(self, dim: Dim) -> bool:
        dim = self.resolve(dim)
        return isinstance(dim, Poly) and not dim.unknowns.isdisjoint(self.poisoned)

    def resolve(self, dim: Dim) -> Dim:
        """The dimension with every inferred width put in."""
        if isinstance(dim, int) or not dim.unknowns:
            return dim
        values = self.values
        if dim.lone_symbol:
            if (value := values.get(dim.lone_symbol)) is None:
                return dim
            if isinstance(value, Poly) and value.lone_symbol:
                value = values[dim.lone_symbol] = values.get(value.lone_symbol, value)
            if isinstance(value, int) or values.keys().isdisjoint(value.unknowns):
                return value
        # Values may mention unknowns that were decided later. A stack, because such chains can be long.
        pending = [name for name in dim.unknowns if name in values]
        fresh: set[str] = set()
        while pending:
            value = values[pending[-1]]
            stale = [n for n in getattr(value, "unknowns", ()) if n in values and n not in fresh]
            if stale:
                pending += stale
            else:
                fresh.add(pending[-1])
                values[pending.pop()] = substitute(value, values)
        return substitute(dim, values)

    def resolve_shape(self, shape: Shape) -> Shape:
        return tuple([dim if isinstance(dim, int) else self.resolve(dim) for dim in shape])

    def final(self, dim: Dim) -> Dim:
        """The dimension resolved, and in the shortest form that the requirements allow."""
        dim = self.resolve(dim)
        return self.facts.simplify(dim) if isinstance(dim, Poly) and dim.has_floors else dim

    def require(self, left: Dim, relation: Relation, right: Dim, blame: Any) -> Conflict | None:
        """Adds a condition, and returns its conflict if it fails at once."""
        conflict = self._attempt(Condition(left, relation, right, blame))
        if self._woken:
            self.wake()
        return conflict

    def proves(self, formula: Dim) -> bool:
        """Whether the conditions so far show that `formula >= 0` for every size."""
        formula = self.resolve(formula)
        if isinstance(formula, int):
            return formula >= 0
        if is_open(formula):
            return False
        slacks = [0, *(requirement.slack for requirement in islice(self.joint, _MOST_JOINT_FACTS))]
        return any(self.facts.bounds(formula - slack)[0] >= 0 for slack in slacks if slack is not None)

    def wake(self) -> None:
        while self._woken:
            condition = self._woken.popleft()
            if not condition.settled and (conflict := self._attempt(condition)):
                self.conflicts.append(conflict)

    def bind(self, name: str, value: Dim, decider: Condition) -> None:
        self.values[name], self.deciders[name] = value, decider
        if name in self.waiting:
            self._woken.extend(self.waiting.pop(name))

    def _attempt(self, condition: Condition) -> Conflict | None:
        condition.settled = True
        left, right = self.resolve(condition.left), self.resolve(condition.right)
        unknowns = left.unknowns if isinstance(left, Poly) else _NONE
        if isinstance(right, Poly):
            unknowns |= right.unknowns
        if not unknowns.isdisjoint(self.poisoned):
            self.poisoned |= unknowns
            return None
        try:
            if not self._decide(condition, left, right):
                condition.settled = False
                for name in unknowns:
                    self.waiting[name][condition] = None
        except Impossible as error:
            self.poisoned |= unknowns
            return Conflict(condition, str(error))
        return None

    def _decide(self, condition: Condition, left: Dim, right: Dim) -> bool:
        """Acts on a condition. Returns False if it has to wait for more widths."""
        if condition.relation == "==" and self._equate(left, right, condition):
            return True
        formula = formula_of(left, condition.relation, right)
        if formula is None:
            assert isinstance(right, Poly)
            return self._divides(left, right, condition)
        if isinstance(formula, int):
            if not is_met(formula, condition.relation):
                raise Impossible
        elif not formula.unknowns:
            self._assume(formula, condition)
        elif not (condition.relation == "==" and self._isolate(formula, condition)):
            if formula.unknowns == formula.symbols:
                self._narrow_unknowns(formula, condition)
            return False
        return True

    def _equate(self, left: Dim, right: Dim, condition: Condition) -> bool:
        """The commonest equations need no algebra: an unknown that equals a size, or another unknown."""
        first, second = _lone_unknown(left), _lone_unknown(right)
        if first and second and first != second:
            name = first if self._replacement_order(first) < self._replacement_order(second) else second
        elif first and isinstance(right, int) and right >= 1:
            name = first
        elif second and isinstance(left, int) and left >= 1:
            name = second
        else:
            return False
        self.bind(name, right if name == first else left, condition)
        return True

    def _replacement_order(self, name: str) -> tuple[int, int]:
        # Replacing the unknown with the fewest waiting conditions keeps chains of equal widths linear.
        return len(self.waiting.get(name, ())), -int(name[1:])

    def _divides(self, value: Dim, divisor: Poly, condition: Condition) -> bool:
        if self.facts.divide(value, divisor) is not None:
            return True
        if is_open(value) or divisor.unknowns:
            return False
        # Dividing H by H // 4 works if H // 4 left no remainder itself.
        for floor in floors(divisor):
            self._require_now(floor.numerator, "%", floor.divisor, condition)
        if self.facts.divide(value, divisor) is None:
            raise Impossible
        return True

    def _require_now(self, left: Dim, relation: Relation, right: Dim, cause: Condition) -> None:
        if conflict := self._attempt(Condition(left, relation, right, cause.blame)):
            raise Impossible(conflict.reason)

    def _assume(self, formula: Poly, condition: Condition) -> None:
        relation = "==" if condition.relation == "%" else condition.relation
        if (formula, relation) in self.assumed:
            return
        if not self.facts.assume(formula, relation):
            if relation == ">=" and self.joint and self.proves(-formula - 1):
                raise Impossible("it contradicts an earlier requirement")
            requirement = from_formula(formula, relation)
            if condition.relation == "%":
                divisor = self.resolve(condition.right)
                assert isinstance(divisor, int)
                requirement = Requirement(self.resolve(condition.left), "==", 0, divisor)
            self.joint[requirement] = condition
        self.assumed.add((formula, relation))

    def _isolate(self, formula: Poly, condition: Condition) -> bool:
        """Solves `factor * unknown + rest == 0` for some unknown, if the quotient is exact."""
        in_floors = {name for floor in floors(formula) for name in floor.numerator.unknowns}
        for name in sorted(formula.unknowns - in_floors, key=self._replacement_order):
            rest = from_terms({atoms: f for atoms, f in formula.terms.items() if name not in atoms})
            factor = divide_exactly(formula - rest, symbol(name))
            if factor is None or name in symbols_of(factor):
                continue
            if not is_open(factor) and not is_open(rest):
                if isinstance(factor, int) and factor < 0:
                    factor, rest = -factor, -rest
                self._require_now(-rest, "%", factor, condition)
                value = -rest // factor if isinstance(factor, int) else self.facts.divide(-rest, factor)
            elif isinstance(factor, int) or len(factor.terms) == 1:
                value = divide_exactly(-rest, factor)
            else:
                continue
            if value is not None:
                self._require_now(value, ">=", 1, condition)
                self.bind(name, value, condition)
                return True
        return False

    def _narrow_unknowns(self, formula: Poly, condition: Condition) -> None:
        domains, is_equation = self.facts.domains, condition.relation != ">="
        least, most = self.facts.bounds(formula)
        if most < 0 or (is_equation and least > 0):
            raise Impossible
        lows = {name: domains[name].low for name in formula.unknowns}
        slope = direction(substitute(formula, {name: symbol(name) + low for name, low in lows.items()}))
        for name in sorted(lows):
            if len(lows) == 1:
                alone: Dim = formula
            elif slope < 0 or (slope and is_equation):
                # With the others at their least, this unknown is at its greatest.
                alone = -slope * substitute(formula, {n: low for n, low in lows.items() if n != name})
            else:
                break
            with suppress(Undecided):
                if isinstance(alone, Poly):
                    domain = narrow(domains[name], alone, is_equation and len(lows) == 1)
                    if domain is None:
                        raise Impossible
                    domains[name] = domain
                    if domain.low == domain.high:
                        self.bind(name, domain.low, condition)
                        self._woken.append(condition)

    def _always_holds(self, requirement: Requirement) -> bool:
        """Such as `(H // 2) * (W // 2) >= H * W // 4`, where both are even."""
        slack = None if requirement.slack is None else self.facts.simplify(requirement.slack)
        return isinstance(slack, int) and slack >= 0

    def requirements(self, free: list[str]) -> list[Requirement]:
        """All requirements, once no more conditions come. Later facts may have settled a joint one."""
        joint, self.joint, self.assumed = self.joint, {}, set()
        self.conflicts += filter(None, map(self._attempt, joint.values()))
        found = self.facts.requirements(free) + [one for one in self.joint if not self._always_holds(one)]
        return [
            one
            for one in found
            if one not in self.joint or not any(other.implies(one) for other in found[:_MOST_JOINT_FACTS])
        ]
