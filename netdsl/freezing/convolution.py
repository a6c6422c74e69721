"""A convolution with the sum and the activation after it, in one kernel where oneDNN is there."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.freezing import conv_kernels, onednn
from netdsl.freezing.packing import MOST_SIZES, Packing
from netdsl.freezing.pointwise import NO_ACTIVATION, add_


class FusedConv(Packing):
    """`activation(conv(x) + residual)`, channels-last."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: onednn.Geometry) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.geometry: tuple[Any, ...] = tuple(geometry)
        self.activation, self.owns_residual = NO_ACTIVATION, False

    @staticmethod
    def of(conv: nn.Conv2d) -> "FusedConv | None":
        if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return None
        return FusedConv(
            conv.weight, conv.bias, onednn.Geometry(conv.padding, conv.stride, conv.dilation, conv.groups)
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        x = x.contiguous(memory_format=torch.channels_last)
        if kernel := self.kernel_for(x, residual):
            return kernel(x, residual)
        padding, stride, dilation, groups = self.geometry
        out = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        return self.activation.in_place(out if residual is None else add_(out, residual))

    def kernel_for(self, x: Tensor, residual: Tensor | None = None) -> conv_kernels.Kernel | None:
        """It serves for all tensors of these shapes and layouts."""
        if not (onednn.can_run(x) and x.is_contiguous(memory_format=torch.channels_last)):
            return None
        key = x.shape, torch.get_num_threads()
        kernel, shape = self.packs.get(key) or self._pack(x, key)
        return kernel if residual is None or (residual.shape == shape and residual.dtype is x.dtype) else None

    def _pack(self, x: Tensor, key: object) -> tuple[conv_kernels.Kernel, torch.Size]:
        """The kernel for this size, and the shape of its result."""
        forms = self.packs.setdefault("forms", {})
        if len(self.packs) > MOST_SIZES:
            self.packs = {"forms": forms}
        geometry = onednn.Geometry(*self.geometry)
        job = conv_kernels.Job(self.weight, self.bias, geometry, self.activation, self.owns_residual)
        pack = self.packs[key] = conv_kernels.fastest(job, x, forms), job.result_shape(x.shape)
        return pack


class FusedDeconv(FusedConv):
    """A transposed convolution, as an ordinary one with a set of channels for each pixel within a stride."""

    def __init__(self, deconv: Any) -> None:
        (down, across), (inputs, outputs, height, width) = deconv.stride, deconv.weight.shape
        phases = deconv.weight.view(inputs, outputs, height // down, down, width // across, across)
        weight = phases.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
        bias = None if deconv.bias is None else deconv.bias.repeat(down * across)
        super().__init__(weight, bias, onednn.Geometry((height // down - 1, width // across - 1)))
        self.stride = down, across
        pairs = zip(deconv.padding, deconv.output_padding, strict=True)
        self.crop = tuple(slice(padding, extra - padding or None) for padding, extra in pairs)

    @staticmethod
    def of(conv: Any) -> "FusedDeconv | None":
        axes = zip(conv.kernel_size, conv.stride, conv.padding, conv.output_padding, strict=True)
        tiles = all(kernel % stride == 0 and extra <= padding for kernel, stride, padding, extra in axes)
        return FusedDeconv(conv) if tiles and conv.groups == 1 and conv.dilation == (1, 1) else None

    def forward(self, x: Tensor) -> Any:  # type: ignore[override]
        phases = torch.unflatten(super().forward(x).permute(0, 2, 3, 1), 3, (*self.stride, -1))
        image = phases.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return image[:, self.crop[0], self.crop[1]].permute(0, 3, 1, 2)
