"""Turns a block's calls into statements: nests them as the program did, and gives the rest variables.

A variable is used again once its value is dead, as in `x = self.fc(x)`. The generated code and the
estimate of memory both follow these statements.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple, TypeAlias

from netdsl.analysis.liveness import Liveness
from netdsl.analysis.repeats import Carried, Repeat
from netdsl.ir.names import Namespace, identifier
from netdsl.ir.nodes import Block, Call, Value

#: The variable of a result that nothing reads.
IGNORED = "_"


class Expression(NamedTuple):
    call: Call
    #: For each of its inputs, a variable or the nested call that gives it.
    operands: tuple["str | Expression", ...]


class Assignment(NamedTuple):
    targets: tuple[str, ...]
    value: Expression


class Copy(NamedTuple):
    """All at once, as in `a, b = b, a`."""

    targets: tuple[str, ...]
    sources: tuple[str, ...]


class ForLoop(NamedTuple):
    repeat: Repeat
    body: list[Assignment | Copy]


Statement: TypeAlias = Assignment | Copy | ForLoop


class Schedule(NamedTuple):
    statements: list[Statement]
    #: The variables that hold the block's results at the end.
    results: list[str]


#: Whether one expression may stand inside another. Each is given as its calls, the outermost first.
MayNest: TypeAlias = Callable[[Sequence[Call], Sequence[Call]], bool]


def _is_short(inner: Sequence[Call], outer: Sequence[Call]) -> bool:
    return len(inner) + len(outer) <= 4


def name_parameters(block: Block, namespace: Namespace) -> dict[Value, str]:
    return {value: namespace.claim(identifier(value.name or "x")) for value in block.parameters}


def schedule(
    block: Block,
    items: Iterable[Call | Repeat],
    liveness: Liveness,
    parameters: dict[Value, str],
    namespace: Namespace,
    may_nest: MayNest = _is_short,
) -> Schedule:
    """`items` are the block's live calls, rolled or not. New variables are claimed in `namespace`."""
    nested = _nest(items, liveness, may_nest)
    allocator = _Allocator(nested, block.results, parameters, namespace)
    return Schedule(allocator.statements(nested), [allocator.names[value] for value in block.results])


#: What a variable can hold: a value, or inside a loop whatever the iteration before has handed on.
_Held: TypeAlias = Value | Carried


class _Tree(NamedTuple):
    """A statement before it has variables."""

    call: Call
    operands: list["_Held | _Tree"]
    #: Its own call and those nested in it, and all that they read from variables.
    calls: list[Call]
    reads: list[_Held]


class _Loop(NamedTuple):
    repeat: Repeat
    body: list[_Tree]


def _nest(items: Iterable[Call | Repeat], liveness: Liveness, may_nest: MayNest) -> list[_Tree | _Loop]:
    kept: dict[object, _Tree | _Loop] = {}
    for item in items:
        if isinstance(item, Repeat):
            body: dict[object, _Tree | _Loop] = {}
            # What the last iteration leaves for later needs a variable in every iteration.
            outliving = {carried.next for carried in item.carried.values()}
            end = liveness.times[item.iterations[-1][-1]]
            outliving |= {
                made for made, final in item.finals.items() if liveness.last_read.get(final, 0) > end
            }
            for call in item.body:
                inputs = [
                    item.carried.get((call, slot), value) for slot, value in enumerate(liveness.inputs[call])
                ]
                _add_tree(call, inputs, body, liveness, may_nest, outliving)
            kept[object()] = _Loop(item, [tree for tree in body.values() if isinstance(tree, _Tree)])
        else:
            _add_tree(item, liveness.inputs[item], kept, liveness, may_nest, set())
    return list(kept.values())


def _add_tree(
    call: Call,
    inputs: Sequence[_Held],
    kept: dict[object, _Tree | _Loop],
    liveness: Liveness,
    may_nest: MayNest,
    outliving: set[Value],
) -> None:
    """Adds a call to the statements, which are kept by their first result, and moves temporaries into it."""
    tree = _Tree(call, [], [call], [])
    for value in inputs:
        inner = kept.get(value) if isinstance(value, Value) and not value.name else None
        if (
            isinstance(inner, _Tree)
            and inner.call.statement == call.statement
            and len(inner.call.outputs) == liveness.reads[inner.call.outputs[0]] == 1
            and value not in outliving
            and may_nest(inner.calls, tree.calls)
        ):
            del kept[value]
            tree.operands.append(inner)
            tree.calls.extend(inner.calls)
            tree.reads.extend(inner.reads)
        else:
            tree.operands.append(value)
            tree.reads.append(value)
    kept[call.outputs[0] if call.outputs else call] = tree


def _stem(value: _Held) -> str:
    """Its name without a number, so that numbers do not pile up when a printed program is printed again."""
    name = value.name if isinstance(value, Value) else value.next.name
    return re.sub(r"(_\d+)+$", "", identifier(name or "h"))


