"""Finds the branches of a module's code that make no difference, so that they restrict nothing.

`if padding > 0: x = pad(x)` makes the example's side of the test a requirement, although the branch that pads
serves every size. So each such test is given one answer throughout. That trace is kept if the module's own
trace is the same as it at many sizes where the test has the other answer.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from torch import nn

from netdsl.importer.capture import Capture, ModuleFailed, Plan, capture, settle
from netdsl.importer.example import free_sizes
from netdsl.importer.lifting.table import sizes_of
from netdsl.importer.likeness import compute_alike
from netdsl.importer.other_sizes import nearest_sizes, sampled_sizes
from netdsl.importer.places import Place
from netdsl.importer.recording import Unsupported
from netdsl.importer.sizes import Decision, Restart
from netdsl.importer.trace import Note
from netdsl.shapes.dims import evaluate, symbols_of

#: After this many seconds, the tests that are left stay requirements.
SECONDS = 60
_MOST_PROBES = 4
_MOST_PATHS = 64


def check_data_tests(module: nn.Module, found: Capture) -> list[Note]:
    """Raises `Unsupported` unless each test of a tensor's values changes nothing, or only guards an error."""
    notes, harmless = list[Note](), dict[Place | None, bool]()
    pending = [({place: not test.answer}, test) for place, test in found.data_tests.items()]
    for answers, test in pending:
        plan = found.plan._replace(forced={**found.plan.forced, **answers})
        try:
            other = capture(module, found.example, plan)
            is_harmless = compute_alike(found.trace, other.trace) and len(pending) <= _MOST_PATHS
        except ModuleFailed as failure:
            is_harmless = failure.is_deliberate
            note = Note("A check of the data, which raises an error in the original, is left out.", test.span)
            notes += [] if note in notes else [note]
        except (Restart, Unsupported):
            is_harmless = False
        else:
            # In `if a and b`, the second test is met only on this path.
            for place, later in other.data_tests.items():
                if place not in found.data_tests and place not in answers:
                    pending.append((answers | {place: not later.answer}, later))
            # Tests that change nothing alone may do so together.
            if len(answers) == 1:
                pending += [(harmless | answers, test)] if harmless else []
                harmless |= answers
        if not is_harmless:
            raise Unsupported("it branches on the values of a tensor", test.call, test.span)
    return notes


def without_needless_tests(module: nn.Module, start: Plan, found: Capture) -> Capture:
    """`start` is the plan before any dimension was fixed. The tests that fixed one come first."""
    tried: set[Place | None] = set()
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        fixing = [restart.decision for restart in found.plan.restarts if restart.decision]
        test = next((each for each in (*fixing, *found.decisions) if each.place not in tried), None)
        if test is None:
            break
        # In `if a or b`, one answer for `a` would hide `b`, which could then never be tried.
        beside = [each for each in found.decisions if each.place not in tried and _follows(each, test)]
        test = beside[0] if beside and test not in fixing else test
        tried.add(test.place)
        plan = start._replace(scopes=found.plan.scopes) if test in fixing else found.plan
        plan = plan._replace(probes=found.plan.probes)
        for answer in (not test.answer, test.answer):
            try:
                candidate = settle(
                    module, found.example, plan._replace(forced={**found.plan.forced, test.place: answer})
                )
            except ModuleFailed as failure:
                if failure.is_deliberate:
                    break
            except Unsupported:
                pass
            else:
                is_narrower = test not in fixing and candidate.plan.shapes != plan.shapes
                if not is_narrower and (better := _for_both_answers(module, found, candidate, test)):
                    found = better
                    break
    return found


def _follows(later: Decision, test: Decision) -> bool:
    """Whether it is further along the same line."""
    if not (later.place and test.place) or later.place.code is not test.place.code:
        return False
    return later.place.offset > test.place.offset and later.place.span.line == test.place.span.line


def held_to(found: Capture, others: Sequence[Capture], apart_from: Place | None = None) -> Capture:
    """Adds the requirements under which other captures took their paths. Raises `Restart` if it cannot."""
    tests = [
        each
        for other in others
        for each in other.decisions
        if each.place not in other.plan.forced and each.place != apart_from
    ]
    tests += [each for other in others for each in sizes_of(other.trace).assumptions]
    needed = [each for each in tests if sizes_of(found.trace).restricts(each)]
    return found._replace(plan=found.plan._replace(assumed=(*found.plan.assumed, *needed)))


