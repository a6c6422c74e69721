"""Whether a fast path may go around a module's call. torch has no public way to ask for a module's hooks."""

from collections.abc import Mapping
from typing import Any

from torch import nn

#: torch changes these in place, so they stay current.
GLOBAL_HOOKS: tuple[Mapping[int, Any], ...] = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_backward_pre_hooks,
    nn.modules.module._global_backward_hooks,
)


def hook_tables(layer: nn.Module) -> tuple[Mapping[int, Any], ...]:
    return layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks


def is_customized(layer: nn.Module) -> bool:
    """Whether it has a hook or a `forward` of its own."""
    return any(hook_tables(layer)) or "forward" in vars(layer)


def kind_of(layer: nn.Module) -> type:
    """Its class. A subclass that computes the same as its parent names that as `same_as`."""
    kind: type = vars(type(layer)).get("same_as", type(layer))
    return kind


def is_bare(layer: nn.Module, kind: type | None = None) -> bool:
    """Whether a layer is of exactly this class, and no hook or patch would miss it if it were not called."""
    is_of_kind = kind is None or kind is type(layer) or kind is kind_of(layer)
    return is_of_kind and not (is_customized(layer) or any(GLOBAL_HOOKS))
