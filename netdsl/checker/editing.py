"""Turns advice about a layer into edits of its call."""

import re
from collections.abc import Mapping

from netdsl.checker.values import argument_node, keyword_node, literal
from netdsl.diagnostics.diagnostic import Edit, Fix
from netdsl.diagnostics.source import Span
from netdsl.graph.nodes import Step
from netdsl.operators.rules import Advice
from netdsl.syntax import tree


def fix_for(step: Step, advice: Advice | Fix | str | None) -> Fix | None:
    if not isinstance(advice, Advice):
        return Fix(advice) if isinstance(advice, str) else advice
    assert step.operation is not None
    if advice.insert:
        return Fix(advice.text, insert_layer(step, advice.insert, advice.slot))
    variadic = [argument.name for argument in step.operation.operator.positional if argument.variadic]
    return Fix(advice.text, set_arguments(step.node, step.operation.given, advice.arguments or {}, *variadic))


def set_arguments(
    node: tree.Expression, given: Mapping[str, int | str], arguments: Mapping[str, object], variadic: str = ""
) -> tuple[Edit, ...]:
    """Edits that set or remove arguments. There are none if that would overwrite a variable or a formula."""
    if not isinstance(node, tree.Call):
        return ()
    edits, added = [], []
    for name, value in arguments.items():
        place = given.get(name)
        old = None if place is None else argument_node(node, place)
        if place is None:
            added += [f"{name}={literal(value)}"] * (value is not None)
        elif old is None or (value is None and isinstance(place, int)):
            return ()
        elif value is None:
            edits.append(_removal(node, str(place)))
        elif name == variadic and isinstance(place, int) and isinstance(value, tuple):
            edits.append(Edit(old.span.to(node.arguments[-1].span), ", ".join(map(literal, value))))
        elif is_literal(old):
            edits.append(Edit(old.span, literal(value)))
        else:
            return ()
    if added:
        last = (node.keywords or node.arguments or (None,))[-1]
        at = last.span.end if last else node.span.end - 1
        edits.append(Edit(Span(node.span.source, at, at), ", " * bool(last) + ", ".join(added)))
    return tuple(edits)


def set_dtype(declaration: Span, dtype: str) -> tuple[Edit, ...]:
    old = re.search(r"\w*(?=\[)", declaration.text)
    source, start, _ = declaration
    return (
        (Edit(Span(source, start + old.start(), start + old.end()), dtype),)
        if old and source.name[0] != "-"
        else ()
    )


def is_literal(node: tree.Expression) -> bool:
    if isinstance(node, tree.Sequence):
        return all(map(is_literal, node.items))
    return is_literal(node.operand) if isinstance(node, tree.Unary) else isinstance(node, tree.Literal)


def _removal(node: tree.Call, name: str) -> Edit:
    keyword = keyword_node(node, name)
    assert keyword is not None
    spans = [item.span for item in (*node.arguments, *node.keywords)]
    at, (source, start, end) = spans.index(keyword.span), keyword.span
    if at:
        return Edit(Span(source, spans[at - 1].end, end), "")
    return Edit(Span(source, start, spans[1].start if len(spans) > 1 else node.span.end - 1), "")


def operand_nodes(step: Step) -> "list[tree.Expression | None]":
    """The expression for each input of a layer, or None where there is none to point at."""
    node, count = step.node, len(step.inputs)
    if isinstance(node, tree.Binary) and count == 2:
        return [node.left, node.right]
    if isinstance(node, tree.Index):
        return [node.base]
    if isinstance(node, tree.Call) and step.operation and not step.shared:
        values = sum(isinstance(place, int) for place in step.operation.given.values())
        spread = any(argument.variadic for argument in step.operation.operator.positional)
        keywords = [keyword.value for keyword in node.keywords if keyword.key.name in step.operation.ports]
        nodes = [*node.arguments[: 0 if spread else len(node.arguments) - values], *keywords]
        if len(nodes) == 1 and isinstance(nodes[0], tree.Sequence):
            nodes = list(nodes[0].items)
        if len(nodes) >= count - 1 and not any(isinstance(item, tree.Starred) for item in nodes):
            return [*[None] * (count - len(nodes)), *nodes[:count]]
    return [None] * count


def insert_layer(step: Step, layer: str, slot: int = 0) -> tuple[Edit, ...]:
    """Edits that put a layer, such as `squeeze(-1)`, between a step and one of its inputs."""
    name, _, rest = layer.partition("(")
    source, start, _ = step.span
    if operand := operand_nodes(step)[slot]:
        return (Edit(operand.span, f"{name}({operand.span.text}{'' if rest == ')' else ', '}{rest}"),)
    if not isinstance(step.node, tree.Call):
        return ()
    before = source.text[source.text.rfind("\n", 0, start) + 1 : start]
    if not before.strip():
        return (Edit(Span(source, start, start), f"{layer}\n{before}"),)
    at = source.text.index("(", step.node.callee.span.end) + 1
    return (Edit(Span(source, at, at), layer + ", " * bool(step.node.arguments or step.node.keywords)),)
