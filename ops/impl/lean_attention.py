"""Self-attention that recomputes its input, and with RoPE its keys and values, on any kernel and device."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Attention, merge_heads, split_heads
from .dot_product import DotProduct
from .lean import (
    are_matrices,
    first_derivative,
    ingredients,
    is_bare,
    is_recording,
    linear_gradients,
    weights_of,
    without_autocast,
)
from .lean_rotary import shared_turns
from .rotary import Rotary, rotate_halves, rotate_neighbours

# torch has no public way to ask which hooks on saved tensors are in force.
OUTER_HOOKS = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


class Projections(torch.autograd.Function):
    """The queries, keys and values, in heads and after RoPE."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head_dim: int, turns: Any, *originals: Any) -> Any:
        weights = turns.arranged(originals) if turns else originals
        q, k, v = (split_heads(F.linear(x, *weights[at : at + 2]), head_dim) for at in (0, 2, 4))
        ctx.rebuild, sources = ingredients(x)
        ctx.save_for_backward(*originals, *sources)
        ctx.turns, ctx.head_dim, ctx.dtype, ctx.unpacked = turns, head_dim, q.dtype, None
        ctx.device = x.device
        q, k = (turns.turn(q), turns.turn(k)) if turns else (q, k)
        return q, k, v

    @staticmethod
    def inputs(ctx: Any) -> Any:
        """Its input and weights. They are unpacked once in a backward pass, as checkpointing demands."""
        if ctx.unpacked is None:
            saved = ctx.saved_tensors
            weights = [weight if weight is None else weight.to(ctx.dtype) for weight in saved[:6]]
            x = ctx.rebuild(*saved[6:]).to(ctx.dtype)
            ctx.unpacked = x, ctx.turns.arranged(weights) if ctx.turns else weights
        return ctx.unpacked

    @staticmethod
    def recomputed(ctx: Any, index: int) -> Any:
        """The keys at index 1, or the values at 2."""
        with torch.no_grad(), without_autocast(ctx.device):
            x, weights = Projections.inputs(ctx)
            heads = split_heads(F.linear(x, *weights[2 * index : 2 * index + 2]), ctx.head_dim)
            return ctx.turns.turn(heads) if ctx.turns and index == 1 else heads

    @staticmethod
    @first_derivative
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> Any:
        (x, weights), needs, turns = Projections.inputs(ctx), ctx.needs_input_grad, ctx.turns
        ctx.unpacked = None
        if turns:
            grad_q, grad_k = turns.turn(grad_q, back=True), turns.turn(grad_k, back=True)
        rows, grad_x = x.flatten(0, 1), None
        q, k, v = (grad.transpose(1, 2).reshape(rows.shape[0], -1) for grad in (grad_q, grad_k, grad_v))
        if needs[0]:
            grad_x = q.mm(weights[0]).addmm_(k, weights[2]).addmm_(v, weights[4]).view(x.shape)
        pairs = (linear_gradients(grad, rows, needs[at:]) for at, grad in ((3, q), (5, k), (7, v)))
        gradients = [gradient for pair in pairs for gradient in pair]
        return grad_x, None, None, *(turns.arranged(gradients, back=True) if turns else gradients)


def forgetting(k: Tensor, v: Tensor) -> torch.autograd.graph.saved_tensors_hooks:
    """In it, autograd saves these results of `Projections` as the way to recompute them."""
    assert OUTER_HOOKS is not None
    source, indices = k.grad_fn, {(id(k), k._version): 1, (id(v), v._version): 2}
    keep, restore = OUTER_HOOKS(False) or (with_version, unless_changed)

    def pack(tensor: Tensor) -> tuple[int | None, Any]:
        index = indices.get((id(tensor), tensor._version))
        return index, None if index else keep(tensor)

    def unpack(packed: tuple[int | None, Any]) -> Any:
        return Projections.recomputed(source, packed[0]) if packed[0] else restore(packed[1])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def with_version(tensor: Tensor) -> Any:
    return tensor.detach(), tensor._version


def unless_changed(packed: Any) -> Any:
    """Autograd makes this check itself, but not under hooks."""
    if packed[0]._version != packed[1]:
        raise RuntimeError(
            "a tensor that attention needs for its gradient was modified by an inplace operation"
        )
    return packed[0]


def linear_dtype(x: Tensor) -> torch.dtype:
    """That of a linear layer's result."""
    is_cast = x.dtype is not torch.float64 and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


class LeanAttention(Attention):
    same_as = Attention

    def can_recompute(self, x: Tensor) -> bool:
        if not (OUTER_HOOKS and is_recording(x) and self.q_norm is None):
            return False
        rope = self.rope
        has_plain_rope = rope is None or (
            is_bare(rope, Rotary) and rope.rotate in (rotate_halves, rotate_neighbours)
        )
        return has_plain_rope and are_matrices(self.q_proj, self.k_proj, self.v_proj)

    def forward(self, x: Tensor, context: Tensor | None = None, cache: Any = None, **masks: Tensor) -> Tensor:
        if context is not None or not self.can_recompute(x):
            return super().forward(x, context, cache, **masks)
        kernel, rope = self.kernel, self.rope
        turns = isinstance(rope, Rotary) and shared_turns(
            rope, x, linear_dtype(x), may_reorder=is_bare(kernel, DotProduct)
        )
        weights = weights_of(self.q_proj, self.k_proj, self.v_proj)
        q, k, v = Projections.apply(x, self.head_dim, turns, *weights)  # type: ignore[no-untyped-call]
        # Only the time that RoPE saves pays for two more products.
        with forgetting(k, v) if turns and k.requires_grad else nullcontext():
            mixed = kernel(q, k, v, **masks)
        out: Tensor = self.o_proj(merge_heads(mixed))
        return out
