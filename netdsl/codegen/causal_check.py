"""Admits a network to `generate=True`, or says where and why it does not qualify."""

import re
from collections.abc import Iterator

from netdsl.checker.editing import fix_for
from netdsl.diagnostics.diagnostic import Diagnostic, Fix
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span
from netdsl.graph.causality import Objection, Proof, sequence_axis
from netdsl.graph.graph import Graph
from netdsl.graph.nodes import Tensor, steps_in
from netdsl.graph.outline import Stepping
from netdsl.operators.stepping import mentions
from netdsl.shapes.dims import show_shape

_METHODS = ("generate", "new_cache", "step")


def require_causal(graph: Graph) -> Stepping:
    time = sequence_axis(graph)
    if time is None:
        message = (
            "generation needs a sequence of any length, but no input has a free dimension after its batch"
        )
        fix = Fix(
            "give the input a free length, as in `input ids: int64[B, T]`, and do not fix it with `--dim`"
        )
        raise CheckError([Diagnostic("E_CONSTRAINT", message, _declaration(graph, "input"), fixes=(fix,))])
    proof = Proof(graph, time)
    stepped = {name: tensor for name, tensor in graph.inputs.items() if mentions(tensor.shape, time)}
    errors = (
        list(_shape_errors(proof, "input", stepped))
        or list(map(_layer_error, proof.objections))
        or list(_shape_errors(proof, "output", graph.outputs))
    )
    # The runs of a layer in a loop, or in several calls of a block, are reported once.
    first: dict[tuple[str, Span], Diagnostic] = {}
    for error in (*errors, *_name_errors(graph)):
        first.setdefault((error.code, error.span), error)
    if first:
        raise CheckError(sorted(first.values(), key=lambda error: (error.file, error.span.start)))
    return proof.stepping()


def _layer_error(objection: Objection) -> Diagnostic:
    step, problem, advice = objection
    kind = step.operation.operator.name if step.operation else step.callee.name if step.callee else ""
    # A composite may not have the arguments that the layer inside it wants changed.
    is_editable = (
        step.operation
        and not step.shared
        and set(advice.arguments or "?") <= set(step.operation.operator.by_name)
    )
    fix = fix_for(step, advice) if is_editable else None
    message = f"generation needs a causal network, but `{step.path}` ({kind}) {problem}"
    return Diagnostic("E_CONSTRAINT", message, step.span, fixes=(fix or Fix(advice.text),))


def _shape_errors(proof: Proof, kind: str, tensors: dict[str, Tensor]) -> Iterator[Diagnostic]:
    for name, tensor in tensors.items():
        if not proof.is_sequence(tensor.shape):
            message = (
                f"generation needs one entry for each position along {proof.time}, "
                f"but the {kind} `{name}` is {show_shape(tensor.shape)}"
            )
            span = tensor.step.span if tensor.step else _declaration(proof.graph, kind, name)
            fix = Fix(f"give it {proof.time} as exactly one of the axes after the batch")
            yield Diagnostic("E_CONSTRAINT", message, span, fixes=(fix,))


def _name_errors(graph: Graph) -> Iterator[Diagnostic]:
    for step in graph.root.members:
        if step.name in _METHODS:
            message = f"a layer cannot be called `{step.name}`: that is a method of a model that generates"
            yield Diagnostic("E_NAME", message, step.span, fixes=(Fix(f"call it `{step.name}_layer`"),))


def _declaration(graph: Graph, word: str, name: str = "") -> Span:
    """The line that declares an input or an output, or the first layer if a flag does."""
    for pattern in (rf"^{word} +{re.escape(name)}\b[^\r\n#]*", rf"^{word}\b[^\r\n#=]*:[^\r\n#]*"):
        if found := re.search(pattern, graph.source.text, re.MULTILINE):
            return Span(graph.source, found.start(), found.start() + len(found[0].rstrip()))
    return next((step.span for step in steps_in(graph.root.body)), Span(graph.source, 0, 0))
