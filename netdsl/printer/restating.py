"""Puts a network's options into its own text. That keeps its branches, which the IR has only as variants."""

from netdsl.evaluator.declarations import name_of
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph
from netdsl.printer.declarations import input_line
from netdsl.printer.lines import literal
from netdsl.syntax import tree
from netdsl.syntax.parser import parse


def restated(graph: Graph, options: Options) -> str:
    """Imports stay as they are written."""
    text, missing = graph.source.text, dict(graph.inputs)
    head = [f"{name} = {size}" for name, size in options.dims.items()]
    has_dtype = False
    for node in reversed(parse(graph.source).body):
        if isinstance(node, tree.Param) and node.name.name in options.params:
            line = f"param {node.name.name} = {literal(graph.params[node.name.name])}"
        elif isinstance(node, tree.Declaration) and node.kind == "dtype":
            line, has_dtype = f"dtype: {graph.dtype}", True
        elif isinstance(node, tree.Declaration) and node.kind == "input":
            missing.pop(name_of(node), None)
            if not options.input_shapes:
                continue
            line = input_line(graph, name_of(node))
        else:
            continue
        text = text[: node.span.start] + line + text[node.span.end :]
    if options.dtype and not has_dtype:
        head.append(f"dtype: {graph.dtype}")
    return "\n".join([*head, *(input_line(graph, name) for name in missing), text])
