"""The graphs on which OpenVINO would give other results than torch, if only for a few inputs."""

from typing import Any

from netdsl.runtime.engines.graphs import (
    MOVING,
    computing_on_sizes,
    constant_of,
    is_in_experts,
    is_integer,
    is_switch,
    reading_values,
)
from netdsl.runtime.engines.loading import Unsupported

#: The least error in a float can change the results of these by a whole step.
_STEPS = {"Floor", "Ceil", "Round", "Sign", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_EXACT_ON_WHOLE_NUMBERS = {"Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Clip", "Relu", "Where", "Cast"}
_EXACT_ON_WHOLE_NUMBERS |= {"Gather", "Split", *MOVING}
#: A float holds these integers exactly, and sums of a few of them.
EXACT = 2**22
#: OpenVINO's stable sort takes time by the square of the length.
LONGEST_STABLE_SORT = 512


def require_exact_kernels(graph: Any) -> None:
    """OpenVINO holds integers in 32 bits and computes with them as floats. Small sums are still exact."""
    for node in (*computing_on_sizes(graph), *reading_values(graph)):
        kind, inputs = node.op_type, list(filter(None, node.inputs))
        if kind == "TopK" and _is_long_stable_sort(node):
            raise Unsupported("OpenVINO does not keep equal values in order")
        if (kind in _STEPS or _is_truncation(node)) and _come_from_a_quotient(inputs):
            raise Unsupported("OpenVINO has no exact quotient to round or compare")
        is_scatter = node.attributes.get_string("reduction", "none") != "none" and not is_in_experts(node)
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
        if node.op_type == "Div" and not _is_scalar(value):
            # Roots and logarithms are not exact on any engine.
            sources = [x.producer().op_type for x in node.inputs if x.producer()]
            if not {"Sqrt", "Log"} & set(sources):
                return True
        elif node.op_type in _EXACT_ON_WHOLE_NUMBERS:
            waiting += filter(None, node.inputs)
    return False


def _is_scalar(value: Any) -> bool:
    return value.shape is not None and len(value.shape) == 0


def _is_long_stable_sort(node: Any) -> bool:
    length = node.inputs[0].shape[node.attributes.get_int("axis", -1)]
    is_short = isinstance(length, int) and length <= LONGEST_STABLE_SORT
    return not is_short and "stable" in node.metadata_props.get("pkg.torch.onnx.fx_node", "stable")


def _is_large_constant(value: Any) -> bool:
    constant = constant_of(value) if str(value.dtype) == "INT64" else None
    return constant is not None and bool(((constant <= -(2**24)) | (constant >= 2**24)).any())
