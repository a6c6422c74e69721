"""Activations, sums and products that overwrite their input."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: Each has a twin that takes the same arguments.
ACTIVATIONS: dict[object, Callable[..., Tensor]] = {
    torch.relu: torch.relu_,
    torch.tanh: torch.tanh_,
    torch.sigmoid: torch.sigmoid_,
    F.gelu: torch.ops.aten.gelu_,
}
#: These take `inplace=True`.
FLAGGED_ACTIVATIONS = (F.relu, F.relu6, F.leaky_relu, F.silu, F.hardswish)


def _can_hold(target: Any, other: Any) -> bool:
    """Whether the result of combining them has the target's shape and dtype."""
    are_tensors = isinstance(target, Tensor) and isinstance(other, Tensor)
    return are_tensors and target.shape == other.shape and target.dtype == other.dtype


def add_(target: Any, other: Any) -> Any:
    return target.add_(other) if _can_hold(target, other) else target + other


def mul_(target: Any, other: Any) -> Any:
    return target.mul_(other) if _can_hold(target, other) else target * other


ARITHMETIC: dict[object, Callable[[Any, Any], Any]] = {operator.add: add_, operator.mul: mul_}
