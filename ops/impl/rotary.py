import math
from typing import Any

import torch
from torch import Tensor, nn

from .attention import merge_heads, split_heads
from .embedding import geometric_frequencies, token_positions


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each feature of the first half with its counterpart in the second."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


def rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each even feature with the one after it."""
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2)


class Rotary(nn.Module):
    """Rotary positions for [B, heads, T, dim]. It stores no table, which a cast to 16 bits would round."""

    def __init__(
        self, dim: int, theta: float = 1e4, scaling: Any = None, gain: float = 1, rotate: Any = rotate_halves
    ) -> None:
        super().__init__()
        self.dim, self.theta, self.scaling, self.gain, self.rotate = dim, theta, scaling, gain, rotate

    def angles(self, positions: Tensor, pairs: int) -> Tensor:
        frequencies = geometric_frequencies(pairs, self.theta, positions)
        if self.scaling is not None:
            frequencies = self.scaling(frequencies, pairs, self.theta)
        return positions[..., None] * frequencies

    def forward(self, *tensors: Tensor, positions: Tensor | None = None) -> list[Tensor]:
        angles = self.angles(token_positions(tensors[0], positions).unsqueeze(-2), self.dim // 2)
        cos, sin = (x if self.gain == 1 else x * self.gain for x in (angles.cos(), angles.sin()))
        return [self.rotate(x, cos.to(x.dtype), sin.to(x.dtype)) for x in tensors]


def grid_coordinates(cells: Tensor, grid: tuple[int, ...]) -> list[Tensor]:
    """Where row-major cell numbers lie on each axis of a grid."""
    return [cells // math.prod(grid[axis + 1 :]) % size for axis, size in enumerate(grid)]


class GridRotary(Rotary):
    """Rotary positions on a grid: each axis turns its own share of the feature pairs."""

    def __init__(self, dim: int, grid: tuple[int, ...], **options: Any) -> None:
        super().__init__(dim, **options)
        self.grid = grid

    def angles(self, positions: Tensor, pairs: int) -> Tensor:
        parts = []
        for axis, coordinate in enumerate(grid_coordinates(positions, self.grid)):
            parts.append(super().angles(coordinate, len(range(axis, pairs, len(self.grid)))))
        return torch.cat(parts, dim=-1)


def grid_positions(x: Tensor, grid: tuple[int, ...]) -> Tensor:
    """[axes, 1, T]: the coordinates of the tokens of [..., T, D]."""
    cells = torch.arange(x.shape[-2], device=x.device)
    # Without `%`, which torch cannot write to ONNX for a free size.
    wholes = [cells // math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    inner = [wholes[axis] - wholes[axis - 1] * grid[axis] for axis in range(1, len(grid))]
    return torch.stack([wholes[0], *inner])[:, None]


class FreeGridRotary(Rotary):
    """As `GridRotary`, for a grid that changes from call to call. It is given the `grid_positions`."""

    def __init__(self, dim: int, axes: int, **options: Any) -> None:
        super().__init__(dim, **options)
        self.axes = axes

    def angles(self, positions: Tensor, pairs: int) -> Tensor:
        parts = []
        for axis in range(self.axes):
            parts.append(super().angles(positions[axis], len(range(axis, pairs, self.axes))))
        return torch.cat(parts, dim=-1)


class PartialRotary(nn.Module):
    """Rotates the leading features of each head, and passes the rest through."""

    def __init__(self, rope: Rotary) -> None:
        super().__init__()
        self.rope = rope

    def forward(self, *tensors: Tensor, positions: Tensor | None = None) -> list[Tensor]:
        rotated = self.rope(*[x[..., : self.rope.dim] for x in tensors], positions=positions)
        return [torch.cat((a, x[..., self.rope.dim :]), -1) for a, x in zip(rotated, tensors, strict=True)]


class RotaryLayer(nn.Module):
    """Rotates one tensor: [B, heads, T, d], or [B, T, heads * head_dim] if `head_dim` is given."""

    def __init__(self, rope: nn.Module, head_dim: int | None = None) -> None:
        super().__init__()
        self.rope, self.head_dim = rope, head_dim

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        heads = x if self.head_dim is None else split_heads(x, self.head_dim)
        rotated: Tensor = self.rope(heads, positions=positions)[0]
        return rotated if self.head_dim is None else merge_heads(rotated)


class LinearScaling:
    """Slows every frequency alike."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, frequencies: Tensor, pairs: int, theta: float) -> Tensor:
        return frequencies / self.factor


class NtkScaling:
    """Raises theta so that the fastest frequency stays, and the slowest is slowed by `factor`."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, frequencies: Tensor, pairs: int, theta: float) -> Tensor:
        return geometric_frequencies(pairs, theta * self.factor ** (pairs / max(pairs - 1, 1)), frequencies)


class Llama3Scaling:
    """Slows frequencies that make under `low` turns in the original length, and keeps those over `high`."""

    def __init__(self, factor: float, length: int = 8192, low: float = 1.0, high: float = 4.0) -> None:
        self.factor, self.length, self.low, self.high = factor, length, low, high

    def __call__(self, frequencies: Tensor, pairs: int, theta: float) -> Tensor:
        turns = frequencies * (self.length / math.tau)
        kept = ((turns - self.low) / (self.high - self.low)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class YarnScaling:
    """Blends, pair by pair, from keeping a frequency that makes `high` turns to slowing one with `low`."""

    def __init__(
        self, factor: float, length: int = 4096, low: float = 1.0, high: float = 32.0, truncate: bool = True
    ) -> None:
        self.factor, self.length, self.turns, self.truncate = factor, length, (high, low), truncate

    def __call__(self, frequencies: Tensor, pairs: int, theta: float) -> Tensor:
        # The fractional indices of the pairs that make that many turns in the original length.
        start, end = [pairs * math.log(self.length / math.tau / n) / math.log(theta) for n in self.turns]
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        index = torch.arange(pairs, dtype=frequencies.dtype, device=frequencies.device)
        slowed = ((index - start) / (end - start or 1e-3)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.factor, slowed)


class PairScaling:
    """Slows each frequency by a factor of its own, as LongRoPE does."""

    def __init__(self, factors: tuple[float, ...]) -> None:
        self.factors = factors

    def __call__(self, frequencies: Tensor, pairs: int, theta: float) -> Tensor:
        return frequencies / frequencies.new_tensor(self.factors)
