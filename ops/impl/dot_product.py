import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.fx.wrap
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, **options: Any) -> Tensor:
    """torch's fused attention. With `causal`, the queries are at the positions of the last keys."""
    queries, keys, grouped = q.shape[2], k.shape[2], bool(q.shape[1] > k.shape[1])
    may_hide_all = mask is not None and mask.dtype == torch.bool
    if causal and (mask is not None or queries != keys):
        earlier = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        mask, causal = earlier if mask is None else earlier & mask, False
    if grouped and not q.is_cpu and (mask is not None or q.element_size() > 2):
        # On a GPU, only a kernel of quadratic memory would share the key heads here.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        grouped = False
    if not may_hide_all:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped, **options)
    blind = ~mask.any(-1, keepdim=True)  # A query that sees no key gives 0, where some back ends give NaN.
    out = F.scaled_dot_product_attention(q, k, v, mask | blind, enable_gqa=grouped, **options)
    return torch.where(blind, 0.0, out)


class DotProduct(nn.Module):
    """softmax(q @ k.T * scale) @ v over the keys that `mask` [B, S] keeps. Heads may share their keys."""

    def __init__(self, causal: bool = False, scale: float | None = None, dropout: float = 0.0) -> None:
        super().__init__()
        self.causal, self.scale, self.dropout = causal, scale, dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = None if mask is None else mask[:, None, None]
        dropout = self.dropout if self.training else 0.0
        return attend(q, k, v, mask, self.causal, dropout_p=dropout, scale=self.scale)


def score_positions(queries: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions of the rows [T, 1] and columns [S] of the scores. The queries are at the last keys."""
    return torch.arange(keys - queries, keys, device=device)[:, None], torch.arange(keys, device=device)


@torch.fx.wrap
def for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Repeats the keys or values that heads share."""
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


class MaskedDotProduct(DotProduct):
    """With any mask, biases and a soft cap of the scores."""

    def __init__(
        self, cap: float | None = None, position_bias: nn.Module | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.cap, self.position_bias = cap, position_bias

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, score_bias: Tensor | None = None
    ) -> Tensor:
        if mask is not None:  # [B, S] or [B, T, S]
            mask = mask.reshape(mask.shape[0], 1, -1, mask.shape[-1])
        if score_bias is not None:  # [B, T, S] or [B, heads, T, S]
            shape = score_bias.shape
            score_bias = score_bias.reshape(shape[0], -1, shape[-2], shape[-1]).to(q.dtype)
        return self.by_position(q, k, v, mask, score_bias)

    def by_position(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, score_bias: Tensor | None
    ) -> Tensor:
        if mask is None and score_bias is None and self.position_bias is None and self.cap is None:
            # Without an optional mask, the kernel needs no T x T tensor.
            return DotProduct.forward(self, q, k, v)
        bias = self.positional(q, *score_positions(q.shape[2], k.shape[2], q.device))
        return self.masked(q, k, v, bias, mask, score_bias)

    def positional(self, q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """What the positions alone add to the scores: -inf hides a key."""
        bias = q.new_zeros(1, 1) if self.position_bias is None else self.position_bias(q, rows, columns)
        visible = self.visible(rows, columns)
        return bias if visible is None else torch.where(visible, bias, -math.inf)

    def visible(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        return rows >= columns if self.causal else None

    def masked(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, score_bias: Tensor | None
    ) -> Tensor:
        if mask is None and score_bias is None:
            return self.mix(q, k, v, bias)
        if score_bias is not None:
            bias = bias + score_bias
        if mask is not None:
            bias = torch.where(mask, bias, -math.inf)
        # The softmax of a fully hidden row is NaN on some back ends, so open that row and zero its result.
        blind = (top := bias.detach().amax(-1, keepdim=True)) == -math.inf
        if score_bias is not None and torch.is_grad_enabled():
            # Such a bias leaves nothing of the scores, and the fused kernel's gradients would be far off.
            q, bias = q * (top > -1e9), torch.where(top > -1e9, bias, bias.detach() - top)
        return torch.where(blind, 0.0, self.mix(q, k, v, bias.masked_fill(blind, 0.0)))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if self.cap is None:
            return attend(q, k, v, bias, False, dropout_p=dropout, scale=self.scale)
        k, v = for_each_head(k, q), for_each_head(v, q)
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = torch.add(bias, torch.tanh((q * (scale / self.cap)) @ k.mT), alpha=self.cap)
        return F.dropout(scores.softmax(-1), dropout) @ v


class BareAttention(nn.Module):
    """An attention kernel as a layer of its own, without projections."""

    def __init__(self, kernel: nn.Module, has_heads: bool = True) -> None:
        super().__init__()
        self.kernel, self.has_heads = kernel, has_heads

    def forward(self, q: Tensor, k: Tensor, v: Tensor, cache: Any = None, **masks: Tensor) -> Tensor:
        if not self.has_heads:
            q, k, v = q[:, None], k[:, None], v[:, None]
        out: Tensor = (
            self.kernel(q, k, v, **masks) if cache is None else cache.attend(self.kernel, q, k, v, **masks)
        )
        return out if self.has_heads else out[:, 0]
