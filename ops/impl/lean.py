"""What the lean layers share. They keep less for the backward pass, and recompute what is cheap.

Each is a subclass with the same weights. It runs as its parent does wherever its own backward pass would
not be right or would not help: under tracing, or with a hook or an adapter on a layer inside it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakTensorKeyDictionary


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


def is_recording(x: Tensor) -> bool:
    """Whether plain eager autograd is recording, rather than a tracer or a function transform."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not torch.is_grad_enabled():
        return False
    is_transformed = (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
    return x.numel() > 0 and not (x.is_meta or is_transformed or torch._C._is_tracing())


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


def first_derivative(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward pass that works in place, and picks its own dtypes."""
    guarded = once_differentiable(backward)

    def run(ctx: Any, *grads: Tensor) -> Any:
        with without_autocast(grads[0].device):
            return (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)

    return run


#: For the result of a norm: its version, a function that rebuilds it, and what the norm saves anyway.
RECIPES = WeakTensorKeyDictionary()


def ingredients(x: Tensor) -> tuple[Callable[..., Tensor], Sequence[Tensor]]:
    """What to save in place of `x`, after the function that rebuilds it."""
    version, rebuild, sources = RECIPES.get(x, (None, None, ()))  # type: ignore[no-untyped-call]
    return (rebuild, sources) if version == x._version else (Tensor.detach, (x,))


def weights_of(*layers: Any) -> list[Tensor | None]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]


def linear_gradients(grad: Tensor, rows: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Those of a linear layer's weight and bias."""
    return grad.T.mm(rows) if needs[0] else None, grad.sum(0) if needs[1] else None
