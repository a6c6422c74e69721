import math

import torch
from torch import Tensor, nn


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        # With torch's N(0, 1), a tied output layer would start with huge logits.
        nn.init.normal_(self.weight, std=0.02)


class PaddedEmbedding(Embedding):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.weight[self.padding_idx])


class LearnedTable(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)


class PositionEmbedding(LearnedTable):
    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        return x + (self.weight[: x.shape[1]] if positions is None else self.weight[positions])


class ClassToken(LearnedTable):
    def __init__(self, width: int) -> None:
        super().__init__(1, 1, width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat((self.weight.expand(x.shape[0], -1, -1), x), dim=1)


def token_at_largest_id(x: Tensor, ids: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device), ids.argmax(dim=1)]


@torch.fx.wrap
def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """Angles in 16 bits would be noise, so autocast is kept out."""
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        return x.to(weight.dtype) @ weight


class FourierFeatures(nn.Module):
    frequencies: Tensor

    def __init__(self, width: int, count: int, scale: float = 8.0) -> None:
        super().__init__()
        self.scale = scale
        self.register_buffer("frequencies", torch.empty(width, count))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.frequencies, std=self.scale)

    def forward(self, x: Tensor) -> Tensor:
        angles = math.tau * exact_product(x, self.frequencies)
        return torch.cat((angles.sin(), angles.cos()), dim=-1)


def token_positions(x: Tensor, given: Tensor | None = None) -> Tensor:
    """The positions of the tokens of [..., T, D], in at least float32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return torch.arange(x.shape[-2], dtype=dtype, device=x.device) if given is None else given.to(dtype)


def geometric_frequencies(count: int, base: float, like: Tensor) -> Tensor:
    """Frequencies that fall from 1 towards 1 / base."""
    return torch.pow(base, torch.arange(count, dtype=like.dtype, device=like.device) / -count)


def sinusoids(values: Tensor, count: int, max_period: float, interleaved: bool = False) -> Tensor:
    """Adds a last axis with `count` sines and as many cosines of each value."""
    angles = values[..., None] * geometric_frequencies(count, max_period, values)
    return torch.stack((angles.sin(), angles.cos()), dim=-1 if interleaved else -2).flatten(-2)


class SinusoidalEmbedding(nn.Module):
    like: Tensor

    def __init__(self, count: int, max_period: float = 10000.0) -> None:
        super().__init__()
        self.count, self.max_period = count, max_period
        # Holds nothing, but follows the model's dtype, which integer inputs cannot tell.
        self.register_buffer("like", torch.empty(0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(self.like.dtype, torch.float32))
        return sinusoids(x, self.count, self.max_period).flatten(1).to(self.like.dtype)


class SinusoidalPositions(nn.Module):
    def __init__(self, max_period: float = 10000.0, interleaved: bool = True) -> None:
        super().__init__()
        self.max_period, self.interleaved = max_period, interleaved

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        table = sinusoids(token_positions(x, positions), x.shape[2] // 2, self.max_period, self.interleaved)
        return x + table.to(x.dtype)
