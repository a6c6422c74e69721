"""What is known about each symbol, and the reasoning that turns conditions on free dimensions into more."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import product as combinations
from math import gcd, inf, lcm, prod

from netdsl.diagnostics.wording import listing
from netdsl.shapes.dims import (
    Dim,
    Floor,
    Monomial,
    Poly,
    divide_exactly,
    evaluate,
    floors,
    from_terms,
    substitute,
    symbol,
    symbols_of,
    terms_of,
)
from netdsl.shapes.domain import LONGEST_PERIOD, Domain, Undecided, linear_bounds, narrow, trend
from netdsl.shapes.requirements import Requirement, from_domain

_MOST_CLASSES = 4096


class Impossible(Exception):
    """No sizes meet the condition. The text, if there is one, says why."""


class Facts:
    def __init__(self) -> None:
        self.domains: defaultdict[str, Domain] = defaultdict(Domain)
        #: Whether a free dimension is held to some residues. Only then can `simplify` change anything.
        self.has_periods = False

    def assume(self, formula: Poly, relation: str) -> bool:
        """Narrows the free dimensions so that `formula` is `==`, `>=` or `!=` zero for all of them.

        Returns False if no narrowing says just that, so that it has to stay a requirement of its own.
        """
        if relation == ">=":
            return self._assume_not_negative(formula)
        if relation == "!=":
            return self._assume_not_zero(formula)
        if self._in_periods(formula) == 0:
            return True
        linear = trend(formula) if len(formula.symbols) == 1 else None
        if linear and linear[1]:
            raise Impossible(self._why_not_equal(formula))
        if linear:
            with suppress(Undecided):
                self._narrow(formula, is_equation=True)
                return True
        return self._assume_by_residue(formula)

    def _assume_not_negative(self, formula: Poly) -> bool:
        if len(formula.symbols) == 1:
            with suppress(Undecided):
                self._narrow(formula, is_equation=False)
                return True
        least, most = self.bounds(formula)
        if most < 0:
            raise Impossible(self._other_requirements(*sorted(formula.symbols)))
        return least >= 0

    def _assume_not_zero(self, formula: Poly) -> bool:
        if isinstance(value := self._in_periods(formula), int):
            if not value:
                raise Impossible(self._other_requirements(*sorted(formula.symbols)))
            return True
        least, most = self.bounds(formula)
        if least >= 0 or most <= 0:
            distance = (formula if least >= 0 else -formula) - 1
            assert isinstance(distance, Poly)
            return self._assume_not_negative(distance)
        linear = trend(formula) if len(formula.symbols) == 1 else None
        if not linear or linear[1]:
            return False
        (name,) = formula.symbols
        domain = self.domains[name]
        if (period := lcm(linear[0], domain.modulus)) > LONGEST_PERIOD:
            return False
        kept = frozenset(size for size in domain.lifted(period) if evaluate(formula, {name: size}))
        self._keep(name, domain.with_residues(period, kept))
        return True

    def _narrow(self, formula: Poly, is_equation: bool) -> None:
        (name,) = formula.symbols
        self._keep(name, narrow(self.domains[name], formula, is_equation))

    def _keep(self, name: str, domain: Domain | None) -> None:
        if domain is None:
            raise Impossible(self._other_requirements(name))
        if domain.low == domain.high:
            raise Impossible(_only_if(name, str(domain.low)))
        self.domains[name] = domain
        self.has_periods |= domain.modulus > 1

    def _assume_by_residue(self, formula: Poly) -> bool:
        """Finds the residues of the symbols at which the formula is zero whatever their size."""
        names = sorted(formula.symbols)
        # A remainder, such as `H * W % 4`, repeats in every symbol, so one whole period decides it exactly.
        steps = {name: _period(formula, name, whole=True) for name in names}
        repeats = all(substitute(formula, {name: symbol(name) + steps[name]}) == formula for name in names)
        if not repeats:
            steps = {name: _period(formula, name, whole=False) for name in names}
        domains = [self.domains[name] for name in names]
        periods = [lcm(self.domains[name].modulus, steps[name]) for name in names]
        classes = prod(p // d.modulus * len(d.residues) for d, p in zip(domains, periods, strict=True))
        complete = classes <= _MOST_CLASSES
        if repeats and not complete and (len(names) > 1 or trend(formula) is None):
            return False
        choices = [
            domain.lifted(period) if complete else [min(domain.residues)]
            for domain, period in zip(domains, periods, strict=True)
        ]

        def vanishes(residues: tuple[int, ...]) -> bool:
            if repeats:
                return evaluate(formula, dict(zip(names, residues, strict=True))) == 0
            sizes = {n: symbol(n) * p + r for n, p, r in zip(names, periods, residues, strict=True)}
            return substitute(formula, sizes) == 0

        solutions = list(filter(vanishes, combinations(*choices)))
        if not solutions and repeats and not complete:
            return False
        if not solutions:
            raise Impossible(self._why_not_equal(formula))
        columns = [frozenset(column) for column in zip(*solutions, strict=True)]
        if len(solutions) < prod(map(len, columns)) or (not complete and len(names) > 1):
            return False
        for name, period, kept in zip(names, periods, columns, strict=True):
            self._keep(name, self.domains[name].with_residues(period, kept))
        return True

    def _why_not_equal(self, formula: Poly) -> str:
        names = sorted(formula.symbols)
        if len(names) > 1:
            return f"{listing(names)} are separate free dimensions: each may take any size"
        with suppress(Undecided):
            if found := narrow(self.domains[names[0]], formula, is_equation=True):
                values = str(found.low) if found.high == found.low else f"{found.low} to {found.high}"
                return _only_if(names[0], values)
        return ""

    def _other_requirements(self, *names: str) -> str:
        known = [str(found) for name in names for found in from_domain(name, self.domains[name])]
        return f"other layers require {listing(known)}" if known else ""

    def bounds(self, dim: Dim) -> tuple[float, float]:
        """A lower and an upper bound."""
        if isinstance(dim, int):
            return dim, dim
        least, most = self._bounds_by_terms(dim)
        if dim.has_floors and (least, most) == (-inf, inf):
            return self._bounds_by_factors(dim)
        return least, most

    def _bounds_by_factors(self, dim: Dim) -> tuple[float, float]:
        """For terms that cancel in part, as in `(H - H // 2) * (W - W // 2)`."""
        if isinstance(dim, int):
            return dim, dim
        name = min(dim.symbols)
        if len(dim.symbols) == 1:
            return linear_bounds(dim, self.domains[name]) or self._bounds_by_terms(dim)
        if (products := _factored(dim, name)).keys() == {1}:
            return self._bounds_by_terms(dim)
        ends = [_times(*map(self._bounds_by_factors, pair)) for pair in products.items()]
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def _bounds_by_terms(self, dim: Poly) -> tuple[float, float]:
        """Counting each symbol from its least value makes them tighter."""
        starts = {name: symbol(name) + self.domains[name].low for name in dim.symbols}
        return self._shifted_bounds(substitute(dim, starts))

    def _shifted_bounds(self, dim: Dim) -> tuple[float, float]:
        least: float = 0
        most: float = 0
        for atoms, factor in terms_of(dim).items():
            ends: tuple[float, float] = factor, factor
            for atom in atoms:
                if isinstance(atom, Floor):
                    inner = self._shifted_bounds(atom.numerator)
                    span = [end if abs(end) == inf else end // atom.divisor for end in inner]
                else:
                    domain = self.domains[atom]
                    span = [0, inf if domain.high is None else domain.high - domain.low]
                ends = _times(ends, span)
            least, most = least + ends[0], most + ends[-1]
        return least, most

    def _congruences(self, dim: Dim) -> dict[str, tuple[int, int]]:
        """The modulus and residue of each free dimension that has just one residue."""
        domains = ((name, self.domains[name]) for name in symbols_of(dim) if name[0] != "?")
        return {n: (d.modulus, min(d.residues)) for n, d in domains if d.modulus > 1 and len(d.residues) == 1}

    def _in_periods(self, dim: Dim) -> Dim:
        """With `H % 16 == 0`, puts `16 * H` for `H`: each such symbol now counts its periods."""
        return substitute(
            dim, {name: symbol(name) * m + r for name, (m, r) in self._congruences(dim).items()}
        )

    def _in_sizes(self, dim: Dim, congruences: dict[str, tuple[int, int]]) -> Dim:
        """Undoes `_in_periods`."""
        counts = {name: (symbol(name) - r) // m for name, (m, r) in congruences.items()}
        total: Dim = 0
        for atoms, factor in terms_of(dim).items():
            term = substitute(
                from_terms({tuple(atom for atom in atoms if atom not in congruences): factor}), counts
            )
            divisor = 1
            for atom in atoms:
                if atom in congruences:
                    modulus, residue = congruences[atom]
                    term, divisor = term * (symbol(atom) - residue), divisor * modulus
            # The division is exact, and `-(T // 9)` reads better than `-((T + 8) // 9)`.
            total = total + term // divisor if factor > 0 else total - -term // divisor
        return total

    def simplify(self, dim: Dim) -> Dim:
        """The shortest form given the requirements: with `H % 16 == 0`, `2 * (H // 16)` is `H // 8`."""
        congruences = self._congruences(dim) if isinstance(dim, Poly) and dim.has_floors else None
        return self._in_sizes(self._in_periods(dim), congruences) if congruences else dim

    def divide(self, dividend: Dim, divisor: Poly) -> "Dim | None":
        """The exact quotient given the requirements, if there is a formula for it."""
        if (quotient := divide_exactly(dividend, divisor)) is not None:
            return quotient
        quotient = divide_exactly(self._in_periods(dividend), self._in_periods(divisor))
        return None if quotient is None else self._in_sizes(quotient, self._congruences(quotient))

    def requirements(self, names: list[str]) -> list[Requirement]:
        return [found for name in names for found in from_domain(name, self.domains[name])]


def _times(one: Sequence[float], other: Sequence[float]) -> tuple[float, float]:
    products = [a * b if a and b else 0 for a in one for b in other]
    return min(products), max(products)


def _factored(dim: Poly, name: str) -> dict[Dim, Dim]:
    """The formula as a sum of products: each of a formula of this symbol alone, and of the rest."""
    by_rest: defaultdict[Monomial, dict[Monomial, int]] = defaultdict(dict)
    for atoms, factor in dim.terms.items():
        own = tuple(x for x in atoms if x == name or (isinstance(x, Floor) and x.numerator.symbols == {name}))
        by_rest[tuple(x for x in atoms if x not in own)][own] = factor
    products: dict[Dim, Dim] = {}
    for rest, terms in by_rest.items():
        common = gcd(*terms.values()) * (1 if terms[max(terms)] > 0 else -1)
        formula = from_terms({atoms: factor // common for atoms, factor in terms.items()})
        products[formula] = products.get(formula, 0) + from_terms({rest: common})
    return products


def _only_if(name: str, values: str) -> str:
    return f"that holds only if the free dimension {name} is {values}; if that is meant, declare a fixed size"


def _period(formula: Dim, name: str, whole: bool) -> int:
    """A step of one symbol after which its floor divisions repeat.

    Unless `whole`, divisions that also hold other symbols count only if it has none to itself.
    """
    holding = [floor for floor in floors(formula) if name in floor.numerator.symbols]
    own = [] if whole else [floor for floor in holding if len(floor.numerator.symbols) == 1]
    return lcm(*(floor.divisor * _period(floor.numerator, name, whole) for floor in own or holding))
