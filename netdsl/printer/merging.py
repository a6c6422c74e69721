"""Writes one text for several runs of a body: the calls of a block, or the iterations of a loop.

Lines that the runs have in common stand once, and the others under an `if`. A loop is never split in two, as
the layers of one name must stand in one `for`.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from netdsl.formatter.wrapping import INDENT
from netdsl.ir.nodes import Block
from netdsl.ir.walking import calls_in
from netdsl.printer.columns import LoopVariables, Run, Variables
from netdsl.printer.lines import (
    Hole,
    Item,
    Iterations,
    LayerName,
    Line,
    atom,
    is_automatic,
    is_listed,
    layer_of,
    literal,
    outline,
    whole_name,
)


class _Statement(NamedTuple):
    lines: dict[Run, Line]
    #: For a loop: how many iterations it has in each run, and its body.
    counts: dict[Run, int]
    body: list["_Statement"]

    @property
    def runs(self) -> set[Run]:
        return {*self.lines, *self.counts}


def merged_text(blocks: Sequence[Block], bodies: Sequence[list[Item]], variables: Variables) -> list[str]:
    statements = _merge({(at,): body for at, body in enumerate(bodies)})
    places, named = dict(_places(statements)), set[Hashable]()
    # An instance that is given its name takes no number, which changes the names after it.
    while misnamed := {place for block in blocks for place in _misnamed(block, places, named)} - named:
        named |= misnamed
    return _text(statements, variables, {name for name, place in places.items() if place in named})


def _misnamed(block: Block, places: dict[LayerName, Hashable], named: set[Hashable]) -> Iterator[Hashable]:
    """The places whose automatic names are not the ones that their layers have."""
    numbers: dict[Hashable, str] = {}
    instances = {call.shared: LayerName(call, True, True) for call in block.members if call.shared}
    for call in calls_in(block.body):
        place = places.get(LayerName(call, True)) or places[LayerName(call, False)]
        if numbers.setdefault(place, f"n{len(numbers)}") != call.name:
            yield place
        for instance in (call.shared, *(call.block.borrowed if call.block else ())):
            if instance is None or instance not in instances:
                continue
            place = places.get(instances[instance])
            if (
                place
                and place not in named
                and numbers.setdefault(place, f"n{len(numbers)}") != instance.name
            ):
                yield place


def _places(statements: list[_Statement]) -> Iterator[tuple[LayerName, Hashable]]:
    """Where each call stands in the text, which decides its automatic name."""
    for statement in statements:
        yield from _places(statement.body)
        for line in statement.lines.values():
            for at, part in enumerate(line.parts):
                if isinstance(part, LayerName):
                    yield part, (id(statement), at)


def _merge(bodies: dict[Run, list[Item]]) -> list[_Statement]:
    loop_keys = _loop_keys(item for body in bodies.values() for item in body if isinstance(item, Iterations))
    variants: dict[tuple[Hashable, ...], list[Run]] = defaultdict(list)
    for run, body in bodies.items():
        keys = [(x.tag, outline(x.parts)) if isinstance(x, Line) else loop_keys[id(x)] for x in body]
        variants[tuple(keys)].append(run)
    runs_of, statements = list(variants.values()), []
    for places in _align(list(variants)):
        items = dict(sorted((run, bodies[run][at]) for variant, at in places for run in runs_of[variant]))
        loops = {run: item.bodies for run, item in items.items() if isinstance(item, Iterations)}
        inner = {(*run, at): body for run, loop in loops.items() for at, body in enumerate(loop)}
        lines = {run: item for run, item in items.items() if isinstance(item, Line)}
        counts = {run: len(loop) for run, loop in loops.items()}
        statements.append(_Statement(lines, counts, _merge(inner) if inner else []))
    return statements


def _loop_keys(loops: Iterable[Iterations]) -> dict[int, int]:
    """Numbers the loops, by `id`. Those that have a layer in common have one number."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parent
        return node

    firsts = {}
    for each in loops:
        layers = [layer_of(call) for call in calls_in([each.loop] if each.loop else [])]
        firsts[id(each)] = first = layers[0] if layers else None
        for layer in layers:
            parents[root(layer)] = root(first)
    numbers: dict[Hashable, int] = {}
    return {loop: numbers.setdefault(root(first), len(numbers)) for loop, first in firsts.items()}


