"""Runs an OpenVINO model's linear layers as 1 x 1 convolutions, whose kernel is the quicker on a few rows.

That holds with AVX-512, and not with AVX2. Sizes must be fixed.
"""

from math import prod
from typing import Any

from netdsl.runtime.engines.loading import load
from netdsl.runtime.engines.rewrites import is_float_constant

#: Outside these, the two kernels are as quick, or the plain one is quicker.
_FEWEST_ROWS, _MOST_ROWS, _FEWEST_WEIGHTS = 8, 256, 2**16
_ACTIVATIONS = {"Relu", "Gelu", "Swish", "Tanh", "Sigmoid"}


def use_convolutions(model: Any) -> None:
    op = load("openvino").opset13
    for node in model.get_ordered_ops():
        if (weight := _weight_of(node)) is None:
            continue
        result, (outputs, inputs) = node.output(0), weight.shape
        shape = list(result.shape)
        # The engine keeps channels last, so neither transpose moves anything.
        x = op.transpose(op.reshape(node.input_value(0), [1, 1, -1, inputs], False), [0, 3, 1, 2])
        filters = op.reshape(weight, [outputs, inputs, 1, 1], False)
        y = op.convolution(x, filters, [1, 1], [0, 0], [0, 0], [1, 1])
        # What stands before the transpose is fused into the kernel.
        reader = _only_reader(result)
        if reader and reader.get_type_name() == "Add" and _is_bias(bias := reader.input_value(1), outputs):
            y, result = op.add(y, op.reshape(bias, [1, outputs, 1, 1], False)), reader.output(0)
            reader = _only_reader(result)
        if reader and reader.get_type_name() in _ACTIVATIONS and len(reader.inputs()) == 1:
            readers = reader.output(0).get_target_inputs()
            reader.set_argument(0, y.output(0))
            reader.validate_and_infer_types()
            y = reader
        else:
            readers = result.get_target_inputs()
        rows = op.reshape(op.transpose(y, [0, 2, 3, 1]), shape, False).output(0)
        for each in readers:
            each.replace_source_output(rows)


def _weight_of(node: Any) -> Any:
    """[outputs, inputs], if it is a linear layer that gains."""
    if node.get_type_name() != "MatMul" or node.get_transpose_a() or node.output(0).partial_shape.is_dynamic:
        return None
    weight, source = node.input_value(1), node.input_value(1).get_node()
    if not node.get_transpose_b():
        order = source.input_value(1).get_node() if source.get_type_name() == "Transpose" else None
        if list(getattr(order, "data", ())) != [1, 0]:
            return None
        weight = source.input_value(0)
    rows = prod(list(node.output(0).shape)[:-1])
    is_large = is_float_constant(weight) and len(weight.shape) == 2 and prod(weight.shape) >= _FEWEST_WEIGHTS
    return weight if is_large and _FEWEST_ROWS <= rows <= _MOST_ROWS else None


def _only_reader(value: Any) -> Any:
    readers = list(value.get_target_inputs())
    return readers[0].get_node() if len(readers) == 1 else None


def _is_bias(value: Any, outputs: int) -> bool:
    return is_float_constant(value) and list(value.shape) == [outputs]
