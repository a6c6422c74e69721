"""Attention within a window, in memory that is linear in the length.

A long sequence is cut into blocks of queries, each with the keys that it can reach, and the blocks are folded
into the batch. A short one is a single block, which needs no copies.
"""

from typing import Any

import torch
from torch import Tensor

from .dot_product import MaskedDotProduct, score_positions


@torch.fx.wrap
def block_positions(q: Tensor, k: Tensor, window: int, causal: bool) -> tuple[Tensor, Tensor]:
    """The positions of the rows [blocks, 1, size, 1] and columns [blocks, 1, 1, span] of the scores."""
    queries, keys, size = q.shape[2], k.shape[2], max(window, 32)
    span = size + (window - 1) * (1 if causal else 2)
    # An exported program cannot choose by the length.
    if isinstance(queries, torch.SymInt) or queries <= span:
        rows, columns = score_positions(queries, keys, q.device)
        return rows.view(1, 1, -1, 1), columns.view(1, 1, 1, -1)
    blocks = (queries + size - 1) // size
    starts = keys - queries + size * torch.arange(blocks, device=q.device).view(-1, 1, 1, 1)
    rows = (starts + torch.arange(size, device=q.device)[:, None]).clamp(max=keys - 1)
    return rows, (starts - window + 1).clamp(0, keys - span) + torch.arange(span, device=q.device)


@torch.fx.wrap
def to_blocks(x: Tensor, positions: Tensor) -> Tensor:
    """[B, heads, T, d] -> [B * blocks, heads, size, d]"""
    if positions.shape[0] == 1:
        return x
    picked = x.transpose(1, 2).index_select(1, positions.flatten())
    return torch.unflatten(picked, 1, (positions.shape[0], -1)).flatten(0, 1).transpose(1, 2)


@torch.fx.wrap
def from_blocks(x: Tensor, q: Tensor, rows: Tensor) -> Tensor:
    if rows.shape[0] == 1:
        return x
    by_example = torch.unflatten(x.transpose(1, 2), 0, (q.shape[0], rows.shape[0]))
    return by_example.flatten(1, 2)[:, : q.shape[2]].transpose(1, 2)


@torch.fx.wrap
def for_each_example(bias: Tensor, q: Tensor) -> Tensor:
    return bias if bias.shape[0] == 1 else bias.expand(q.shape[0], -1, -1, -1, -1).flatten(0, 1)


@torch.fx.wrap
def scores_to_blocks(x: Tensor, q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[B, heads, T, S] -> [B * blocks, heads, size, span], where B, heads and T may be 1."""
    if rows.shape[0] == 1:
        return x
    picked = x[:, :, 0 if x.shape[2] == 1 else rows[:, 0], columns[:, 0]]
    return picked.expand(q.shape[0], -1, -1, -1, -1).transpose(1, 2).flatten(0, 1)


class WindowedDotProduct(MaskedDotProduct):
    """A query sees only the keys that are less than `window` positions away."""

    def __init__(self, window: int, **options: Any) -> None:
        super().__init__(**options)
        self.window = window

    def visible(self, rows: Tensor, columns: Tensor) -> Tensor:
        return (columns > rows - self.window) & (columns < rows + (1 if self.causal else self.window))

    def by_position(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, score_bias: Tensor | None
    ) -> Tensor:
        rows, columns = block_positions(q, k, self.window, self.causal)
        bias = for_each_example(self.positional(q, rows, columns), q)
        rows = rows - (k.shape[2] - q.shape[2])
        if mask is not None:
            mask = scores_to_blocks(mask, q, rows, columns)
        if score_bias is not None:  # A cache drops old keys, which the bias still covers.
            score_bias = scores_to_blocks(score_bias[..., -k.shape[2] :], q, rows, columns)
        blocks = to_blocks(q, rows), to_blocks(k, columns), to_blocks(v, columns)
        out: Tensor = from_blocks(self.masked(*blocks, bias, mask, score_bias), q, rows)
        return out