def _for_both_answers(
    module: nn.Module, found: Capture, candidate: Capture, test: Decision
) -> Capture | None:
    """The candidate, whose test has one answer throughout, if that is right for the other answer too."""
    plan, trace, place = candidate.plan, candidate.trace, test.place
    example = sizes_of(trace).example
    forced = {each for each in candidate.decisions if each.place == place}
    own = plan._replace(forced=found.plan.forced, has_own_names=True)
    others = []
    with suppress(ModuleFailed, Restart, Unsupported):
        is_opposite = _are_turned(forced, example)
        if is_opposite and plan.shapes == found.plan.shapes and compute_alike(trace, found.trace):
            return _with_probes(held_to(candidate, [found], place), [example])
        options, probes = list(_sizes_to_try(example, candidate)), []
        #: Each has tests that must get the other answer together, since the last is asked only then.
        pending: set[tuple[Decision, ...]] = {(each,) for each in forced}
        for _ in range(_MOST_PROBES):
            sizes = max(options, key=lambda sizes: sum(_are_turned(tests, sizes) for tests in pending))
            if not any(_are_turned(tests, sizes) for tests in pending):
                break
            probes.append(sizes)
            others.append(settle(module, candidate.example.resized(plan.shapes, sizes), own))
            if not _are_alike_on_path(candidate, others[-1]):
                return None
            # A comparison of two shapes goes on to the next axis only if this one is equal.
            turned = [each for each in forced if not each.holds_at(sizes)]
            asked = {each for each in others[-1].decisions if each.place == place} - forced
            later = {each for each in asked if each.answer == plan.forced[place]}
            pending = {tests for tests in pending if not _are_turned(tests, sizes)}
            pending |= {(*turned, each) for each in later}
            forced |= later
        # A test that no sizes were found to turn must be one that cannot be.
        if others and not any(sizes_of(trace).restricts(tests[-1]) for tests in pending):
            return _with_probes(held_to(candidate, others, place), probes)
    return None


def _are_alike_on_path(found: Capture, probe: Capture) -> bool:
    """At sizes far and wide that take the probe's path, since two formulas may agree at its own by chance."""
    samples = []
    for sizes in sampled_sizes(sizes_of(probe.trace).example, probe.trace.requirements):
        # The probe may have fixed a dimension, or taken two for one.
        shapes = {
            name: [evaluate(size, sizes) for size in shape] for name, shape in probe.plan.shapes.items()
        }
        samples.append(free_sizes(found.plan.shapes, shapes) | sizes)
    fitting = [sizes for sizes in samples[1:] if all(each.holds(sizes) for each in found.trace.requirements)]
    return compute_alike(found.trace, probe.trace, [samples[0], *fitting])


def _are_turned(tests: Iterable[Decision], sizes: Mapping[str, int]) -> bool:
    return not any(each.holds_at(sizes) for each in tests)


def _with_probes(found: Capture, probes: Sequence[Mapping[str, int]]) -> Capture:
    new = [sizes for sizes in probes if sizes not in found.plan.probes]
    return found._replace(plan=found.plan._replace(probes=(*found.plan.probes, *new)))


def are_needless_too(module: nn.Module, found: Capture) -> bool:
    """Whether the tests that make no difference in eval mode make none in this mode either."""
    plan = found.plan._replace(forced={}, assumed=(), has_own_names=True)
    for probe in plan.probes:
        # Dimensions may have been freed or fixed since.
        sizes = {name: probe.get(name, size) for name, size in sizes_of(found.trace).example.items()}
        if all(each.holds(sizes) for each in found.trace.requirements):
            try:
                other = settle(module, found.example.resized(plan.shapes, sizes), plan)
            except ModuleFailed:  # As for a batch norm of one value.
                continue
            if not _are_alike_on_path(found, other):
                return False
    return True


def _sizes_to_try(example: Mapping[str, int], candidate: Capture) -> Iterator[Mapping[str, int]]:
    """The example's own first. Others are near it, or at the edge that a test draws."""
    yield example
    requirements = candidate.trace.requirements
    batches = sizes_of(candidate.trace).batches
    near = {name: _near(size) for name, size in example.items()}
    together = [
        {name: size if name in batches else near[name][at] for name, size in example.items()}
        for at in range(len(_near(1)))
    ]
    alone = [{**example, name: size} for name in example for size in near[name][:4]]
    yield from filter(None, (nearest_sizes(wanted, requirements) for wanted in (*together, *alone)))
    forced = {each for each in candidate.decisions if each.place in candidate.plan.forced}
    yield from filter(None, (_breaking(example, test, candidate) for test in forced))


def _near(size: int) -> list[int]:
    multiples = [-(-size // step) * step for step in (16, 64, 7 * 32)]
    return [1, 2, size + 1, max(size - 1, 1), 2 * size, size + 7, *multiples]


def _breaking(example: Mapping[str, int], test: Decision, candidate: Capture) -> Mapping[str, int] | None:
    """Equal sizes for all of a test's dimensions, up to twice the example's, that give the other answer."""
    names = symbols_of(test.formula)
    for size in range(1, 2 * max(example[name] for name in names)):
        sizes = {**example, **dict.fromkeys(names, size)}
        if not test.holds_at(sizes) and all(each.holds(sizes) for each in candidate.trace.requirements):
            return sizes
    return None
