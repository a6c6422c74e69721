"""Layers with the keys of torch's `parametrizations.weight_norm`, whose own cannot be pickled or reset."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convolution import Conv


class NormedWeight(nn.Module):
    """A length `original0` and a direction `original1` for each slice of a weight along `dim`."""

    def __init__(self, shape: Sequence[int], dim: int = 0) -> None:
        super().__init__()
        self.axes = [axis for axis in range(len(shape)) if axis != dim]
        self.original0 = nn.Parameter(torch.empty([n if axis == dim else 1 for axis, n in enumerate(shape)]))
        self.original1 = nn.Parameter(torch.empty(shape))
        self.bound = self.original1.shape[1:].numel() ** -0.5
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.uniform_(self.original1, -self.bound, self.bound)
        self.original0.copy_(self.norms())

    def norms(self) -> Tensor:
        """In at least float32, since the squares can overflow or vanish in float16."""
        dtype = torch.promote_types(self.original1.dtype, torch.float32)
        norms: Tensor = torch.linalg.vector_norm(self.original1, dim=self.axes, keepdim=True, dtype=dtype)
        return norms

    def forward(self) -> Tensor:
        return (self.original1 * (self.original0 / self.norms())).to(self.original1.dtype)


class Parametrizations(nn.Module):
    def __init__(self, shape: Sequence[int], dim: int = 0) -> None:
        super().__init__()
        self.weight = NormedWeight(shape, dim)

    def reset(self, bias: Tensor | None) -> None:
        self.weight.reset_parameters()
        if bias is not None:
            nn.init.uniform_(bias, -self.weight.bound, self.weight.bound)


class WeightNormLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.parametrizations = Parametrizations((out_features, in_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.parametrizations.reset(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.parametrizations.weight(), self.bias)


class WeightNormConv(Conv):
    def __init__(self, *sizes: Any, dim: int = 0, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.parametrizations = Parametrizations(self.weight.shape, dim)
        del self.weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not hasattr(self, "weight"):  # `Conv` calls this too, before its weight is replaced.
            self.parametrizations.reset(self.bias)

    def kernel(self) -> Tensor:
        weight: Tensor = self.parametrizations.weight()
        return weight
