"""Lays out the statements of each block, and decides where the current tensor can do without a variable."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from netdsl.analysis.liveness import liveness
from netdsl.analysis.repeats import Repeat, roll
from netdsl.analysis.variables import Assignment, Copy, Expression, ForLoop, schedule
from netdsl.ir.names import Namespace
from netdsl.ir.nodes import Block, Body, Call, Loop, OpCall, Value
from netdsl.ir.walking import calls_in
from netdsl.printer.lines import is_automatic, layer_of

_MOST_NESTED = 5


class PlannedLoop(NamedTuple):
    loop: Loop
    iterations: list[list["Step"]]


Step: TypeAlias = Assignment | Copy | PlannedLoop


def unpacks(call: Call) -> bool:
    """Whether it gives a tuple."""
    return len(call.outputs) != 1 or (
        isinstance(call, OpCall) and call.operation.operator.declared.outputs[0].variadic
    )


class Plan:
    """The steps of one block, with every iteration spelt out."""

    def __init__(
        self, block: Block, names: Sequence[str], namespace: Namespace, nests_in_loops: bool
    ) -> None:
        self.block, self.namespace, self.live = block, namespace, liveness(block, keep_dead=True)
        #: The body or iteration that each call stands in, and the loops that have none inside them.
        self._homes: dict[Call, Body] = {}
        innermost = list(self._visit(block.body))
        self._nests_in_loops = nests_in_loops
        rolled = {loop: list(roll((loop,), self.live, lambda call: call.kind)) for loop in innermost}
        repeats = {
            loop: items[0]
            for loop, items in rolled.items()
            if len(items) == 1 and isinstance(items[0], Repeat)
        }
        #: The list and the index of each value that is still needed when its layer runs again.
        self.stored = self._store({call for loop in repeats for call in calls_in([loop])})
        self._repeats = {
            loop: repeat
            for loop, repeat in repeats.items()
            if not any(x in self.stored for call in calls_in([loop]) for x in (*call.inputs, *call.outputs))
        }
        statements, self.results = schedule(
            block,
            self._items(block.body),
            self.live,
            dict(zip(block.parameters, names, strict=False)),
            namespace,
            self._may_nest,
            last_operand_first=True,
            stored=self.stored,
        )
        self._statements = iter(statements)
        self._outermost = {each.value.call for each in statements if isinstance(each, Assignment)}
        self.steps = self._steps(block.body)

        #: The calls whose first input is the current tensor, and the tensor that is current at the end.
        self.reading_current: set[Call] = set()
        self.current = self._follow(self.steps, block.parameters[0] if block.parameters else None)

    def is_in_loop(self, call: Call) -> bool:
        return self._homes[call] is not self.block.body

    def is_unused(self, call: Call) -> bool:
        return bool(call.outputs) and not any(self.live.reads[value] for value in call.outputs)

    def _visit(self, body: Body) -> Iterator[Loop]:
        for node in body:
            if not isinstance(node, Loop):
                self._homes[node] = body
            else:
                yield from [loop for each in node.iterations for loop in self._visit(each)] or [node]

    def _store(self, rolled: set[Call]) -> dict[Value, tuple[str, int]]:
        runs: dict[Hashable, list[Call]] = defaultdict(list)
        for call in self.live.times:
            if self.is_in_loop(call) and not unpacks(call):
                runs[layer_of(call)].append(call)
        stored, times, last_read = {}, self.live.times, self.live.last_read
        for calls in runs.values():
            pairs = [(one, other) for one, other in pairwise(calls) if one not in rolled]
            if any(last_read.get(one.outputs[0], 0) > times[other] for one, other in pairs):
                name = self.namespace.claim(
                    "kept" if is_automatic(calls[0].name) else f"{calls[0].name}_results"
                )
                stored.update({call.outputs[0]: (name, at) for at, call in enumerate(calls)})
        return stored

    def _may_nest(self, inner: Sequence[Call], outer: Sequence[Call]) -> bool:
        """Only if the layers then run in their order."""
        times = self.live.times
        return (
            times[inner[0]] + 1 == min(times[call] for call in outer)
            and self._homes[inner[0]] is self._homes[outer[0]]
            and len(inner) + len(outer) <= _MOST_NESTED
            and not unpacks(inner[0])
            and (self._nests_in_loops or not self.is_in_loop(inner[0]))
        )

    def _items(self, body: Body) -> Iterator[Call | Repeat]:
        for node in body:
            if not isinstance(node, Loop):
                yield node
            elif node in self._repeats:
                yield self._repeats[node]
            else:
                yield from (item for each in node.iterations for item in self._items(each))

    def _steps(self, body: Body) -> list[Step]:
        """Puts the scheduled statements back into the block's loops."""
        steps: list[Step] = []
        for node in body:
            if isinstance(node, Loop) and node not in self._repeats:
                steps.append(PlannedLoop(node, list(map(self._steps, node.iterations))))
            elif isinstance(node, Loop) or node in self._outermost:
                while isinstance(statement := next(self._statements), Copy):
                    steps.append(statement)
                if isinstance(statement, ForLoop):
                    assert isinstance(node, Loop)
                    steps.append(PlannedLoop(node, list(_iterations(statement))))
                else:
                    steps.append(statement)
        return steps

    def _follow(self, steps: list[Step], current: Value | None) -> Value | None:
        for step in steps:
            if isinstance(step, PlannedLoop):
                for iteration in step.iterations:
                    current = self._follow(iteration, current)
            elif isinstance(step, Assignment):
                # A person reads a tensor by its name, if it has one, except for a lone use of the input.
                is_input = (current,) == self.block.parameters
                if current and (self.live.reads[current] == 1 if is_input else not current.name):
                    self.reading_current.update(x for x in _calls(step.value) if x.inputs[:1] == (current,))
                outputs = step.value.call.outputs
                if not self.is_unused(step.value.call):
                    current = outputs[0] if len(outputs) == 1 else None
        return current


def _calls(expression: Expression) -> Iterator[Call]:
    yield expression.call
    yield from (call for x in expression.operands if isinstance(x, Expression) for call in _calls(x))


def _iterations(loop: ForLoop) -> Iterator[list[Step]]:
    for iteration in loop.repeat.iterations:
        calls = dict(zip(loop.repeat.body, iteration, strict=True))
        yield [x if isinstance(x, Copy) else x._replace(value=_with_calls(x.value, calls)) for x in loop.body]


def _with_calls(expression: Expression, calls: Mapping[Call, Call]) -> Expression:
    operands = [x if isinstance(x, str) else _with_calls(x, calls) for x in expression.operands]
    return Expression(calls[expression.call], tuple(operands))
