"""What the frozen layers share: weights that are laid out for a kernel when it first runs."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

#: Kernels are kept for so many input sizes.
MOST_SIZES = 8
_TRIAL_ROUNDS, _TRIAL_SECONDS = 5, 0.1
_verdicts: dict[object, bool] = {}


class Packing(nn.Module):
    """`packs` is derived from the weights. It is dropped whenever they may change, and is never copied."""

    def __init__(self) -> None:
        super().__init__()
        self.packs: dict[object, Any] = {}

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        self.packs = {}
        return super()._apply(*args, **keywords)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        self.packs = {}
        super()._load_from_state_dict(*args, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "packs": {}}  # type: ignore[no-untyped-call]


def can_pack(x: Tensor) -> bool:
    """The packed kernels take real float32 tensors on the CPU."""
    is_real = type(x) is Tensor and not torch.compiler.is_compiling() and not torch._C._is_tracing()
    return (
        is_real
        and x.is_cpu
        and x.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() > 0
    )


def joined_bias(layers: Sequence[Any], like: Tensor) -> Tensor | None:
    """That of linear layers whose outputs stand side by side."""
    if all(layer.bias is None for layer in layers):
        return None
    return torch.cat(
        [like.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
    )


def is_faster(kind: object, contenders: Callable[[], Sequence[Callable[[], object]]]) -> bool:
    """Whether the first of two kernels beats the usual one, which depends on the processor.

    They are timed once for each kind of job. A choice by timing could differ between runs, so with
    deterministic algorithms the usual one wins.
    """
    if torch.are_deterministic_algorithms_enabled():
        return False
    key = kind, torch.get_num_threads()
    if key not in _verdicts:
        kernels, seconds = contenders(), list[float]()
        # The first round compiles them, so there are at least two.
        while len(seconds) < 4 or (len(seconds) < 2 * _TRIAL_ROUNDS and sum(seconds) < _TRIAL_SECONDS):
            start = perf_counter()
            kernels[len(seconds) % 2]()
            seconds.append(perf_counter() - start)
        _verdicts[key] = min(seconds[::2]) < min(seconds[1::2])
    return _verdicts[key]
