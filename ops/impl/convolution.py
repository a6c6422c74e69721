from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .spectral import leading_vector, spectral_normalize


class Conv(nn.Module):
    """A convolution with what torch's layers lack: uneven padding or trimming, and channels last.

    `options` are the remaining arguments of torch's function, such as `stride` and `dilation`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        groups: int = 1,
        bias: bool = True,
        transposed: bool = False,
        channels_last: bool = False,
        pad: nn.Module | None = None,
        trim: nn.Module | None = None,
        reorders: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.transposed, self.channels_last, self.pad, self.trim = transposed, channels_last, pad, trim
        self.options, self.reorders = {"groups": groups, **options}, reorders
        functions: tuple[Callable[..., Tensor], ...]
        if transposed:
            functions = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
            channels = (in_channels, out_channels // groups)
        else:
            functions = (F.conv1d, F.conv2d, F.conv3d)
            channels = (out_channels, in_channels // groups)
        self.convolve: Callable[..., Tensor] = functions[len(kernel_size) - 1]
        self.weight = nn.Parameter(torch.empty(*channels, *kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1:].numel() ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def kernel(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor, pad: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        if self.channels_last:
            x = x.movedim(-1, 1)
        if pad := pad or self.pad:
            x = pad(x)
        if self.reorders:  # With one channel, `contiguous()` would keep strides that oneDNN gets wrong.
            x = x.clone(memory_format=torch.contiguous_format)
        x = self.convolve(x, self.kernel(), self.bias, **self.options)
        if self.trim is not None:
            x = self.trim(x)
        return x.movedim(1, -1) if self.channels_last else x


class SpectralConv(Conv):
    """Divides its weight, as a matrix with a row for each output channel, by the largest singular value."""

    weight_u: Tensor

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.register_buffer("weight_u", leading_vector(self.weight, axis=int(self.transposed)))

    def kernel(self) -> Tensor:
        return spectral_normalize(self.weight, self.weight_u, self.training, axis=int(self.transposed))
