"""Activations, sums and products that overwrite their input."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    #: As oneDNN's operators take it.
    name: str
    scalars: tuple[float, ...] = ()
    algorithm: str = ""

    @property
    def in_place(self) -> Callable[[Tensor], Tensor]:
        return _IN_PLACE[self.name](self)


_IN_PLACE: dict[str, Callable[[Activation], Callable[[Tensor], Tensor]]] = {
    "none": lambda _: lambda x: x,
    "relu": lambda _: torch.relu_,
    "tanh": lambda _: torch.tanh_,
    "sigmoid": lambda _: torch.sigmoid_,
    "swish": lambda _: partial(F.silu, inplace=True),
    "hardswish": lambda _: partial(F.hardswish, inplace=True),
    "hardtanh": lambda a: lambda x: x.clamp_(*a.scalars),
    "leaky_relu": lambda a: lambda x: F.leaky_relu_(x, *a.scalars),
    "gelu": lambda a: partial(torch.ops.aten.gelu_, approximate=a.algorithm),
}
NO_ACTIVATION = Activation("none")


def activate_(x: Tensor, *activation: Any) -> Tensor:
    return _overwriting(activation)(x)


@cache
def _overwriting(activation: tuple[Any, ...]) -> Callable[[Tensor], Tensor]:
    return Activation(*activation).in_place


def _can_hold(target: Any, other: Any) -> bool:
    """Whether the result of combining them has the target's shape and dtype."""
    are_tensors = isinstance(target, Tensor) and isinstance(other, Tensor)
    return are_tensors and target.shape == other.shape and target.dtype == other.dtype


def add_(target: Any, other: Any) -> Any:
    return target.add_(other) if _can_hold(target, other) else target + other


def mul_(target: Any, other: Any) -> Any:
    return target.mul_(other) if _can_hold(target, other) else target * other


def contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value
