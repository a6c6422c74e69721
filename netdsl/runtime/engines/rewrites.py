"""Puts an OpenVINO model's operators in the forms for which the engine has its right or its best kernel."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from netdsl.runtime.engines.exactness import LONGEST_STABLE_SORT
from netdsl.runtime.engines.loading import load

_FEW_CHANNELS, _FEW_PIXELS = 8, 32


def rewrite(model: Any) -> None:
    openvino = load("openvino")
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Divide" and node.get_output_partial_shape(0) == openvino.PartialShape([]):
            # It would multiply by the reciprocal, and a quotient of sizes is often rounded.
            node.get_rt_info()["nonconvertable_divide_0"] = ""
        rule = _RULES.get(node.get_type_name())
        if rule and (better := rule(openvino.opset13, node)):
            for old, new in zip(node.outputs(), better.outputs(), strict=True):
                old.replace(new)


def _stable_sort(op: Any, node: Any) -> Any:
    """ONNX keeps equal values in order, and OpenVINO reads its files as if it did not."""
    given = node.get_attributes()
    length = node.get_input_partial_shape(0)[given["axis"]]
    if length.is_dynamic or length.get_length() > LONGEST_STABLE_SORT:
        return None
    return op.topk(*node.input_values(), given["axis"], given["mode"], "value", "i64", stable=True)


def _subpixel(op: Any, node: Any) -> Any:
    """A transposed convolution to a few channels, or of a few pixels, leaves most of its kernel idle.

    So an ordinary one computes all the pixels of each enlarged square as channels.
    """
    given, weight = node.get_attributes(), node.input_value(1)
    if len(node.inputs()) > 2 or not is_float_constant(weight) or len(weight.shape) != 4:
        return None
    inputs, outputs, side, width = weight.shape
    stride, starts, ends = given["strides"][0], given["pads_begin"], given["pads_end"]
    is_square = (side, given["strides"], given["dilations"]) == (width, [stride] * 2, [1, 1])
    if not is_square or stride == 1 or side % stride or any(given["output_padding"]):
        return None
    sizes = node.get_input_partial_shape(0)
    has_few_pixels = sizes.is_static and prod(sizes.to_shape()) <= _FEW_PIXELS * inputs
    if outputs > _FEW_CHANNELS and not has_few_pixels:
        return None
    taps = side // stride
    phases = weight.get_node().data.reshape(inputs, outputs, taps, stride, taps, stride)[:, :, ::-1, :, ::-1]
    filters = phases.transpose(3, 5, 1, 0, 2, 4).reshape(-1, inputs, taps, taps).copy()
    squares = op.convolution(node.input_value(0), filters, [1, 1], [taps - 1] * 2, [taps - 1] * 2, [1, 1])
    image = op.depth_to_space(squares, "blocks_first", stride)
    return op.slice(image, starts, [-end or 2**31 - 1 for end in ends], [1, 1], [2, 3])


def is_float_constant(value: Any) -> bool:
    return bool(value.get_node().get_type_name() == "Constant" and value.element_type.to_string() == "f32")


_RULES = {"TopK": _stable_sort, "ConvolutionBackpropData": _subpixel}


def merge_products(model: Any) -> None:
    """Linear layers that read one tensor become one, as threads take long to start on a few rows."""
    op, readers = load("openvino").opset13, defaultdict(list)
    for node in model.get_ordered_ops():
        if node.get_type_name() == "MatMul" and not (node.get_transpose_a() or node.get_transpose_b()):
            turned = node.input_value(1).get_node()
            if turned.get_type_name() == "Transpose" and len(turned.output(0).partial_shape) == 2:
                readers[node.input_value(0)].append((node, turned.input_value(0)))
    for x, layers in readers.items():
        nodes, weights = zip(*layers, strict=True)
        if len(nodes) > 1 and (joined := _joined(op, weights)):
            parts = op.variadic_split(
                op.matmul(x, joined, False, True), -1, [each.shape[0] for each in weights]
            )
            for node, part in zip(nodes, parts.outputs(), strict=True):
                node.output(0).replace(part)


def _joined(op: Any, values: Sequence[Any]) -> Any:
    """Matrices one below the other. If they are scaled integers they stay so. None if they are not alike."""
    nodes = [value.get_node() for value in values]
    kinds = {(node.get_type_name(), node.get_element_type().to_string()) for node in nodes}
    if kinds in ({("Constant", "f32")}, {("Constant", "i8")}) and all(len(x.shape) == 2 for x in values):
        return op.constant(np.concatenate([node.data for node in nodes]))
    if kinds not in ({("Convert", "f32")}, {("Multiply", "f32")}):
        return None
    parts = [_joined(op, each) for each in zip(*(node.input_values() for node in nodes), strict=True)]
    rows = sum(value.shape[0] for value in values) if all(parts) else None
    if not all(part and part.shape[0] == rows for part in parts):
        return None
    return op.convert(*parts, np.float32) if len(parts) == 1 else op.multiply(*parts)
