"""Keeps an adapter that is merged into a tied layer from changing the layer that it is tied to."""

from collections.abc import Mapping

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

TIED = "_netdsl_tied"


def mark_ties(model: nn.Module, ties: Mapping[str, str]) -> None:
    for key in {*ties, *ties.values()}:
        path, _, name = key.rpartition(".")
        vars(model.get_submodule(path)).setdefault(TIED, []).append(name)


def _untie_when_adapted(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """`peft` holds the layer that it adapts as `base_layer`, and merges by adding to its weight in place."""
    if name == "base_layer" and layer is not None:
        for key in vars(layer).pop(TIED, None) or ():
            if type(weight := getattr(layer, key)) is nn.Parameter:
                setattr(layer, key, nn.Parameter(weight.detach().clone(), weight.requires_grad))


register_module_module_registration_hook(_untie_when_adapted)
