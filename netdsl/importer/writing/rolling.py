"""Finds the loops in sequences of steps. Sequences that one text must serve are rolled in the same way."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise

from netdsl.printer.merging import align
from netdsl.printer.outline import Body, Item, Repeat, Step, all_steps, is_light, steps_in

_LONGEST_PERIOD = 100
_MOST_LISTS = 12
_Pattern = tuple[Hashable, ...]


def rolled(sequences: Sequence[Sequence[Item]]) -> list[list[Item]]:
    found = [list(sequence) for sequence in sequences]
    _roll(found)
    _unroll_single(found)
    return found


def _roll(sequences: list[list[Item]]) -> None:
    tried: set[_Pattern] = set()
    while patterns := [each for each in _patterns(sequences) if each not in tried]:
        # Blocks in a row come first, so that stages are alike whatever their depths.
        for pattern in [each for each in patterns if len(each) == 1] or patterns:
            tried.add(pattern)
            repeats = _replace(pattern, sequences)
            _roll([iteration for repeat in repeats for iteration in repeat.iterations if len(pattern) > 1])


def _patterns(sequences: list[list[Item]]) -> list[_Pattern]:
    """Those worth a loop, the one that saves most first."""
    savings: Counter[_Pattern] = Counter()
    for items in sequences:
        keys, numbers = [item.key for item in items], dict[Hashable, int]()
        short = [numbers.setdefault(key, len(numbers)) for key in keys]
        for period in range(1, min(_LONGEST_PERIOD, len(items) // 2) + 1):
            start = 0
            for is_same, group in groupby(map(int.__eq__, short, short[period:])):
                length = len(list(group))
                if is_same and length >= period and _is_primitive(short[start : start + period]):
                    first = start + _phase(items[start : start + length + period], period)
                    if _is_worthwhile(items[first : start + length + period], period):
                        savings[tuple(keys[first : first + period])] += length
                start += length
    return [pattern for pattern, _ in savings.most_common()]


def _is_primitive(keys: list[int]) -> bool:
    return not any(keys == keys[at:] + keys[:at] for at in range(1, len(keys) // 2 + 1))


def _numbers(item: Item) -> list[str]:
    label = next((step.label for step in steps_in([item]) if step.label), "")
    return re.findall("[0-9]+", label)


def _phase(items: list[Item], period: int) -> int:
    """Where the iterations start: best so that each has one module's layers, none is lost, and one leads."""

    def badness(start: int) -> tuple[int, int, bool]:
        firsts = {numbers[0] for item in items[start : start + period] if (numbers := _numbers(item))}
        return (
            len(firsts),
            -((len(items) - start) // period),
            not any(step.label for step in steps_in(items[start : start + 1])),
        )

    return min(range(min(period, len(items) - 2 * period + 1)), key=badness)


def _is_stage(item: Item) -> bool:
    """Whether it is a loop, or a numbered block of several layers."""
    if isinstance(item, Repeat):
        return True
    inner = all_steps(item.target.items) if isinstance(item.target, Body) and _numbers(item) else ()
    return sum(not (is_light(step) or isinstance(step.target, Body)) for step in inner) >= 2


def _is_worthwhile(items: list[Item], period: int) -> bool:
    count, body = len(items) // period, items[:period]
    iterations = [items[at : at + period] for at in range(0, count * period, period)]
    if repeats := [item for item in items if isinstance(item, Repeat)]:
        is_deep = any(isinstance(x, Repeat) for each in repeats for inner in each.iterations for x in inner)
        return not is_deep and _is_wired_evenly(iterations) and _irregularity(iterations) <= _MOST_LISTS
    if any(map(_is_stage, body)):
        labels = (step.label or "" for step in steps_in(body))
        is_list = count > 2 or any(part.isdigit() for label in labels for part in label.split("."))
        return is_list and _is_wired_evenly(iterations) and _irregularity(iterations) <= count + 3
    lines = max(sum(isinstance(item, Step) and not is_light(item) for item in body), period / 4)
    return (
        (count - 1) * lines >= 3 and _is_wired_evenly(iterations) and 2 * _irregularity(iterations) <= count
    )


def _is_wired_evenly(iterations: list[list[Item]]) -> bool:
    """Whether each goes on from the one before, or all are branches from the same tensors."""
    made = [{tensor for step in steps_in(each) for tensor in step.outputs} for each in iterations]
    read = [
        {x for step in steps_in(each) for x in step.inputs} - own
        for each, own in zip(iterations, made, strict=True)
    ]
    if all(each == read[0] for each in read):
        return True
    is_chain = all(before & after for before, after in zip(made, read[1:], strict=False))
    if len(read) > 2 or any(isinstance(item, Repeat) for item in iterations[0]):
        return is_chain
    # Of two, the second may take nothing else that the first does not.
    return is_chain and len(read[0]) == len(read[1]) and read[1] - made[0] <= read[0]


def _irregularity(iterations: list[list[Item]]) -> int:
    """About how many lists a loop would need: the ways in which the layers' ints change."""
    columns: dict[Hashable, list[int]] = defaultdict(list)
    for iteration in iterations:
        seen: Counter[Hashable] = Counter()
        for step in all_steps(iteration):
            seen[step.target, step.tag] += 1
            for name, value in step.values.items():
                if type(value) is int and value and name not in step.inferred:
                    columns[step.target, step.tag, seen[step.target, step.tag], name].append(value)
    whole = (each for each in columns.values() if len(each) == len(iterations) and len(set(each)) > 1)
    ratios = {tuple([value / column[0] for value in column]) for column in whole}
    kinds = {frozenset([step.tag for step in all_steps(iteration)]) for iteration in iterations}
    return len(ratios) + len(kinds) - 1


def _widths(iteration: list[Item]) -> frozenset[int]:
    values = (step.values for step in all_steps(iteration))
    return frozenset(
        [each[name] for each in values for name in ("out_channels", "out_features") if name in each]
    )


def _replace(pattern: _Pattern, sequences: list[list[Item]]) -> list[Repeat]:
    period, runs = len(pattern), [list(_runs(pattern, items)) for items in sequences]
    if not any(end - start >= 2 * period for each in runs for start, end in each):
        return []
    repeats: list[Repeat] = []
    for items, spans in zip(sequences, runs, strict=True):
        limit = len(items)
        for number, (start, end) in reversed(list(enumerate(spans))):
            if end - start == period and not any(map(_numbers, items[start:end])):
                continue
            iterations = [items[at : at + period] for at in range(start, end, period)]
            if not _is_wired_evenly(iterations):
                continue
            # The last stage often lacks the step down, or the first.
            tail = _part(items[end:limit], pattern)
            head = _part(items[spans[number - 1][1] if number else 0 : start][::-1], pattern[::-1])[::-1]
            iterations = [each for each in (head, *iterations, tail) if each]
            made = [Repeat(each, pattern) for each in _by_container(iterations)]
            # Widths that change within the stages would need lists of lists.
            if len(made) > 1 and any(len(set(map(_widths, each.iterations[1:]))) > 2 for each in made):
                continue
            limit = start - len(head)
            items[limit : end + len(tail)] = made
            repeats += made
    return repeats


def _runs(pattern: _Pattern, items: list[Item]) -> Iterator[tuple[int, int]]:
    keys, start = tuple([item.key for item in items]), 0
    while start < len(keys):
        end = start
        while keys[end : end + len(pattern)] == pattern:
            end += len(pattern)
        if end > start:
            yield start, end
        start = max(end, start + 1)


def _part(items: list[Item], pattern: _Pattern) -> list[Item]:
    """The start of these items, if it is an iteration cut short."""
    pairs = enumerate(zip(items, pattern, strict=False))
    part = items[: next((at for at, (item, key) in pairs if item.key != key), min(len(items), len(pattern)))]
    return part if any(map(_is_stage, part)) else []


def _by_container(iterations: list[list[Item]]) -> list[list[list[Item]]]:
    """`layer1.0`, `layer1.1` and `layer2.0` are two loops."""
    numbers = [next(filter(None, map(_numbers, each)), []) for each in iterations]
    is_flat = all(isinstance(item, Step) for item in iterations[0])
    if not (is_flat and any(one[:-1] == other[:-1] and one != other for one, other in pairwise(numbers))):
        return [iterations]
    groups = groupby(zip(numbers, iterations, strict=True), lambda pair: pair[0][:-1])
    return [[iteration for _, iteration in group] for _, group in groups]


def _unroll_single(sequences: list[list[Item]]) -> None:
    """Takes away the loops that run once wherever they run."""
    single: set[Item] = set()
    for place in align({(at,): items for at, items in enumerate(sequences)}):
        if repeats := [item for item in place.values() if isinstance(item, Repeat)]:
            _unroll_single([iteration for repeat in repeats for iteration in repeat.iterations])
            single.update(repeats if all(len(repeat.iterations) == 1 for repeat in repeats) else ())
    for items in sequences:
        parts = [x.iterations[0] if x in single and isinstance(x, Repeat) else [x] for x in items]
        items[:] = [item for part in parts for item in part]
