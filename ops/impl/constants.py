import torch
from torch import Tensor, nn


class FollowsDtype(nn.Module):
    """Knows the model's dtype without holding weights: `.to()` and `.half()` convert an empty buffer."""

    marker: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("marker", torch.empty(0), persistent=False)

    def reset_parameters(self) -> None:
        """The buffer has no values to reset."""


class CastToCompute(FollowsDtype):
    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.marker.dtype)


class Constant(FollowsDtype):
    def __init__(self, shape: tuple[int, ...], value: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        self.value = value

    def forward(self, x: Tensor) -> Tensor:
        return x.new_full((x.shape[0], *self.shape), self.value, dtype=self.marker.dtype)


class LearnedTensor(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.shape = shape
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.expand(x.shape[0], *self.shape)
