"""Runs a graph's position-wise layers only on the positions that can reach an output.

Such a layer's nodes move from `[B, T, d]` to the live rows `[N, d]`, and the sums between them follow. Where
attention needs the grid again, a dead position holds a copy of a live one, which reaches no output.
"""

from ast import literal_eval
from typing import Any, NamedTuple

from onnxscript import ir, optimizer

from netdsl.analysis.live_positions import Labelled, Live, LivePositions, Placed, live_positions
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Value
from netdsl.operators.positions import Keys, SamePosition
from netdsl.runtime.engines.graphs import ELEMENTWISE, constant_of
from netdsl.runtime.engines.queries import at_positions


class _Set(NamedTuple):
    """The live positions of a grid: a union of terms. It may hold more than the analysis asks for."""

    grid: object
    #: Each is a mask, labels with the one that is ignored, or a slice's start and stop.
    terms: frozenset[Any]

    @property
    def bounds(self) -> tuple[list[int], list[int]] | None:
        """If it is just the first positions of each row, or just the last: their start and stop."""
        term, *others = self.terms or [None]
        if others or not (isinstance(term, tuple) and isinstance(term[0], int)) or term[0] > 0:
            return None
        return [term[0]], [2**31 - 1 if term[1] is None else term[1]]


def skip_dead_positions(onnx: Any, network: Graph) -> bool:
    """Whether there were any to skip."""
    graph = onnx.graph
    nodes, packer = list(filter(_is_position_wise, graph)), _Packer(graph)
    sets = _sets_by_node(nodes, _sets_by_path(graph, live_positions(network)))
    for node in nodes:
        if live := sets.get(node):
            packer.pack(node, live)
        else:
            packer.pass_over(node)
    optimizer.remove_unused_nodes(onnx)
    return bool(packer.packed)


