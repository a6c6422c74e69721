"""A convolution with the sum and the activation after it, in one kernel where oneDNN is there."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.freezing import conv_kernels, onednn
from netdsl.freezing.packing import Packing
from netdsl.freezing.pointwise import NO_ACTIVATION, add_

_MOST_SIZES = 8


class FusedConv(Packing):
    """`activation(conv(x) + residual)`, channels-last."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.register_buffer("weight", conv.weight.detach())
        self.register_buffer("bias", None if conv.bias is None else conv.bias.detach())
        self.geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self.activation, self.owns_residual = NO_ACTIVATION, False

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        x = x.contiguous(memory_format=torch.channels_last)
        if onednn.can_run(x):
            key = x.shape, torch.get_num_threads()
            kernel, shape = self.packs.get(key) or self._pack(x, key)
            if residual is None or (residual.shape == shape and residual.dtype is x.dtype):
                return kernel(x, residual)
        padding, stride, dilation, groups = self.geometry
        out = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        return self.activation.in_place(out if residual is None else add_(out, residual))

    def _pack(self, x: Tensor, key: object) -> tuple[conv_kernels.Kernel, torch.Size]:
        """The kernel for this size, and the shape of its result."""
        forms = self.packs.setdefault("forms", {})
        if len(self.packs) > _MOST_SIZES:
            self.packs = {"forms": forms}
        geometry = onednn.Geometry(*self.geometry)
        job = conv_kernels.Job(self.weight, self.bias, geometry, self.activation, self.owns_residual)
        pack = self.packs[key] = conv_kernels.fastest(job, x, forms), job.result_shape(x.shape)
        return pack
