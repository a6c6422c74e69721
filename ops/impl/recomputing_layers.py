"""What `apply_recompute` turns layers into. Each only says which part of its parent may run again."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .attention import Attention
from .feed_forward import FeedForward, GatedFeedForward, gelu_tanh
from .normalization import RMSNorm
from .recompute import (
    is_recomputable,
    is_recording,
    may_be_overwritten,
    recomputable,
    recomputed,
    saving_recipes,
)
from .rotary import Rotary

# Another activation may be random, or have weights or hooks.
PURE_ACTIVATIONS = (F.silu, F.gelu, gelu_tanh)


class RecomputingRMSNorm(RMSNorm):
    same_as = RMSNorm

    def normalize(self, x: Tensor, weight: Tensor) -> Tensor:
        return recomputed(super().normalize, x, weight)


class RecomputingLayerNorm(nn.LayerNorm):
    same_as = nn.LayerNorm

    def forward(self, x: Tensor) -> Tensor:
        if not is_recording(x):
            return super().forward(x)
        inputs = x, self.weight, self.bias
        return recomputable(self.normalize(*inputs), self.normalize, *inputs)

    def normalize(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class RecomputingGatedFeedForward(GatedFeedForward):
    same_as = GatedFeedForward

    def hidden(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.activation in (*PURE_ACTIVATIONS, F.relu):
            return recomputed(super().hidden, gate, up)
        return super().hidden(gate, up)

    def forward(self, x: Tensor) -> Tensor:
        with saving_recipes(self, x):
            return super().forward(x)


class RecomputingFeedForward(FeedForward):
    same_as = FeedForward

    def hidden(self, up: Tensor) -> Tensor:
        out = super().hidden(up)
        return recomputable(out, self.activation, up) if self.activation in PURE_ACTIVATIONS else out

    def forward(self, x: Tensor) -> Tensor:
        with saving_recipes(self, x):
            return super().forward(x)


class RecomputableProducts(TorchFunctionMode):
    """It sees the arithmetic of a projection itself, which a LoRA adapter scales and adds to."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if func is F.conv2d or (func is F.linear and not kwargs):
            return recomputable(out, partial(func, **kwargs or {}), *args)
        if func not in (Tensor.add, Tensor.mul) or kwargs or not is_recomputable(args[0]):
            return out
        if isinstance(other := args[1], int | float):
            return recomputable(out, lambda x: func(x, other), args[0])
        return recomputable(out, func, *args) if is_recomputable(other) else out


class RecomputingAttention(Attention):
    same_as = Attention

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # Two more products are the price of halving a Llama's activations. No other model pays it.
        if not (is_recording(x) and getattr(self.rope, "is_recomputing", False)) or may_be_overwritten(self):
            return super().keys_and_values(x)
        with RecomputableProducts():
            return super().keys_and_values(x)

    def merge(self, heads: Tensor) -> Tensor:
        out = super().merge(heads)
        is_copy = is_recording(heads) and heads.is_contiguous()
        return recomputable(out, super().merge, heads) if is_copy else out

    def forward(self, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        with saving_recipes(self, x):
            return super().forward(x, *args, **keywords)


class RecomputingRotary(Rotary):
    same_as = Rotary
    is_recomputing = True

    def forward(self, *tensors: Tensor, positions: Tensor | None = None) -> list[Tensor]:
        if not is_recording(tensors[-1]):
            return super().forward(*tensors, positions=positions)
        if positions is not None:
            positions = positions.clone()  # The caller may change its own before the backward pass.
        rotate = partial(super().forward, positions=positions)
        return [
            recomputable(out, lambda x: rotate(x)[0], x) if is_recording(x) and is_recomputable(x) else out
            for x, out in zip(tensors, rotate(*tensors), strict=True)
        ]
