"""Finds the layers and inputs that reach no output. Of a dead chain, only the last layer is reported."""

from netdsl.builder.drafts import DraftBlock, DraftLoop, DraftNode, OpStep, Step
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Refusal


def report_unused(state: State, root: DraftBlock) -> None:
    for tensor, span in state.declared_at.items():
        if not tensor.used:
            advice = "pass it to a layer, or remove it; only the first input starts as the current tensor"
            error = Refusal("E_UNUSED", f"the input `{tensor.name}` is never used", span, advice)
            state.reporter.report(error.diagnostic, None)
    for step in _dead_ends(root.body, []):
        state.poison(step.outputs)
        name = next((tensor.name for tensor in step.outputs if tensor.name), None)
        message, advice = "this layer reaches no output", "use its result, or remove it"
        if name:
            message = f"`{name}` is never used, so {message}"
        if name and step.parent is root:
            advice = f"use `{name}`, declare it with `output {name}`, or remove the layer"
        state.reporter.report(Refusal("E_UNUSED", message, step.span, advice).diagnostic, step.frame)


def _dead_ends(body: list[DraftNode], dead: list[Step]) -> list[Step]:
    for node in body:
        if isinstance(node, OpStep):
            for tensor in node.outputs:
                if tensor.used:
                    break
            else:
                dead.append(node)
        elif isinstance(node, DraftLoop):
            for iteration in node.iterations:
                _dead_ends(iteration, dead)
        elif inner := _dead_ends(node.block.body, []):
            # A result that the caller drops is the call's fault, not the block's.
            dead += [node] if node.outputs and not any(tensor.used for tensor in node.outputs) else inner
    return dead
