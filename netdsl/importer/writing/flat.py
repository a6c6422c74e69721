"""Writes a trace word for word, with a line for each node. A better text must check to the same network."""

import keyword
import re
from collections import defaultdict
from math import isclose
from typing import Any, NamedTuple

from netdsl.importer.trace import SIGNS, Node, Trace, Value, substituted
from netdsl.importer.writing.externs import declaration
from netdsl.importer.writing.layers import Layer
from netdsl.importer.writing.python_names import assigned_names, is_telling
from netdsl.ir.names import Namespace
from netdsl.operators.pattern import FLOATS
from netdsl.printer.literals import Code, as_name, atom, literal


class Flat(NamedTuple):
    lines: list[str]
    #: The node that each line makes, by the line's number.
    nodes: dict[int, Node]


def flat_program(trace: Trace, nodes: list[Node], layers: list[Layer]) -> Flat:
    namespace = Namespace()
    namespace.taken = {*keyword.kwlist, *trace.free, *trace.externs, "_"}
    names = {value: Code(namespace.claim(as_name(name))) for name, value in trace.inputs.items()}
    lines = [f"dtype: {trace.dtype}"] if trace.dtype != FLOATS[0] else []
    calls: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        calls[node.op].append(node)
    lines += [declaration(name, calls[name], trace.dtype) for name in trace.externs if calls[name]]
    lines += [f"input {name}: {_type(trace, value)}" for value, name in names.items()]
    results = Namespace()
    results.taken = {*keyword.kwlist, *trace.free, *trace.externs, "_"}
    outputs = {results.claim(*_output_names(name, value)): value for name, value in trace.outputs.items()}
    lines += [f"output {name}" for name in outputs if list(outputs) != ["out"]]
    lines += [f"assert {requirement}" for requirement in trace.requirements]
    read = {*outputs.values(), *(value for node in nodes for value in node.inputs)}
    lines += [f"unused({name})" for value, name in names.items() if value not in read]

    layer_of = {node: layer for layer in layers for node in layer.nodes}
    instances: dict[Layer, str] = {}
    made: dict[int, Node] = {}
    namespace.taken |= {*outputs, "out"}
    for node in nodes:
        layer, callee = layer_of.get(node), node.op
        options = _options(layer) if layer else []
        if layer and len(layer.nodes) > 1:
            if layer not in instances:
                instances[layer] = namespace.claim("layer")
                lines.append(f"{instances[layer]} = shared({', '.join([callee, *options])})")
            callee, options = instances[layer], []
        names.update({value: Code(namespace.claim("h")) for value in node.outputs})
        targets = ", ".join(names[value] for value in node.outputs)
        if node.op == "chunk" and len(node.outputs) == 1:
            targets = f"({targets},)"
        lines.append(f"{targets} = {_call(node, callee, options, names)}")
        made[len(lines)] = node
    lines.append(f"{', '.join(outputs)} = {', '.join(names[value] for value in outputs.values())}")
    return Flat(lines, made)


def _output_names(name: str, value: Value) -> list[str]:
    """An item of a tuple has only a number, so it takes the name of its Python variable."""
    if value.node is None or not re.fullmatch(r"out_\d+", name):
        return [as_name(name)]
    variables = assigned_names(value.node.span)
    wishes = list(filter(is_telling, variables)) if len(variables) == 1 else []
    if len(value.trace.outputs) == 1:
        wishes.append("out")
    elif value.op.endswith(("_loss", "cross_entropy")):
        wishes.append("loss")
    elif value.node.weights and len(layer := value.node.call.path.rpartition(".")[2]) > 2:
        wishes += filter(is_telling, [layer])
    return [*map(as_name, wishes), name]


def _type(trace: Trace, value: Value) -> str:
    return ("" if value.dtype == trace.dtype else value.dtype) + literal(list(value.shape))


def _options(layer: Layer) -> list[str]:
    ties: Any = layer.ties.get("", layer.ties) or None
    options = {"name": layer.path, "tie": ties, "trainable": layer.trainable}
    return [f"{key}={literal(value)}" for key, value in options.items() if value is not None]


def _short(items: tuple[Any, ...]) -> list[Any]:
    """Without the whole axes at the end, or else with `...` for those at the start."""
    used = [at for at, item in enumerate(items) if item != slice(None)] or [0]
    if used[0] >= 2 and used[-1] == len(items) - 1 and ... not in items:
        return [..., *items[used[0] :]]
    return list(items if ... in items else items[: used[-1] + 1])


def _rounded(value: Any) -> Any:
    """A momentum of `1 - 0.9997` is 0.0003, but for the error of the subtraction."""
    short = float(f"{value:.6g}") if type(value) is float else None
    return short if short and isclose(short, value, rel_tol=1e-12) else value


def _call(node: Node, callee: str, options: list[str], names: dict[Value, Code]) -> str:
    args, keywords = substituted([node.args, node.keywords], names)
    if node.op in SIGNS:
        return f" {node.op} ".join(f"({literal(side)})" for side in args)
    if node.op in ("neg", "~"):
        return f"{'-' if node.op == 'neg' else '~'}{args[0]}"
    if node.op == "[]":
        return f"{atom(args[0])}[{', '.join(map(literal, _short(args[1])))}]"
    if isinstance(axes := keywords.get("dim"), tuple) and len(axes) == 1:
        keywords["dim"] = axes[0]
    written = [*map(literal, args), *(f"{key}={literal(_rounded(x))}" for key, x in keywords.items())]
    return f"{callee}({', '.join([*written, *options])})"
