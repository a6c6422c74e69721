"""Lines up several runs of a body, which are the calls of a block or the iterations of a loop.

What the runs have in common becomes one statement. A statement that only some reach will stand under an `if`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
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
    variants: dict[Hashable, list[Run]] = defaultdict(list)
    for run, body in bodies.items():
        variants[tuple([item.key for item in body])].append(run)
    groups = sorted(variants.values(), key=lambda runs: -len(bodies[runs[0]]))
    statements: list[Statement] = []
    for places in align([bodies[runs[0]] for runs in groups]):
        items = dict(sorted((run, bodies[run][at]) for group, at in places for run in groups[group]))
        if repeats := {run: item.iterations for run, item in items.items() if isinstance(item, Repeat)}:
            inner = {(*run, at): body for run, each in repeats.items() for at, body in enumerate(each)}
            counts = {run: len(each) for run, each in repeats.items()}
            statements.append(Loop(counts, merge(inner, fills_rates)))
        else:
            statements.append(Line({run: item for run, item in items.items() if isinstance(item, Step)}))
    for at, (before, line) in enumerate(pairwise(statements)) if fills_rates else ():
        if isinstance(before, Line) and isinstance(line, Line):
            # Where it only starts a branch, it need not stand outside that.
            after = [each.runs for each in statements[at + 2 : at + 3] if line.runs <= each.runs]
            _fill_rates(before, line, before.runs.intersection(*after) - line.runs)
    return statements


def _fill_rates(before: Line, line: Line, runs: set[Run]) -> None:
    model = line.first
    if not isinstance(model.target, Operator) or model.target.name not in RATES or model.label:
        return
    if all(run in before.steps and before.steps[run].outputs == x.inputs for run, x in line.steps.items()):
        values = model.values | {RATES[model.target.name]: 0.0}
        for run in runs:
            results, between = before.steps[run].outputs, Tensor(before.steps[run].outputs[0].shape)
            line.steps[run] = Step(model.target, dict.fromkeys(model.tensors, between), results, values)
            before.steps[run].outputs = [between]
        line.steps = dict(sorted(line.steps.items()))


def align(sequences: Sequence[Sequence[Item]]) -> list[list[tuple[int, int]]]:
    """Interleaves sequences. Each place has like items of some: it lists their numbers and positions."""
    places: list[list[tuple[int, int]]] = []
    for number, sequence in enumerate(sequences):
        known = [sequences[each][at] for (each, at), *_ in places]
        merged, taken, added = list[list[tuple[int, int]]](), 0, 0
        for old, new in [*common_items(known, sequence), (len(known), len(sequence))]:
            merged += [*places[taken:old], *([(number, at)] for at in range(added, new))]
            merged += [[*place, (number, new)] for place in places[old : old + 1]]
            taken, added = old + 1, new + 1
        places = merged
    return places


def common_items(left: Sequence[Item], right: Sequence[Item]) -> Iterator[tuple[int, int]]:
    """The positions of the pairs in their heaviest common subsequence."""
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


def lines_in(statements: list[Statement]) -> Iterator[Line]:
    for statement in statements:
        if isinstance(statement, Loop):
            yield from lines_in(statement.body)
        else:
            yield statement


def as_they_run(statements: list[Statement], run: Run) -> Iterator[tuple[Line, Run]]:
    for statement in statements:
        if isinstance(statement, Line):
            if run in statement.steps:
                yield statement, run
        else:
            for at in range(statement.counts.get(run, 0)):
                yield from as_they_run(statement.body, (*run, at))