def _align(sequences: list[tuple[Hashable, ...]]) -> Iterator[list[tuple[int, int]]]:
    """Interleaves sequences. Each step takes equal keys from some: it gives their numbers and positions."""
    numbered: list[list[tuple[Hashable, int]]] = []
    for sequence in sequences:
        seen: Counter[Hashable] = Counter()
        numbered.append([])
        for key in sequence:
            seen[key] += 1
            numbered[-1].append((key, seen[key]))
    left = Counter(key for sequence in numbered for key in sequence)
    waiting: dict[tuple[Hashable, int], list[tuple[int, int]]] = defaultdict(list)
    ready: deque[tuple[Hashable, int]] = deque()
    arrived = [(number, 0) for number in range(len(sequences))]
    while True:
        for number, at in reversed(arrived):
            for head in numbered[number][at : at + 1]:
                waiting[head].append((number, at))
                if len(waiting[head]) == left[head]:
                    ready.appendleft(head)
        if not waiting:
            return
        # If the sequences disagree about the order, a line is written twice rather than a loop.
        lines = (head for head in waiting if not isinstance(head[0], int))
        head = ready.popleft() if ready else next(lines, next(iter(waiting)))
        places = sorted(waiting.pop(head))
        left[head] -= len(places)
        yield places
        arrived = [(number, at + 1) for number, at in places]


def _text(statements: list[_Statement], variables: Variables, named: set[LayerName]) -> list[str]:
    text: list[str] = []
    #: The runs that the branches of the `if` above have taken.
    taken: set[Run] = set()
    for runs, group in groupby(statements, lambda statement: statement.runs):
        branch, lines = list(group), []
        for statement in branch:
            if statement.lines:
                lines.append(_line(statement.lines, variables, named))
            else:
                inner = LoopVariables(variables, statement.counts)
                body = _text(statement.body, inner, named)
                lines += [inner.header(), *indented(body)]
        if len(runs) == len(variables.runs):
            text += lines
            taken = set()
            continue
        continues = bool(taken) and taken.isdisjoint(runs)
        if continues and len(taken) + len(runs) == len(variables.runs):
            header = "else:"
        else:
            names = (each.call.name for each, _ in _places(branch) if not is_automatic(each.call.name))
            condition = variables.condition(runs, next((f"has_{name}" for name in names), "variant"))
            header = f"{'elif' if continues else 'if'} {condition}:"
        text += [header, *indented(lines)]
        if not continues:
            taken = set()
        taken.update(runs)
    return text


def _line(lines: dict[Run, Line], variables: Variables, named: set[LayerName]) -> str:
    text = ""
    names = [
        part.call.name for part in reversed(next(iter(lines.values())).parts) if isinstance(part, LayerName)
    ]
    for parts in zip(*(line.parts for line in lines.values()), strict=True):
        part, comma = parts[0], "" if text.endswith("(") else ", "
        if isinstance(part, str):
            text += part
        elif isinstance(part, Hole):
            column = {
                run: each.text for run, each in zip(lines, parts, strict=True) if isinstance(each, Hole)
            }
            is_named = names and not is_automatic(names[-1])
            hint = f"{part.hint} {names[-1]}_{part.hint}" if is_named else part.hint
            value = variables.expression(column, hint, part.default)
            if not part.is_optional:
                text += atom(value) if part.is_operand else value
            elif value != part.default:
                text += f"{comma}{part.hint}={value}"
        else:
            names.pop()
            if part.can_be_written and variables.depth and not (part.is_instance or is_listed(part.call)):
                runs = [str(each.call.run) for each in parts if isinstance(each, LayerName)]
                number = variables.expression(dict(zip(lines, runs, strict=True)), "number")
                text += f"{comma}name={whole_name(part.call, number)}"
            elif part.can_be_written and part in named:
                labels = [literal(each.call.name) for each in parts if isinstance(each, LayerName)]
                text += f"{comma}name={variables.expression(dict(zip(lines, labels, strict=True)), 'label')}"
    return text


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]
