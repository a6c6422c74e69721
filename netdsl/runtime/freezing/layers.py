"""The layers that the passes put in. They run on torch's ordinary kernels, on any device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.runtime.freezing.int8 import joined_bias


class ChannelsLastConv(nn.Module):
    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight.detach(), None if conv.bias is None else conv.bias.detach()
        self.geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        # With AVX-512, channels-last convolutions can be wrong on one channel, or strided on a narrow image.
        self.has_one_channel = self.weight.shape[1] * conv.groups == 1
        stride, span = conv.stride[1], conv.dilation[1] * (self.weight.shape[3] - 1)
        self.narrowest = span + 2 * stride if stride > 1 else 0
        if not self.has_one_channel:
            self.weight = self.weight.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        if self.has_one_channel or x.shape[3] <= self.narrowest:
            x, weight = (each.clone(memory_format=torch.contiguous_format) for each in (x, self.weight))
            return F.conv2d(x, weight, self.bias, *self.geometry)
        return F.conv2d(
            x.contiguous(memory_format=torch.channels_last), self.weight, self.bias, *self.geometry
        )


class MergedLinear(nn.Module):
    """Gives the results of several linear layers for one input, from one product."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.widths = [layer.out_features for layer in layers]
        self.weight = torch.cat([layer.weight for layer in layers])
        self.bias = joined_bias(layers, like=self.weight)

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return F.linear(x, self.weight, self.bias).split_with_sizes(self.widths, -1)


def contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value
