"""Makes sure that the calls of a shared instance can be one module."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache

from netdsl.analysis.likeness import Likeness
from netdsl.analysis.sharing import Key, fullest_calls, has_other_inputs, slots_in
from netdsl.builder.blame import Blame
from netdsl.builder.conflicts import explain
from netdsl.builder.drafts import DraftOperation, OpStep, Step
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.ir.nodes import Block, Call, Instance, OpCall, Operation, Value
from netdsl.ir.walking import crossings, layers_in, original, walk
from netdsl.operators.arguments import INFERRED
from netdsl.operators.declaration import Weights
from netdsl.operators.templates import template_of


def weights_so_far(operation: DraftOperation) -> Weights:
    """The weight shapes while widths may be open. What cannot be told yet is checked once they are not."""
    with suppress(Exception):
        weights = operation.operator.weights(operation.args)
        # A layer that failed early has not inferred its widths.
        return {key: shape for key, shape in weights.items() if INFERRED not in shape}
    return {}


class Sharing:
    def __init__(self, state: State) -> None:
        self.state = state
        self._first_at: dict[str, Step] = {}
        self._reuses: list[Step] = []

    def note(self, step: Step) -> None:
        """Equates the widths of a layer under a shared instance with those of its first run."""
        self.state.side_effects += 1
        if step.is_reuse:
            self._reuses.append(step)
        first = self._first_at.setdefault(step.path, step)
        if not (isinstance(step, OpStep) and isinstance(first, OpStep)):
            return
        mine, theirs = step.operation, first.operation
        if mine is theirs or mine.operator is not theirs.operator:
            return
        earlier = _shapes(theirs)
        for key, shape in _shapes(mine).items():
            for now, before in zip(shape, earlier.get(key, ()), strict=False):
                message = (
                    f"`{step.path}` is shared, "
                    f"so its `{key}` cannot have a size {{0}} here and {{1}} in its first call"
                )
                blame = Blame(step.span, step.frame, message, now, before, step.inputs, step)
                if now != before and (conflict := self.state.solver.require(now, "==", before, blame)):
                    self.state.reporter.report(explain(self.state, conflict), step.frame)
                    return

    def check_reuse(self, root: Block, calls: Mapping[Step, Call]) -> None:
        if not self._reuses:
            return
        fullest = fullest_calls(root)
        pairs = [(step, calls[step]) for step in self._reuses]
        while True:
            modules = Modules(fullest)
            misfits = [(step, call) for step, call in pairs if not modules.agree(call, _first(step, calls))]
            # Operations are reused, so a change for one instance may call for one in another.
            changed = {call.shared for _, call in misfits}
            if not (changed and build_for_any_input(c for c in calls.values() if c.shared in changed)):
                break
        for step, call in misfits:
            first = _first(step, calls)
            message = f"this call of `{call.name}` needs other layers or sizes than its first call"
            related = (Label(first.span, "the first call"),) if first.span != call.span else ()
            advice = "a shared instance is one module: its calls must run the same layers, built the same way"
            refusal = Refusal("E_CONSTRAINT", message, call.span, advice, related=related)
            self.state.reporter.report(refusal, step.frame)
        steps = () if misfits else self._first_at.values()
        if any(isinstance(step, OpStep) and step.operation.operator.is_tensor for step in steps):
            self._check_buffers(root, calls)

    def _check_buffers(self, root: Block, calls: Mapping[Step, Call]) -> None:
        first: dict[str, int] = {}
        frames = {call: step.frame for step, call in calls.items()}
        for call, value in buffer_values(root, {}):
            if first.setdefault(call.path, value) != value:
                message = (
                    f"`{call.path}` is shared, so it cannot have another value here than in its first call"
                )
                advice = "make the value outside the shared block, and pass it in"
                self.state.reporter.report(Refusal("E_CONSTRAINT", message, call.span, advice), frames[call])


def buffer_values(root: Block, formulas: dict[Hashable, int]) -> Iterator[tuple[OpCall, int]]:
    """For each `buffer`, a number that is the same for values that are computed the same way."""
    across, numbers = crossings(root), dict[Value, int]()
    for call in walk(root):
        if isinstance(call, OpCall):
            inputs = [numbers.get(original(value, across)) for value in call.inputs]
            formula = call.operation.operator, repr(call.operation.arguments), *inputs
            for at, value in enumerate(call.outputs):
                numbers[value] = formulas.setdefault((formula, at), len(formulas))
            if call.operation.operator.is_tensor:
                yield call, numbers[call.outputs[0]]


def build_for_any_input(calls: Iterable[Call]) -> bool:
    """Asks their layers for modules that take any input. False if all have been asked before."""
    layers = [layer for call in calls for layer in layers_of(call) if not layer.args.for_any_input]
    for layer in layers:
        layer.args.for_any_input = True
    return bool(layers)


def _first(step: Step, calls: Mapping[Step, Call]) -> Call:
    assert step.shared is not None
    return calls[step.shared.first]


def layers_of(call: Call) -> list[Operation]:
    if call.block:
        return [layer for _, layer in layers_in(call.block)]
    assert isinstance(call, OpCall)
    return [call.operation]


def _shapes(operation: DraftOperation) -> Weights:
    if not operation.operator.block:
        return weights_so_far(operation)
    # A composite's weights are not known before it expands, but they follow from its widths.
    sizes = {each.name: getattr(operation.args, each.name) for each in operation.operator.inferable}
    return {name: (size,) for name, size in sizes.items() if size is not INFERRED}


class Modules:
    def __init__(self, fullest: Mapping[Instance, Call]) -> None:
        self._fullest = fullest
        self._template = cache(lambda operation: template_of(operation.operator.torch(operation.args)))
        self._code: Key = lambda operation: self._template(operation).code
        self._likeness = Likeness(self._code)

    def agree(self, call: Call, first: Call) -> bool:
        """Whether one module can serve both calls of an instance."""
        if not call.block and self._template(call.target).module is None:
            return True
        return self.are_one(call, first)

    def are_one(self, call: Call, first: Call) -> bool:
        if self._constructed(call) != self._constructed(first):
            return False
        fullest = self._fullest.get(call.shared, first) if call.shared else first
        return all(self._can_run(fullest, each) for each in (call, first))

    def _constructed(self, call: Call) -> list[object]:
        templates = map(self._template, layers_of(call))
        return [(template.module, template.constructor_values) for template in templates]

    def _can_run(self, fullest: Call, call: Call) -> bool:
        if not (call.block and fullest.block):
            return True
        if has_other_inputs(call, fullest):
            return slots_in(call.block, fullest.block, self._code) is not None
        is_alike = self._likeness.of_block(call.block) == self._likeness.of_block(fullest.block)
        return is_alike and call.block.borrowed == fullest.block.borrowed
