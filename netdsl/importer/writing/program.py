"""Writes a trace flat, and then in the best layout that is found to check to the same network."""

from collections.abc import Mapping
from logging import getLogger
from pathlib import PurePath
from textwrap import wrap
from typing import Any

from netdsl.diagnostics.source import Source, Span, printable
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome
from netdsl.formatter.wrapping import WIDTH
from netdsl.importer.trace import NOWHERE, ModuleCall, Node, Trace, Untranslatable
from netdsl.importer.writing.arranging import arranged
from netdsl.importer.writing.flat import Flat, flat_program
from netdsl.importer.writing.grouping import Grouping, with_instances
from netdsl.importer.writing.layers import find_layers
from netdsl.importer.writing.mapping import find_rules
from netdsl.importer.writing.widths import fixed_params, leave_open, offered_params
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import KeyMapping
from netdsl.ir.nodes import OpCall
from netdsl.ir.walking import walk
from netdsl.operators.registry import Registry
from netdsl.printer.declarations import mapping_lines
from netdsl.printer.from_graph import Converter, Widths
from netdsl.printer.outline import Body, steps_in
from netdsl.printer.params import Params
from netdsl.printer.program import Unprintable, checked_lines, finished, with_allowances
from netdsl.syntax.parser import parse

#: Warnings about how a thing is written. The others are about what the original computes, and stay.
_ARTEFACTS = ("W_AXIS", "W_DROPPED", "W_MASK", "W_WEIGHTS")


def write_program(trace: Trace) -> str:
    """The calls of the trace must be those of a program. Raises `Untranslatable` if they do not check."""
    homes, options = arranged(trace), Options(Registry())
    layers = find_layers(trace, homes)
    flat = flat_program(trace, list(homes), layers)
    outcome = check(Source("\n".join(flat.lines)), options, advise=False)
    for error in outcome.diagnostics:
        if error.severity == "error":
            node = flat.nodes.get(error.span.line)
            reason = f"{error.message}, in `{error.span.brief}`"
            raise Untranslatable(reason, error._replace(span=node.span) if node else None)
    rules = find_rules(trace, layers, outcome.graph)
    graph = outcome.graph._replace(mappings=(KeyMapping("", NOWHERE, tuple(rules)),) if rules else ())
    for infers in (True, False) if homes else ():
        root, params = _outline(trace, graph, flat, homes, infers)
        try:
            lines, outcome = checked_lines(graph, [root], params, options)
        except Unprintable:
            if not infers:
                getLogger("netdsl.importer").debug("fell back to a line for each layer", exc_info=True)
        else:
            return _finished(trace, params.with_fixed(lines, _fixed(params, lines, options)), outcome)
    return _finished(trace, [*flat.lines, "", *mapping_lines(graph)], outcome)


def _outline(
    trace: Trace, graph: Graph, flat: Flat, homes: Mapping[Node, list[ModuleCall]], infers: bool
) -> tuple[Body, Params]:
    converter = Converter(graph, Widths.OF_RESULTS)
    calls = {converter.step(call): call for call in walk(graph.root) if isinstance(call, OpCall)}
    nodes = {step: flat.nodes[call.span.line] for step, call in calls.items()}
    paths = {step: call.path for step, call in calls.items() if nodes[step].weights}
    inputs = {name: converter.tensor(value) for name, value in graph.inputs.items()}
    outputs = {name: converter.tensor(value) for name, value in graph.outputs.items()}
    for tensor in (tensor for step in calls for tensor in step.outputs):
        tensor.name = None
    for step in calls:
        # Joins of different lengths read better under an `if` than through a list.
        step.tag = len(step.inputs) if any(isinstance(x, list) for x in step.tensors.values()) else None
    if infers:
        leave_open(list(calls), outputs.values())
    params = Params(offered_params(trace, list(calls), outputs.values()), may_add=True)
    items = Grouping(nodes, paths, homes, outputs.values()).items()
    return Body("", None, inputs, with_instances(items, list(steps_in(items))), outputs), params


def _fixed(params: Params, lines: list[str], options: Options) -> set[str]:
    program = parse(Source("\n".join(lines)))

    def passes(values: Mapping[str, Any]) -> bool:
        return check(program, options._replace(params=values), advise=False).ok

    return fixed_params(params, passes)


def _finished(trace: Trace, lines: list[str], outcome: Outcome) -> str:
    kind = type(trace.module)
    text = _comment(f"Imported from {kind.__module__}.{kind.__qualname__}.".replace("__main__.", ""))
    for note in trace.notes:
        text += _comment(f"{_place(note.span)}{note.text}")
    for line in with_allowances(lines, [each for each in outcome.diagnostics if each.code in _ARTEFACTS]):
        if line.startswith("extern ") and (block := trace.externs.get(line[7:].partition("(")[0])):
            subject = f"`{block.path}`" if block.path else "The whole module"
            text += _comment(f"{_place(block.span)}{subject} is not translated: {block.reason}")
        text.append(line)
    return finished(text)


def _place(span: Span | None) -> str:
    """Without the folder, as the file may be passed on."""
    return f"{PurePath(span.source.name).name}:{span.line}: " if span and span is not NOWHERE else ""


def _comment(text: str) -> list[str]:
    rows = wrap(printable(" ".join(text.split())), WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return [f"# {row}" for row in rows]
