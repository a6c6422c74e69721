"""Puts an OpenVINO model's operators in the forms for which the engine has its right or its best kernel."""

from typing import Any

from netdsl.runtime.engines.choosing import LONGEST_STABLE_SORT
from netdsl.runtime.engines.loading import load


def rewrite(model: Any) -> None:
    openvino = load("openvino")
    for node in model.get_ordered_ops():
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


_RULES = {"TopK": _stable_sort}
