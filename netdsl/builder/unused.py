"""Finds the layers and inputs that reach no output. Of a dead chain, only the last layer is reported."""

from netdsl.builder.drafts import DraftBlock, DraftLoop, DraftNode, OpStep, Step, Tensor
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Refusal


def report_unused(state: State, root: DraftBlock) -> None:
    for tensor in state.declared_at:
        if not tensor.used:
            report_unused_input(state, tensor)
    for step in dead_ends(root.body):
        state.poison(step.outputs)
        report_dead_end(state, step, root)


def report_unused_input(state: State, tensor: Tensor) -> None:
    advice = "pass it to a layer, or remove it; only the first input starts as the current tensor"
    error = Refusal("E_UNUSED", f"the input `{tensor.name}` is never used", state.declared_at[tensor], advice)
    state.reporter.report(error, None)


def report_dead_end(state: State, step: Step, root: DraftBlock) -> None:
    name = next((tensor.name for tensor in step.outputs if tensor.name), None)
    message, advice = "this layer reaches no output", "use its result, or remove it"
    if name:
        message = f"`{name}` is never used, so {message}"
    if name and step.parent is root:
        advice = f"use `{name}`, declare it with `output {name}`, or remove the layer"
    state.reporter.report(Refusal("E_UNUSED", message, step.span, advice), step.frame)


def dead_ends(body: list[DraftNode]) -> list[Step]:
    dead: list[Step] = []
    for node in body:
        if isinstance(node, OpStep):
            for tensor in node.outputs:
                if tensor.used:
                    break
            else:
                dead.append(node)
        elif isinstance(node, DraftLoop):
            for iteration in node.iterations:
                dead += dead_ends(iteration)
        elif inner := dead_ends(node.block.body):
            # A result that the caller drops is the call's fault, not the block's.
            dead += [node] if node.outputs and not any(tensor.used for tensor in node.outputs) else inner
    return dead
