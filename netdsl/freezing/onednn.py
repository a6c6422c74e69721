"""torch's private operators for oneDNN's convolution, which takes packed weights."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netdsl.freezing.packing import can_pack
from netdsl.freezing.pointwise import NO_ACTIVATION, Activation

#: The forms of one layer's weights, which its kernels for all sizes have in common.
Forms = dict[object, Any]

_MOST_REMEMBERED = 2**14
#: The layout that oneDNN asked for, by the shapes and the number of threads.
_layouts: dict[object, bytes] = {}


class Geometry(NamedTuple):
    """In the order of the operators."""

    padding: Any = (0, 0)
    stride: Any = (1, 1)
    dilation: Any = (1, 1)
    groups: int = 1


def packed(
    weight: Callable[[], Tensor],
    kind: object,
    geometry: Geometry,
    shape: Any,
    forms: Forms,
    has_room: bool = True,
) -> Any:
    """oneDNN wants one of a few layouts, depending on the input's shape, and is very slow with any other.

    Weights of one `kind` have one shape. Without room, the result is None if `forms` lacks the layout.
    """
    key = kind, geometry, shape, torch.get_num_threads()
    layout, new = _layouts.get(key), None
    if layout is None or (has_room and (kind, layout) not in forms):
        if len(_layouts) > _MOST_REMEMBERED:
            _layouts.clear()
        new = torch.ops.mkldnn._reorder_convolution_weight(weight(), *geometry, shape)
        layout = _layouts[key] = bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(new).tolist())
    return forms.setdefault((kind, layout), new) if has_room else forms.get((kind, layout))


def convolution(
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    activation: Activation = NO_ACTIVATION,
    owns_residual: bool = False,
) -> Callable[..., Tensor]:
    """`activation(conv(x) + residual)` for a packed weight and a channels-last input."""
    ops, layer = torch.ops.mkldnn, (weight, bias, *geometry)
    alone, finish = ops._convolution_pointwise.default, activation.in_place
    # After a sum, the operators offer only ReLU.
    is_relu = activation.name == "relu"
    after_sum = ("add", None, "relu" if is_relu else None, (), None)

    def run(x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return alone(x, *layer, *activation)
        if owns_residual and residual.is_contiguous(memory_format=torch.channels_last):
            out = ops._convolution_pointwise_.binary(residual, x, *layer, *after_sum)
        else:
            out = ops._convolution_pointwise.binary(x, residual, *layer, *after_sum)
        return out if is_relu else finish(out)

    return run


def can_run(x: Tensor) -> bool:
    return can_pack(x) and torch._C._get_mkldnn_enabled() and _works()


@cache
def _works() -> bool:
    """The operators are not in every build of torch."""
    x = torch.ones(1, 2, 2, 2, dtype=torch.float32, device="cpu").permute(0, 3, 1, 2)
    try:
        weight = packed(lambda: x.new_ones(2, 2, 1, 1), "trial", Geometry(), x.shape, {})
        run = convolution(weight, None, Geometry(), Activation("relu"), owns_residual=True)
        return bool(run(x, run(x)).eq(4).all())
    except (AttributeError, RuntimeError):
        return False
