"""Admits a network to `generate=True`, or says where and why it does not qualify."""

import re
from collections.abc import Iterator, Mapping

from netdsl.analysis.causality import Objection, Proof, Stepping, sequence_axis
from netdsl.analysis.merging import Merged
from netdsl.diagnostics.diagnostic import Diagnostic, Fix
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span
from netdsl.ir.advice import fix_for
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import OpCall, Value
from netdsl.ir.walking import calls_in, producers
from netdsl.operators.stepping import mentions
from netdsl.shapes.dims import show_shape

_METHODS = ("generate", "new_cache", "step")


def stepped_graph(graph: Graph) -> Graph:
    """The first variant. Of the optional inputs it keeps the sequences that it hands on undecided."""
    if not graph.optional:
        return graph
    decided = graph.variants[0].given if graph.variants else {}
    required = {name: value for name, value in graph.inputs.items() if name not in graph.optional}
    time = sequence_axis(graph._replace(inputs=required))
    read = {value for call in calls_in(graph.root.body) for value in call.inputs}
    kept = {
        name: value
        for name in graph.optional
        if name not in decided and (value := graph.inputs[name]) in read and value.shape.count(time) == 1
    }
    return graph._replace(inputs=required | kept, optional=tuple(kept))


def across_variants(stepping: Stepping, graph: Graph, merged: Merged) -> Stepping:
    """A layer's module is built for a cache whichever variant gives its code."""
    cached = dict(stepping.cached)
    for variant in graph.variants[1:]:
        cached |= Proof(variant.graph, stepping.time).stepping().cached
    return stepping._replace(
        cached=cached,
        head=stepping.head and merged.replaced.get(stepping.head, stepping.head),
        once=frozenset(merged.replaced.get(call, call) for call in stepping.once),
    )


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
    call, problem, advice = objection
    fix = None
    # A composite may not have the arguments that the layer inside it wants changed.
    if isinstance(call, OpCall) and not call.shared and advice.arguments:
        takes_them = advice.arguments.keys() <= call.operation.operator.by_name.keys()
        fix = fix_for(call, advice) if takes_them else None
    message = f"generation needs a causal network, but `{call.path}` ({call.kind}) {problem}"
    return Diagnostic("E_CONSTRAINT", message, call.span, fixes=(fix or Fix(advice.text),))


def _shape_errors(proof: Proof, kind: str, tensors: Mapping[str, Value]) -> Iterator[Diagnostic]:
    for name, tensor in tensors.items():
        if not (tensor.type.has_batch and proof.is_sequence(tensor.type)):
            message = (
                f"generation needs one entry for each position along {proof.time}, "
                f"but the {kind} `{name}` is {show_shape(tensor.shape)}"
            )
            maker = producers(proof.graph.root).get(tensor)
            span = maker.span if maker else _declaration(proof.graph, kind, name)
            fix = Fix(f"give it {proof.time} as exactly one of the axes after the batch")
            yield Diagnostic("E_CONSTRAINT", message, span, fixes=(fix,))


def _name_errors(graph: Graph) -> Iterator[Diagnostic]:
    for call in (call for root in graph.roots for call in root.members):
        if (name := call.label.partition(".")[0]) in _METHODS:
            message = f"a layer cannot be called `{name}`: that is a method of a model that generates"
            yield Diagnostic("E_NAME", message, call.span, fixes=(Fix(f"call it `{name}_layer`"),))


def _declaration(graph: Graph, word: str, name: str = "") -> Span:
    """The line that declares an input or an output, or the first layer if a flag does."""
    for pattern in (rf"^{word} +{re.escape(name)}\b[^\r\n#]*", rf"^{word}\b[^\r\n#=]*:[^\r\n#]*"):
        if found := re.search(pattern, graph.source.text, re.MULTILINE):
            return Span(graph.source, found.start(), found.start() + len(found[0].rstrip()))
    return next((call.span for call in calls_in(graph.root.body)), Span(graph.source, 0, 0))
