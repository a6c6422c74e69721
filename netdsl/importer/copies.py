"""Copies of a module, so that the user's own is never run or changed."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def copied(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """`convert` gives the data of each parameter and buffer. Ties are kept."""
    memo: dict[int, Any] = {}
    for weight in module.parameters():
        memo[id(weight)] = nn.Parameter(convert(weight.detach()), weight.requires_grad)
    for buffer in module.buffers():
        memo[id(buffer)] = convert(buffer.detach())
    for part in module.modules():
        # torch cannot copy a tensor that has a history, such as the weight that `weight_norm` leaves behind.
        computed = [
            value for value in vars(part).values() if isinstance(value, torch.Tensor) and not value.is_leaf
        ]
        memo.update({id(value): value.detach().clone() for value in computed})
    return copy.deepcopy(module, memo)
