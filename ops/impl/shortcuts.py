"""Shorter ways through common layers, for the steps of generation.

Between two matrix-vector products the processor's caches are cold, so every module call and small kernel
counts. A shortcut is taken only where no hook, adapter or patch would notice.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .cache import Cache
from .feed_forward import GatedFeedForward
from .normalization import RMSNorm

Function = Callable[[Tensor], Tensor]


def is_bare(layer: nn.Module, kind: type | None = None) -> bool:
    """Whether a layer is of exactly this class, and no hook or patch would miss it if it were not called."""
    everywhere = nn.modules.module
    return type(layer) is (kind or type(layer)) and not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or "forward" in vars(layer)
    )


def matrix_products(*layers: nn.Module) -> list[Function] | None:
    """Linear layers as functions of a matrix, unless any of them is more than its weights."""
    products: list[Function] = []
    for layer in layers:
        if not is_bare(layer, nn.Linear) or type(layer.weight) is not nn.Parameter:
            return None
        product = torch.mm if layer.bias is None else partial(torch.addmm, layer.bias)
        products.append(partial(product, mat2=layer.weight.T))
    return products


def by_shortcut(
    layer: nn.Module, x: Tensor, cache: Cache | None, find: Callable[..., Function | None]
) -> Tensor:
    """Runs a layer without state, by the shortcut that `find` gives for it if there is one."""
    if cache is None:
        return layer(x)  # type: ignore[no-any-return]
    cache.state()
    return (cache.shortcut(layer, find) or layer)(x)  # type: ignore[no-any-return]


def quick_norm(norm: RMSNorm) -> Function | None:
    """One vector on the CPU takes two kernels here, where torch's RMS norm takes seven."""
    if not is_bare(norm, RMSNorm) or not norm.weight.is_cpu or norm.weight.dtype.itemsize < 4:
        return None
    weight, width, eps = norm.weight, norm.width, norm.eps
    zero, dtype = weight.new_zeros(()), weight.dtype

    def run(x: Tensor) -> Tensor:
        if x.numel() != width or x.dtype != dtype:
            return norm.forward(x)
        length = torch.linalg.vector_norm(x).item()
        return torch.addcmul(zero, x, weight, value=(length * length / width + eps) ** -0.5)

    return run


def quick_gated(block: GatedFeedForward) -> Function | None:
    products = is_bare(block, GatedFeedForward) and matrix_products(block.gate, block.up, block.down)
    if not products:
        return None
    (gate, up, down), activation = products, block.activation

    def run(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        gates, values = gate(rows), up(rows)
        return down(values.mul_(activation(gates))).view_as(x)

    return run
