"""Sizes for free dimensions that meet a network's requirements."""

from collections.abc import Sequence
from itertools import chain, islice, product

from netdsl import limits
from netdsl.shapes.dims import symbol
from netdsl.shapes.requirements import Requirement

_OFFSETS = (0, 1, 3, 5, 9, 11)
_CANDIDATES = 12
_MOST_TRIALS = 100_000


def sample_sizes(
    free: Sequence[str], requirements: Sequence[Requirement], start: int = 2
) -> dict[str, int] | None:
    """Small sizes from `start` up where that is allowed, and distinct ones. None if the search finds none."""
    candidates = []
    for index, name in enumerate(free):
        own = [requirement for requirement in requirements if requirement.symbols == [name]]
        bounds = {r.relation: r.right for r in own if not r.modulus and r.left == symbol(name)}
        low, high = bounds.get(">=", 1), bounds.get("<=", limits.SIZE)
        assert isinstance(low, int) and isinstance(high, int)
        # Distinct sizes show up axes that are mixed up.
        offset = _OFFSETS[index % len(_OFFSETS)] if start > 1 else 0
        first = min(high, low + start - 1 + offset)
        sizes = chain(range(first, high + 1)[:_MOST_TRIALS], range(first - 1, low - 1, -1))
        candidates.append(
            list(islice((n for n in sizes if all(r.holds({name: n}) for r in own)), _CANDIDATES))
        )
    for choice in islice(product(*candidates), _MOST_TRIALS):
        chosen = dict(zip(free, choice, strict=True))
        if all(requirement.holds(chosen) for requirement in requirements):
            return chosen
    return None
