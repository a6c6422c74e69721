"""Dimensions: plain ints, or canonical integer polynomials over symbols and floor divisions.

A symbol is a string. A free dimension has the user's name for it; a width to infer starts with "?".
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import gcd
from typing import TypeAlias

from netdsl import limits

Monomial: TypeAlias = tuple[str, ...]
_NONE: frozenset[str] = frozenset()


class NotDivisible(ArithmeticError):
    """A division by a symbolic dimension that no polynomial expresses."""

    def __init__(self, divisor: Poly) -> None:
        self.divisor = divisor


class Floor(str):
    """The factor `numerator // divisor`. Being its own canonical text, it sorts and hashes like a symbol."""

    numerator: Poly
    divisor: int

    def __new__(cls, numerator: Poly, divisor: int) -> Floor:
        self = super().__new__(cls, f"~({numerator.key})/{divisor}")
        self.numerator, self.divisor = numerator, divisor
        return self

    def __getnewargs__(self) -> tuple[Poly, int]:  # type: ignore[override]
        return self.numerator, self.divisor


class Poly:
    """A dimension that is not a constant. Arithmetic gives an int wherever the symbols cancel."""

    __slots__ = ("has_floors", "key", "lone_symbol", "symbols", "terms", "unknowns")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=_leading_first)) if len(terms) > 1 else terms
        self.key = "+".join([f"{factor}*{'*'.join(atoms)}" for atoms, factor in self.terms.items()])
        if len(self.key) > limits.DIMENSION_TEXT:
            raise limits.LimitExceeded("a dimension's formula grows too long; fix its free dimensions")
        self.has_floors = "~" in self.key
        symbols = _NONE.union(*terms)
        if self.has_floors:
            symbols = _NONE.union(*map(_symbols_of_atom, symbols))
        self.symbols = symbols
        self.unknowns = frozenset([name for name in symbols if name[0] == "?"]) if "?" in self.key else _NONE
        #: The symbol's name, if this is one symbol and nothing more.
        self.lone_symbol = self.key[2:] if self.key.startswith("1*") and self.key[2:] in symbols else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.key == other.key

    def __ne__(self, other: object) -> bool:
        return not isinstance(other, Poly) or self.key != other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, factor in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in terms_of(other).items():
                atoms = tuple(sorted(left + right))
                terms[atoms] = terms.get(atoms, 0) + left_factor * right_factor
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for atoms, factor in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) - factor
        return from_terms(terms)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return _floor_divide(self, other) if other >= 0 else -self // -other
        quotient = divide_exactly(self, other)
        if quotient is None:
            raise NotDivisible(other)
        return quotient

    def __rfloordiv__(self, other: int) -> Dim:
        raise NotDivisible(self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        raise NotDivisible(self)

    def __repr__(self) -> str:
        return f"<{self.key}>"

    def __str__(self) -> str:
        return show(self)


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Poly:
    """`Poly({(name,): 1})`, made directly, as there is one for each width to infer."""
    dim = object.__new__(Poly)
    dim.terms, dim.key, dim.has_floors, dim.lone_symbol = {(name,): 1}, f"1*{name}", False, name
    dim.symbols = frozenset((name,))
    dim.unknowns = dim.symbols if name[0] == "?" else _NONE
    return dim


def _leading_first(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return -len(term[0]), term[0]


def _symbols_of_atom(atom: str) -> Iterable[str]:
    return atom.numerator.symbols if isinstance(atom, Floor) else (atom,)


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Poly) else {(): dim}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {atoms: factor for atoms, factor in terms.items() if factor}
    return Poly(kept) if any(kept) else kept.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def symbols_of(*dims: object) -> frozenset[str]:
    return _NONE.union(*[dim.symbols for dim in dims if isinstance(dim, Poly)])


def is_open(dim: Dim) -> bool:
    """Whether the dimension holds a width that is not inferred yet."""
    return isinstance(dim, Poly) and bool(dim.unknowns)


@lru_cache(maxsize=4096)
def _floor_divide(dim: Poly, divisor: int) -> Dim:
    # (d*q + r) // d == q + r // d
    whole = {atoms: factor // divisor for atoms, factor in dim.terms.items() if not factor % divisor}
    rest = {atoms: factor for atoms, factor in dim.terms.items() if atoms and factor % divisor}
    whole[()], constant = divmod(dim.terms.get((), 0), divisor)
    if not rest:
        return from_terms(whole)
    # (g*p + c) // (g*d) == (p + c // g) // d
    common = gcd(divisor, *rest.values())
    divisor //= common
    numerator = from_terms({atoms: f // common for atoms, f in rest.items()} | {(): constant // common})
    assert isinstance(numerator, Poly)
    if next(iter(numerator.terms.values())) < 0:
        # -n // d == -((n + d - 1) // d)
        return from_terms(whole) - (divisor - 1 - numerator) // divisor
    for atoms, factor in numerator.terms.items():
        if factor == 1 and len(atoms) == 1 and isinstance(inner := atoms[0], Floor):
            # (n // a + p) // d == (n + a*p) // (a*d)
            others = numerator - Poly({atoms: 1})
            return from_terms(whole) + (inner.numerator + others * inner.divisor) // (inner.divisor * divisor)
    return from_terms(whole) + Poly({(Floor(numerator, divisor),): 1})


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient by polynomial long division, or None if that leaves a remainder."""
    lead, lead_factor = next(iter(terms_of(divisor).items()))
    quotient: Dim = 0
    while dividend != 0:
        atoms, factor = next(iter(terms_of(dividend).items()))
        left = list(atoms)
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % lead_factor:
            return None
        term = from_terms({tuple(left): factor // lead_factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    if dim.lone_symbol:
        return values.get(dim.lone_symbol, dim)
    if values.keys().isdisjoint(dim.symbols):
        return dim
    total: Dim = 0
    for atoms, factor in dim.terms.items():
        term: Dim = factor
        for atom in atoms:
            if isinstance(atom, Floor):
                term = term * (substitute(atom.numerator, values) // atom.divisor)
            else:
                term = term * (values[atom] if atom in values else symbol(atom))
        total = total + term
    return total


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for atoms, term in dim.terms.items():
        for atom in atoms:
            term *= (
                evaluate(atom.numerator, values) // atom.divisor if isinstance(atom, Floor) else values[atom]
            )
        total += term
    return total


def floors(dim: Dim) -> Iterator[Floor]:
    """The outermost floor divisions of a dimension."""
    return (atom for atoms in terms_of(dim) for atom in atoms if isinstance(atom, Floor))


def show(dim: Dim, names: Mapping[str, str] | None = None) -> str:
    """The dimension as a Python expression. `names` respells symbols; an open width shows as `?`."""
    if isinstance(dim, int):
        return str(dim)
    if dim.lone_symbol and not dim.unknowns and not names:
        return dim.lone_symbol
    text = ""
    for atoms, factor in sorted(dim.terms.items(), key=lambda term: term[1] < 0):
        parts = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
        # A leading minus binds tighter than `//`.
        alone = len(parts) + len(atoms) == 1 and (factor > 0 or bool(text))
        for atom in atoms:
            if isinstance(atom, Floor):
                inner = show(atom.numerator, names)
                division = f"{f'({inner})' if len(atom.numerator.terms) > 1 else inner} // {atom.divisor}"
                parts.append(division if alone else f"({division})")
            else:
                parts.append("?" if atom[0] == "?" else (names or {}).get(atom, atom))
        sign = ("-" if factor < 0 else "") if not text else (" - " if factor < 0 else " + ")
        text += sign + " * ".join(parts)
    return text


def show_shape(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(['?' if is_open(dim) else str(dim) for dim in shape])}]"
