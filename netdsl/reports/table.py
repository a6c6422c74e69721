"""The layer table."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from netdsl.diagnostics.render import Styled
from netdsl.graph.costs import step_parameters
from netdsl.graph.graph import Graph
from netdsl.graph.nodes import Node, Operation, Step, Tensor
from netdsl.shapes.dims import Shape, show_shape

HEADINGS = ("index", "name", "operation", "input shapes", "output shapes")
_STYLES = ("dim", "bold", "cyan", "", "green")
Ports = tuple[tuple[str, Shape], ...]


class Row(NamedTuple):
    """A layer, or a run of like layers in a loop."""

    #: The first and last of the steps that it stands for.
    first: Step
    last: Step
    repeat: int
    operation: str
    inputs: Ports
    outputs: Ports
    #: Of one repeat.
    parameters: int
    #: The rows inside a block.
    children: list["Row"]

    @property
    def name(self) -> str:
        return self.first.label + (f"-{self.last.run}" if self.last.run != self.first.run else "")


def rows(graph: Graph, expand: bool = False) -> list[Row]:
    return _Rows(expand).of(graph.root.body)


def flattened(rows: list[Row], depth: int = 0) -> Iterator[tuple[int, Row]]:
    for row in rows:
        yield depth, row
        yield from flattened(row.children, depth + 1)


class _Rows:
    def __init__(self, expand: bool) -> None:
        self.expand = expand
        self.counts: dict[Operation, int] = {}

    def of(self, body: list[Node]) -> list[Row]:
        found: list[Row] = []
        for node in body:
            if isinstance(node, Step):
                found.append(self._row(node))
                continue
            previous: list[Row] = []
            for iteration in map(self.of, node.iterations):
                if not self.expand and _alike(previous, iteration):
                    merged = zip(found[-len(iteration) :], iteration, strict=True)
                    found[-len(iteration) :] = [
                        Row(a.first, b.last, a.repeat + b.repeat, *a[3:]) for a, b in merged
                    ]
                else:
                    found += iteration
                previous = iteration
        return found

    def _row(self, step: Step) -> Row:
        if step.operation:
            name, ports, results = step.operation.operator.name, step.operation.ports, step.operation.results
        else:
            assert step.callee is not None
            name, ports = step.callee.name, [tensor.name or "x" for tensor in step.callee.parameters]
            results = ["out"] if len(step.outputs) == 1 else [f"out[{at}]" for at in range(len(step.outputs))]
        is_opened = step.callee and (self.expand or not step.is_repeat)
        children = self.of(step.callee.body) if step.callee and is_opened else []
        parameters = 0 if step.is_repeat else step_parameters(step, self.counts)
        return Row(
            step,
            step,
            1,
            name,
            _ports(ports, step.inputs),
            _ports(results, step.outputs),
            parameters,
            children,
        )


def _ports(names: list[str], tensors: list[Tensor]) -> Ports:
    return tuple([(name, tensor.type.shape) for name, tensor in zip(names, tensors, strict=True)])


def _alike(these: list[Row], those: list[Row]) -> bool:
    return len(these) == len(those) and all(
        a.first.name == b.first.name and a[2:7] == b[2:7] and _alike(a.children, b.children)
        for a, b in zip(these, those, strict=True)
    )


def cells(graph: Graph, expand: bool = False) -> list[tuple[str, ...]]:
    """The table's rows as text, one item for each of `HEADINGS`."""
    return [
        (
            str(index),
            "  " * depth + row.name,
            row.operation
            + (f" x{row.repeat}" if row.repeat > 1 else "")
            + " (shared)" * bool(row.first.shared),
            _ports_text(row.inputs),
            _ports_text(row.outputs),
        )
        for index, (depth, row) in enumerate(flattened(rows(graph, expand)))
    ]


def _ports_text(ports: Ports) -> str:
    return ", ".join([f"{name}={show_shape(shape)}" for name, shape in ports])


def signature(graph: Graph) -> str:
    """`[B, 16] -> [B, 10]  dtype=float32`"""

    def side(tensors: dict[str, Tensor]) -> str:
        return ", ".join(
            f"{name}=" * (len(tensors) > 1)
            + t.type.dtype * (t.type.dtype != graph.dtype)
            + show_shape(t.shape)
            for name, t in tensors.items()
        )

    return f"{side(graph.inputs)} -> {side(graph.outputs)}  dtype={graph.dtype}"


def table(graph: Graph, expand: bool = False) -> Styled:
    lines = [HEADINGS, *cells(graph, expand)]
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    pieces: Styled = [("Network: ", "bold"), (f"{signature(graph)}\n", "")]
    for line in lines:
        shown = line[: 5 if line[4] else 4 if line[3] else 3]
        texts = [text.ljust(width) for text, width in zip(shown[:-1], widths, strict=False)] + [
            f"{shown[-1]}\n"
        ]
        pieces += zip(texts, ("bold",) * 5 if line is HEADINGS else _STYLES, strict=False)
    pieces += [("\nParameters: ", "bold"), (f"{graph.parameter_count:,}", "")]
    if graph.requirements:
        pieces += [("\nRequires: ", "bold"), (", ".join(map(str, graph.requirements)), "yellow")]
    return pieces


def shape_json(shape: Shape) -> list[int | str]:
    return [dim if isinstance(dim, int) else str(dim) for dim in shape]


def table_json(graph: Graph, expand: bool = False) -> dict[str, Any]:
    def side(tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {name: {"shape": shape_json(t.shape), "dtype": t.type.dtype} for name, t in tensors.items()}

    layers = [
        {
            "index": index,
            "name": row.name,
            "path": row.first.path,
            "depth": depth,
            "operation": row.operation,
            "identity": row.first.operation and row.first.operation.operator.identity,
            "repeat": row.repeat,
            "shared": row.first.shared is not None,
            "inputs": {name: shape_json(shape) for name, shape in row.inputs},
            "outputs": {name: shape_json(shape) for name, shape in row.outputs},
            "parameters": row.parameters,
            "line": row.first.span.line,
        }
        for index, (depth, row) in enumerate(flattened(rows(graph, expand)))
    ]
    return {
        "parameters": graph.parameter_count,
        "dtype": graph.dtype,
        "requires": [str(requirement) for requirement in graph.requirements],
        "layers": layers,
        "inputs": side(graph.inputs),
        "outputs": side(graph.outputs),
    }
