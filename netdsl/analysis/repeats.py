"""Finds the iterations of a loop that repeat, and rolls them into one body."""

from collections.abc import Callable, Hashable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

from netdsl.analysis.likeness import Likeness
from netdsl.analysis.liveness import Liveness
from netdsl.ir.nodes import BlockCall, Body, Call, Loop, Value
from netdsl.ir.walking import calls_in

#: An iteration with loops of its own is rolled as a whole only up to this many calls.
_LONGEST_FLATTENED = 40
Iteration: TypeAlias = tuple[Call, ...]


def like_runs(loop: Loop, likeness: Likeness | None) -> list[list[Body]]:
    """A loop's iterations, with neighbours that call like layers grouped. With no likeness, none are."""
    if likeness is None:
        return [[iteration] for iteration in loop.iterations]
    return [list(group) for _, group in groupby(loop.iterations, likeness.of_iteration)]


class Carried(NamedTuple):
    """A value that each iteration hands to the next."""

    #: What the first iteration reads in its place, and what that iteration makes for the second.
    initial: Value
    next: Value


class Repeat(NamedTuple):
    """Iterations that one loop body can run. The first of them is that body."""

    iterations: tuple[Iteration, ...]
    #: The inputs of the body that come from the iteration before, by call and input number.
    carried: dict[tuple[Call, int], Carried]
    #: For each call of the body: how far the run count of each of its `modules` moves in an iteration.
    strides: dict[Call, tuple[int, ...]]

    @property
    def body(self) -> Iteration:
        return self.iterations[0]

    @property
    def finals(self) -> dict[Value, Value]:
        """For each value that the body makes, that of the last iteration. Only those outlive the loop."""
        return dict(zip(_made_by(self.body), _made_by(self.iterations[-1]), strict=True))


def modules(call: Call) -> list[tuple[str, int | None]]:
    """The name and run count of the module that a call runs, and of each that it passes to its block."""
    borrowed = call.block.borrowed if isinstance(call, BlockCall) else ()
    return [(call.name, call.run), *[(instance.name, instance.run) for instance in borrowed]]


def roll(body: Body, liveness: Liveness, key: Callable[[Call], Hashable]) -> Iterator[Call | Repeat]:
    """The live calls of a body, rolled where they can be. Calls with one `key` are written alike."""
    for node in body:
        if not isinstance(node, Loop):
            yield from liveness.live([node])
            continue
        bodies = _innermost_iterations(node)
        iterations = [liveness.live(calls_in(each)) for each in bodies]
        keys = [list(map(key, iteration)) for iteration in iterations]
        links = [
            _link(first, second, liveness) if keys[at] == keys[at + 1] else None
            for at, (first, second) in enumerate(pairwise(iterations))
        ]
        start = 0
        while start < len(bodies):
            link, end = links[start] if start < len(links) else None, start + 1
            has_loops = any(isinstance(part, Loop) for part in bodies[start])
            if link is None or (has_loops and len(iterations[start]) > _LONGEST_FLATTENED):
                yield from roll(bodies[start], liveness, key)
            else:
                while end <= len(links) and links[end - 1] == link:
                    end += 1
                yield _repeat(tuple(iterations[start:end]), link)
            start = end


class _Link(NamedTuple):
    """How an iteration follows from the one before it. Calls and values go by their places in it."""

    #: For each call and input number that reads the earlier iteration, which of its values.
    carried: dict[tuple[int, int], int]
    strides: list[tuple[int, ...]]


def _innermost_iterations(loop: Loop) -> tuple[Body, ...]:
    """Loops that are nested with nothing between them are one loop."""
    inner = [body[0] for body in loop.iterations if len(body) == 1 and isinstance(body[0], Loop)]
    if len(inner) < len(loop.iterations):
        return loop.iterations
    return _innermost_iterations(Loop(tuple([body for each in inner for body in each.iterations])))


def _made_by(iteration: Iteration) -> list[Value]:
    return [value for call in iteration for value in call.outputs]


def _link(first: Iteration, second: Iteration, liveness: Liveness) -> _Link | None:
    """None if no loop could run both iterations."""
    if not first:
        return None
    earlier, later = ({value: at for at, value in enumerate(_made_by(each))} for each in (first, second))
    end = liveness.times[second[-1]]
    if any(liveness.last_read.get(value, 0) > end for value in earlier):
        return None
    link, initials = _Link({}, []), dict[int, Value]()
    for at, (old, new) in enumerate(zip(first, second, strict=True)):
        strides = _strides(old, new)
        if strides is None or (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs)):
            return None
        link.strides.append(strides)
        for slot, (was, now) in enumerate(zip(old.inputs, new.inputs, strict=True)):
            if was in earlier or now in later:
                follows = earlier.get(was) == later.get(now)
            elif now in earlier:
                link.carried[at, slot] = earlier[now]
                follows = initials.setdefault(earlier[now], was) is was
            else:
                follows = was is now
            if not follows:
                return None
    return link


def _strides(old: Call, new: Call) -> tuple[int, ...] | None:
    before, after = modules(old), modules(new)
    if [(name, run is None) for name, run in before] != [(name, run is None) for name, run in after]:
        return None
    return tuple([(now or 0) - (was or 0) for (_, was), (_, now) in zip(before, after, strict=True)])


def _repeat(iterations: tuple[Iteration, ...], link: _Link) -> Repeat:
    body, made = iterations[0], _made_by(iterations[0])
    carried = {
        (body[at], slot): Carried(body[at].inputs[slot], made[place])
        for (at, slot), place in link.carried.items()
    }
    return Repeat(iterations, carried, dict(zip(body, link.strides, strict=True)))
