import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .dot_product import score_positions
from .embedding import LearnedTable
from .rotary import grid_coordinates


class Alibi(nn.Module):
    """Lowers each score in proportion to the distance, with a fixed slope for each head."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        # Heads past a power of two take the slopes that lie between those of the others.
        whole = 1 << (heads.bit_length() - 1)
        steps = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
        self.slopes = [2 ** (-8 * step / whole) for step in steps]

    def forward(self, q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return q.new_tensor(self.slopes).view(1, -1, 1, 1) * -(rows - columns).abs()


class GridBias(LearnedTable):
    """Swin's bias: one learned value for each head and each offset between two cells of a grid."""

    def __init__(self, grid: tuple[int, ...], heads: int) -> None:
        super().__init__(math.prod(2 * size - 1 for size in grid), heads)
        self.grid = grid

    def number(self, cells: Tensor) -> Tensor:
        """Numbered on the larger grid of offsets, two cells differ by the number of their offset."""
        numbers = torch.zeros_like(cells)
        for size, coordinate in zip(self.grid, grid_coordinates(cells, self.grid), strict=True):
            numbers = numbers * (2 * size - 1) + coordinate
        return numbers

    def forward(self, q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        offsets = self.number(rows) - self.number(columns) + self.weight.shape[0] // 2
        offsets = offsets.reshape(-1, offsets.shape[-2], offsets.shape[-1])
        return F.embedding(offsets, self.weight).permute(0, 3, 1, 2).to(q.dtype)


class BucketBias(LearnedTable):
    """T5's bias: short distances have a bucket each, and longer ones share logarithmically wider buckets."""

    def __init__(
        self, heads: int, buckets: int = 32, max_distance: int = 128, bidirectional: bool = True
    ) -> None:
        super().__init__(buckets, heads)
        self.per_side = buckets // 2 if bidirectional else buckets
        self.max_distance, self.bidirectional = max_distance, bidirectional

    def bucket(self, behind: Tensor) -> Tensor:
        distance = behind.abs() if self.bidirectional else behind.clamp(min=0)
        exact = self.per_side // 2
        growth = torch.log(distance.clamp(min=exact).float() / exact) / math.log(self.max_distance / exact)
        shared = (exact + (growth * (self.per_side - exact)).long()).clamp(max=self.per_side - 1)
        bucket = torch.where(distance < exact, distance, shared)
        return bucket + (behind < 0) * self.per_side if self.bidirectional else bucket

    def forward(self, x: Tensor, cache: Any = None) -> Tensor:
        if cache is not None:
            cache.state()
        earlier = 0 if cache is None else cache.length
        rows, columns = score_positions(x.shape[1], earlier + x.shape[1], x.device)
        return F.embedding(self.bucket(rows - columns), self.weight).permute(2, 0, 1)[None].contiguous()
