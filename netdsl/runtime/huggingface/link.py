"""Keeps a model's weights inside those of an instance of its `transformers` class."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from netdsl.checkpoints.fit import Fit, Transfer

#: By the id of a model, and of each layer of its instance.
_LINKS: WeakValueDictionary[int, "Link"] = WeakValueDictionary()


def put(root: nn.Module, key: str, tensor: Tensor) -> None:
    path, _, name = key.rpartition(".")
    setattr(root.get_submodule(path), name, tensor)


def whole_key(source: str) -> str:
    """Without the indexes that `unstack` gives the slices of a tensor."""
    return source.partition("[")[0]


def can_share(fit: Fit) -> bool:
    """Whether each weight can be a view of one of the class's."""
    return not fit.folds and not any(
        each.added
        or each.region.cuts
        or (each.route.split and each.route.split.groups > 1)
        or (each.route.reshape and (each.route.split or each.route.transpose))
        for each in fit.transfers
    )


class _View(NamedTuple):
    layer: nn.Module
    name: str
    transfer: Transfer

    def of_weight(self) -> Tensor:
        tensor: Tensor = getattr(self.layer, self.name).detach()
        source, route = self.transfer.source, self.transfer.route
        for index in source.split("[")[1:]:
            tensor = tensor[int(index[:-1])]
        tensor = tensor.permute(route.axes(tensor.ndim))
        if route.split:
            tensor = tensor.narrow(
                route.split.axis, self.transfer.start, self.transfer.shape[route.split.axis]
            )
        return tensor.view(self.transfer.region.shape) if route.reshape else tensor


class Link(nn.Module):
    """As the last child of the instance, it follows each `.to()`."""

    def __init__(self, native: nn.Module, model: nn.Module, fit: Fit) -> None:
        super().__init__()
        vars(self)["netdsl_model"], self._fit = model, fit
        self._views: dict[str, _View] = {}
        #: The paths at which a layer has been wrapped, or replaced by one with other weights.
        self.strangers: set[str] = set()
        #: What the keys of each layer start with.
        self.prefixes: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self.adopt(native, "")
        _LINKS[id(model)] = self

    def adopt(self, module: nn.Module, prefix: str) -> None:
        """From now on, the model has the weights of this part of the instance."""
        model, theirs = vars(self)["netdsl_model"], module.state_dict(prefix=prefix, keep_vars=True)
        sources = {whole_key(source) for source in self._fit.routes if source.startswith(prefix)}
        if theirs.keys() != sources:
            self.strangers.add(prefix)
            return
        self.strangers = {path for path in self.strangers if not path.startswith(prefix)}
        for path, layer in module.named_modules():
            _LINKS[id(layer)], self.prefixes[layer] = self, f"{prefix}{path}." if path else prefix
        weights = dict(model.named_parameters(remove_duplicate=False))
        for transfer in self._fit.transfers:
            if (source := whole_key(transfer.source)) not in theirs:
                continue
            is_same = transfer.route.only_renames and source == transfer.source and transfer.key in weights
            if is_same and isinstance(theirs[source], nn.Parameter):
                put(model, transfer.key, theirs[source])
            else:
                path, _, name = source.removeprefix(prefix).rpartition(".")
                self._views[transfer.key] = _View(module.get_submodule(path), name, transfer)
        self._point()

    def _point(self) -> None:
        model = vars(self)["netdsl_model"]
        for key, view in self._views.items():
            path, _, name = key.rpartition(".")
            getattr(model.get_submodule(path), name).data = view.of_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._point()
        vars(self)["netdsl_model"]._apply(fn)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has weights of its own."""
        return nn.Identity, ()


def unlinked_layers(model: nn.Module) -> list[str]:
    """The layers of its instance that hold more than the model knows of, as an adapter does."""
    link = _LINKS.get(id(model))
    is_linked = link and vars(link)["netdsl_model"] is model
    return sorted(prefix[:-1] for prefix in link.strangers) if link and is_linked else []


def _follow_replacement(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """`peft` trains a copy of a layer in `modules_to_save`, and merging puts that in the layer's place."""
    if layer is not None and (link := _LINKS.get(id(parent))) and parent in link.prefixes:
        link.adopt(layer, f"{link.prefixes[parent]}{name}.")


register_module_module_registration_hook(_follow_replacement)
