"""Sizes for free dimensions that meet a network's requirements."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, product

from netdsl import limits
from netdsl.shapes.dims import symbol
from netdsl.shapes.requirements import Requirement

_OFFSETS = (0, 1, 3, 5, 9, 11)
_NEIGHBOURS = 12
#: How many sizes of each dimension are tried together, in round after round.
_ROUNDS = (12, 18, 24, 32, 44, 64)
_MOST_TRIALS = 100_000


def sample_sizes(
    free: Sequence[str], requirements: Sequence[Requirement], start: int = 2
) -> dict[str, int] | None:
    """Small sizes from `start` up where that is allowed, and distinct ones. None if the search finds none."""
    joint = [requirement for requirement in requirements if len(requirement.symbols) != 1]
    related = {name for requirement in joint for name in requirement.symbols}
    candidates = []
    for index, name in enumerate(free):
        own = [requirement for requirement in requirements if requirement.symbols == [name]]
        # Distinct sizes show up axes that are mixed up.
        offset = _OFFSETS[index % len(_OFFSETS)] if start > 1 else 0
        sizes = _candidates(name, own, start - 1 + offset)
        candidates.append(list(islice(sizes, _ROUNDS[-1] if name in related else 1)))
    for count in _ROUNDS:
        for choice in islice(product(*[sizes[:count] for sizes in candidates]), _MOST_TRIALS):
            chosen = dict(zip(free, choice, strict=True))
            if all(requirement.holds(chosen) for requirement in joint):
                return chosen
    return None


def _candidates(name: str, own: Sequence[Requirement], skipped: int) -> Iterator[int]:
    """Sizes that meet a dimension's own requirements: a run of neighbours, the least, then ever larger."""
    plain = [each for each in own if not each.modulus and each.left == symbol(name)]
    bounds = {each.relation: each.right for each in plain if isinstance(each.right, int)}
    low, high = bounds.get(">=", 1), bounds.get("<=", limits.SIZE)

    def valid(sizes: range) -> Iterator[int]:
        return (size for size in sizes[:_MOST_TRIALS] if all(each.holds({name: size}) for each in own))

    size = first = min(high, low + skipped)
    neighbours = chain(valid(range(first, high + 1)), valid(range(first - 1, low - 1, -1)))
    for size in islice(neighbours, _NEIGHBOURS):
        yield size
    yield from islice(valid(range(low, first)), 2)
    while size := next(valid(range(size * 5 // 4 + 1, high + 1)), 0):
        yield size
