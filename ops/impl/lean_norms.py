"""Norms whose results are recomputed by the layers that read them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .lean import RECIPES, first_derivative, is_recording
from .normalization import RMSNorm, wide_norm


def normed(x: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
    return (x * scale).mul_(weight).to(x.dtype)


class RMSNormFunction(torch.autograd.Function):
    """It works in the dtype of `scale`, the reciprocal of the root mean square."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, scale, weight)
        return normed(x, scale, weight)

    @staticmethod
    @first_derivative
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, scale, weight = ctx.saved_tensors
        x, grad, width = x.to(scale.dtype), grad.to(scale.dtype).contiguous(), x.shape[-1]
        # This is layer norm's gradient at a mean of zero, less the term for that mean.
        wanted = [True, ctx.needs_input_grad[2], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, [width], torch.zeros_like(scale), scale, weight, None, wanted
        )
        return grad_x.add_((grad @ weight).unsqueeze_(-1).mul_(scale), alpha=1 / width), None, grad_weight


def has_fused_norm(x: Tensor) -> bool:
    """Whether torch's own RMS norm is one kernel there, which saves only its input."""
    return x.is_cuda


def fused_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


class LeanRMSNorm(RMSNorm):
    """Saves only its input, and lets the layers that read its result save nothing more."""

    same_as = RMSNorm

    def forward(self, x: Tensor) -> Tensor:
        if not is_recording(x):
            return super().forward(x)
        x = x.contiguous()
        if has_fused_norm(x) and not self.zero_centered:
            out, sources = super().forward(x), [x.detach(), self.weight.detach()]
            rebuild: Callable[..., Tensor] = partial(fused_norm, eps=self.eps)
        else:
            length = wide_norm(x.detach(), -1)
            scale = length.square_().div_(self.width).add_(self.eps).rsqrt_()
            weight = self.weight.to(scale.dtype)
            weight = 1 + weight if self.zero_centered else weight
            out = RMSNormFunction.apply(x, scale, weight)  # type: ignore[no-untyped-call]
            rebuild, sources = normed, [x.detach(), scale, weight.detach()]
        RECIPES[out] = out._version, rebuild, sources
        return out


def layer_normed(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, eps)


class LeanLayerNorm(nn.LayerNorm):
    """Lets the layers that read its result save nothing more."""

    same_as = nn.LayerNorm

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        if is_recording(x) and out.requires_grad:
            sources = [part if part is None else part.detach() for part in (x, self.weight, self.bias)]
            RECIPES[out] = out._version, partial(layer_normed, eps=self.eps), sources
        return out
