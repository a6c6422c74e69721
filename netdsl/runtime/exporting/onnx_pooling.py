"""Pooling in a form on which torch and the runtimes agree at every size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import ir


def pad_for_ceil_mode(graph: ir.Graph, node: Any) -> None:
    """Runtimes differ on the last window, and OpenVINO corrupts itself if that is larger than the input."""
    given, kernels = node.attributes, node.attributes["kernel_shape"].as_ints()
    axes = len(kernels)
    starts, dilations = given["pads"].as_ints()[:axes], given.get_ints("dilations", [1] * axes)
    # As far as the last window that torch takes can reach beyond the input.
    ends = [
        min(start + stride - 1, (kernel - 1) * dilation)
        for start, stride, kernel, dilation in zip(
            starts, given["strides"].as_ints(), kernels, dilations, strict=True
        )
    ]
    if given.get_int("count_include_pad", 0) and any(starts):
        # The padding counts, and the overhang does not.
        _pad_before(graph, node, starts, starts, 0)
        starts, ends = [0] * axes, [end - start for start, end in zip(starts, ends, strict=True)]
    elif any(end >= kernel for end, kernel in zip(ends, kernels, strict=True)):
        # ONNX Runtime takes no padding as wide as the kernel, though that be dilated.
        _pad_before(graph, node, starts, ends, -np.inf)
        starts = ends = [0] * axes
    given.pop("count_include_pad", None)
    given.pop("ceil_mode")
    given.add(ir.AttrInt64s("pads", [*starts, *ends]))


def _pad_before(graph: ir.Graph, node: Any, starts: Sequence[int], ends: Sequence[int], value: float) -> None:
    tape, x = ir.tape.Tape(), node.inputs[0]
    pads = tape.op("Constant", [], {"value_ints": [0, 0, *starts, 0, 0, *ends]})
    filler = tape.op("Constant", [], {"value": ir.tensor(value, x.dtype)})
    padded = tape.op("Pad", [x, pads, filler])
    padded.dtype = x.dtype
    graph.insert_before(node, tape.nodes)
    node.replace_input_with(0, padded)
