"""Runs the norms and linear layers of an image with its channels last on a matrix of its pixels.

On four axes, OpenVINO takes a norm apart to move it past the transpose, and packs weights at every call.
"""

from typing import Any

from onnxscript import ir, optimizer

from netdsl.runtime.engines.graphs import ELEMENTWISE


def flatten_pixels(onnx: Any) -> None:
    graph = onnx.graph
    #: Each value that has been computed as a matrix: that, and the sizes of the axes before the last.
    flat: dict[Any, tuple[Any, Any]] = {}
    for node in list(graph):
        if not (_is_dense(node) or (_is_by_channel(node) and node.inputs[0] in flat)):
            continue
        x, result, tape = node.inputs[0], node.outputs[0], ir.tape.Tape()
        rows, leading = flat.get(x) or (
            tape.op("Reshape", [x, tape.op("Constant", [], {"value_ints": [-1, x.shape[-1]]})]),
            tape.op("Shape", [x], {"end": -1}),
        )
        rows = tape.op(node.op_type, [rows, *node.inputs[1:]], dict(node.attributes))
        width = tape.op("Constant", [], {"value_ints": [result.shape[-1]]})
        whole = tape.op("Reshape", [rows, tape.op("Concat", [leading, width], {"axis": 0})])
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, [result], [whole])
        flat[whole] = rows, leading
    optimizer.remove_unused_nodes(onnx)


def _ranks(node: Any) -> list[int] | None:
    """Of the other inputs, if the first input and the result are images of a known width."""
    if len(node.outputs) > 1 or any(x is None or x.shape is None for x in (*node.inputs, *node.outputs)):
        return None
    shapes = [x.shape for x in (*node.inputs[:1], *node.outputs)]
    is_image = all(len(shape) > 3 and isinstance(shape[-1], int) for shape in shapes)
    return [len(x.shape) for x in node.inputs[1:]] if is_image else None


def _is_dense(node: Any) -> bool:
    if node.op_type == "LayerNormalization":
        return node.attributes.get_int("axis", -1) == -1 and _ranks(node) in ([1], [1, 1])
    return node.op_type == "MatMul" and _ranks(node) == [2]


def _is_by_channel(node: Any) -> bool:
    return node.op_type in ELEMENTWISE and _ranks(node) in ([], [0], [1])
