"""Finds the branches of a module's code that make no difference, so that they restrict nothing.

`if padding > 0: x = pad(x)` makes the example's side of the test a requirement, although the branch that pads
serves every size. So each such test is given one answer throughout. That trace is kept if the module's own
trace is the same as it at sizes where the test has the other answer.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, product

from torch import nn

from netdsl.importer.capture import Capture, ModuleFailed, Plan, capture, settle
from netdsl.importer.lifting.table import sizes_of
from netdsl.importer.likeness import compute_alike
from netdsl.importer.other_sizes import nearest_sizes
from netdsl.importer.places import Place
from netdsl.importer.recording import Unsupported
from netdsl.importer.sizes import Decision, Restart
from netdsl.importer.trace import Note

#: After this many seconds, the tests that are left stay requirements.
SECONDS = 60
_MOST_PROBES = 4


def check_data_tests(module: nn.Module, found: Capture) -> list[Note]:
    """Raises `Unsupported` unless each test of a tensor's values changes nothing, or only guards an error."""
    notes = []
    for place, test in found.data_tests.items():
        plan = found.plan._replace(forced={**found.plan.forced, place: not test.answer})
        try:
            is_harmless = compute_alike(found.trace, capture(module, found.example, plan).trace)
        except ModuleFailed as failure:
            is_harmless = failure.is_deliberate
            notes.append(
                Note("A check of the data, which raises an error in the original, is left out.", test.span)
            )
        except (Restart, Unsupported):
            is_harmless = False
        if not is_harmless:
            raise Unsupported("it branches on the values of a tensor", test.call, test.span)
    return notes


def without_needless_tests(module: nn.Module, start: Plan, found: Capture) -> Capture:
    """`start` is the plan before any dimension was fixed."""
    tried: set[Place | None] = set()
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        fixing = [restart.decision for restart in found.plan.restarts if restart.decision]
        test = next((each for each in (*fixing, *found.decisions) if each.place not in tried), None)
        if test is None:
            break
        tried.add(test.place)
        for answer in (not test.answer, test.answer):
            forced = {**found.plan.forced, test.place: answer}
            try:
                plan = start if test in fixing else found.plan
                candidate = settle(module, found.example, plan._replace(forced=forced))
            except ModuleFailed as failure:
                if failure.is_deliberate:
                    break
            except Unsupported:
                pass
            else:
                if _serves_both_answers(module, candidate, test.place):
                    found = candidate
                    break
    return found


def take_requirements(found: Capture, other: Capture) -> None:
    """Holds one capture to the sizes that another took its path for."""
    for decision in other.decisions:
        if decision.place not in other.plan.forced:
            sizes_of(found.trace).assume(decision)


def _serves_both_answers(module: nn.Module, candidate: Capture, place: Place | None) -> bool:
    plan, trace = candidate.plan, candidate.trace
    forced = {each for each in candidate.decisions if each.place == place}
    own = plan._replace(forced={key: answer for key, answer in plan.forced.items() if key != place})
    options = list(_sizes_to_try(sizes_of(trace).example, candidate))
    is_covered = False
    for _ in range(_MOST_PROBES):
        sizes = max(options, key=lambda sizes: sum(not each.holds_at(sizes) for each in forced), default=None)
        if sizes is None or all(each.holds_at(sizes) for each in forced):
            break
        try:
            natural = settle(
                module, candidate.example.resized(plan.shapes, sizes), own._replace(has_own_names=True)
            )
        except (ModuleFailed, Unsupported):
            return False
        if not compute_alike(trace, natural.trace, sizes):
            return False
        forced, is_covered = {each for each in forced if each.holds_at(sizes)}, True
    # A test that no sizes were found to turn must be one that cannot be.
    with suppress(Restart):
        return is_covered and not any(map(sizes_of(trace).restricts, forced))
    return False


def _sizes_to_try(example: Mapping[str, int], candidate: Capture) -> Iterator[Mapping[str, int]]:
    """The example's own first. Others are near it, or at the edge that a test draws."""
    yield example
    requirements = candidate.trace.requirements
    near = [lambda n: 1, lambda n: 2, lambda n: n + 1, lambda n: n - 1, lambda n: 2 * n, lambda n: n + 7]
    near += [lambda n, step=step: -(-n // step) * step for step in (16, 64, 7 * 32)]  # type: ignore[misc]
    batches = sizes_of(candidate.trace).batches
    whole = (
        {name: size if name in batches else max(move(size), 1) for name, size in example.items()}
        for move in near
    )
    single = ({**example, name: max(move(example[name]), 1)} for name, move in product(example, near[:4]))
    for wanted in chain(whole, single):
        if sizes := nearest_sizes(wanted, requirements):
            yield sizes
    for test in {each for each in candidate.decisions if each.place in candidate.plan.forced}:
        if sizes := _breaking(example, test, candidate):
            yield sizes


def _breaking(example: Mapping[str, int], test: Decision, candidate: Capture) -> Mapping[str, int] | None:
    """Equal sizes for all of a test's dimensions, up to twice the example's, that give the other answer."""
    names = getattr(test.formula, "symbols", ())
    for size in range(1, 2 * max(example[name] for name in names)):
        sizes = {**example, **dict.fromkeys(names, size)}
        if not test.holds_at(sizes) and all(each.holds(sizes) for each in candidate.trace.requirements):
            return sizes
    return None
