"""Layers that keep less for the backward pass, and recompute what is cheap.

Each is a subclass with the same weights. It runs as its parent does wherever its own backward pass would
not be right or would not help: under tracing, or with a hook or an adapter on a layer inside it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .feed_forward import GatedFeedForward, gelu_tanh
from .normalization import RMSNorm
from .shortcuts import are_matrices


def is_recording(x: Tensor) -> bool:
    """Whether plain eager autograd is recording, rather than a tracer or a function transform."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not torch.is_grad_enabled():
        return False
    is_transformed = (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
    return x.numel() > 0 and not (x.is_meta or is_transformed or torch._C._is_tracing())


def ingredients(x: Tensor) -> tuple[Tensor, ...]:
    """What to save in place of `x`: for a norm's result, the three factors that the norm saves anyway."""
    version, factors = getattr(x, "factors", (None, ()))
    return factors if version == x._version else (x,)


def rebuilt(saved: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The rows of the tensor that `ingredients` stood for."""
    x = saved[0] if len(saved) == 1 else (saved[0] * saved[1]).mul_(saved[2])
    return x.reshape(-1, x.shape[-1]).to(dtype)


def weights_of(*layers: Any) -> list[Tensor | None]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]


def linear_gradients(grad: Tensor, rows: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Those of a linear layer's weight and bias."""
    return grad.T.mm(rows) if needs[0] else None, grad.sum(0) if needs[1] else None


class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, scale, weight)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, scale, weight = ctx.saved_tensors
        width, grad = x.shape[-1], grad.contiguous()
        # This is layer norm's gradient at a mean of zero, less the term for that mean.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad,
            x,
            [width],
            torch.zeros_like(scale),
            scale,
            weight,
            None,
            [True, ctx.needs_input_grad[2], False],
        )
        with torch.autocast(x.device.type, enabled=False):
            return grad_x.add_((grad @ weight).unsqueeze_(-1).mul_(scale), alpha=1 / width), None, grad_weight


class LeanRMSNorm(RMSNorm):
    """Saves only its input, and lets the layers that read its result save nothing more."""

    same_as = RMSNorm

    def forward(self, x: Tensor) -> Tensor:
        if not is_recording(x) or x.dtype != self.weight.dtype or x.dtype.itemsize < 4:
            return super().forward(x)
        x, weight = x.contiguous(), 1 + self.weight if self.zero_centered else self.weight
        length = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True)
        scale = length.square_().div_(self.width).add_(self.eps).rsqrt_()
        out: Tensor = RMSNormFunction.apply(x, scale, weight)  # type: ignore[no-untyped-call]
        vars(out)["factors"] = out._version, (x.detach(), scale, weight.detach())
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
        ctx.save_for_backward(gate, up, *weights[::2], *ingredients(x))
        ctx.activation = activation
        return F.linear(activation(gate).mul_(up), *weights[4:6])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up, *saved = ctx.saved_tensors
        gate, up, needs = gate.flatten(0, -2), up.flatten(0, -2), ctx.needs_input_grad
        to_gate, to_up, to_out = (weight.to(gate.dtype) for weight in saved[:3])
        grad_rows = grad.flatten(0, -2)
        # Two buffers serve for all six tensors of the hidden width.
        with torch.autocast(grad.device.type, enabled=False):
            opened = ctx.activation(gate)
            hidden = opened * up
            down = linear_gradients(grad_rows, hidden, needs[6:8])
            grad_hidden = torch.mm(grad_rows, to_out, out=hidden)
            grad_up = opened.mul_(grad_hidden)
            grad_gate = DERIVATIVES[ctx.activation](grad_hidden.mul_(up), gate, grad_input=grad_hidden)
            rows = rebuilt(saved[3:], gate.dtype)
            grad_x = grad_gate.mm(to_gate).addmm_(grad_up, to_up).view(grad.shape) if needs[0] else None
            gradients = linear_gradients(grad_gate, rows, needs[2:4]) + linear_gradients(
                grad_up, rows, needs[4:6]
            )
        return grad_x, None, *gradients, *down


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
