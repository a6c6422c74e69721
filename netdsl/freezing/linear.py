"""Float linear layers with packed weights, where that beats torch's product, which packs on each call.

They run as 1x1 convolutions: oneDNN's kernel for those beats its kernel for linear layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.freezing import onednn
from netdsl.freezing.packing import Packing, is_faster, joined_bias

# With fewer weights, calling oneDNN takes longer than the product.
_FEW_WEIGHTS = 2**16
# With more rows, torch's packing no longer shows.
_MANY_ROWS = 512
# oneDNN wants the same layout for most multiples of this, so more rows are padded to one.
_ROW_STEP = 4
# Each is a copy of the weights.
_MOST_LAYOUTS = 2


class PackedLinear(Packing, nn.Linear):
    same_as = nn.Linear

    @classmethod
    def of(cls, linear: nn.Linear) -> nn.Linear:
        """With the same weights. The layer itself, if packing could not help it."""
        weight = linear.weight
        if not (weight.is_cpu and weight.dtype is torch.float32 and weight.numel() >= _FEW_WEIGHTS):
            return linear
        packed = cls.__new__(cls)
        vars(packed).update(vars(linear), packs={})
        return packed

    def forward(self, x: Tensor) -> Tensor:
        kernel = _kernel_for(x, (self,))
        return _product(kernel, x) if kernel else F.linear(x, self.weight, self.bias)

    @staticmethod
    def together(*layers: Any) -> Callable[[Tensor], Sequence[Tensor]]:
        """Layers that read the same tensor become one product. Only the first need be of this class."""
        widths = [layer.out_features for layer in layers]

        def run(x: Tensor) -> Any:
            if not (kernel := _kernel_for(x, layers)):
                return [F.linear(x, layer.weight, layer.bias) for layer in layers]
            out = _product(kernel, x)
            return out.split_with_sizes(widths, -1) if len(widths) > 1 else (out,)

        return run


def _padding(rows: int) -> int:
    return -rows % _ROW_STEP if rows > _ROW_STEP else 0


def _product(kernel: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    *leading, width = x.shape
    rows = x.numel() // width
    extra = _padding(rows)
    pixels = F.pad(x.reshape(rows, width), (0, 0, 0, extra)) if extra else x
    out = kernel(
        pixels.contiguous().as_strided((1, width, rows + extra, 1), (pixels.numel(), 1, width, width))
    )
    outputs = out.shape[1]
    return out.as_strided((rows, outputs), (outputs, 1)).view(*leading, outputs)


def _kernel_for(x: Tensor, layers: tuple[Any, ...]) -> Any:
    """The packed product of all the layers, or None if torch's own is to run."""
    if not (onednn.can_run(x) and x.ndim and x.shape[-1] == layers[0].in_features):
        return None
    rows, packs = x.numel() // x.shape[-1], layers[0].packs
    if rows >= _MANY_ROWS:
        return None
    key = layers, rows + _padding(rows), torch.get_num_threads()
    if key not in packs:
        packs[key] = _choose(x, key[1], layers, packs.setdefault(layers, {}))
    return packs[key]


def _choose(x: Tensor, rows: int, layers: tuple[Any, ...], forms: onednn.Forms) -> Any:
    weights = [layer.weight for layer in layers]
    kind, geometry = tuple(weight.shape for weight in weights), onednn.Geometry()

    def joined() -> Tensor:
        return (torch.cat(weights) if weights[1:] else weights[0].contiguous())[..., None, None]

    def kernel(forms: onednn.Forms, has_room: bool) -> Any:
        weight = onednn.packed(joined, kind, geometry, (1, x.shape[-1], rows, 1), forms, has_room)
        return None if weight is None else onednn.convolution(weight, joined_bias(layers, x), geometry)

    def contenders() -> list[Callable[[], object]]:
        ours = partial(_product, kernel(dict(forms), True), x)
        return [ours, lambda: [F.linear(x, layer.weight, layer.bias) for layer in layers]]

    are_like_x = all(weight.dtype is x.dtype and weight.is_cpu for weight in weights)
    wins = are_like_x and is_faster((kind, rows.bit_length()), contenders)
    return kernel(forms, len(forms) < _MOST_LAYOUTS) if wins else None


class SideBySide(nn.Module):
    """Gives the results of several linear layers for one input."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Any:
        layers: list[Any] = list(self.layers)
        return layers[0].together(*layers)(x)
