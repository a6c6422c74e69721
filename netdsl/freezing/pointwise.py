"""Activations and sums that overwrite their input."""

from collections.abc import Callable
from functools import partial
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
    return Activation(*activation).in_place(x)


def add_(target: Tensor, other: Any) -> Tensor:
    """`target + other`, in place if the result has the target's shape and dtype."""
    fits = isinstance(other, Tensor) and target.shape == other.shape and target.dtype == other.dtype
    return target.add_(other) if fits else target + other
