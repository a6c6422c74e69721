"""Finds the layers and inputs that reach no output. Of a dead chain, only the last layer is reported."""

from netdsl.builder.drafts import DraftBlock, OpStep, Step, Tensor, steps_in
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Refusal


def report_unused(state: State, root: DraftBlock) -> None:
    for tensor, span in state.declared_at.items():
        if not tensor.used:
            advice = "pass it to a layer, or remove it; only the first input starts as the current tensor"
            error = Refusal("E_UNUSED", f"the input `{tensor.name}` is never used", span, advice)
            state.reporter.report(error.diagnostic, None)
    for step in _dead_ends(root):
        state.poison(step.outputs)
        name = next((tensor.name for tensor in step.outputs if tensor.name), None)
        message, advice = "this layer reaches no output", "use its result, or remove it"
        if name:
            message = f"`{name}` is never used, so {message}"
        if name and step.parent is root:
            advice = f"use `{name}`, declare it with `output {name}`, or remove the layer"
        state.reporter.report(Refusal("E_UNUSED", message, step.span, advice).diagnostic, step.frame)


def _dead_ends(block: DraftBlock) -> list[Step]:
    dead: list[Step] = []
    for step in steps_in(block.body):
        is_dead = not _any_used(step.outputs)
        if isinstance(step, OpStep):
            if is_dead:
                dead.append(step)
        elif inner := _dead_ends(step.block):
            # A result that the caller drops is the call's fault, not the block's.
            dead += [step] if is_dead and step.outputs else inner
    return dead


def _any_used(tensors: list[Tensor]) -> bool:
    return tensors[0].used if len(tensors) == 1 else any(tensor.used for tensor in tensors)
