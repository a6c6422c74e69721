"""Writes the values of the original's constant tensors."""

import math
from typing import Any

import torch

from netdsl.printer.literals import literal


def constant_text(op: str, data: torch.Tensor, options: list[str], dtype: str) -> str:
    """A `tensor` or `buffer` that has these values, in a network of this dtype."""
    if data.is_meta:
        data = torch.zeros(data.shape, dtype=data.dtype)
    text = f"{op}({', '.join([literal(_numbers(data)), *options])})"
    written = dtype if data.is_floating_point() else "bool" if data.dtype == torch.bool else "int64"
    wanted = str(data.dtype).removeprefix("torch.")
    return text if wanted == written else f'cast({text}, "{wanted}")'


def _numbers(data: torch.Tensor) -> Any:
    if data.ndim:
        return list(map(_numbers, data)) if data.ndim > 1 or data.is_floating_point() else data.tolist()
    number = data.item()
    return _shortest(number, data.dtype) if isinstance(number, float) and math.isfinite(number) else number


def _shortest(number: float, dtype: torch.dtype) -> float:
    """The number with the fewest digits that is the same in this dtype."""
    rounded = [float(f"{number:.{digits}g}") for digits in range(1, 18)]
    return rounded[torch.tensor(rounded, dtype=dtype).tolist().index(number)]
