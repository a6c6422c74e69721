"""The way back from a built model to its network."""

import os
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from netdsl.api import Plugin
from netdsl.checkpoints.recipe import Recipe, recipe_of
from netdsl.network import Network

_ATTRIBUTE = "_netdsl_origin"


class Origin:
    """What a model was built from. It is pickled as its recipe, which is checked again only when needed."""

    def __init__(self, network: Network, *, generate: bool, optimize: bool) -> None:
        self.generate, self.optimize = generate, optimize
        self._made_from: Network | Recipe = network
        plugins = network.options.registry.plugins
        self._plugin_modules = [plugin.__name__ for plugin in plugins if isinstance(plugin, ModuleType)]
        self._plugin_files = [os.path.abspath(p) for p in plugins if not isinstance(p, ModuleType)]

    @property
    def network(self) -> Network:
        if isinstance(self._made_from, Recipe):
            plugins: list[Plugin] = [*map(import_module, self._plugin_modules), *self._plugin_files]
            self._made_from = self._made_from.network(plugins)
        return self._made_from

    @property
    def recipe(self) -> Recipe:
        return self._made_from if isinstance(self._made_from, Recipe) else recipe_of(self._made_from)

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made_from": self.recipe}

    def __deepcopy__(self, memo: object) -> "Origin":
        return self


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile` and of data parallelism, which add no weights."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return unwrapped(compiled) if isinstance(compiled, nn.Module) else model


def origin_of(model: nn.Module) -> Origin:
    origin = getattr(unwrapped(model), "__dict__", {}).get(_ATTRIBUTE)
    if not isinstance(origin, Origin):
        raise TypeError(
            f"this {type(model).__name__} is not a model that netdsl built; "
            "pass the whole of what `net.build()` or `netdsl.restore()` returned"
        )
    return origin


def network_of(model: nn.Module) -> Network:
    """The network that a model, or a copy of it, was built from. Raises `TypeError` for any other module."""
    return origin_of(model).network
