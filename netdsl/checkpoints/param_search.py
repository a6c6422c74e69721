"""Looks for the values of params with which a checkpoint would fit. Each guess is checked."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import sqrt
from typing import Any, NamedTuple

from netdsl.checkpoints.fit import Fit
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph

#: How many weights the trials may have between them, which bounds the time that an error takes.
_MOST_WEIGHTS = 40_000
_MOST_TRIALS = 150


class Suggestion(NamedTuple):
    params: dict[str, Any]
    #: Whether the checkpoint fits with these. If not, they only match some of its sizes.
    fits: bool


def fitting_params(
    fit: Fit, options: Options, refit: Callable[[Graph], Fit], saved: Mapping[str, Any]
) -> Suggestion:
    """`saved` has the params of the checkpoint's own program."""
    search = _Search(fit, options, refit)
    known = {name: value for name, value in saved.items() if fit.graph.params.get(name, value) != value}
    if known and (trial := search.trial(known)) and not trial.faults:
        return Suggestion(known, fits=True)
    first, found = fit, dict[str, Any]()
    while fit.faults:
        for name, value in search.guesses(fit, found):
            trial = search.trial(found | {name: value})
            if trial and _distance(trial) < _distance(fit):
                fit, found = trial, found | {name: value}
                break
        else:
            equal = dict(_equal_params(first))
            likely = [name for name in equal if name in found or search.is_blocked(found, name, equal[name])]
            return Suggestion({name: equal[name] for name in likely}, fits=False)
    return Suggestion(found, fits=True)


def run_counts(keys: Iterable[str]) -> Counter[str]:
    """How many times each loop ran."""
    runs = {(key[: match.start()], match[0]) for key in keys for match in re.finditer(r"\.\d+(?=\.)", key)}
    return Counter(name for name, _ in sorted(runs))


def _distance(fit: Fit) -> tuple[int, int]:
    """The keys without a partner, and the sizes that are wrong."""
    sizes = sum(max(1, len(list(_wrong_sizes(each.region.shape, each.shape)))) for each in fit.misshapen)
    return fit.faults - len(fit.misshapen), sizes


def _wrong_sizes(ours: tuple[int, ...], theirs: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """The axis from the end, and both sizes."""
    for axis in range(-1, -min(len(ours), len(theirs)) - 1, -1):
        if ours[axis] != theirs[axis]:
            yield axis, ours[axis], theirs[axis]


def _mismatches(fit: Fit) -> dict[tuple[int, int], tuple[str, int]]:
    """Each pair of a size or a depth and the checkpoint's, with a weight and an axis that show a size."""
    ours = run_counts(fit.shapes)
    theirs = run_counts(key for route in fit.routes.values() for key in route.keys if key)
    wrong = {(ours[name], theirs[name]): ("", 0) for name in ours if theirs[name] not in (0, ours[name])}
    for each in fit.misshapen:
        for axis, size, wanted in _wrong_sizes(each.region.shape, each.shape):
            wrong.setdefault((size, wanted), (each.key, axis))
    return wrong


def _equal_params(fit: Fit) -> Iterator[tuple[str, int]]:
    """The params that equal a wrong size, each with the first size that the checkpoint has in its place."""
    wrong = _mismatches(fit)
    for name, value in fit.graph.params.items():
        if type(value) is int:
            yield from [(name, wanted) for size, wanted in wrong if size == value][:1]


class _Search:
    def __init__(self, fit: Fit, options: Options, refit: Callable[[Graph], Fit]) -> None:
        self._source, self._options, self._refit = fit.graph.source, options, refit
        self._left = min(_MOST_TRIALS, max(8, _MOST_WEIGHTS // (1 + max(len(fit.shapes), len(fit.stored)))))
        self._tried: dict[str, Fit | None] = {}

    def trial(self, params: Mapping[str, Any]) -> Fit | None:
        if (name := repr(params)) not in self._tried and self._left:
            self._left -= 1
            options = self._options._replace(params={**self._options.params, **params})
            outcome = check(self._source, options, advise=False)
            self._tried[name] = self._refit(outcome.graph) if outcome.ok else None
        return self._tried.get(name)

    def is_blocked(self, found: Mapping[str, Any], name: str, value: int) -> bool:
        """A width may fail the check until the number of heads, which no shape shows, changes with it."""
        return self.trial({**found, name: value}) is None

    def guesses(self, fit: Fit, found: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The cheap ones first: a param that equals a wrong size, a flag, then one that moves a size."""
        params = {name: value for name, value in fit.graph.params.items() if name not in found}
        sizes = {name: value for name, value in params.items() if type(value) is int and value > 0}
        wrong = _mismatches(fit)
        yield from ((name, new) for old, new in wrong for name, value in sizes.items() if value == old)
        if fit.missing or fit.unexpected:
            yield from ((name, not value) for name, value in params.items() if type(value) is bool)
        blocked = {name for name, value in _equal_params(fit) if self.is_blocked(found, name, value)}
        # More heads shrink the keys as fewer `kv_heads` do, but are less likely to be meant.
        shrinking: list[tuple[str, int]] = []
        for name, value in sizes.items():
            if name in blocked:
                continue
            doubled = self.trial({**found, name: 2 * value})
            for (size, wanted), (key, axis) in wrong.items():
                shape = doubled.shapes.get(key) if doubled else None
                if shape and len(shape) >= -axis and shape[axis] != size:
                    guesses = [(name, guess) for guess in _extrapolated(value, size, shape[axis], wanted)]
                    if shape[axis] < size:
                        shrinking += guesses
                    else:
                        yield from guesses
                elif not doubled and size and value * wanted % size == 0:
                    yield name, value * wanted // size
        yield from shrinking


def _extrapolated(value: int, size: int, doubled_size: int, wanted: int) -> list[int]:
    """A size mostly goes with a param, its square or its inverse square. Round values come first."""
    share = (wanted - size) / (doubled_size - size)
    root_share = (sqrt(wanted) - sqrt(size)) / (sqrt(doubled_size) - sqrt(size))
    factors = [1 + share, 1 + root_share, sqrt(max(0, 1 + 3 * share))]
    if doubled_size < size:
        factors = [size / wanted, 1 / sqrt(max(1e-9, 1 - 0.75 * share))] if wanted else []
    near = {round(value * factor) + step for factor in factors for step in (0, -1, 1)}
    return sorted((guess for guess in near if guess > 0), key=lambda guess: (-(guess & -guess), guess))
