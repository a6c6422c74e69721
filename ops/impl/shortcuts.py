"""Shorter ways through common layers, for the steps of generation.

Between two matrix-vector products the processor's caches are cold, so every module call and small kernel
counts. A shortcut is taken only where no hook, adapter or patch would notice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .cache import Cache
from .feed_forward import GatedFeedForward
from .normalization import RMSNorm

Function = Callable[[Tensor], Tensor]


def is_bare(layer: nn.Module, kind: type | None = None) -> bool:
    """Whether a layer is of exactly this class, and no hook or patch would miss it if it were not called.

    A subclass that computes the same thing says so with `same_as`.
    """
    everywhere, own = nn.modules.module, type(layer)
    return kind in (None, own, vars(own).get("same_as")) and not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or "forward" in vars(layer)
    )


def are_matrices(*layers: nn.Module) -> bool:
    """Whether these are linear layers that are nothing more than their weights."""
    return all(is_bare(layer, nn.Linear) and type(layer.weight) is nn.Parameter for layer in layers)


def on_rows(layer: Any) -> Function:
    return partial(torch.mm if layer.bias is None else partial(torch.addmm, layer.bias), mat2=layer.weight.T)


def on_columns(layer: Any) -> Function:
    """With the weight on the left, the CPU multiplies a few vectors faster."""
    return layer.weight.mm if layer.bias is None else partial(torch.addmm, layer.bias[:, None], layer.weight)


def side_by_side(*layers: Any) -> Callable[[Tensor], Sequence[Tensor]] | None:
    """Layers that read the same rows, as one function. A frozen layer brings its own, as `together`."""
    kind = type(layers[0])
    if hasattr(kind, "together") and (are_matrices(*layers) or all(is_bare(layer, kind) for layer in layers)):
        return kind.together(*layers)  # type: ignore[no-any-return]
    if not are_matrices(*layers):
        return None
    products = list(map(on_rows, layers))
    return lambda rows: [product(rows) for product in products]


def by_shortcut(
    layer: nn.Module, x: Tensor, cache: Cache | None, find: Callable[..., Function | None]
) -> Tensor:
    """Runs a layer without state, by the shortcut that `find` gives for it if there is one."""
    if cache is None:
        return layer(x)  # type: ignore[no-any-return]
    cache.state(is_steady=True)
    if cache.position is not None:
        return layer(x)  # type: ignore[no-any-return]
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


def frozen_gated(block: GatedFeedForward) -> Function | None:
    inward, outward = side_by_side(block.gate, block.up), side_by_side(block.down)
    if not (inward and outward):
        return None

    def run(x: Tensor) -> Tensor:
        gates, values = inward(x.flatten(0, -2))
        return outward(block.activation(gates).mul_(values))[0].view_as(x)

    return run


def quick_gated(block: GatedFeedForward) -> Function | None:
    if not is_bare(block, GatedFeedForward):
        return None
    if hasattr(block.gate, "together") or not are_matrices(block.gate, block.up, block.down):
        return frozen_gated(block)
    if block.up.weight.dtype.itemsize < 4:
        return None  # In 16 bits, the CPU is slower with the weight on the left.
    gate, up, down = map(on_columns, (block.gate, block.up, block.down))
    activation, width = block.activation, block.up.in_features

    def run(x: Tensor) -> Tensor:
        is_single = x.numel() == width
        columns = x.reshape(width, 1) if is_single else x.reshape(-1, width).T
        gates, values = gate(columns), up(columns)
        out = down(values.mul_(activation(gates)))
        return (out if is_single else out.T.contiguous()).view_as(x)

    return run
