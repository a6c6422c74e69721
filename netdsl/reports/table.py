"""The layer table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from netdsl.analysis.counts import call_parameters
from netdsl.analysis.likeness import Likeness, folding, same_in_inference
from netdsl.analysis.repeats import like_runs
from netdsl.analysis.variants import all_outputs, all_requirements, condition_text
from netdsl.diagnostics.render import Styled
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace
from netdsl.ir.nodes import Body, Call, Loop, OpCall, Operation, Value, runs_label
from netdsl.shapes.dims import Shape, show_shape

HEADINGS = ("index", "name", "operation", "input shapes", "output shapes")
_STYLES = ("dim", "bold", "cyan", "", "green")
#: A longer cell, as of a join of many tensors, sticks out and does not widen all other rows.
_WIDEST_COLUMN = 160
Ports = tuple[tuple[str, Shape], ...]


class Row(NamedTuple):
    """A layer, or a run of like layers in a loop."""

    #: The first and last of the calls that it stands for.
    first: Call
    last: Call
    repeat: int
    inputs: Ports
    outputs: Ports
    #: Of one repeat.
    parameters: int
    #: The rows inside a block.
    children: list["Row"]

    @property
    def name(self) -> str:
        return runs_label(self.first, self.last)


def rows(graph: Graph, expand: bool = False, likeness: Likeness | None = None) -> list[Row]:
    return _Rows(None if expand else likeness or folding(same_in_inference)).of(graph.root.body)


def flattened(rows: list[Row], depth: int = 0) -> Iterator[tuple[int, Row]]:
    for row in rows:
        yield depth, row
        yield from flattened(row.children, depth + 1)


class _Rows:
    def __init__(self, likeness: Likeness | None) -> None:
        #: With none, every repeat and every call of a shared block is spelt out.
        self.likeness = likeness
        self.counts: dict[Operation, int] = {}

    def of(self, body: Body) -> list[Row]:
        found: list[Row] = []
        for node in body:
            if not isinstance(node, Loop):
                found.append(self._row(node))
                continue
            for run in like_runs(node, self.likeness):
                found += self._folded(run) if len(run) > 1 else self.of(run[0])
        return found

    def _folded(self, run: list[Body]) -> list[Row]:
        pairs = zip(self.of(run[0]), self.of(run[-1]), strict=True)
        return [first._replace(last=last.last, repeat=first.repeat * len(run)) for first, last in pairs]

    def _row(self, call: Call) -> Row:
        children: list[Row] = []
        if isinstance(call, OpCall):
            ports, results = call.operation.ports, call.operation.results
        else:
            # An outer tensor that the block reads may have the name of a parameter.
            names = Namespace()
            names.taken.clear()
            ports = tuple([names.claim(value.name or "x") for value in call.block.parameters])
            outputs = len(call.outputs)
            results = ("out",) if outputs == 1 else tuple([f"out[{at}]" for at in range(outputs)])
            if not self.likeness or not call.is_reuse:
                children = self.of(call.block.body)
        parameters = 0 if call.is_reuse else call_parameters(call, self.counts)
        inputs = _ports(ports, call.inputs)
        return Row(call, call, 1, inputs, _ports(results, call.outputs), parameters, children)


def _ports(names: Sequence[str], tensors: Sequence[Value]) -> Ports:
    return tuple([(name, tensor.type.shape) for name, tensor in zip(names, tensors, strict=True)])


def cells(graph: Graph, expand: bool = False, likeness: Likeness | None = None) -> list[tuple[str, ...]]:
    """The table's rows as text, one item for each of `HEADINGS`."""
    return _cells(flattened(rows(graph, expand, likeness)))


def _cells(found: Iterable[tuple[int, Row]]) -> list[tuple[str, ...]]:
    shape_text = cache(show_shape)

    def ports_text(ports: Ports) -> str:
        return ", ".join([f"{name}={shape_text(shape)}" for name, shape in ports])

    return [
        (
            str(index),
            "  " * depth + row.name,
            row.first.kind
            + (f" x{row.repeat}" if row.repeat > 1 else "")
            + (" (shared)" if row.first.shared else ""),
            ports_text(row.inputs),
            ports_text(row.outputs),
        )
        for index, (depth, row) in enumerate(found)
    ]


def signature(graph: Graph) -> str:
    """`[B, 16] -> [B, 10]  dtype=float32`"""
    inputs = _tensors_text(graph, graph.inputs, len(graph.inputs) > 1, graph.optional)
    return (
        f"{inputs} -> {_tensors_text(graph, graph.outputs, len(all_outputs(graph)) > 1)}  dtype={graph.dtype}"
    )


