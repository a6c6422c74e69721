"""A model's layers under the names that they have in `transformers`, which is how `peft` finds them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from netdsl.checkpoints.fit import Fit


class Holder(nn.Module):
    """Holds layers that belong to a model. One that is replaced here is replaced there too."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if place := vars(self).get("_places", {}).get(name):
            setattr(place[0], place[1], value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        setattr(self, name, module)

    def hold(self, name: str, parent: nn.Module, own_name: str) -> None:
        self._modules[name] = parent._modules[own_name]
        vars(self).setdefault("_places", {})[name] = parent, own_name


class _ListHolder(Holder, nn.ModuleList):
    pass


def their_paths(fit: Fit) -> dict[str, str]:
    """The path in the class of each layer whose tensors all have their own names in one layer there."""
    paths: dict[str, dict[str, set[str]]] = {}
    for each in fit.transfers:
        (path, _, name), (theirs, _, their_name) = each.key.rpartition("."), each.source.rpartition(".")
        if name == their_name and not each.route.split and not each.region.cuts:
            paths.setdefault(path, {}).setdefault(theirs, set()).add(each.key)
    keys: dict[str, set[str]] = {}
    for key in fit.shapes:
        keys.setdefault(key.rpartition(".")[0], set()).add(key)
    # A layer that has gained a bias keeps its name.
    return {
        path: next(iter(found))
        for path, found in paths.items()
        if path and all(key.endswith("bias") for key in keys[path] - next(iter(found.values())))
    }


def hold_layers(
    root: Holder, model: nn.Module, paths: Mapping[str, str], holders: Mapping[str, Holder]
) -> None:
    """Gives `root` each layer with weights, at its path in `paths` or else at its own.

    `holders` are the modules to put at some paths on the way.
    """
    held: dict[str, str] = {}

    def node(path: str, child: str) -> Any:
        if not path:
            return root
        outer, _, name = path.rpartition(".")
        parent = node(outer, name)
        if name not in parent._modules:
            parent._modules[name] = holders.get(path, _ListHolder() if child.isdigit() else Holder())
        return parent._modules[name]

    def visit(path: str, parent: nn.Module) -> None:
        for name, module in parent.named_children():
            own = f"{path}.{name}".removeprefix(".")
            if _has_own_tensors(module) or (own in paths and module.state_dict()):
                held[own] = paths.get(own, own)
            else:
                visit(own, module)

    visit("", model)
    if len(set(held.values())) < len(held):
        held = {own: own for own in held}
    for own, theirs in held.items():
        (outer, _, name), (own_outer, _, own_name) = theirs.rpartition("."), own.rpartition(".")
        node(outer, name).hold(name, model.get_submodule(own_outer), own_name)
    # Tensors that are layers of the network by themselves.
    vars(root).update(_parameters=model._parameters, _buffers=model._buffers)
    vars(root).update(_non_persistent_buffers_set=model._non_persistent_buffers_set)


def _has_own_tensors(module: nn.Module) -> bool:
    buffers = module._buffers.keys() - module._non_persistent_buffers_set
    return bool(buffers) or next(module.parameters(recurse=False), None) is not None
