"""The rule by which a graph gets its engine. Nothing is timed, so the choice is the same on every run."""

import math
from collections.abc import Iterator
from typing import Any

from netdsl.runtime.engines.loading import Unsupported

#: A program for fixed sizes holds the weights again, so a model with more gets none.
MOST_FIXED_WEIGHTS = 2**28
#: Below this, a call is so short that OpenVINO's greater cost of starting one shows.
MANY_WEIGHTS = 2**20
#: In a call with this many multiply-adds, OpenVINO's quicker products make up for that cost.
MUCH_WORK = 2**26
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Neg", "Abs", "Sqrt", "Reciprocal", "Clip", "Cast"),
    *("Relu", "LeakyRelu", "Gelu", "Erf", "Sigmoid", "Tanh", "QuantizeLinear", "DequantizeLinear"),
}
#: What convolutional networks and transformers are made of. OpenVINO is the faster on these.
_OPENVINOS_BEST = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Gather", "Resize", "Pad"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization", "ReduceL2"),
    *("PRelu", "Elu", "HardSigmoid", "HardSwish", "Softmax", "LogSoftmax", "Exp", "Sin", "Cos"),
    *("CumSum", "ArgMax", "GatherND", "Where", "OneHot"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "IsNaN"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Identity"),
    *("Concat", "Split", "Slice", "DepthToSpace", "SpaceToDepth"),
    *ELEMENTWISE,
}
#: Beside the products of a mixture of experts, these take little time.
_ROUTING = {"TopK", "GatherElements", "ScatterElements", "ScatterND"}
#: The least error in a float can change the results of these by a whole step.
_STEPS = {"Floor", "Ceil", "Round", "Sign", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
MOVING = {"Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Concat", "Slice", "Identity"}
_EXACT_ON_WHOLE_NUMBERS = {"Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Clip", "Relu", "Where", "Cast"}
_EXACT_ON_WHOLE_NUMBERS |= {"Gather", "Split", *MOVING}
#: How many of an operator's first inputs are data. The others are sizes.
_DATA_INPUTS = dict.fromkeys(("Reshape", "Expand", "Slice", "Split", "Tile", "Resize", "TopK"), 1)
_DATA_INPUTS |= dict.fromkeys(("Shape", "Size", "Range", "ConstantOfShape"), 0)
#: A float holds these integers exactly, and sums of a few of them.
EXACT = 2**22
#: OpenVINO's stable sort takes time by the square of the length.
LONGEST_STABLE_SORT = 512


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


def unusual_operators(graph: Any) -> set[str]:
    nodes = [
        node for node in reading_values(graph) if not (node.op_type in _ROUTING and _is_in_experts(node))
    ]
    return {node.op_type for node in nodes} - _OPENVINOS_BEST


def _is_in_experts(node: Any) -> bool:
    return "Experts" in node.metadata_props.get("pkg.torch.onnx.class_hierarchy", "")


def engines_for(graph: Any, is_quantized: bool) -> list[str]:
    """The best first."""
    if any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in graph.all_nodes()):
        raise Unsupported("it draws random numbers, which are to follow torch's seed")
    weights = sum(math.prod(value.shape) for value in graph.initializers.values())
    if not unusual_operators(graph) and (is_quantized or weights >= MANY_WEIGHTS):
        return ["openvino", "onnxruntime"]
    return ["onnxruntime", "openvino"]


def work_for_openvino(graph: Any) -> int:
    """The multiply-adds for each position, in a network of linear layers. Small convolutions gain nothing."""
    nodes = list(reading_values(graph))
    if unusual_operators(graph) or any(node.op_type.startswith("Conv") for node in nodes):
        return 0
    shapes = [node.inputs[1].shape for node in nodes if node.op_type in ("MatMul", "Gemm")]
    return sum(math.prod(shape) for shape in shapes if shape is not None and shape.is_static())


def require_exact_kernels(graph: Any) -> None:
    """OpenVINO holds integers in 32 bits and computes with them as floats. Small sums are still exact."""
    for node in (*computing_on_sizes(graph), *reading_values(graph)):
        kind, inputs = node.op_type, list(filter(None, node.inputs))
        if kind == "TopK" and _is_long_stable_sort(node):
            raise Unsupported("OpenVINO does not keep equal values in order")
        if (kind in _STEPS or _is_truncation(node)) and _come_from_a_quotient(inputs):
            raise Unsupported("OpenVINO has no exact quotient to round or compare")
        is_scatter = node.attributes.get_string("reduction", "none") != "none" and not _is_in_experts(node)
        is_large = kind != "Slice" and any(map(_is_large_constant, inputs))
        if is_integer(node.outputs[-1]) and (is_scatter or is_large or kind == "Scan"):
            raise Unsupported(f"OpenVINO has no exact {kind} for integers")
    # Where these compute on sizes, an alarm tells when the integers get large.
    for node in reading_values(graph):
        kind = node.op_type
        if kind == "Mod":
            raise Unsupported("OpenVINO has no exact remainder")
        if not is_integer(node.outputs[0]):
            continue
        is_product = kind == "Mul" and not any(map(is_switch, node.inputs))
        is_long_sum = kind in ("CumSum", "ReduceSum") and not is_switch(node.inputs[0])
        is_other = kind in ("Div", "Pow", "MatMul", "ReduceProd")
        if _is_truncation(node) or is_product or is_long_sum or is_other:
            raise Unsupported(f"OpenVINO has no exact {kind} for integers")


def is_integer(value: Any) -> bool:
    return value.dtype is not None and bool(value.dtype.is_integer())


def _is_float(value: Any) -> bool:
    return value.dtype is not None and bool(value.dtype.is_floating_point())


def _is_truncation(node: Any) -> bool:
    return node.op_type == "Cast" and _is_float(node.inputs[0]) and is_integer(node.outputs[0])


def _come_from_a_quotient(values: list[Any]) -> bool:
    """OpenVINO multiplies by the reciprocal, by which 41 / 41 is less than 1."""
    waiting, seen = list(values), set()
    while waiting:
        value = waiting.pop()
        if value in seen or not _is_float(value) or not (node := value.producer()):
            continue
        seen.add(value)
        if node.op_type == "Div":
            # Roots and logarithms are not exact on any engine.
            sources = [x.producer().op_type for x in node.inputs if x.producer()]
            if not {"Sqrt", "Log"} & set(sources):
                return True
        elif node.op_type in _EXACT_ON_WHOLE_NUMBERS:
            waiting += filter(None, node.inputs)
    return False


def _is_long_stable_sort(node: Any) -> bool:
    length = node.inputs[0].shape[node.attributes.get_int("axis", -1)]
    is_short = isinstance(length, int) and length <= LONGEST_STABLE_SORT
    return not is_short and "stable" in node.metadata_props.get("pkg.torch.onnx.fx_node", "stable")


def _is_large_constant(value: Any) -> bool:
    constant = constant_of(value) if str(value.dtype) == "INT64" else None
    return constant is not None and bool(((constant <= -(2**24)) | (constant >= 2**24)).any())


def is_switch(factor: Any) -> bool:
    """Whether it is at most 1, as a mask is."""
    node, constant = factor.producer(), constant_of(factor)
    if constant is not None:
        return bool((abs(constant) <= 1).all())
    return str(factor.dtype) == "BOOL" or bool(node and node.op_type == "Cast" and is_switch(node.inputs[0]))
