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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=causal, scale=self.scale, enable_gqa=self.grouped
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v, None, self.causal)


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

    def visible(self, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor | None:
        if mask is not None:  # [B, S] or [B, T, S]
            mask = mask.reshape(mask.shape[0], 1, -1, mask.shape[-1])
        if not self.causal and self.window is None:
            return mask
        distance = look_back(q.shape[2], k.shape[2], q.device)
        near = distance >= 0 if self.window is None else distance.abs() < self.window
        if self.causal and self.window is not None:
            near = near & (distance >= 0)
        return near if mask is None else near & mask

    def bias(self, q: Tensor, k: Tensor, extra: Tensor | None) -> Tensor | None:
        if extra is not None:  # [B, T, S] or [B, heads, T, S]
            extra = extra.reshape(extra.shape[0], -1, extra.shape[-2], extra.shape[-1]).to(q.dtype)
        if self.position_bias is None:
            return extra
        bias: Tensor = self.position_bias(q, k).to(q.dtype)
        return bias if extra is None else bias + extra

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, score_bias: Tensor | None = None
    ) -> Tensor:
        visible, bias = self.visible(q, k, mask), self.bias(q, k, score_bias)
        if visible is not None and bias is not None:
            bias = torch.where(visible, bias, -math.inf)
        return self.attend(q, k, v, visible if bias is None else bias, causal=False)


class CappedDotProduct(MaskedDotProduct):
    """Squashes the scores to `cap * tanh(scores / cap)` first, which the fused kernel cannot do."""

    def __init__(self, cap: float, **options: Any) -> None:
        super().__init__(**options)
        self.cap = cap

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, score_bias: Tensor | None = None
    ) -> Tensor:
        if self.grouped:
            k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v)]
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = torch.tanh((q * (scale / self.cap)) @ k.mT) * self.cap
        visible, bias = self.visible(q, k, mask), self.bias(q, k, score_bias)
        if bias is not None:
            scores = scores + bias
            # A bias of -inf is a mask too.
            visible = bias != -math.inf if visible is None else visible & (bias != -math.inf)
        if visible is None:
            return F.dropout(scores.softmax(-1), self.dropout, self.training) @ v
        # A finite floor keeps the softmax of a fully masked row defined; that row is zeroed afterwards.
        weights = torch.where(visible, scores, torch.finfo(scores.dtype).min).softmax(-1)
        return (F.dropout(weights, self.dropout, self.training) @ v) * visible.any(-1, keepdim=True)


class SingleHead(nn.Module):
    """Runs an attention kernel on tensors that have no axis of heads."""

    def __init__(self, kernel: nn.Module) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **masks: Tensor) -> Tensor:
        out: Tensor = self.kernel(q[:, None], k[:, None], v[:, None], **masks)
        return out[:, 0]
