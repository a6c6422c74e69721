"""Feed-forward blocks that recompute their activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .feed_forward import FeedForward, GatedFeedForward, gelu_tanh
from .lean import are_matrices, first_derivative, ingredients, is_recording, linear_gradients, weights_of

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


class FeedForwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Callable[[Tensor], Tensor], *weights: Any) -> Tensor:
        up = F.linear(x, *weights[0:2])
        ctx.activation, (ctx.rebuild, sources) = activation, ingredients(x)
        ctx.save_for_backward(up, *weights[::2], *sources)
        return F.linear(activation(up), *weights[2:4])

    @staticmethod
    @first_derivative
    def backward(ctx: Any, grad: Tensor) -> Any:
        up, *saved = ctx.saved_tensors
        up, grad_rows, needs = up.flatten(0, -2), grad.flatten(0, -2), ctx.needs_input_grad
        to_up, to_out = (weight.to(up.dtype) for weight in saved[:2])
        hidden = ctx.activation(up)
        down = linear_gradients(grad_rows, hidden, needs[4:6])
        grad_up = DERIVATIVES[ctx.activation](torch.mm(grad_rows, to_out, out=hidden), up, grad_input=hidden)
        rows = ctx.rebuild(*saved[2:]).flatten(0, -2).to(up.dtype)
        grad_x = grad_up.mm(to_up).view(grad.shape) if needs[0] else None
        return grad_x, None, *linear_gradients(grad_up, rows, needs[2:4]), *down


class LeanFeedForward(FeedForward):
    """Saves the first projection, and recomputes the activation."""

    same_as = FeedForward

    def forward(self, x: Tensor) -> Tensor:
        is_plain = self.activation in DERIVATIVES and not (self.dropout and self.training)
        if not (is_recording(x) and is_plain and are_matrices(self.up, self.down)):
            return super().forward(x)
        return FeedForwardFunction.apply(x, self.activation, *weights_of(self.up, self.down))  # type: ignore[no-any-return, no-untyped-call]
