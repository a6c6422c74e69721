"""What stands around the layers: the dtype, inputs and outputs, and the `weights` mappings."""

from collections.abc import Iterator

from netdsl.analysis.variants import all_outputs
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import Rule, Split
from netdsl.ir.nodes import Value
from netdsl.operators.pattern import FLOATS
from netdsl.printer.literals import literal
from netdsl.printer.params import INPUT, WIDTH, Params


def signature_lines(graph: Graph, params: Params) -> Iterator[str]:
    def type_of(value: Value, role: str) -> str:
        features = value.type.features if value.type.features is not None else len(value.shape) - 1
        sizes = [
            (params.text(size, role) if axis == features else None) or literal(size)
            for axis, size in enumerate(value.shape)
        ]
        return f"{'' if value.type.dtype == graph.dtype else value.type.dtype}[{', '.join(sizes)}]"

    if graph.dtype != FLOATS[0]:
        yield f"dtype: {graph.dtype}"
    yield from (extern.declaration for extern in graph.externs.values())
    for name, value in graph.inputs.items():
        yield f"input {name}: {type_of(value, INPUT)}{' = None' if name in graph.optional else ''}"
    outputs = all_outputs(graph)
    for name, value in outputs.items():
        head = "output" if list(outputs) == ["out"] else f"output {name}"
        types = {x.graph.outputs[name].type[:2] for x in graph.variants if name in x.graph.outputs}
        if len(types) <= 1:
            yield f"{head}: {type_of(value, WIDTH)}"
        elif head != "output":
            yield head


def mapping_lines(graph: Graph) -> Iterator[str]:
    for mapping in graph.mappings:
        items = [
            f"{literal(tuple(patterns) if len(patterns) > 1 else patterns[0])}: {action}"
            for action, patterns in _grouped(mapping.rules)
        ]
        yield f"weights {mapping.name}".strip() + ": {" + ", ".join(items) + "}"


def _grouped(rules: tuple[Rule, ...]) -> list[tuple[str, list[str]]]:
    """Each action with the patterns that share it. Two joins stay apart."""
    groups: list[tuple[str, list[str]]] = []
    for rule in rules:
        action = _action(rule)
        if not groups or groups[-1][0] != action or (rule.join and not rule.join.position):
            groups.append((action, []))
        groups[-1][1].append(rule.pattern)
    return groups


def _action(rule: Rule) -> str:
    words = list(map(literal, rule.targets))
    if rule.split:
        settings = rule.split._asdict().items()
        words += [f"{key}={value}" for key, value in settings if value != Split._field_defaults[key]]
        return f"split({', '.join(words)})"
    if rule.join:
        return f"join({words[0]}{f', axis={rule.join.axis}' if rule.join.axis else ''})"
    if rule.stack or rule.unstack:
        return f"{'stack' if rule.stack else 'unstack'}({words[0]})"
    if rule.add:
        return f"add({', '.join([literal(rule.add), *words])})"
    if rule.stored is not None:
        words.append(f"stored={literal(rule.stored)}")
    if rule.transpose:
        words.append(f"axes={literal(rule.transpose)}")
    if rule.transpose is not None or rule.reshape:
        return f"{'reshape' if rule.reshape else 'transpose'}({', '.join(words)})"
    return words[0]
