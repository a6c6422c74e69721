"""Self-attention that saves only its queries and its result, and turns RoPE with one complex product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .attention import Attention, merge_heads, split_heads
from .cached_attention import CachedAttention, settings_of
from .dot_product import DotProduct
from .embedding import token_positions
from .lean import ingredients, is_recording, linear_gradients, rebuilt, weights_of
from .rotary import Rotary, rotate_halves, rotate_neighbours
from .shortcuts import are_matrices, is_bare

# The kernel behind `scaled_dot_product_attention`, whose backward pass is not public.
FLASH = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
FLASH_BACKWARD = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None)


TURNS: dict[object, Tensor] = {}


def turns(rope: Rotary, x: Tensor) -> Tensor:
    """RoPE's angles as complex numbers [T, 1, head_dim / 2]. Layers that are alike share them."""
    key = settings_of(rope), x.shape[1], x.dtype
    if (table := TURNS.get(key)) is None:
        if len(TURNS) >= 4:
            TURNS.clear()
        table = TURNS[key] = torch.complex(*rope.cos_and_sin(token_positions(x)))[:, None]
    return table


def turned(x: Tensor, angles: Tensor | None) -> Tensor:
    """Turns the neighbouring features of each head of [B, T, D], in place."""
    if angles is not None:
        torch.view_as_complex(torch.unflatten(x, -1, (-1, angles.shape[-1], 2))).mul_(angles)
    return x


def regrouped(weights: Sequence[Any], group: tuple[int, int] | None) -> list[Any]:
    """Transposes the rows of each head of the queries' and keys' weights, seen as a matrix of this shape."""
    if group is None:
        return list(weights)
    moved = [
        w if w is None else w.unflatten(0, (-1, *group)).transpose(1, 2).flatten(0, 2) for w in weights[:4]
    ]
    return [*moved, *weights[4:]]


class Heads(NamedTuple):
    width: int
    causal: bool
    scale: float | None
    angles: Tensor | None
    #: Where RoPE turns halves, this makes neighbours of them. Scores do not depend on the order of features.
    halves: tuple[int, int] | None


class AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, heads: Heads, *originals: Any) -> Tensor:
        assert FLASH is not None
        ctx.heads, weights = heads, regrouped(originals, heads.halves)
        q, k, v = (F.linear(x, *weights[at : at + 2]) for at in (0, 2, 4))
        q, k, v = (
            split_heads(part, heads.width) for part in (turned(q, heads.angles), turned(k, heads.angles), v)
        )
        out, log_sums = FLASH(q, k, v, 0.0, heads.causal, scale=heads.scale)
        ctx.save_for_backward(q, out, log_sums, *originals, *ingredients(x))
        return merge_heads(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        assert FLASH_BACKWARD is not None
        q, out, log_sums, *saved = ctx.saved_tensors
        heads, needs, grad_x = ctx.heads, ctx.needs_input_grad, None
        with torch.autocast("cpu", enabled=False):
            weights, rows = regrouped(saved[:6], heads.halves), rebuilt(saved[6:], q.dtype)
            x = torch.unflatten(rows, 0, grad.shape[:2])
            k, v = turned(F.linear(x, *weights[2:4]), heads.angles), F.linear(x, *weights[4:6])
            grad, k, v = (split_heads(part, heads.width) for part in (grad, k, v))
            parts = FLASH_BACKWARD(grad, q, k, v, out, log_sums, 0.0, heads.causal, scale=heads.scale)
            back = None if heads.angles is None else heads.angles.conj_physical()
            grads = [
                turned(merge_heads(part).contiguous(), angles).flatten(0, 1)
                for part, angles in zip(parts, (back, back, None), strict=True)
            ]
            if needs[0]:
                grad_x = (
                    grads[0]
                    .mm(weights[0])
                    .addmm_(grads[1], weights[2])
                    .addmm_(grads[2], weights[4])
                    .view_as(x)
                )
            gradients = [
                g for at, part in enumerate(grads) for g in linear_gradients(part, rows, needs[2 * at + 2 :])
            ]
        return grad_x, None, *regrouped(gradients, heads.halves and heads.halves[::-1])


class LeanAttention(Attention):
    def can_recompute(self, x: Tensor) -> bool:
        if not (is_recording(x) and x.is_cpu and FLASH and FLASH_BACKWARD):
            return False
        kernel, rope = self.kernel, self.rope
        is_exact = x.dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
        has_plain_kernel = is_bare(kernel, DotProduct) and not (kernel.dropout and self.training)
        has_plain_rope = rope is None or (
            is_bare(rope, Rotary) and rope.rotate in (rotate_halves, rotate_neighbours)
        )
        has_plain_heads = self.q_norm is None and are_matrices(self.q_proj, self.k_proj, self.v_proj)
        return is_exact and has_plain_kernel and has_plain_rope and has_plain_heads

    def forward(self, x: Tensor, context: Tensor | None = None, **masks: Tensor) -> Tensor:
        if context is not None or masks or not self.can_recompute(x):
            return super().forward(x, context, **masks)
        rope: Any = self.rope
        kernel: Any = self.kernel
        halves = (2, self.head_dim // 2) if rope and rope.rotate is rotate_halves else None
        heads = Heads(self.head_dim, kernel.causal, kernel.scale, rope and turns(rope, x), halves)
        mixed = AttentionFunction.apply(x, heads, *weights_of(self.q_proj, self.k_proj, self.v_proj))  # type: ignore[no-untyped-call]
        out: Tensor = self.o_proj(mixed)
        return out


class LeanCachedAttention(CachedAttention, LeanAttention):  # type: ignore[misc]
    """Lean in training, and cached in generation."""
