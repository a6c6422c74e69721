"""An instance of the `transformers` class itself, over a model's weights."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from netdsl.checkpoints.fit import Fit, Transfer
from netdsl.runtime.exporting.sizes import tracing_sizes
from netdsl.runtime.huggingface.counterpart import Counterpart
from netdsl.runtime.huggingface.running import evaluating, their_names
from netdsl.runtime.inputs import example_inputs
from netdsl.runtime.saving.model_file import check_values
from netdsl.runtime.weights.gathering import Gathering
from netdsl.runtime.weights.layout import layout_of

#: How far two results may lie apart, as a share of the largest, in float32 or wider and in narrower types.
_TOLERANCES = 1e-3, 5e-2


def native_model(counterpart: Counterpart) -> Any:
    """It has the model's own parameters where it lays them out alike, and else copies."""
    native, fit = counterpart.new_skeleton(), counterpart.fit
    ours = counterpart.model.state_dict(keep_vars=True)
    makers = dict(Gathering(counterpart.model, layout_of(fit)).makers())
    sample = next(tensor for tensor in ours.values() if tensor.is_floating_point())
    trained = {_whole(fit, each.source) for each in fit.transfers if ours[each.key].requires_grad}
    for key, empty in native.state_dict(keep_vars=True).items():
        route = fit.routes.get(key)
        if route and route.only_renames and route.keys[0] and type(ours[route.keys[0]]) is type(empty):
            tensor = ours[route.keys[0]]
        elif key in makers or empty.is_meta:
            # What the model has no use for, such as a pooler that was left out, is zero.
            tensor = makers[key]() if key in makers else sample.new_zeros(empty.shape)
            is_trained = key in trained or key not in fit.routes
            tensor = nn.Parameter(tensor, is_trained) if isinstance(empty, nn.Parameter) else tensor
        else:
            continue
        _put(native, key, tensor)
    for key, owner in native.all_tied_weights_keys.items():
        is_ours = any(fit.routes[owner].keys) if owner in fit.routes else True
        source, target = (owner, key) if is_ours else (key, owner)
        _put(native, target, native.get_parameter(source))
    return native.to(sample.device).train(counterpart.model.training)


def _put(root: nn.Module, key: str, tensor: Tensor) -> None:
    path, _, name = key.rpartition(".")
    setattr(root.get_submodule(path), name, tensor)


def _whole(fit: Fit, source: str) -> str:
    return source if source[-1] != "]" else _whole(fit, source.rpartition("[")[0])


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
    """Keeps a model's weights inside those of the native one. As its last child, it follows each `.to()`."""

    def __init__(self, native: nn.Module, model: nn.Module, fit: Fit) -> None:
        super().__init__()
        ours = model.state_dict(keep_vars=True)
        self._views = {}
        for transfer in fit.transfers:
            path, _, name = _whole(fit, transfer.source).rpartition(".")
            if getattr(native.get_submodule(path), name) is not ours[transfer.key]:
                self._views[transfer.key] = _View(native.get_submodule(path), name, transfer)
        vars(self)["netdsl_model"] = model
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


def differences(counterpart: Counterpart) -> list[str]:
    """Empty if the class computes what the model does."""
    return counterpart.differences() or ([] if counterpart.reference else list(_other_results(counterpart)))


def _other_results(counterpart: Counterpart) -> Iterator[str]:
    check_values(counterpart.model.state_dict())
    graph, model, native = counterpart.graph, counterpart.model, native_model(counterpart)
    device, dtype = native.device, getattr(torch, counterpart.dtype)
    with torch.random.fork_rng(devices=[]), evaluating(model), evaluating(native):
        torch.default_generator.manual_seed(0)
        tensors = example_inputs(counterpart.origin.network, tracing_sizes(graph) or {})
        inputs = dict(zip(graph.inputs, tensors, strict=False))
        names = their_names(graph, native.main_input_name)
        for name, tensor in inputs.items():
            if names[name].endswith("input_ids"):
                tensor.random_(native.get_input_embeddings().weight.shape[0])
            inputs[name] = tensor.to(device, dtype if tensor.is_floating_point() else None)
        ours, theirs = model(**inputs), native(**{names[name]: tensor for name, tensor in inputs.items()})[0]
    ours = next(iter(ours.values())) if isinstance(ours, dict) else ours
    if ours.shape != theirs.shape:
        yield f"its result is {list(theirs.shape)} where the model's is {list(ours.shape)}"
    elif not (gap := (ours - theirs).abs().max()) <= _TOLERANCES[dtype.itemsize < 4] * theirs.abs().max():
        yield f"with the same weights, its result for a random input is off by up to {gap:.2g}"
