from collections.abc import Callable
from typing import Any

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


class Arange(FollowsDtype):
    def forward(self, start: int, end: int | None = None, step: int = 1) -> Tensor:
        if end is None:
            return torch.arange(start, device=self.marker.device)
        return torch.arange(start, end, step, device=self.marker.device)


class Filled(FollowsDtype):
    def forward(self, size: tuple[int, ...], value: float, dtype: torch.dtype | None = None) -> Tensor:
        return self.marker.new_full(size, value, dtype=dtype)


def refill(module: "FixedTensor", _: object) -> None:
    module.reset_parameters()


class FixedTensor(nn.Module):
    """No checkpoint holds its values, so loading one restores them too, as is needed after `to_empty`."""

    value: Tensor

    def __init__(self, elements: Any, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.elements = elements
        self.register_buffer("value", torch.tensor(elements, dtype=dtype), persistent=False)
        after_loading: Callable[..., object] = self.register_load_state_dict_post_hook
        after_loading(refill)

    def reset_parameters(self) -> None:
        self.value = self.value.new_tensor(self.elements)

    def forward(self) -> Tensor:
        return self.value
