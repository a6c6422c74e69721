"""Requirements on free dimensions, in the form in which they are printed and checked."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

from netdsl.shapes.dims import (
    Dim,
    divide_exactly,
    evaluate,
    floors,
    from_terms,
    show,
    symbol,
    symbols_of,
    terms_of,
)
from netdsl.shapes.domain import Domain

_TESTS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<=": operator.le, "<": operator.lt}
_OPPOSITES = {"==": "!=", "!=": "==", ">=": "<", "<": ">=", "<=": ">", "in": "not in"}


class Requirement(NamedTuple):
    """`left relation right`, or with a modulus, `left % modulus relation right`."""

    left: Dim
    relation: str
    right: "Dim | tuple[int, ...]"
    modulus: int | None = None

    @property
    def symbols(self) -> list[str]:
        return sorted(symbols_of(self.left, self.right))

    @property
    def slack(self) -> "Dim | None":
        """For a bound, the formula that it keeps from being negative."""
        if self.modulus or self.relation not in (">=", "<=") or isinstance(self.right, tuple):
            return None
        return self.left - self.right if self.relation == ">=" else self.right - self.left

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left = evaluate(self.left, sizes)
        left = left % self.modulus if self.modulus else left
        if isinstance(self.right, tuple):
            return left in self.right
        return bool(_TESTS[self.relation](left, evaluate(self.right, sizes)))

    def implies(self, other: "Requirement") -> bool:
        """Knows one case: as every size is at least 1, `H * W >= 2` implies `B * H * W >= 2`."""
        if other is self or self.modulus or other.modulus or self.relation != ">=" or other.relation != ">=":
            return False
        if not isinstance(self.right, int) or not isinstance(other.right, int) or self.right < other.right:
            return False
        factor = divide_exactly(other.left, self.left)
        return factor is not None and not any(floors(factor)) and min(terms_of(factor).values()) > 0

    def text(self, names: Mapping[str, str] | None = None, negated: bool = False) -> str:
        left = show(self.left, names)
        if self.modulus:
            left = f"{f'({left})' if len(terms_of(self.left)) > 1 else left} % {self.modulus}"
        right = str(self.right) if isinstance(self.right, tuple) else show(self.right, names)
        return f"{left} {_OPPOSITES[self.relation] if negated else self.relation} {right}"

    def __str__(self) -> str:
        return self.text()


def from_domain(name: str, domain: Domain) -> list[Requirement]:
    """Leaves out what goes without saying: every size is at least 1, so `H % 16 == 0` implies `H >= 16`."""
    size, found = symbol(name), []
    if domain.modulus > 1:
        found.append(Requirement(size, *_residue_test(domain), domain.modulus))
    if domain.low > domain.ceiling(1):
        found.append(Requirement(size, ">=", domain.low))
    if domain.high is not None:
        found.append(Requirement(size, "<=", domain.high))
    return found


def _residue_test(domain: Domain) -> tuple[str, int | tuple[int, ...]]:
    residues = sorted(domain.residues)
    if len(residues) == 1:
        return "==", residues[0]
    if len(residues) == domain.modulus - 1:
        return "!=", min(set(range(domain.modulus)) - domain.residues)
    if residues[-1] == len(residues) - 1:
        return "<", len(residues)
    if residues[0] == domain.modulus - len(residues):
        return ">=", residues[0]
    return "in", tuple(residues)


def from_formula(formula: Dim, relation: str) -> Requirement:
    """`formula relation 0`, as a remainder if it is one, or else with the negative terms moved across."""
    for floor in floors(formula) if relation != ">=" else ():
        for signed in (formula, -formula):
            rest = floor.numerator % floor.divisor - signed
            if isinstance(rest, int):
                return Requirement(floor.numerator, relation, rest, floor.divisor)
    gains = from_terms({atoms: factor for atoms, factor in terms_of(formula).items() if factor > 0})
    losses = gains - formula
    if isinstance(gains, int):
        return Requirement(losses, "<=" if relation == ">=" else relation, gains)
    return Requirement(gains, relation, losses)
