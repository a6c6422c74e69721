"""Reduces the tokens of [B, T, D] where a bool[B, T] is True. A row without any gives zeros."""

import torch
from torch import Tensor


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)  # A long sum overflows float16.
    total = x.where(mask[..., None], 0).sum(1, dtype=wide)
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).to(x.dtype)


def masked_max(x: Tensor, mask: Tensor) -> Tensor:
    return x.where(mask[..., None], -torch.inf).amax(1).where(mask.any(1, keepdim=True), 0)


def masked_end(x: Tensor, mask: Tensor, last: bool = False) -> Tensor:
    """The first or the last token. `argmax` finds the first of equals."""
    place = (mask.cumsum(1) if last else mask.int()).argmax(1)
    token = x.gather(1, place[:, None, None].expand(-1, 1, x.shape[2])).squeeze(1)
    return token.where(mask.any(1, keepdim=True), 0)