def _scopes(node: Any) -> list[str]:
    """The paths of the modules that a node is part of, from the model inwards."""
    return list(literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")))[:-1]


def _sets_by_node(nodes: list[Any], by_path: dict[str, _Set | None]) -> dict[Any, _Set | None]:
    """The exporter has merged equal nodes of several layers, so each must also serve its readers."""
    sets: dict[Any, _Set | None] = {}
    for node in reversed(nodes):
        if path := next((path for path in reversed(_scopes(node)) if path in by_path), None):
            wanted = [by_path[path], *(sets[use.node] for use in node.outputs[0].uses() if use.node in sets)]
            known = [each for each in wanted if each]
            terms = frozenset().union(*(each.terms for each in known))
            sets[node] = _Set(known[0].grid, terms) if len(known) == len(wanted) else None
    return sets


def _sets_by_path(graph: Any, found: LivePositions) -> dict[str, _Set | None]:
    known: dict[Value, Any] = dict(zip(found.inputs.values(), graph.inputs, strict=True))
    for step, reads in zip(found.steps, found.reads, strict=True):
        if isinstance(reads, Keys) and reads.mask is not None and step.inputs[reads.mask] not in known:
            known[step.inputs[reads.mask]] = _mask_of(graph, step.path)

    def simplified(live: Live) -> _Set | None:
        terms: list[Any] = []
        for term in live.terms if live else ():
            if isinstance(term, Placed):
                start, stop = term.start or 0, term.stop
                is_short = term.step in (None, 1) and (start < 0 or (stop or -1) > 0)
                terms.append((start, None if start < 0 else stop) if is_short else None)
            elif isinstance(term, Labelled):
                terms.append(known.get(term.labels) and (known[term.labels], term.ignore_index))
            else:
                terms.append(term.mask and known.get(term.mask))
        return _Set(live.grid, frozenset(terms)) if live and None not in terms else None

    sets: dict[str, _Set | None] = {}
    for at, (step, reads, needed) in enumerate(zip(found.steps, found.reads, found.needed, strict=True)):
        parts: dict[str, Live] = {"": None}
        is_sequence = all(len(value.type.shape) == 3 for value in step.outputs)
        if is_sequence and isinstance(reads, SamePosition):
            parts = {"": needed}
        elif is_sequence and isinstance(reads, Keys) and reads.packs:
            keys = found.read_by(at)[reads.source]
            parts |= {".q_proj": needed, ".o_proj": needed, ".k_proj": keys, ".v_proj": keys}
        for part, live in parts.items():
            path, own = step.path + part, simplified(live)
            # The calls of a shared layer cannot be told apart.
            sets[path] = own if sets.get(path, own) == own else None
    return sets


def _mask_of(graph: Any, path: str) -> Any:
    """The one `bool[B, T]` that enters a layer, if it is computed outside."""
    inside = {node for node in graph if path in _scopes(node)}
    entering = {value for node in inside for value in node.inputs if value and value.producer() not in inside}
    masks = [value for value in entering if value.dtype == ir.DataType.BOOL and len(value.shape or ()) == 2]
    return masks[0] if len(masks) == 1 else None


def _is_token(value: Any, like: Any) -> bool:
    shape = list(value.shape or ())
    is_named = all(isinstance(size, int) or size.value for size in shape)
    return len(shape) == 3 and is_named and isinstance(shape[2], int) and shape[:2] == list(like.shape)[:2]


def _is_position_wise(node: Any) -> bool:
    result = node.outputs[0]
    if len(node.outputs) > 1 or result.is_graph_output() or not _is_token(result, result):
        return False
    others = [value for value in node.inputs if value and not _is_token(value, result)]
    if node.op_type in ELEMENTWISE:
        return all(value.shape is not None and len(value.shape) <= 1 for value in others)
    if others != [value for value in node.inputs[1:] if value]:
        return False
    if node.op_type in ("ReduceMean", "ReduceMax"):
        return [list(axes.flat) for axes in map(constant_of, others) if axes is not None] == [[-1]]
    is_norm = node.op_type == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1
    return is_norm or (node.op_type == "MatMul" and len(others[0].shape or ()) == 2)


class _Packer:
    def __init__(self, graph: Any) -> None:
        self.graph = graph
        #: The rows of a value `[B, T, d]` in each set that it has been packed by.
        self.packed: dict[Any, dict[_Set, Any]] = {}
        #: The values that are cheaper to have packed than whole, each with the set that was computed, if any.
        self.sparse: dict[Any, _Set | None] = {}
        #: For each set: where its rows are in the flat grid, and the number of the row at each place.
        self.indices: dict[_Set, tuple[Any, Any]] = {}
        self.sizes: dict[object, Any] = {}
        self.next_node: Any = None

    def op(self, name: str, *inputs: Any, **attributes: Any) -> Any:
        """Python's ints and lists become constants."""
        kinds = {int: "value_int", list: "value_ints"}
        values = [self.op("Constant", **{kinds[type(x)]: x}) if type(x) in kinds else x for x in inputs]
        self.graph.insert_before(self.next_node, node := ir.node(name, values, attributes))
        return node.outputs[0]

    def pack(self, node: Any, live: _Set) -> None:
        self.next_node, result = node, node.outputs[0]
        rows = self._on_rows(node, live)
        source = next(x for x in node.inputs if x and _is_token(x, result))
        whole = self.op("Gather", rows, self._indices(live, source)[1])
        whole.type, whole.shape = result.type, result.shape
        ir.convenience.replace_all_uses_with(result, whole)
        self.packed[whole], self.sparse[whole] = {live: rows}, live

    def _on_rows(self, node: Any, live: _Set) -> Any:
        result = node.outputs[0]
        inputs = [self._rows(x, live) if x and _is_token(x, result) else x for x in node.inputs]
        return self.op(node.op_type, *inputs, **node.attributes)

    def _rows(self, value: Any, live: _Set) -> Any:
        versions = self.packed.setdefault(value, {})
        if live in versions:
            return versions[live]
        wider = self.sparse.get(value) or next((each for each in versions if each.terms >= live.terms), None)
        if wider:
            places = self.op("Reshape", self._indices(wider, value)[1], [-1])
            rows = self.op(
                "Gather", versions[wider], self.op("Gather", places, self._indices(live, value)[0])
            )
        elif value in self.sparse:
            rows = self._on_rows(value.producer(), live)
        elif live.bounds:
            rows = self.op("Reshape", at_positions(self.op, value, live.bounds), [-1, value.shape[2]])
        else:
            flat = self.op("Reshape", value, [-1, value.shape[2]])
            rows = self.op("Gather", flat, self._indices(live, value)[0])
        versions[live] = rows
        return rows

    def pass_over(self, node: Any) -> None:
        """What is computed from packed values outside any layer, like a residual sum, packs on demand."""
        if node.op_type in ELEMENTWISE and any(x in self.sparse for x in node.inputs):
            self.sparse[node.outputs[0]] = None

    def _indices(self, live: _Set, like: Any) -> tuple[Any, Any]:
        if live in self.indices:
            return self.indices[live]
        op = self.op
        if live.grid not in self.sizes:
            self.sizes[live.grid] = op("Shape", like, end=2)
        grid = self.sizes[live.grid]
        length = op("Gather", grid, 1)
        columns = op("Range", 0, length, 1)
        # A mask may leave no position, so the very first is added, and no layer has to run on nothing.
        numbers = op("Reshape", op("Range", 0, op("ReduceProd", grid, keepdims=0), 1), grid)
        is_live = op("Less", numbers, 0 if live.bounds else 1)
        for term in sorted(live.terms, key=str):
            if isinstance(term, tuple) and isinstance(term[0], int):
                start, stop = term
                is_after = op("GreaterOrEqual", columns, op("Add", length, start) if start < 0 else start)
                term = op("And", is_after, op("Less", columns, length if stop is None else stop))
            elif isinstance(term, tuple):
                term = op("Not", op("Equal", *term))
            is_live = op("Or", is_live, term)
        flat = op("Cast", op("Reshape", is_live, [-1]), to=ir.DataType.INT64)
        places = op("Reshape", op("Max", op("Sub", op("CumSum", flat, 0), 1), 0), grid)
        self.indices[live] = op("Reshape", op("NonZero", flat), [-1]), places
        return self.indices[live]
