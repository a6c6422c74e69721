from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .normalization import unit_length


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[B, T, heads * head_dim] -> [B, heads, T, head_dim]"""
    return torch.unflatten(x, -1, (-1, head_dim)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """[B, heads, T, head_dim] -> [B, T, heads * head_dim]"""
    return x.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Projects to heads and back. `kernel` mixes the values. A `cache` holds earlier keys and values."""

    def __init__(
        self,
        width: int,
        heads: int,
        kernel: nn.Module,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        context_width: int | None = None,
        bias: bool = True,
        k_bias: bool | None = None,
        out_bias: bool | None = None,
        linear: Callable[..., nn.Module] = nn.Linear,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        rope: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim or width // heads
        kv_width = (kv_heads or heads) * self.head_dim
        self.q_proj = linear(width, heads * self.head_dim, bias=bias)
        self.k_proj = linear(context_width or width, kv_width, bias=bias if k_bias is None else k_bias)
        self.v_proj = linear(context_width or width, kv_width, bias=bias)
        self.o_proj = linear(heads * self.head_dim, width, bias=bias if out_bias is None else out_bias)
        self.q_norm, self.k_norm, self.rope, self.kernel = q_norm, k_norm, rope, kernel

    def queries(self, x: Tensor) -> Tensor:
        q = split_heads(self.q_proj(x), self.head_dim)
        return q if self.q_norm is None else self.q_norm(q)

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        k, v = split_heads(self.k_proj(x), self.head_dim), split_heads(self.v_proj(x), self.head_dim)
        return k if self.k_norm is None else self.k_norm(k), v

    def merge(self, heads: Tensor) -> Tensor:
        return merge_heads(heads)

    def forward(self, x: Tensor, context: Tensor | None = None, cache: Any = None, **given: Tensor) -> Tensor:
        q = self.queries(x)
        if cache is not None and context is not None:
            state, cache = cache.state(), None
            k, v = state["once"] = state.get("once") or self.keys_and_values(context)
        else:
            k, v = self.keys_and_values(x if context is None else context)
        if self.rope is not None:
            q, k = self.rope(q, k, positions=given.pop("position_ids", cache and cache.positions(x.device)))
        x = self.kernel(q, k, v, **given) if cache is None else cache.attend(self.kernel, q, k, v, **given)
        x = self.merge(x)  # This frees the heads before the result is made.
        out: Tensor = self.o_proj(x)
        return out


class UnitLength(nn.Module):
    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return unit_length(x, eps=self.eps)


class JointAttention(nn.Module):
    """Two streams, each with its own projections, that attend over the tokens of both."""

    def __init__(self, main: Attention, context: Attention) -> None:
        super().__init__()
        self.main, self.context = main, context

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        ours = (self.main.queries(x), *self.main.keys_and_values(x))
        theirs = (self.context.queries(context), *self.context.keys_and_values(context))
        q, k, v = [torch.cat(pair, dim=2) for pair in zip(ours, theirs, strict=True)]
        mixed = merge_heads(self.main.kernel(q, k, v))
        return self.main.o_proj(mixed[:, : x.shape[1]]), self.context.o_proj(mixed[:, x.shape[1] :])
