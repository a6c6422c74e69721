"""What the frozen layers share: weights that are laid out for a kernel when it first runs."""

from typing import Any

import torch
from torch import Tensor, nn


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
