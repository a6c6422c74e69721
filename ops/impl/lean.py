"""Layers that keep less for the backward pass, and recompute what is cheap.

Each is a subclass with the same weights. It runs as its parent does wherever its own backward pass would
not be right or would not help: under tracing, or with a hook or an adapter on a layer inside it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .feed_forward import GatedFeedForward, gelu_tanh
from .normalization import RMSNorm, wide_norm
from .shortcuts import are_matrices


def is_recording(x: Tensor) -> bool:
    """Whether plain eager autograd is recording, rather than a tracer or a function transform."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not torch.is_grad_enabled():
        return False
    is_transformed = (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
    return x.numel() > 0 and not (x.is_meta or is_transformed or torch._C._is_tracing())


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


def first_derivative(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward pass that works in place, and picks its own dtypes."""
    guarded = once_differentiable(backward)

    def run(ctx: Any, *grads: Tensor) -> Any:
        with without_autocast(grads[0].device):
            return (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)

    return run


def ingredients(x: Tensor) -> tuple[Callable[..., Tensor], Sequence[Tensor]]:
    """What to save in place of `x`, after the function that rebuilds it. A norm saves its own anyway."""
    version, rebuild, sources = getattr(x, "recipe", (None, None, ()))
    return (rebuild, sources) if rebuild and version == x._version else (Tensor.detach, (x,))


def weights_of(*layers: Any) -> list[Tensor | None]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]


def linear_gradients(grad: Tensor, rows: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Those of a linear layer's weight and bias."""
    return grad.T.mm(rows) if needs[0] else None, grad.sum(0) if needs[1] else None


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
        vars(out)["recipe"] = out._version, rebuild, sources
        return out


# Each takes the gradient of the result and the input.
DERIVATIVES: dict[object, Callable[..., Tensor]] = {
    F.silu: torch.ops.aten.silu_backward.grad_input,
    F.gelu: torch.ops.aten.gelu_backward.grad_input,
    gelu_tanh: partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
    F.relu: partial(torch.ops.aten.threshold_backward.grad_input, threshold=0),
}


class GatedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Callable[[Tensor], Tensor], *weights: Any) -> Tensor:
        gate, up = F.linear(x, *weights[0:2]), F.linear(x, *weights[2:4])
        ctx.activation, (ctx.rebuild, sources) = activation, ingredients(x)
        ctx.save_for_backward(gate, up, *weights[::2], *sources)
        return F.linear(activation(gate).mul_(up), *weights[4:6])

    @staticmethod
    @first_derivative
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up, *saved = ctx.saved_tensors
        gate, up, needs = gate.flatten(0, -2), up.flatten(0, -2), ctx.needs_input_grad
        to_gate, to_up, to_out = (weight.to(gate.dtype) for weight in saved[:3])
        grad_rows = grad.flatten(0, -2)
        # Two buffers serve for all six tensors of the hidden width.
        opened = ctx.activation(gate)
        hidden = opened * up
        down = linear_gradients(grad_rows, hidden, needs[6:8])
        grad_hidden = torch.mm(grad_rows, to_out, out=hidden)
        grad_up = opened.mul_(grad_hidden)
        grad_gate = DERIVATIVES[ctx.activation](grad_hidden.mul_(up), gate, grad_input=grad_hidden)
        rows = ctx.rebuild(*saved[3:]).flatten(0, -2).to(gate.dtype)
        grad_x = grad_gate.mm(to_gate).addmm_(grad_up, to_up).view(grad.shape) if needs[0] else None
        inward = *linear_gradients(grad_gate, rows, needs[2:4]), *linear_gradients(grad_up, rows, needs[4:6])
        return grad_x, None, *inward, *down


class LeanGatedFeedForward(GatedFeedForward):
    """Saves the two projections, and recomputes the activation and the product."""

    same_as = GatedFeedForward

    def forward(self, x: Tensor) -> Tensor:
        if not (
            is_recording(x) and self.activation in DERIVATIVES and are_matrices(self.gate, self.up, self.down)
        ):
            return super().forward(x)
        weights = weights_of(self.gate, self.up, self.down)
        return GatedFunction.apply(x, self.activation, *weights)  # type: ignore[no-any-return, no-untyped-call]


class ChannelsLastConv2d(nn.Conv2d):
    """Gives its result with the channels last in memory. Later layers keep that order, which is faster."""

    same_as = nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous(memory_format=torch.channels_last))
