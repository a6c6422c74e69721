"""Finds sizes for free dimensions near some wanted ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice, product

from netdsl.shapes.requirements import Requirement

_FARTHEST = 4096
_CHOICES = 6


def _outwards(start: int) -> Iterator[int]:
    sizes = (size for step in count() for size in dict.fromkeys((start + step, start - step)))
    return (size for size in islice(sizes, 2 * _FARTHEST) if size >= 1)


def nearest_sizes(
    wanted: Mapping[str, int],
    requirements: Sequence[Requirement],
    also: Callable[[Mapping[str, int]], bool] = lambda sizes: True,
) -> dict[str, int] | None:
    choices = []
    for name, start in wanted.items():
        own = [each for each in requirements if each.symbols == [name]]
        fitting = (size for size in _outwards(start) if all(each.holds({name: size}) for each in own))
        choices.append(list(islice(fitting, _CHOICES)))
    for values in islice(product(*choices), _FARTHEST):
        sizes = dict(zip(wanted, values, strict=True))
        if all(each.holds(sizes) for each in requirements) and also(sizes):
            return sizes
    return None
