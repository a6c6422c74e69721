"""Runs torch's functions during a capture, where the shapes of their results matter and few values do."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from netdsl.importer.arguments import mapped, tensors_in

_COSTLY = ("conv", "linear", "matmul", "bmm", "addmm", "scaled_dot_product_attention")


class Runner:
    """A costly call like an earlier one, in all but its tensors' values, gets a copy of that one's result."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Tensor] = {}

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], needs_values: bool) -> Any:
        if function is F.batch_norm and args[1] is not None:
            # Training would change the statistics, and refuse a single value.
            kwargs = kwargs | {"training": False}
        tensors = list(tensors_in([args, kwargs]))
        is_meta = any(tensor.is_meta for tensor in tensors)
        # Without values every function is costly, as torch then works its shapes out in Python.
        is_costly = not needs_values and (is_meta or function.__name__.startswith(_COSTLY))
        key = (function, repr(mapped(_form, (args, kwargs)))) if is_costly else None
        if (known := self._results.get(key)) is not None:
            return _copy(known)
        if is_meta:
            # A model without weights keeps its buffers, whose values the file needs.
            args, kwargs = mapped(lambda x: x.to("meta") if isinstance(x, Tensor) else x, (args, kwargs))
            tensors = list(tensors_in([args, kwargs]))
        with torch.no_grad():
            result = function(*args, **kwargs)
        if (
            key
            and isinstance(result, Tensor)
            and all(result.untyped_storage() is not x.untyped_storage() for x in tensors)
        ):
            self._results[key] = _copy(result)
        return result


def _form(item: Any) -> Any:
    return (
        (tuple(item.shape), item.stride(), item.dtype, item.is_meta)
        if isinstance(item, Tensor) and not item.is_sparse
        else item
    )


def _copy(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return tensor.clone()
