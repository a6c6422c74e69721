"""A convolution with the sum and the activation after it, in one kernel where oneDNN is there."""

from functools import cache, partial
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.freezing import winograd
from netdsl.freezing.packing import Packing, can_pack
from netdsl.freezing.pointwise import NO_ACTIVATION, Activation, add_

_MOST_SIZES = 4
_WINOGRAD_GEOMETRY = ((1, 1), (1, 1), (1, 1), 1)
# Below these the transforms or the larger weights cost more than Winograd's method saves.
_WINOGRAD_CHANNELS, _WINOGRAD_TILES = 48, 16
#: Whether it won when it was timed, by the weight's shape and the rough size of the input.
_winograd_wins: dict[object, bool] = {}


@cache
def _has_fused_kernel() -> bool:
    ones = partial(torch.ones, dtype=torch.float32, device="cpu")
    try:
        conv = FusedConv(ones(2, 2, 1, 1), None, ((0, 0), (1, 1), (1, 1), 1))
        conv.activation, x = Activation("relu"), ones(1, 2, 2, 2).permute(0, 3, 1, 2)
        return bool(conv.direct(x, conv.direct(x, None)).eq(4).all())
    except (AttributeError, RuntimeError):
        return False


class FusedConv(Packing):
    """`activation(conv(x) + residual)`, channels-last. `geometry` is padding, stride, dilation and groups."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", bias if bias is None else bias.detach())
        self.geometry, self.activation = geometry, NO_ACTIVATION
        #: Whether nothing else needs the residual, so that the result may take its place.
        self.owns_residual = False
        is_wide = min(weight.shape[:2]) >= _WINOGRAD_CHANNELS
        self.suits_winograd = is_wide and weight.shape[2:] == (3, 3) and geometry == _WINOGRAD_GEOMETRY

    @classmethod
    def of(cls, conv: nn.Conv2d) -> "FusedConv":
        return cls(conv.weight, conv.bias, (conv.padding, conv.stride, conv.dilation, conv.groups))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        x = x.contiguous(memory_format=torch.channels_last)
        if not (can_pack(x) and torch.backends.mkldnn.enabled and _has_fused_kernel()):
            padding, stride, dilation, groups = self.geometry
            return self._finish(
                F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups), residual
            )
        if self.suits_winograd and self._winograd_wins(x):
            return self.by_winograd(x, residual)
        return self.direct(x, residual)

    def _finish(self, out: Tensor, residual: Tensor | None) -> Tensor:
        return self.activation.in_place(out if residual is None else add_(out, residual))

    def direct(self, x: Tensor, residual: Tensor | None) -> Any:
        kernels = torch.ops.mkldnn
        packed, shape = self.packs.get(x.shape) or self._pack(x)
        if residual is None:
            return kernels._convolution_pointwise.default(x, *packed, *self.activation)
        if (
            residual.shape != shape
            or residual.dtype != x.dtype
            or self.activation.name not in ("none", "relu")
        ):
            return self._finish(kernels._convolution_pointwise.default(x, *packed, *NO_ACTIVATION), residual)
        after = ("add", None, None if self.activation.name == "none" else "relu", (), None)
        if self.owns_residual and residual.is_contiguous(memory_format=torch.channels_last):
            return kernels._convolution_pointwise_.binary(residual, x, *packed, *after)
        return kernels._convolution_pointwise.binary(x, residual, *packed, *after)

    def _pack(self, x: Tensor) -> Any:
        """The best layout of the weights depends on the input's size. Gives the shape of the result too."""
        if len(self.packs) > _MOST_SIZES:
            self.packs = {key: pack for key, pack in self.packs.items() if key == "winograd"}
        weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        axes = zip(x.shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sizes = [(n + 2 * pad - gap * (kernel - 1) - 1) // stride + 1 for n, kernel, pad, stride, gap in axes]
        pack = self.packs[x.shape] = (weight, self.bias, *self.geometry), (len(x), len(self.weight), *sizes)
        return pack

    def by_winograd(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if (products := self.packs.get("winograd")) is None:
            geometry = (0, 0), (1, 1), (1, 1), winograd.POINTS
            products = self.packs["winograd"] = FusedConv(winograd.transformed(self.weight), None, geometry)
        out = winograd.convolve(x, partial(products.direct, residual=None), self.bias, len(self.weight))
        return self._finish(out.contiguous(memory_format=torch.channels_last), residual)

    def _winograd_wins(self, x: Tensor) -> bool:
        """It depends on the processor, so the first layer of each kind times both."""
        tiles = len(x) * winograd.tile_count(x)
        if tiles < _WINOGRAD_TILES or torch.are_deterministic_algorithms_enabled():
            return False
        key = self.weight.shape, tiles.bit_length(), x.shape[2].bit_length(), torch.get_num_threads()
        if key not in _winograd_wins:
            seconds = [_seconds(method, x) for _ in range(3) for method in (self.direct, self.by_winograd)]
            _winograd_wins[key] = min(seconds[1::2]) < 0.95 * min(seconds[::2])
            self.packs = {}
        return _winograd_wins[key]


def _seconds(method: Any, x: Tensor) -> float:
    start = perf_counter()
    method(x, None)
    return perf_counter() - start
