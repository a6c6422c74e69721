"""The values that one symbol may take, and how a condition on that symbol alone narrows them."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count, takewhile
from math import gcd, inf, lcm
from typing import NamedTuple

from netdsl.shapes.dims import Dim, Floor, Poly, evaluate, floors, substitute, symbol, terms_of

LONGEST_PERIOD = 2**16
_LARGEST = 2**64
_LONGEST_SCAN = 1024


class Undecided(Exception):
    """The condition has no simple form as a domain."""


class Domain(NamedTuple):
    """The ints from `low` to `high` with one of the `residues` modulo `modulus`. Both ends are members."""

    low: int = 1
    high: int | None = None
    modulus: int = 1
    residues: frozenset[int] = frozenset({0})

    def has(self, value: int) -> bool:
        inside = value >= self.low and (self.high is None or value <= self.high)
        return inside and value % self.modulus in self.residues

    def ceiling(self, value: int) -> int:
        """The least int from `value` up that has an allowed residue."""
        return value + min((residue - value) % self.modulus for residue in self.residues)

    def floor(self, value: int) -> int:
        return value - min((value - residue) % self.modulus for residue in self.residues)

    def members(self) -> Iterator[int]:
        steps = sorted((residue - self.low) % self.modulus for residue in self.residues)
        values = (base + step for base in count(self.low, self.modulus) for step in steps)
        return takewhile(lambda value: self.high is None or value <= self.high, values)

    def nearest(self, value: int) -> list[int]:
        """The closest members below and above a value."""
        below = self.floor(value if self.high is None else min(value, self.high))
        return sorted({near for near in (below, self.ceiling(max(value, self.low))) if self.has(near)})

    def between(self, low: int, high: int | None) -> "Domain | None":
        low = self.ceiling(max(low, self.low))
        highs = [bound for bound in (high, self.high) if bound is not None]
        high = self.floor(min(highs)) if highs else None
        return None if high is not None and high < low else self._replace(low=low, high=high)

    def lifted(self, modulus: int) -> list[int]:
        """The allowed residues modulo a multiple of this domain's modulus."""
        return [base + r for base in range(0, modulus, self.modulus) for r in sorted(self.residues)]

    def with_residues(self, modulus: int, residues: frozenset[int]) -> "Domain | None":
        if not residues:
            return None
        shared = gcd(modulus, len(residues))
        for copies in range(shared, 1, -1):
            if not shared % copies and all((r + modulus // copies) % modulus in residues for r in residues):
                modulus //= copies
                residues = frozenset(r % modulus for r in residues)
                break
        return self._replace(modulus=modulus, residues=residues).between(self.low, self.high)


def trend(dim: Dim) -> tuple[int, int] | None:
    """For a linear formula of one symbol: its period, and how much it rises in one period."""
    period, rise = 1, 0
    for atoms, factor in terms_of(dim).items():
        if len(atoms) > 1:
            return None
        if not atoms:
            continue
        own_period = own_rise = 1
        if isinstance(atom := atoms[0], Floor):
            if (inner := trend(atom.numerator)) is None:
                return None
            repeats = atom.divisor // gcd(atom.divisor, inner[1])
            own_period, own_rise = inner[0] * repeats, inner[1] * repeats // atom.divisor
        joint = lcm(period, own_period)
        period, rise = joint, rise * (joint // period) + factor * own_rise * (joint // own_period)
    return period, rise


@lru_cache(maxsize=1024)
def linear_bounds(dim: Poly, domain: Domain) -> tuple[float, float] | None:
    """A linear formula of one symbol is at its extremes in the first and the last period."""
    if (linear := trend(dim)) is None or linear[0] > _LONGEST_SCAN:
        return None
    (name,), (period, rise) = dim.symbols, linear
    high = domain.low + period - 1 if domain.high is None else domain.high
    sizes = range(domain.low, high + 1)
    values: list[float] = [evaluate(dim, {name: size}) for size in {*sizes[:period], *sizes[-period:]}]
    if rise and domain.high is None:
        values.append(inf if rise > 0 else -inf)
    return min(values), max(values)


def direction(dim: Dim) -> int:
    """1 if the terms show that it never falls as symbols grow from 0, -1 if it never rises, else 0."""
    signs = {factor > 0 for atoms, factor in terms_of(dim).items() if atoms}
    if len(signs) > 1 or any(direction(floor.numerator) != 1 for floor in floors(dim)):
        return 0
    return -1 if False in signs else 1


def narrow(domain: Domain, formula: Poly, is_equation: bool) -> Domain | None:
    """The members for which `formula == 0` or `formula >= 0`, or None if there are none."""
    (name,) = formula.symbols

    def value(size: int) -> int:
        return evaluate(formula, {name: size})

    slope = direction(formula) or direction(substitute(formula, {name: symbol(name) + domain.low}))
    if slope > 0 and not is_equation and value(domain.low) >= 0:
        return domain
    if not slope:
        if (linear := trend(formula)) is None or lcm(linear[0], domain.modulus) > LONGEST_PERIOD:
            raise Undecided
        period, rise = linear
        if not rise:
            modulus = lcm(period, domain.modulus)
            kept = (r for r in domain.lifted(modulus) if (value(r) == 0 if is_equation else value(r) >= 0))
            return domain.with_residues(modulus, frozenset(kept))
        slope = 1 if rise > 0 else -1
        values = [value(size) for size in range(domain.low, domain.low + period + 1)]
        if not is_equation and slope > 0 and min(values) >= 0:
            return domain
        if values != sorted(values, reverse=slope < 0):
            raise Undecided
    low, past = domain.low, _LARGEST
    if is_equation or slope > 0:
        low = _first(lambda size: slope * value(size) >= 0, domain.low)
    if is_equation or slope < 0:
        past = _first(lambda size: slope * value(size) > 0, domain.low)
    return None if low == _LARGEST else domain.between(low, None if past == _LARGEST else past - 1)


def _first(holds: Callable[[int], bool], start: int) -> int:
    """The least int from `start` at which a test that stays true once it is true holds."""
    low, high = start, start
    while not holds(high):
        if high >= _LARGEST:
            return _LARGEST
        low, high = high + 1, 2 * high - start + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low
