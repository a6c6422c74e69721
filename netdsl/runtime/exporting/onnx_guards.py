"""Makes an ONNX graph refuse the sizes that the model refuses.

ONNX has no assertion, but an index out of range is an error. So each condition indexes a list of one zero,
in a node that is named after it, and the outputs depend on those zeros.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from onnxscript import ir

from netdsl.codegen.guards import size_requirements
from netdsl.ir.graph import Graph
from netdsl.shapes.dims import Poly, evaluate, symbol
from netdsl.shapes.recovery import recover_sizes
from netdsl.shapes.requirements import Requirement

_COMPARISONS = {"==": "Equal", "!=": "Equal", ">=": "GreaterOrEqual", "<=": "LessOrEqual", "<": "Less"}


class _Value:
    """A value in the graph, with the arithmetic that `evaluate` does on sizes."""

    def __init__(self, graph: ir.Graph, value: ir.Value) -> None:
        self.graph, self.value = graph, value

    def apply(
        self, operator: str, *others: "_Value | int", name: str | None = None, **settings: Any
    ) -> "_Value":
        inputs = [self.value, *(_lifted(self.graph, other).value for other in others)]
        self.graph.append(node := ir.node(operator, inputs, settings, name=name))
        return _Value(self.graph, node.outputs[0])

    def __add__(self, other: "_Value | int") -> "_Value":
        return self if other == 0 else self.apply("Add", other)

    def __mul__(self, other: "_Value | int") -> "_Value":
        return self if other == 1 else self.apply("Mul", other)

    def __floordiv__(self, other: int) -> "_Value":
        # `Div` rounds towards zero, and `Mod` has the sign of the divisor.
        return self if other == 1 else self.apply("Sub", self.apply("Mod", other)).apply("Div", other)

    __radd__ = __add__
    __rmul__ = __mul__


def _lifted(graph: ir.Graph, value: _Value | int) -> _Value:
    if isinstance(value, _Value):
        return value
    graph.append(node := ir.node("Constant", [], {"value_ints": [value]}))
    return _Value(graph, node.outputs[0])


def add_guards(onnx: ir.Graph, network: Graph) -> None:
    """The guards come after the layers, which runtimes can then optimise as they would without them."""
    zeros = [
        _lifted(onnx, 0).apply("Gather", holds.apply("Not").apply("Cast", to=ir.DataType.INT64), name=name)
        for name, holds in _conditions(onnx, network)
    ]
    if not zeros:
        return
    zero = reduce(_Value.__add__, zeros)
    for at, output in enumerate(onnx.outputs):
        result = _Value(onnx, output)
        guarded = result.apply("Reshape", result.apply("Shape") + zero, allowzero=1).value
        name, output.name = output.name, f"{output.name}.unguarded"
        guarded.name, guarded.type, guarded.shape = name, output.type, output.shape
        onnx.outputs[at] = guarded


def _conditions(onnx: ir.Graph, network: Graph) -> Iterator[tuple[str, _Value]]:
    """Runtimes check ranks and fixed sizes themselves, but not that axes of one name agree."""
    inputs = dict(zip(network.inputs, onnx.inputs, strict=True))
    shapes = {name: tensor.shape for name, tensor in network.inputs.items()}
    readings = recover_sizes(shapes)

    def axis_of(name: str, axis: int) -> _Value:
        return _Value(onnx, inputs[name]).apply("Shape", start=axis, end=axis + 1)

    sizes: dict[str, Any] = {}
    for free, (name, axis, factor, offset) in readings.items():
        sizes[free] = (axis_of(name, axis) + evaluate(-offset, sizes)) // factor
    sources = {(reading.input, reading.axis, symbol(free)) for free, reading in readings.items()}
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            if isinstance(size, Poly) and (name, axis, size) not in sources:
                agrees = axis_of(name, axis).apply("Equal", evaluate(size, sizes))
                yield f"the model requires {name}.shape[{axis}] == {size}", agrees
    for requirement in size_requirements(network):
        yield f"the model requires {requirement}", _holds(onnx, requirement, sizes)


def _holds(onnx: ir.Graph, requirement: Requirement, sizes: dict[str, Any]) -> _Value:
    left = _lifted(onnx, evaluate(requirement.left, sizes))
    if requirement.modulus:
        left = left.apply("Mod", requirement.modulus)
    if isinstance(requirement.right, tuple):
        return reduce(lambda a, b: a.apply("Or", b), [left.apply("Equal", n) for n in requirement.right])
    compared = left.apply(_COMPARISONS[requirement.relation], evaluate(requirement.right, sizes))
    return compared.apply("Not") if requirement.relation == "!=" else compared
