"""Linear layers and convolutions that compute in bfloat16 or in 8 bits, in a form that OpenVINO fuses.

They take and give the model's own dtype.
"""

from copy import deepcopy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.pickling import revive
from netdsl.runtime.engines.processor import has_vnni, is_x86
from netdsl.runtime.freezing.calibrating import InputStatistics, Layer

Module = TypeVar("Module", bound=nn.Module)
#: Rounding a convolution's input pays from this many multiply-adds for each number that it reads or writes.
_LEAST_WORK = 32


class Rounded(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        #: None for a linear layer.
        self.geometry: Any = None
        if isinstance(layer, nn.Conv2d):
            self.geometry = layer.stride, layer.padding, layer.dilation, layer.groups

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, weight, bias, *self.geometry) if self.geometry else F.linear(x, weight, bias)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return revive, ("rounded layer", type(self).__name__), self.__getstate__()  # type: ignore[no-untyped-call]


def blank_layer(name: str) -> Rounded:
    kinds: dict[str, type[Rounded]] = {"BFloat16Layer": BFloat16Layer, "CalibratedLayer": CalibratedLayer}
    return object.__new__(kinds[name])


class BFloat16Layer(Rounded):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.register_buffer("weight", layer.weight.detach().bfloat16())
        self.register_buffer("bias", None if layer.bias is None else layer.bias.detach().bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.to(self.weight.dtype), self.weight, self.bias).to(x.dtype)


class CalibratedLayer(Rounded):
    """Both factors have 8 bits on the engine. torch gains nothing by that, and leaves the input as it is.

    The input's channels are multiplied by `gains`, and their weights divided. The range of the input is taken
    from each image or row as it comes, so nothing is clipped.
    """

    levels: Tensor
    scales: Tensor
    gains: Tensor
    bias: Tensor
    #: Whether the examples had a negative input. If not, a convolution spends no levels on those.
    is_signed: Tensor
    row_sums: Tensor
    #: These are set on the copies that the engine is checked against, and on the one that is exported.
    rounds_input = is_for_an_engine = False

    def __init__(self, layer: Layer, seen: InputStatistics, gains: Tensor) -> None:
        super().__init__(layer)
        ones = [1] * (layer.weight.ndim - 2)
        by_feature = gains.repeat_interleave(layer.weight[0, 0].numel())
        grouped = layer.weight.reshape(seen.groups, -1, layer.weight[0].numel())
        weight = (grouped / by_feature.view(seen.groups, 1, -1)).flatten(0, 1)
        scales = weight.abs().amax(1).clamp_min(1e-30) / _largest_level()
        levels = seen.rounded(weight / scales[:, None], by_feature, _largest_level())
        self.register_buffer("levels", levels.reshape(layer.weight.shape).contiguous())
        self.register_buffer("scales", scales.view(-1, 1, *ones))
        self.register_buffer("gains", gains.view(-1, *ones))
        self.register_buffer("bias", torch.zeros_like(scales) if layer.bias is None else layer.bias.detach())
        self.register_buffer("is_signed", seen.low.min() < 0)

    def round_input(self) -> None:
        """Makes it compute what an engine on this processor does."""
        outputs, work = len(self.levels), self.levels.numel()
        self.rounds_input = not self.geometry or work >= _LEAST_WORK * (len(self.gains) + outputs)
        self.zero = 128 if self.is_signed else 0
        if _largest_level() == 63 and self.levels.abs().max() > 63:
            # It was calibrated on another processor.
            self.levels, self.scales = (self.levels / 2).round().clamp(-63, 63).char(), self.scales * 2
        self.register_buffer("row_sums", self.weight.flatten(1).sum(1))

    @property
    def weight(self) -> Tensor:
        return self.levels.to(self.scales.dtype) * self.scales

    def forward(self, x: Tensor) -> Tensor:
        if not self.rounds_input:
            return self.product(x, self._weight_with_gains(), self.bias)
        x = x * self.gains
        if self.geometry:
            # Padding needs a fixed level for zero, so an image is scaled but not shifted.
            peak = x.amax((1, 2, 3), keepdim=True)
            peak = (peak.maximum(-x.amin((1, 2, 3), keepdim=True)) if self.zero else peak).clamp_min(1e-30)
            rounded = self._rounded(x * peak.reciprocal(), 1 / (255 - self.zero), self.zero)
            return self.product(rounded, self.weight, None) * peak + self.bias[:, None, None]
        low = x.amin(-1, keepdim=True)
        span = (x.amax(-1, keepdim=True) - low).clamp_min(1e-30)
        product = self.product(self._rounded((x - low) / span, 1 / 255, 0), self.weight, None)
        return product * span + (low * self.row_sums + self.bias)

    def _weight_with_gains(self) -> Tensor:
        groups = self.geometry[3] if self.geometry else 1
        weight = torch.unflatten(self.weight, 0, (groups, -1))
        return (weight * torch.unflatten(self.gains, 0, (groups, 1, -1))).flatten(0, 1)

    def _rounded(self, x: Tensor, step: float, zero: int) -> Tensor:
        if not self.is_for_an_engine:
            return (x / step).round() * step
        grid = torch.full((), step, dtype=x.dtype), torch.full((), zero, dtype=torch.uint8)
        levels = torch.onnx.ops.symbolic("QuantizeLinear", (x, *grid), dtype=torch.uint8, shape=x.shape)
        return torch.onnx.ops.symbolic("DequantizeLinear", (levels, *grid), dtype=x.dtype, shape=x.shape)


def rounding_inputs(model: Module) -> Module:
    """A copy of a model or a layer that computes what the engine does. It shares the weights."""
    if not any(isinstance(layer, CalibratedLayer) for layer in model.modules()):
        return model
    twin = deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    for layer in twin.modules():
        if isinstance(layer, CalibratedLayer):
            layer.round_input()
    return twin


def _largest_level() -> int:
    """On x86 without VNNI, two products of 8 bits can overflow the 16 bits that they are summed in."""
    return 127 if has_vnni() or not is_x86() else 63
