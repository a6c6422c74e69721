"""Writes a trace as a program."""

from netdsl.diagnostics.source import Source
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.importer.trace import NOWHERE, Trace, Untranslatable
from netdsl.importer.writing.flat import flat_program
from netdsl.importer.writing.layers import find_layers
from netdsl.importer.writing.mapping import find_rules
from netdsl.ir.key_rules import KeyMapping
from netdsl.operators.registry import Registry
from netdsl.printer.declarations import mapping_lines


def write_program(trace: Trace) -> str:
    """The calls of the trace must be those of a program. Raises `Untranslatable` if they do not check."""
    nodes = trace.nodes()
    layers = find_layers(trace, nodes)
    flat = flat_program(trace, nodes, layers)
    outcome = check(Source("\n".join(flat.lines)), Options(Registry()), advise=False)
    for error in outcome.diagnostics:
        if error.severity == "error":
            line = flat.lines[error.span.line - 1][:200]
            node = flat.nodes.get(error.span.line)
            raise Untranslatable(
                f"{error.message}, in `{line}`", error._replace(span=node.span) if node else None
            )
    rules = find_rules(trace, layers, outcome.graph)
    graph = outcome.graph._replace(mappings=(KeyMapping("", NOWHERE, tuple(rules)),) if rules else ())
    return "\n".join([*flat.lines, *mapping_lines(graph), ""])
