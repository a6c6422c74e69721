"""Moves nodes to the module calls in which they read best, so that calls of one class are alike."""

from netdsl.importer.rewriting import Readers, rewrite
from netdsl.importer.trace import ModuleCall, Node, Trace, Value, upstream
from netdsl.importer.writing.layers import common_start
from netdsl.operators.registry import Registry

_REGISTRY = Registry()


def arranged(trace: Trace) -> dict[Node, list[ModuleCall]]:
    """The nodes in the order to write them, each with the calls around it, from the root down."""
    _read_tensors_once(trace, nodes := trace.nodes())
    for node in filter(_is_table, nodes):
        node.args[0] = _first_of_its_shape(node.args[0])
    nodes = trace.nodes()
    own = {node: node.call.lineage for node in nodes}
    homes = dict(own)
    for node in _chain_concats(nodes):
        last = node.args[-1].node
        homes[node] = common_start([own[node], own[last] if last else own[node]])

    # Masks and positions are made where they are first needed, and then serve other calls too.
    is_pinned: dict[Node, bool] = {}
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        operator, is_table = _REGISTRY.find(node.op), _is_table(node)
        is_random = operator and operator.category == "regularization"
        is_own = (node.weights and not is_table) or is_random or node.op in trace.externs
        sources = [value.node for value in node.inputs if value.node]
        is_pinned[node] = bool(is_own) or (not is_table and any(map(is_pinned.get, sources)))
        for source in sources:
            readers[source].append(node)
    places = {node: at for at, node in enumerate(nodes) if is_pinned[node]}
    starts = {call: at for node, at in reversed(places.items()) for call in homes[node]}
    for node in reversed(nodes):
        if not is_pinned[node]:
            home = homes[node] = common_start([homes[node], *(homes[reader] for reader in readers[node])])
            firsts = [
                starts.get(call, places[x]) for x in readers[node] for call in homes[x][len(home) :][:1]
            ]
            places[node] = min([len(nodes), *firsts, *(places[reader] for reader in readers[node])])
        elif "" in node.weights and readers[node] and all(homes[x] == homes[node] for x in readers[node]):
            places[node], is_pinned[node] = min(places[reader] for reader in readers[node]), False
    order = sorted(nodes, key=lambda node: (places[node], is_pinned[node], len(homes[node])))
    placed: dict[Node, None] = {}
    for node in order:
        placed.update(dict.fromkeys(upstream(*node.outputs, known=placed)))
    return {node: homes[node] for node in placed}


def _read_tensors_once(trace: Trace, nodes: list[Node]) -> None:
    """A `weight` or `buffer` stands once in a program, however often the original read it."""
    firsts: dict[object, Value] = {}

    def earlier(node: Node, readers: Readers) -> Value | None:
        (value,) = node.outputs
        first = firsts.setdefault((node.weights[""], value.shape), value) if "" in node.weights else value
        return None if first is value else first

    if any("" in node.weights for node in nodes):
        rewrite(trace, earlier)


def _is_table(node: Node) -> bool:
    """Whether it is a layer that reads only the shape of its input, as a table of position biases does."""
    operator = _REGISTRY.find(node.op) if node.weights and node.inputs else None
    return operator is not None and not operator.reads_values and not operator.is_tensor


def _first_of_its_shape(value: Value) -> Value:
    while value.node and value.node.inputs and value.node.inputs[0].shape == value.shape:
        value = value.node.inputs[0]
    return value


def _chain_concats(nodes: list[Node]) -> list[Node]:
    """In a dense block, each `concat` of all so far becomes one of the last such and the new tensor."""
    earlier: dict[tuple[tuple[Value, ...], str], Node] = {}
    chained: dict[Node, None] = {}
    for node in nodes:
        if node.op == "concat" and len(node.args) > 1:
            inputs, axis = tuple(node.args), repr(node.keywords)
            earlier[inputs, axis] = node
            if before := earlier.get((inputs[:-1], axis)):
                node.args = [before.outputs[0], inputs[-1]]
                chained.update(dict.fromkeys([before, node]))
    return list(chained)
