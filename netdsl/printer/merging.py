"""Lines up several runs of a body, which are the calls of a block or the iterations of a loop.

What the runs have in common becomes one statement. A statement that only some reach will stand under an `if`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from netdsl.operators.declaration import Operator
from netdsl.printer.outline import Item, Repeat, Step, Tensor

#: One run of a statement: the number of the block's call, then that of the iteration of each loop around it.
Run: TypeAlias = tuple[int, ...]

#: The argument of each operator that does nothing at a rate of 0.
RATES = {"dropout": "p", "drop_path": "drop_prob"}
_MOST_PAIRS = 250_000


@dataclass(eq=False)
class Line:
    """One call in the text."""

    steps: dict[Run, Step]

    @property
    def runs(self) -> set[Run]:
        return set(self.steps)

    @property
    def first(self) -> Step:
        return next(iter(self.steps.values()))


@dataclass(eq=False)
class Loop:
    counts: dict[Run, int]
    body: list["Statement"]

    @property
    def runs(self) -> set[Run]:
        return set(self.counts)


Statement: TypeAlias = Line | Loop


def merge(bodies: dict[Run, list[Item]], fills_rates: bool) -> list[Statement]:
    """With `fills_rates`, a run that lacks a dropout of the others gets one with a rate of 0."""
    statements: list[Statement] = []
    for items in align(bodies):
        if repeats := {run: item.iterations for run, item in items.items() if isinstance(item, Repeat)}:
            inner = {(*run, at): body for run, each in repeats.items() for at, body in enumerate(each)}
            counts = {run: len(each) for run, each in repeats.items()}
            statements.append(Loop(counts, merge(inner, fills_rates)))
        else:
            statements.append(Line({run: item for run, item in items.items() if isinstance(item, Step)}))
    if fills_rates:
        _fill_rates(statements, set(bodies))
    return statements


def _fill_rates(statements: list[Statement], runs: set[Run]) -> None:
    #: The step that each run has made last, if it has one result.
    latest: dict[Run, Step | None] = dict.fromkeys(runs)
    for statement, after in pairwise([*statements, None]):
        assert statement is not None
        if isinstance(statement, Loop):
            latest.update(dict.fromkeys(statement.runs))
            continue
        model, steps = statement.first, statement.steps
        is_last_dropped = is_dropout(model) and all(
            (x := latest[run]) and x.outputs == step.inputs for run, step in steps.items()
        )
        if is_last_dropped and not model.label:
            # Where it only starts a branch, it need not stand outside that.
            for run in (after.runs if after and statement.runs <= after.runs else runs) - statement.runs:
                if (before := latest[run]) and not before.is_sharing:
                    steps[run] = _dropout_after(before, model)
            statement.steps = dict(sorted(steps.items()))
        latest.update({run: step if len(step.outputs) == 1 else None for run, step in steps.items()})


def is_dropout(item: Item) -> bool:
    return isinstance(item, Step) and isinstance(item.target, Operator) and item.target.name in RATES


def _dropout_after(before: Step, model: Step) -> Step:
    assert isinstance(model.target, Operator)
    results, before.outputs = before.outputs, [Tensor(before.outputs[0].shape)]
    values = model.values | {RATES[model.target.name]: 0.0}
    return Step(model.target, dict.fromkeys(model.tensors, before.outputs[0]), results, values)


def align(bodies: Mapping[Run, Sequence[Item]]) -> list[dict[Run, Item]]:
    """Interleaves the bodies, the longest first. Each place in the result has like items of some runs."""
    variants: dict[Hashable, list[Run]] = defaultdict(list)
    for run, body in bodies.items():
        variants[tuple([item.key for item in body])].append(run)
    places: list[dict[Run, Item]] = []
    for runs in sorted(variants.values(), key=lambda runs: -len(bodies[runs[0]])):
        own = [{run: bodies[run][at] for run in runs} for at in range(len(bodies[runs[0]]))]
        known = [next(iter(place.values())) for place in places]
        merged, taken, added = list[dict[Run, Item]](), 0, 0
        for old, new in common_items(known, bodies[runs[0]]):
            merged += [*places[taken:old], *own[added:new], places[old] | own[new]]
            taken, added = old + 1, new + 1
        places = [*merged, *places[taken:], *own[added:]]
    return [dict(sorted(place.items())) for place in places]


def common_items(left: Sequence[Item], right: Sequence[Item]) -> Iterator[tuple[int, int]]:
    """The positions of the pairs in their heaviest common subsequence.

    difflib has no weights, so of two convolutions it may pair the wrong one. It serves only for long inputs.
    """
    numbers: dict[Hashable, int] = {}
    ours, theirs = ([numbers.setdefault(x.key, len(numbers)) for x in side] for side in (left, right))
    if len(ours) * len(theirs) > _MOST_PAIRS:
        from difflib import SequenceMatcher

        for i, j, size in SequenceMatcher(None, ours, theirs).get_matching_blocks():
            yield from ((i + at, j + at) for at in range(size))
        return
    best = [[0.0] * (len(right) + 1) for _ in range(len(left) + 1)]
    for i in reversed(range(len(left))):
        for j in reversed(range(len(right))):
            paired = best[i + 1][j + 1] + _worth(left[i], right[j]) if ours[i] == theirs[j] else 0
            best[i][j] = max(paired, best[i + 1][j], best[i][j + 1])
    i = j = 0
    while i < len(left) and j < len(right):
        if ours[i] == theirs[j] and best[i][j] == best[i + 1][j + 1] + _worth(left[i], right[j]):
            yield i, j
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1


def _worth(one: Item, other: Item) -> float:
    """Loops and named layers count most, and then pairs that need few variables."""
    if isinstance(one, Repeat) or isinstance(other, Repeat):
        return 16
    ours, theirs = _settings(one), _settings(other)
    agreement = len(ours & theirs) / max(len(ours | theirs), 1)
    return 1 + 2 * agreement + (2 + (one.label == other.label) / 8 if one.label else 0)


def _settings(step: Step) -> set[tuple[str, str]]:
    """Those of a block are those of its first layer."""
    while not (step.target is None or isinstance(step.target, Operator)):
        inner = [item for item in step.target.items[:1] if isinstance(item, Step)]
        if not inner:
            break
        step = inner[0]
    defaults = step.target.defaults if isinstance(step.target, Operator) else {}
    values = {
        x: y for x, y in step.values.items() if not x.startswith(("in_", "out_")) and y != defaults.get(x)
    }
    return {(name, text) for name, value in values.items() for text in (str(value), "")}


def statements_in(statements: list[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        yield from statements_in(statement.body if isinstance(statement, Loop) else [])


def lines_in(statements: list[Statement]) -> list[Line]:
    return [each for each in statements_in(statements) if isinstance(each, Line)]


def as_they_run(statements: list[Statement], run: Run) -> Iterator[tuple[Line, Run]]:
    for statement in statements:
        if isinstance(statement, Line):
            if run in statement.steps:
                yield statement, run
        else:
            for at in range(statement.counts.get(run, 0)):
                yield from as_they_run(statement.body, (*run, at))