class _Allocator:
    """Time counts statements. A loop's body counts once, and its end takes one more tick."""

    def __init__(
        self,
        items: list[_Tree | _Loop],
        results: Sequence[Value],
        parameters: dict[Value, str],
        namespace: Namespace,
    ) -> None:
        self.namespace, self.parameters = namespace, parameters
        self.names: dict[_Held, str] = dict(parameters.items())
        self.holders: dict[str, _Held] = {name: value for value, name in parameters.items()}
        self.last_read: dict[_Held, float] = {}
        self.time = 0
        for item in items:
            self._note_reads(item)
        self.last_read.update(dict.fromkeys(results, inf))
        self.time = 0

    def _note_reads(self, item: _Tree | _Loop) -> None:
        if isinstance(item, _Tree):
            self.last_read.update(dict.fromkeys(item.reads, self.time))
        else:
            repeat = item.repeat
            self.last_read.update({carried.initial: self.time for carried in repeat.carried.values()})
            for tree in item.body:
                self._note_reads(tree)
            # The next iteration reads again what comes from before the loop, and what is handed to it.
            made = repeat.finals
            reads = [value for tree in item.body for value in tree.reads if isinstance(value, Value)]
            again = [value for value in reads if value not in made]
            again += [carried.next for carried in repeat.carried.values()]
            self.last_read.update(dict.fromkeys(again, self.time))
        self.time += 1

    def statements(self, items: list[_Tree | _Loop]) -> list[Statement]:
        found: list[Statement] = []
        for item in items:
            found += [self._assignment(item, {}, set())] if isinstance(item, _Tree) else self._loop(item)
        return found

    def _expression(self, tree: _Tree) -> Expression:
        operands = [self._expression(x) if isinstance(x, _Tree) else self.names[x] for x in tree.operands]
        return Expression(tree.call, tuple(operands))

    def _assignment(self, tree: _Tree, carriers: dict[Value, str], outliving: set[Value]) -> Assignment:
        """In a loop, `carriers` has the variable that each carried value should get."""
        expression, targets = self._expression(tree), []
        anonymous = [self.names[value] for value in tree.reads if not self._is_named(value)]
        anonymous = [name for name in anonymous if name != IGNORED]
        for value in tree.call.outputs:
            if value not in self.last_read:
                self.names[value] = IGNORED
                targets.append(IGNORED)
                continue
            wishes = [identifier(value.name)] if value.name else ["x", *anonymous, "h"]
            wishes += [f"{wishes[-1]}_{number}" for number in range(2, 10)]
            if value in outliving:
                # The end of the body may overwrite the variables of the carried values.
                wishes = [name for name in wishes if name not in carriers.values()]
            targets.append(self._hold(value, [carriers[value], *wishes] if value in carriers else wishes))
        self.time += 1
        return Assignment(tuple(targets), expression)

    def _is_named(self, value: _Held) -> bool:
        return isinstance(value, Value) and bool(value.name) and value not in self.parameters

    def _is_free(self, name: str, time: float) -> bool:
        if name in self.holders:
            return self.last_read.get(self.holders[name], -1) <= time
        return name not in self.namespace.taken

    def _hold(self, value: _Held, wishes: Iterable[str], time: float | None = None) -> str:
        """Gives a value the first of these variables whose own value is not read after this time."""
        name = next(
            (name for name in wishes if self._is_free(name, self.time if time is None else time)), None
        )
        if name is None:
            name = self.namespace.claim(_stem(value))
        self.namespace.taken.add(name)
        self.names[value], self.holders[name] = name, value
        return name

    def _loop(self, loop: _Loop) -> list[Statement]:
        repeat, end = loop.repeat, self.time + len(loop.body)
        carried = list(dict.fromkeys(repeat.carried.values()))
        before = self._start_carried(carried)
        carriers = {each.next: self.names[each] for each in carried}
        finals = {made: final for made, final in repeat.finals.items() if final in self.last_read}
        self.last_read.update(dict.fromkeys(finals, end))
        body: list[Assignment | Copy] = [
            self._assignment(tree, carriers, {*finals, *carriers}) for tree in loop.body
        ]
        moves = {name: self.names[made] for made, name in carriers.items() if self.names[made] != name}
        if moves:
            body.append(Copy(tuple(moves), tuple(moves.values())))
        for made, final in finals.items():
            name = self.names[final] = carriers.get(made) or self.names[made]
            self.holders[name] = final
        self.time += 1
        return [*before, ForLoop(repeat, body)]

    def _start_carried(self, carried: list[Carried]) -> list[Copy]:
        """A carried value takes over the variable of its initial one, unless that is still needed."""
        copies, starts = [], Counter(each.initial for each in carried)
        for each in carried:
            name = self.names[each.initial]
            if starts[each.initial] == 1 and self.last_read[each.initial] <= self.time:
                self.names[each], self.holders[name] = name, each
            else:
                target = self._hold(each, [_stem(each)], self.time - 1)
                copies.append(Copy((target,), (name,)))
        return copies
