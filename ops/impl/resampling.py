from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def antialiased(x: Tensor, **options: Any) -> Tensor:
    """Works in at least float32, since torch has no half-precision kernel for this on the CPU."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    resized: Tensor = F.interpolate(wide, antialias=True, **options)
    return resized.to(x.dtype)


def center_crop(x: Tensor, like: Tensor, axes: int = 2) -> Tensor:
    """The middle of `x`, with the spatial size of `like`."""
    for axis in range(2, 2 + axes):
        x = x.narrow(axis, (x.size(axis) - like.size(axis)) // 2, like.size(axis))
    return x


def channels_to_space(x: Tensor, factor: int, axes: int) -> Tensor:
    """`F.pixel_shuffle` on any number of spatial axes."""
    for axis in reversed(range(2, 2 + axes)):
        x = torch.unflatten(x, 1, (-1, factor)).movedim(2, axis + 1).flatten(axis, axis + 1)
    return x


def space_to_channels(x: Tensor, factor: int, axes: int) -> Tensor:
    """`F.pixel_unshuffle` on any number of spatial axes."""
    for axis in range(2, 2 + axes):
        x = torch.unflatten(x, axis, (-1, factor)).movedim(axis + 1, 2).flatten(1, 2)
    return x


def coordinate_grid(x: Tensor, height: int, width: int) -> Tensor:
    """The (x, y) of every position, from -1 to 1, for each example of `x`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    # `linspace` would fix the sizes in an exported program.
    across = torch.arange(width, dtype=wide, device=x.device)
    down = torch.arange(height, dtype=wide, device=x.device)
    across, down = 2 * across / across[-1].clamp(min=1) - 1, 2 * down / down[-1].clamp(min=1) - 1
    grid = torch.stack([across.expand(height, width), down[:, None].expand(height, width)], dim=-1)
    return grid.to(x.dtype).expand(x.size(0), -1, -1, -1)
