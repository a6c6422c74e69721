"""The rule by which a graph gets its engine. Nothing is timed, so the choice is the same on every run."""

import math
from typing import Any

from netdsl.runtime.engines.graphs import ELEMENTWISE, is_in_experts, reading_values
from netdsl.runtime.engines.loading import Unsupported

#: A program for fixed sizes holds the weights again, so a model with more gets none.
MOST_FIXED_WEIGHTS = 2**28
#: Below this, a call is so short that OpenVINO's greater cost of starting one shows.
MANY_WEIGHTS = 2**20
#: In a call with this many multiply-adds, OpenVINO's quicker products make up for that cost.
MUCH_WORK = 2**26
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


def unusual_operators(graph: Any) -> set[str]:
    nodes = [node for node in reading_values(graph) if not (node.op_type in _ROUTING and is_in_experts(node))]
    return {node.op_type for node in nodes} - _OPENVINOS_BEST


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
