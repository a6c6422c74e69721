import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DotProduct(nn.Module):
    """softmax(q @ k.T * scale) @ v on torch's fused kernel. `grouped` lets query heads share key heads."""

    def __init__(
        self, causal: bool = False, scale: float | None = None, dropout: float = 0.0, grouped: bool = False
    ) -> None:
        super().__init__()
        self.causal, self.scale, self.dropout, self.grouped = causal, scale, dropout, grouped

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=self.causal, scale=self.scale, enable_gqa=self.grouped
        )


def look_back(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys]: how far each key is behind each query. The queries are at the last keys' positions."""
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


class MaskedDotProduct(DotProduct):
    """Adds masks, a sliding window and biases of the scores. A query that sees no key gives zeros."""

    def __init__(
        self, window: int | None = None, position_bias: nn.Module | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.window, self.position_bias = window, position_bias

    def positional(self, q: Tensor, k: Tensor) -> Tensor:
        """What the positions alone add to the scores: -inf hides a key."""
        bias = q.new_zeros(1, 1) if self.position_bias is None else self.position_bias(q, k).to(q.dtype)
        if self.causal or self.window is not None:
            distance = look_back(q.shape[2], k.shape[2], q.device)
            if self.causal:
                bias = torch.where(distance >= 0, bias, -math.inf)
            if self.window is not None:
                bias = torch.where(distance.abs() < self.window, bias, -math.inf)
        return bias

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(
            q, k, v, bias, dropout, scale=self.scale, enable_gqa=self.grouped
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, score_bias: Tensor | None = None
    ) -> Tensor:
        bias = self.positional(q, k)
        if mask is None and score_bias is None:
            return self.attend(q, k, v, bias)
        if score_bias is not None:  # [B, T, S] or [B, heads, T, S]
            shape = score_bias.shape
            bias = bias + score_bias.reshape(shape[0], -1, shape[-2], shape[-1]).to(q.dtype)
        if mask is not None:  # [B, S] or [B, T, S]
            bias = torch.where(mask.reshape(mask.shape[0], 1, -1, mask.shape[-1]), bias, -math.inf)
        # The softmax of a fully hidden row is NaN on some back ends, so open that row and zero its result.
        blind = bias.detach().amax(-1, keepdim=True) == -math.inf
        return torch.where(blind, 0.0, self.attend(q, k, v, bias.masked_fill(blind, 0.0)))


class CappedDotProduct(MaskedDotProduct):
    """Squashes the scores to `cap * tanh(scores / cap)` first, which the fused kernel cannot do."""

    def __init__(self, cap: float, **options: Any) -> None:
        super().__init__(**options)
        self.cap = cap

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        if self.grouped:
            k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v)]
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = torch.add(bias, torch.tanh((q * (scale / self.cap)) @ k.mT), alpha=self.cap)
        return F.dropout(scores.softmax(-1), self.dropout, self.training) @ v


class SingleHead(nn.Module):
    """Runs an attention kernel on tensors that have no axis of heads."""

    def __init__(self, kernel: nn.Module) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **masks: Tensor) -> Tensor:
        out: Tensor = self.kernel(q[:, None], k[:, None], v[:, None], **masks)
        return out[:, 0]
