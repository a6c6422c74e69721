"""Finds sizes for free dimensions near some wanted ones."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice, product

from netdsl.shapes.requirements import Requirement

_FARTHEST = 4096
_CHOICES = 6
_SAMPLES = 16


def _outwards(start: int) -> Iterator[int]:
    sizes = (size for step in count() for size in dict.fromkeys((start + step, start - step)))
    return (size for size in islice(sizes, 2 * _FARTHEST) if size >= 1)


def nearest_sizes(wanted: Mapping[str, int], requirements: Sequence[Requirement]) -> dict[str, int] | None:
    choices = []
    for name, start in wanted.items():
        own = [each for each in requirements if each.symbols == [name]]
        fitting = (size for size in _outwards(start) if all(each.holds({name: size}) for each in own))
        choices.append(list(islice(fitting, _CHOICES)))
    for values in islice(product(*choices), _FARTHEST):
        sizes = dict(zip(wanted, values, strict=True))
        if all(each.holds(sizes) for each in requirements):
            return sizes
    return None


def sampled_sizes(start: Mapping[str, int], requirements: Sequence[Requirement]) -> list[dict[str, int]]:
    """`start`, and then others that meet the requirements, from the smallest to far larger ones."""
    choices, generator = {}, random.Random(0)
    for name, size in start.items():
        own = [each for each in requirements if each.symbols == [name]]
        wide = {size + step * times for step in (1, 32, 7 * 32, size) for times in range(-16, 33)}
        choices[name] = [
            n for n in sorted(wide) if n >= 1 and all(each.holds({name: n}) for each in own)
        ] or [size]
    ends = [{**start, name: sizes[end]} for name, sizes in choices.items() for end in (0, -1)]
    drawn = [{name: generator.choice(sizes) for name, sizes in choices.items()} for _ in range(_SAMPLES)]
    return [
        dict(start),
        *(sizes for sizes in (*ends, *drawn) if all(each.holds(sizes) for each in requirements)),
    ]
