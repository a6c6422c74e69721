"""Linear layers and convolutions that compute in bfloat16 or in 8 bits, in a form that OpenVINO fuses.

They take and give the model's own dtype. In torch they give the same results as on the engine.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.pickling import revive

Layer = nn.Linear | nn.Conv2d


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
    """Both factors have 8 bits. `low` and `high` are what each input channel reached on the examples.

    Channels with outliers are scaled down and their weights up, as in SmoothQuant. A convolution then has one
    range for its input. A linear layer takes each row's own, so no token is clipped.
    """

    levels: Tensor
    scales: Tensor
    gains: Tensor
    bias: Tensor
    #: A convolution's step between two levels of its input, and the level of zero.
    grid: Tensor
    #: It is set on the copy that is exported.
    is_for_an_engine = False

    def __init__(self, layer: Layer, low: Tensor, high: Tensor) -> None:
        super().__init__(layer)
        peaks = torch.maximum(-low, high)
        gains = (peaks / peaks.mean().clamp_min(1e-30)).clamp_min(1).rsqrt()
        groups, ones = getattr(layer, "groups", 1), [1] * (layer.weight.ndim - 2)
        grouped = torch.unflatten(layer.weight, 0, (groups, -1))
        weight = (grouped / gains.view(groups, 1, -1, *ones)).flatten(0, 1)
        scales = weight.flatten(1).abs().amax(1).clamp_min(1e-30).view(-1, 1, *ones) / _largest_weight()
        low, high = (low * gains).min().clamp_max(0), (high * gains).max().clamp_min(1e-20)
        step = (high - low) / 255
        self.register_buffer("levels", (weight / scales).round_().to(torch.int8))
        self.register_buffer("scales", scales)
        self.register_buffer("gains", gains.view(-1, *ones))
        self.register_buffer(
            "bias", scales.new_zeros(len(scales)) if layer.bias is None else layer.bias.clone()
        )
        self.register_buffer("grid", torch.stack((step, (-low / step).round())))
        self._read_grid()

    def _read_grid(self) -> None:
        """As numbers, which an exported graph holds as constants."""
        self.step, self.zero = float(self.grid[0]), int(self.grid[1])

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*args, **keywords)
        self._read_grid()

    @property
    def weight(self) -> Tensor:
        return self.levels.to(self.scales.dtype) * self.scales

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gains
        if self.geometry:
            return self.product(self._rounded(x, self.step, self.zero, torch.uint8), self.weight, self.bias)
        peaks = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
        rounded = self._rounded(x / peaks, 1 / 127, 0, torch.int8)
        return self.product(rounded, self.weight, None) * peaks + self.bias

    def _rounded(self, x: Tensor, step: float, zero: int, dtype: torch.dtype) -> Tensor:
        if not self.is_for_an_engine:
            levels = (x / step).round().clamp(torch.iinfo(dtype).min - zero, torch.iinfo(dtype).max - zero)
            return (levels * step).where(x.isfinite(), x)
        grid = torch.full((), step), torch.full((), zero, dtype=dtype)
        levels = torch.onnx.ops.symbolic("QuantizeLinear", (x, *grid), dtype=dtype, shape=x.shape)
        return torch.onnx.ops.symbolic("DequantizeLinear", (levels, *grid), dtype=x.dtype, shape=x.shape)


def _largest_weight() -> int:
    """On x86 without VNNI, two products of 8 bits can overflow the 16 bits that they are summed in."""
    has = torch.cpu.get_capabilities()
    has_vnni = (has.get("avx512_vnni") or has.get("avx_vnni")) and os.getenv("ONEDNN_MAX_CPU_ISA") != "AVX2"
    return 127 if has_vnni or has["architecture"] != "x86_64" else 63
