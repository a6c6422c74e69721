"""Makes sure that the calls of a shared instance can be one module."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from netdsl.analysis.likeness import Likeness
from netdsl.builder.blame import Blame
from netdsl.builder.conflicts import explain
from netdsl.builder.drafts import DraftOperation, OpStep, Step
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.ir.nodes import Call
from netdsl.ir.walking import layers_in
from netdsl.operators.arguments import INFERRED
from netdsl.operators.declaration import Weights
from netdsl.operators.templates import template_of


def weights_so_far(operation: DraftOperation) -> Weights:
    """The weight shapes while widths may be open. What cannot be told yet is checked once they are not."""
    with suppress(Exception):
        return operation.operator.weights(operation.args)
    return {}


class Sharing:
    def __init__(self, state: State) -> None:
        self.state = state
        self._first_at: dict[str, Step] = {}
        self._reuses: list[Step] = []

    def note(self, step: Step) -> None:
        """Equates the widths of a layer under a shared instance with those of its first run."""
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
                    self.state.reporter.report(explain(self.state, conflict).diagnostic, step.frame)
                    return

    def check_reuse(self, calls: Mapping[Step, Call]) -> None:
        modules = _Modules()
        for step in self._reuses:
            assert step.shared is not None
            first = step.shared.first
            if modules.built_for(calls[step]) not in (None, modules.built_for(calls[first])):
                message = f"this call of `{step.name}` needs other layers or sizes than its first call"
                related = (Label(first.span, "the first call"),) if first.span != step.span else ()
                advice = (
                    "a shared instance is one module: its calls must run the same layers, built the same way"
                )
                self.state.reporter.report(
                    Refusal("E_CONSTRAINT", message, step.span, advice, related=related).diagnostic,
                    step.frame,
                )


def _shapes(operation: DraftOperation) -> Weights:
    if not operation.operator.block:
        return weights_so_far(operation)
    # A composite's weights are not known before it expands, but they follow from its widths.
    inferable = (
        name for name, argument in operation.operator.by_name.items() if argument.default is INFERRED
    )
    return {name: (size,) for name in inferable if (size := getattr(operation.args, name)) is not INFERRED}


class _Modules:
    def __init__(self) -> None:
        self._template = cache(lambda operation: template_of(operation.operator.torch(operation.args)))
        self._likeness = Likeness(lambda operation: self._template(operation).code)

    def built_for(self, call: Call) -> object:
        """Equal for calls that need the same module. None for a call that needs none."""
        if call.block:
            values = [self._template(layer).constructor_values for _, layer in layers_in(call.block)]
            return self._likeness.of_block(call.block), call.block.borrowed, values
        template = self._template(call.target)
        return template.module and (template.module, template.constructor_values)
