"""Applies small rewrites to a trace."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from netdsl.importer.trace import Node, Trace, Value, substituted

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
