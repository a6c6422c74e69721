"""Writes a safetensors file one tensor at a time.

The library's writer wants all tensors at once, and leaves a temporary file behind if the process is ended.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from netdsl.checkpoints.headers import DTYPES
from netdsl.files import opened_to_replace
from netdsl.runtime.weights.reading import dtype_name

_CODES = {name: code for code, (_, name) in DTYPES.items()}


class Pending(NamedTuple):
    """A tensor that is made only while it is written."""

    make: Callable[[], Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @classmethod
    def of(cls, make: Callable[[], Tensor]) -> "Pending":
        tensor = make()
        return cls(make, tuple(tensor.shape), tensor.dtype, tensor.nbytes)


def write_tensors(
    path: str | os.PathLike[str], tensors: Mapping[str, Pending], metadata: Mapping[str, str]
) -> None:
    # Wide types come first, so that each tensor is aligned.
    order = sorted(tensors, key=lambda key: (-tensors[key].dtype.itemsize, key))
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    position = 0
    for key in order:
        _, shape, dtype, nbytes = tensors[key]
        if dtype_name(dtype) not in _CODES:
            raise ValueError(f"`{key}` is {dtype_name(dtype)}, which cannot be saved")
        offsets = position, position + nbytes
        header[key] = {"dtype": _CODES[dtype_name(dtype)], "shape": shape, "data_offsets": offsets}
        position += nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with opened_to_replace(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            file.write(_raw(tensors[key].make()).numpy().data)


def _raw(tensor: Tensor) -> Tensor:
    # A tensor of one element counts as contiguous whatever its stride, and has no view as bytes.
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    raw = flat.view(torch.uint8)
    return raw.view(-1, tensor.element_size()).flip(1).flatten() if sys.byteorder == "big" else raw
