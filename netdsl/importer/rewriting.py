"""Applies small rewrites to a trace, and has what they all use to match its nodes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeGuard

from netdsl.importer.trace import Node, Trace, Value, is_float, substituted

Readers: TypeAlias = Mapping[Value, list[Node | None]]
#: Given a node with one result, adds nodes that compute the same and gives their result, or gives None.
Rewrite: TypeAlias = Callable[[Node, Readers], Value | None]


def rewrite(trace: Trace, *rewrites: Rewrite) -> bool:
    """One pass from the inputs to the outputs, and whether it changed anything.

    The first rewrite that applies to a node replaces it. Nodes that nothing reads any more drop out.
    """
    readers = trace.readers()
    replaced: dict[Value, Value] = {}
    for node in trace.nodes():
        if any(value in replaced for value in node.inputs):
            node.args, node.keywords = substituted([node.args, node.keywords], replaced)
        if len(node.outputs) != 1:
            continue
        with trace.at(node):
            found = next(filter(None, (each(node, readers) for each in rewrites)), None)
        if found:
            (old,) = node.outputs
            assert (found.rank, found.dtype) == (old.rank, old.dtype), f"{found} replaces {old}"
            replaced[old] = found
            readers[found].extend(readers[old])
    trace.outputs = substituted(trace.outputs, replaced)
    return bool(replaced)


def made_by(item: object, *ops: str) -> Node | None:
    """The node of a tensor, if it is one of these operators."""
    return item.node if isinstance(item, Value) and item.op in ops else None


def is_number(item: object) -> TypeGuard[float]:
    return isinstance(item, int | float)


def either_order(node: Node) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    left, right = node.args
    return (left, right), (right, left)


def uncast(value: Value) -> Value:
    """The tensor before casts that only change how precisely it is computed."""
    while (cast := made_by(value, "cast")) and is_float(value) and is_float(cast.args[0]):
        if value.dtype not in (value.trace.dtype, "float32", "float64"):
            break
        value = cast.args[0]
    return value


def unscaled(value: Value) -> tuple[Value, float]:
    """A tensor, and the number that it was multiplied by to give this one."""
    value = uncast(value)
    if (node := made_by(value, "*", "/")) and is_float(value):
        for tensor, number in either_order(node)[: 2 if node.op == "*" else 1]:
            if is_number(number) and number and is_float(tensor):
                source, factor = unscaled(tensor)
                return source, factor * number if node.op == "*" else factor / number
    return value, 1.0
