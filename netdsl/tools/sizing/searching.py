"""Searches the ints for the one whose count is nearest a target, when counting is slow and often fails.

The count is taken to move one way as the int grows. Valid ints usually lie on a lattice, such as the
multiples of the number of heads. So the search learns its stride, brackets the target on it, and only then
tries every int inside the bracket.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice

#: The longest run of invalid ints that the search looks past.
GAP = 256
_LATTICE_TRIES = 5
_INTERPOLATIONS = 4
_NEIGHBOURS = 32
_PRIMES = (2, 3, 5, 7, 11, 13)


class TooLarge(Exception):
    """Raised by a counting function: this int and all larger ones are past a limit."""


class Search:
    def __init__(self, measure: Callable[[int], int | None], target: int, low: int, high: int) -> None:
        """`measure` gives an int's count, or None if the int is invalid."""
        self._measure, self._target, self._low, self._high = measure, target, low, high
        self._tried: set[int] = set()
        #: The count of each valid int that has been tried.
        self.counts: dict[int, int] = {}

    def nearest(self, start: int) -> int | None:
        """None if no int is valid. Between equals, the smaller count wins, then the int nearer `start`."""
        start = min(max(start, self._low), self._high)
        powers = [2**power for power in range(17)]
        seed = self._first_valid([*islice(self._around(start, 1), 2 * GAP), *powers])
        if seed is None:
            return None
        stride = self._stride(seed)
        if (way := self._way(seed, stride)) and self.counts[seed] != self._target:
            self._walk(self._approach(seed, stride, way), way)
        return min(self.counts, key=lambda at: (abs(self._excess(at)), self.counts[at], abs(at - start)))

    def _is_valid(self, at: int) -> bool:
        if at not in self._tried and self._low <= at <= self._high:
            self._tried.add(at)
            try:
                if (found := self._measure(at)) is not None:
                    self.counts[at] = found
            except TooLarge:
                # Counting is slowest near a limit, so the limit itself is not searched for.
                self._high = max((valid for valid in self.counts if valid < at), default=at - 1)
        return at in self.counts

    def _first_valid(self, candidates: Iterable[int]) -> int | None:
        return next(filter(self._is_valid, candidates), None)

    def _around(self, centre: int, stride: int) -> Iterator[int]:
        yield centre
        for distance in count(stride, stride):
            yield from (centre + distance, centre - distance)

    def _excess(self, at: int) -> int:
        return self.counts[at] - self._target

    def _stride(self, seed: int) -> int:
        """Multiples of a valid int tend to be valid. Takes out each factor that turns out not to matter."""
        if self._first_valid((seed + 1, seed - 1)) is not None:
            return 1
        stride = max(seed, 1)
        for prime in _PRIMES:
            while stride % prime == 0 and self._first_valid((seed + stride // prime, seed - stride // prime)):
                stride //= prime
        return stride

    def _way(self, seed: int, stride: int) -> int:
        """1 if the target lies towards larger ints, -1 if towards smaller ones, 0 if the count is fixed."""
        far = [at for factor in (2, 4, 16, 256) for at in (seed // factor, max(seed, 1) * factor)]
        near = islice(filter(self._is_valid, islice(self._around(seed, 1), 2 * GAP + 1)), _NEIGHBOURS)
        for at in chain([*self.counts, seed + stride, seed - stride, *far], near):
            if self._is_valid(at) and (rise := self.counts[at] - self.counts[seed]):
                return 1 if (rise * (at - seed) > 0) == (self._excess(seed) < 0) else -1
        return 0

    def _approach(self, seed: int, stride: int, way: int) -> int:
        """The last int on the lattice that falls short of the target: by doubling, then by narrowing."""
        short, reach = seed, max(seed // stride, 1)
        beyond, guesses = None, _INTERPOLATIONS
        while beyond is None or abs(beyond - short) > stride:
            steps = reach if beyond is None else abs(beyond - short) // stride // 2
            if beyond is not None and beyond in self.counts and guesses:
                rise, guesses = self.counts[beyond] - self.counts[short], guesses - 1
                span = abs(beyond - short) // stride
                steps = min(span * -self._excess(short) // rise, span - 1)
            aim = short + way * max(steps, 1) * stride
            tries = islice(self._around(aim, stride), _LATTICE_TRIES)
            found = self._first_valid(
                at for at in tries if (at - short) * way > 0 and (beyond is None or (beyond - at) * way > 0)
            )
            if found is not None and self._excess(found) * self._excess(seed) > 0:
                short, reach = found, 2 * reach
            else:
                beyond = aim if found is None else found
        return short

    def _walk(self, short: int, way: int) -> None:
        """Tries one int after another, until the target is passed or the valid ones give out."""
        while found := self._first_valid(range(short + way, short + way * (GAP + 1), way)):
            if self._excess(found) * self._excess(short) <= 0:
                return
            short = self._approach(found, abs(found - short), way)