def _tensors_text(
    graph: Graph, tensors: Mapping[str, Value], named: bool, optional: Sequence[str] = ()
) -> str:
    return ", ".join(
        (f"{name}=" if named else "")
        + (t.type.dtype if t.type.dtype != graph.dtype else "")
        + show_shape(t.shape)
        + (" or None" if name in optional else "")
        for name, t in tensors.items()
    )


class Section(NamedTuple):
    """A variant after the first: what it gives, and its rows that no variant before it has."""

    title: str
    outputs: str
    rows: list[tuple[tuple[str, ...], Row]]


def sections(graph: Graph, expand: bool = False, likeness: Likeness | None = None) -> Iterator[Section]:
    seen: set[object] = set()
    for number, (given, variant) in enumerate(graph.variants):
        found = list(flattened(rows(variant, expand, likeness)))
        new: dict[int, tuple[tuple[str, ...], Row]] = {}
        #: The places of the rows that the row at hand stands under, and its own.
        chain: list[int] = []
        texts = _cells(found)
        for at, (depth, row) in enumerate(found):
            chain[depth:] = [at]
            if (key := (row.first.path, *texts[at][1:])) not in seen:
                seen.add(key)
                new |= {place: (texts[place], found[place][1]) for place in chain}
        if number:
            outputs = _tensors_text(graph, variant.outputs, len(all_outputs(graph)) > 1)
            yield Section(f"If {condition_text(given)}", outputs, list(new.values()))


def requirement_texts(graph: Graph) -> list[str]:
    return list(map(str, all_requirements(graph)))


def table(graph: Graph, expand: bool = False) -> Styled:
    likeness = folding(same_in_inference)
    lines = [HEADINGS, *cells(graph, expand, likeness)]
    titles: dict[int, Styled] = {}
    for section in sections(graph, expand, likeness):
        titles.setdefault(len(lines), []).extend(
            [(f"\n{section.title}: ", "bold"), (f"-> {section.outputs}\n", "")]
        )
        lines += [texts for texts, _ in section.rows]
    widths = [
        max([len(text) for text in column if len(text) <= _WIDEST_COLUMN])
        for column in zip(*lines, strict=True)
    ]
    pieces: Styled = [("Network: ", "bold"), (f"{signature(graph)}\n", "")]
    for at, line in enumerate(lines):
        pieces += titles.get(at, ())
        *padded, last = line[: 5 if line[4] else 4 if line[3] else 3]
        texts = [text.ljust(width) + "  " for text, width in zip(padded, widths, strict=False)]
        texts.append(f"{last}\n")
        pieces += zip(texts, ("bold",) * 5 if line is HEADINGS else _STYLES, strict=False)
    pieces += titles.get(len(lines), ())
    pieces += [("\nParameters: ", "bold"), (graph.parameter_text, "")]
    if requirements := requirement_texts(graph):
        pieces += [("\nRequires: ", "bold"), (", ".join(requirements), "yellow")]
    return pieces


def shape_json(shape: Shape) -> list[int | str]:
    return [dim if isinstance(dim, int) else str(dim) for dim in shape]


def table_json(graph: Graph, expand: bool = False) -> dict[str, Any]:
    def side(tensors: Mapping[str, Value]) -> dict[str, Any]:
        return {name: {"shape": shape_json(t.shape), "dtype": t.type.dtype} for name, t in tensors.items()}

    layers = [
        {
            "index": index,
            "name": row.name,
            "path": row.first.path,
            "depth": depth,
            "operation": row.first.kind,
            "identity": row.first.operation.operator.identity if isinstance(row.first, OpCall) else None,
            "repeat": row.repeat,
            "shared": row.first.shared is not None,
            "inputs": {name: shape_json(shape) for name, shape in row.inputs},
            "outputs": {name: shape_json(shape) for name, shape in row.outputs},
            "parameters": None if row.first.path in graph.externs else row.parameters,
            "line": row.first.span.line,
        }
        for index, (depth, row) in enumerate(flattened(rows(graph, expand)))
    ]
    inputs = side(graph.inputs)
    for name in graph.optional:
        inputs[name]["optional"] = True
    found = {
        "parameters": graph.parameter_count,
        **({"externs": list(graph.externs)} if graph.externs else {}),
        "dtype": graph.dtype,
        "requires": requirement_texts(graph),
        "layers": layers,
        "inputs": inputs,
        "outputs": side(all_outputs(graph)),
    }
    if graph.variants:
        own = [(given, table_json(variant, expand)) for given, variant in graph.variants]
        found["variants"] = [
            {"given": dict(given), **{key: each[key] for key in ("requires", "layers", "outputs")}}
            for given, each in own
        ]
    return found
