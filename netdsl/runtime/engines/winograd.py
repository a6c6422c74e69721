"""Rewrites an OpenVINO model's 3 x 3 convolutions by Winograd's method, with a quarter of the products.

Each tile of the input and each filter are evaluated at a few points, multiplied there, and interpolated back
to a square of outputs. All three steps are matrix products on rows of channels. Sizes must be fixed.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from netdsl.runtime.engines.loading import load
from netdsl.runtime.engines.rewrites import is_float_constant

#: The side of a tile's outputs, and of its inputs.
_SIDE, _SPAN = 4, 6
#: With infinity as the sixth. These round less than the usual integers.
_POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)
#: Below these, moving the tiles or reading the larger weights takes more time than is saved.
_FEWEST_CHANNELS, _FEWEST_TILES = 128, 24
#: More would not stay in the processor's cache.
_MOST_TILES = 2048
_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_ELEMENTWISE = {"Add", "Multiply", "Relu", "PRelu", "Clamp", "Gelu", "Sigmoid", "Swish", "HSwish", "Tanh"}


def use_winograd(model: Any) -> None:
    op = load("openvino").opset13
    #: Each value that has been computed with its channels last, in that form.
    last: dict[Any, Any] = {}

    def channels_last(value: Any) -> Any:
        return last.get(value) or op.transpose(value, _CHANNELS_LAST).output(0)

    for node in model.get_ordered_ops():
        inputs = node.input_values()
        if _gains(node):
            result = _convolve(op, channels_last(inputs[0]), node).output(0)
        elif node.get_type_name() in _ELEMENTWISE and inputs[0] in last and _are_images(inputs):
            # The engine would move the channels to the front for these, and back for the next convolution.
            node.set_arguments([channels_last(x) if len(x.shape) == 4 else x for x in inputs])
            node.validate_and_infer_types()
            result = node.output(0)
        else:
            continue
        readers = node.output(0).get_target_inputs()
        first = op.transpose(result, _CHANNELS_FIRST).output(0)
        for reader in readers:
            reader.replace_source_output(first)
        last[first] = result


def _are_images(values: list[Any]) -> bool:
    """Or single numbers, which broadcast alike in any layout."""
    shapes = [value.partial_shape for value in values]
    return all(shape.is_static and (len(shape) == 4 or set(shape.to_shape()) <= {1}) for shape in shapes)


def _gains(node: Any) -> bool:
    if node.get_type_name() != "Convolution" or node.output(0).partial_shape.is_dynamic:
        return False
    weight, settings = node.input_value(1), node.get_attributes()
    if (
        not is_float_constant(weight)
        or list(weight.shape)[2:] != [3, 3]
        or {*settings["strides"], *settings["dilations"]} != {1}
    ):
        return False
    batch, _, height, width = node.shape
    tiles = batch * height * width / _SIDE**2
    return bool(min(list(weight.shape)[:2]) >= _FEWEST_CHANNELS and _FEWEST_TILES <= tiles <= _MOST_TILES)


def _transforms() -> list[Any]:
    """To the points from a filter and from a tile, and from them to the outputs, each over both axes."""

    def evaluation(terms: int) -> Any:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    # A correlation is the transpose of a product of polynomials.
    along_one_axis = evaluation(3), np.linalg.inv(evaluation(_SPAN)).T.round(12), evaluation(_SIDE).T
    return [np.kron(each, each).astype(np.float32) for each in along_one_axis]


def _convolve(op: Any, x: Any, node: Any) -> Any:
    """From `[B, H, W, in]` to `[B, H, W, out]`."""
    from_filter, from_tile, to_outputs = _transforms()
    weight, points = node.input_value(1).get_node().data, _SPAN**2
    outputs, inputs = weight.shape[:2]
    reads, writes = _places(node)
    filters = (from_filter @ weight.reshape(-1, 9).T).reshape(points, outputs, inputs)

    def shaped(value: Any, *sizes: int) -> Any:
        return op.reshape(value, list(sizes), special_zero=False)

    pixels = op.concat([shaped(x, -1, inputs), op.constant(np.zeros((1, inputs), np.float32))], 0)
    tiles = op.matmul(from_tile, shaped(op.gather(pixels, reads, 0), points, -1), False, False)
    products = op.matmul(shaped(tiles, points, -1, inputs), filters, False, True)
    results = op.matmul(to_outputs, shaped(products, points, -1), False, False)
    return op.gather(shaped(results, -1, outputs), writes, 0)


def _places(node: Any) -> tuple[Any, Any]:
    """The pixel at each place in each tile, and the result at each pixel. Padding follows the last pixel."""
    batch, _, *before = node.input_value(0).shape
    _, _, *after = node.shape
    counts = [-(-size // _SIDE) for size in after]
    pixels = np.arange(batch * before[0] * before[1], dtype=np.int32).reshape(batch, *before)
    margins = [
        (start, _SPAN + end) for start, end in zip(node.get_pads_begin(), node.get_pads_end(), strict=True)
    ]
    padded = np.pad(pixels, [(0, 0), *margins], constant_values=pixels.size)
    tiles = sliding_window_view(padded, (_SPAN, _SPAN), (1, 2))[:, ::_SIDE, ::_SIDE][
        :, : counts[0], : counts[1]
    ]
    results = np.arange(_SIDE**2 * batch * counts[0] * counts[1], dtype=np.int32)
    results = results.reshape(_SIDE, _SIDE, batch, *counts).transpose(2, 3, 0, 4, 1)
    writes = results.reshape(batch, counts[0] * _SIDE, -1)[:, : after[0], : after[1]]
    return tiles.transpose(3, 4, 0, 1, 2).flatten(), writes.copy()
