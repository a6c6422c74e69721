"""Makes sure that the calls of a shared instance can be one module."""

from contextlib import suppress

from netdsl.checker.blame import Blame
from netdsl.checker.explaining import explain
from netdsl.checker.state import State
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.graph.nodes import Operation, Step, layers_in
from netdsl.graph.outline import Outliner
from netdsl.operators.arguments import INFERRED
from netdsl.operators.declaration import Weights


def weights_so_far(operation: Operation) -> Weights:
    """The weight shapes while widths may be open. What cannot be told yet is checked once they are not."""
    with suppress(Exception):
        return operation.operator.weights(operation.args)
    return {}


class Sharing:
    def __init__(self, state: State) -> None:
        self.state = state
        self._first_at: dict[str, Step] = {}
        self._repeats: list[Step] = []

    def note(self, step: Step) -> None:
        """Equates the widths of a layer under a shared instance with those of its first run."""
        if step.is_repeat:
            self._repeats.append(step)
        first = self._first_at.setdefault(step.path, step)
        mine, theirs = step.operation, first.operation
        if not mine or not theirs or mine is theirs or mine.operator is not theirs.operator:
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
                    self.state.report(explain(self.state, conflict).diagnostic, step.frame)
                    return

    def check_repeats(self) -> None:
        outliner = Outliner()
        for step in self._repeats:
            assert step.shared is not None
            first = step.shared.first
            if (step.block or _builds(outliner, step)) and _module(outliner, step) != _module(
                outliner, first
            ):
                message = f"this call of `{step.name}` needs other layers or sizes than its first call"
                related = (Label(first.span, "the first call"),) if first.span != step.span else ()
                advice = (
                    "a shared instance is one module: its calls must run the same layers, built the same way"
                )
                self.state.report(
                    Refusal("E_CONSTRAINT", message, step.span, advice, related=related).diagnostic,
                    step.frame,
                )


def _shapes(operation: Operation) -> Weights:
    if not operation.operator.block:
        return weights_so_far(operation)
    # A composite's weights are not known before it expands, but they follow from its widths.
    inferable = (
        name for name, argument in operation.operator.by_name.items() if argument.default is INFERRED
    )
    return {name: (size,) for name in inferable if (size := getattr(operation.args, name)) is not INFERRED}


def _builds(outliner: Outliner, step: Step) -> bool:
    assert step.operation is not None
    return outliner.template(step.operation).module is not None


def _module(outliner: Outliner, step: Step) -> object:
    if step.block:
        layers = [layer for _, layer in layers_in(step.block)]
        return (
            outliner.of_block(step.block),
            [s.first.path for s in step.block.borrowed],
            [outliner.template(layer).constructor_values for layer in layers],
        )
    assert step.operation is not None
    template = outliner.template(step.operation)
    return template.module, template.constructor_values
