"""Questions about an ONNX graph, its nodes and its values."""

from collections.abc import Iterator
from typing import Any

ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Neg", "Abs", "Sqrt", "Reciprocal", "Clip", "Cast"),
    *("Relu", "LeakyRelu", "Gelu", "Erf", "Sigmoid", "Tanh", "QuantizeLinear", "DequantizeLinear"),
}
MOVING = {"Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Concat", "Slice", "Identity"}
#: How many of an operator's first inputs are data. The others are sizes.
_DATA_INPUTS = dict.fromkeys(("Reshape", "Expand", "Slice", "Split", "Tile", "Resize", "TopK"), 1)
_DATA_INPUTS |= dict.fromkeys(("Shape", "Size", "Range", "ConstantOfShape"), 0)


def reading_values(graph: Any) -> Iterator[Any]:
    """The nodes whose results depend on the values of the inputs, rather than on their sizes alone."""
    values = set(graph.inputs)
    for node in graph:
        has_body = any(attribute.type.name == "GRAPH" for attribute in node.attributes.values())
        if has_body or (node.op_type not in ("Shape", "Size") and not values.isdisjoint(node.inputs)):
            values.update(node.outputs)
            yield node


def computing_on_sizes(graph: Any) -> list[Any]:
    """The nodes that make data of sizes alone, as `arange(T) * 2` does, and not just shapes."""
    reading, varying, sized = set(reading_values(graph)), set(graph.inputs), []
    for node in graph:
        if node in reading or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            sized.append(node)
    data, found = set(graph.outputs), []
    for node in reversed(sized):
        if node in reading or not data.isdisjoint(node.outputs):
            data.update(node.inputs[: _DATA_INPUTS.get(node.op_type)])
            found.append(node)
    return [node for node in reversed(found) if node not in reading]


def constant_of(value: Any) -> Any:
    """Its array, or None."""
    from onnxscript import ir

    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_integer(value: Any) -> bool:
    return value.dtype is not None and bool(value.dtype.is_integer())


def is_switch(factor: Any) -> bool:
    """Whether it is at most 1, as a mask is."""
    node, constant = factor.producer(), constant_of(factor)
    if constant is not None:
        return bool((abs(constant) <= 1).all())
    return str(factor.dtype) == "BOOL" or bool(node and node.op_type == "Cast" and is_switch(node.inputs[0]))


def is_in_experts(node: Any) -> bool:
    return "Experts" in node.metadata_props.get("pkg.torch.onnx.class_hierarchy", "")
