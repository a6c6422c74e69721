"""The layers that the passes put in. They run on torch's ordinary kernels, on any device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.runtime.freezing.int8 import Int8Linear, joined_bias


class ChannelsLastConv(nn.Module):
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        padding: Sequence[int],
        stride: Sequence[int] = (1, 1),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.geometry = stride, padding, dilation, groups
        # With AVX-512, channels-last convolutions can be wrong on one channel, or strided on a narrow image.
        self.has_one_channel = weight.shape[1] * groups == 1
        self.narrowest = dilation[1] * (weight.shape[3] - 1) + 2 * stride[1] if stride[1] > 1 else 0
        if not self.has_one_channel:
            self.weight = self.weight.to(memory_format=torch.channels_last)

    @staticmethod
    def of(conv: nn.Conv2d) -> "ChannelsLastConv | None":
        if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return None
        return ChannelsLastConv(conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups)

    def forward(self, x: Tensor) -> Tensor:
        if self.has_one_channel or x.shape[3] <= self.narrowest:
            x, weight = (each.clone(memory_format=torch.contiguous_format) for each in (x, self.weight))
            return F.conv2d(x, weight, self.bias, *self.geometry)
        return F.conv2d(
            x.contiguous(memory_format=torch.channels_last), self.weight, self.bias, *self.geometry
        )


class SubpixelConv(ChannelsLastConv):
    """A transposed convolution, as an ordinary one with a set of channels for each pixel within a stride."""

    def __init__(self, deconv: Any) -> None:
        (down, across), (inputs, outputs, height, width) = deconv.stride, deconv.weight.shape
        phases = deconv.weight.reshape(inputs, outputs, height // down, down, width // across, across)
        weight = phases.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
        bias = None if deconv.bias is None else deconv.bias.repeat(down * across)
        super().__init__(weight, bias, padding=(height // down - 1, width // across - 1))
        self.stride = down, across
        pairs = zip(deconv.padding, deconv.output_padding, strict=True)
        self.crop = tuple(slice(padding, extra - padding or None) for padding, extra in pairs)

    @staticmethod
    def of(conv: Any) -> "SubpixelConv | None":
        axes = zip(conv.kernel_size, conv.stride, conv.padding, conv.output_padding, strict=True)
        tiles = all(kernel % stride == 0 and extra <= padding for kernel, stride, padding, extra in axes)
        # The ordinary one pads with zeros, which an infinite weight would turn into NaN.
        suits = tiles and conv.groups == 1 and conv.dilation == (1, 1) and conv.weight.isfinite().all()
        return SubpixelConv(conv) if suits else None

    def forward(self, x: Tensor) -> Tensor:
        return interleave(super().forward(x), self.stride, self.crop)


def interleave(phases: Tensor, stride: tuple[int, int], crop: tuple[slice, ...]) -> Tensor:
    """Spreads the sets of channels over the pixels within a stride."""
    cells = torch.unflatten(phases.permute(0, 2, 3, 1), 3, (*stride, -1))
    image = cells.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return image[:, crop[0], crop[1]].permute(0, 3, 1, 2)


class MergedLinear(nn.Module):
    """Gives the results of several linear layers for one input, from one product."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.widths = [layer.out_features for layer in layers]
        self.weight = torch.cat([layer.weight for layer in layers])
        self.bias = joined_bias(layers, like=self.weight)

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return F.linear(x, self.weight, self.bias).split_with_sizes(self.widths, -1)


class MergedInt8Linear(nn.Module):
    def __init__(self, layers: Sequence[Int8Linear]) -> None:
        super().__init__()
        self.forward = Int8Linear.together(*layers)


def contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value
