"""Makes a network's model, with fresh weights or with those of a checkpoint."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netdsl.checkpoints.choosing import Choices, find_fit
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.summary import summary
from netdsl.ir.graph import Graph
from netdsl.ir.walking import layers_in
from netdsl.operators import traits
from netdsl.runtime.building import externs
from netdsl.runtime.building.adapters import mark_ties
from netdsl.runtime.building.generated_code import keep_code_of, load_module
from netdsl.runtime.origin import Origin
from netdsl.runtime.weights.filling import fill
from netdsl.runtime.weights.layout import layout_from
from netdsl.runtime.weights.reading import Checkpoint, WeightSource

Device: TypeAlias = str | int | torch.device | None

_META = torch.device("meta")
_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_", "erfinv_", "clamp_"}


class _NoMetaFills(TorchFunctionMode):
    """A meta tensor has no values to fill, and torch would import its compiler in order to fill none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _FILLS:
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, Tensor) and tensor.is_meta:
                return tensor
        return func(*args, **kwargs or {})


def build(
    origin: Origin,
    device: Device,
    weights: WeightSource | None,
    choices: Choices,
    modules: externs.Modules | None = None,
) -> nn.Module:
    if isinstance(weights, nn.Module):
        modules = externs.with_copies_from(weights, origin.network.graph, modules)
    modules = externs.check_names(origin.network.graph, modules)
    externs.try_modules(origin.network.graph, modules)
    if weights is None:
        refuse_choices(choices)
        if _resolved(device) != _META:
            require_values(origin.network.graph, None)
        return externs.attach(factory(origin)(_resolved(device)), modules)
    checkpoint = open_checkpoint(origin, weights, choices)
    origin.network = origin.network.for_checkpoint(checkpoint.contents, choices)
    origin.pretrained = checkpoint.pretrained
    fit = find_fit(origin.network.graph, origin.network.options, checkpoint.contents, choices)
    require_values(origin.network.graph, fit.skipped)
    model = loaded_model(origin, device, checkpoint, fit)
    externs.load_into(modules, checkpoint, fit)
    remember_fit(origin, checkpoint, fit)
    return externs.attach(model, modules)


def refuse_choices(choices: Choices) -> None:
    for name, value in choices._asdict().items():
        if value:
            raise ValueError(f"{name}= is about a checkpoint, so it needs weights=")


def open_checkpoint(origin: Origin, weights: WeightSource, choices: Choices) -> Checkpoint:
    # A module's config is for programs that declare one. One that was imported from it may compute anything.
    is_declared = bool(origin.network.graph.config) or not isinstance(weights, nn.Module)
    return Checkpoint(weights, with_config=choices.wants_config and is_declared)


def remember_fit(origin: Origin, checkpoint: Checkpoint, fit: Fit) -> None:
    """Logs what loading changed, and keeps what the way back needs."""
    origin.ignored = [key for key in fit.ignored if key in fit.routes and not any(fit.routes[key].keys)]
    if changes := list(summary(fit, checkpoint.name).changes()):
        logging.getLogger("netdsl").warning("\n".join([f"Weights from {checkpoint.name}:", *changes]))
    if fit.mapping or fit.folds or not (fit.graph.mappings or fit.moves):
        origin.layout = layout_from(checkpoint, fit)


def require_values(graph: Graph, skipped: Collection[str] | None) -> None:
    """Refuses to leave unfilled a buffer that only a checkpoint has the values of. None skips everything."""
    for root in graph.roots if skipped is None or skipped else ():
        for path, layer in layers_in(root, repeats=False):
            is_left = layer.buffers and (skipped is None or path in skipped)
            if is_left and traits.needs_checkpoint(layer.operator, layer.args):
                raise ValueError(f"the buffer `{path}` has no values of its own, so weights= must give them")


def loaded_model(
    origin: Origin,
    device: Device,
    checkpoint: Checkpoint,
    fit: Fit,
    *,
    prepare: Callable[[nn.Module], Mapping[str, torch.dtype]] | None = None,
) -> nn.Module:
    """`prepare` may change the model before it is filled. It gives the dtypes that tensors are to have."""
    make, device = factory(origin), _resolved(device)
    if device.type == "meta":
        raise ValueError("the meta device holds no values, so weights cannot be loaded onto it")
    model = make(_META)
    fresh = [*fit.skipped, *fit.resized]
    if not can_start_empty(model, fresh):
        model = make(device)
    elif fresh:
        initialize(model, fresh, device)
    _allocate(model, device, dtypes=prepare(model) if prepare else None)
    fill(model, checkpoint, fit)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
        elif _is_constant(module):
            module.reset_parameters()  # type: ignore[operator]
    return model


def initialize(model: nn.Module, keys: list[str], device: torch.device) -> None:
    """Gives the layers with these keys their first values, in a model on the meta device."""
    _allocate(model, device, only=_modules_to_initialize(model, keys))
    with device, _NoMetaFills():
        model.reset_parameters()  # type: ignore[operator]


def _resolved(device: Device) -> torch.device:
    return torch.get_default_device() if device is None else torch.device(device)


def factory(origin: Origin) -> Callable[[torch.device], nn.Module]:
    def make(device: torch.device) -> nn.Module:
        model = instantiate(model_class, device, len(origin.network.graph.externs))
        keep_code_of(model)
        mark_ties(model, origin.network.graph.ties)
        origin.attach_to(model)
        return model

    model_class = load_module(origin.python_text(), user=make).Model
    return make


def instantiate(model_class: type[nn.Module], device: torch.device, placeholders: int = 0) -> nn.Module:
    with device, _NoMetaFills() if device == _META else nullcontext():
        return model_class(*[nn.Identity() for _ in range(placeholders)])


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def _modules_to_initialize(model: nn.Module, skipped: list[str]) -> set[nn.Module]:
    return {model.get_submodule(key.rpartition(".")[0]) for key in skipped}


def can_start_empty(model: nn.Module, keys: list[str]) -> bool:
    """A plugin's module may hold values that neither a checkpoint nor `reset_parameters` brings."""
    fresh = _modules_to_initialize(model, keys)
    holders = (model.get_submodule(key.rpartition(".")[0]) for key in tables_of(model))
    return all(map(_is_constant, holders)) and all(hasattr(module, "reset_parameters") for module in fresh)


def _is_constant(module: nn.Module) -> bool:
    """Whether it is a `tensor(...)` of the program, which knows its own values."""
    return type(module).__name__ == "FixedTensor" and hasattr(module, "elements")


def tables_of(model: nn.Module) -> dict[str, Tensor]:
    """The tensors with values that are not in its state dict."""
    in_state = set(model.state_dict(keep_vars=True).values())
    held = dict(model.named_buffers()) | {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
    }
    return {key: t for key, t in held.items() if isinstance(t, Tensor) and t.numel() and t not in in_state}


def _allocate(
    model: nn.Module,
    device: torch.device,
    only: Collection[nn.Module] | None = None,
    dtypes: Mapping[str, torch.dtype] | None = None,
) -> None:
    """Gives memory to the meta tensors, or to those of `only` some modules, and keeps ties."""
    new: dict[Tensor, Tensor] = {}
    for path, module in model.named_modules():
        for name, old in _own_tensors(module) if only is None or module in only else ():
            dtype = (dtypes or {}).get(f"{path}.{name}")
            if (old.is_meta or dtype not in (None, old.dtype)) and (dtype or old not in new):
                empty = torch.empty_strided(old.shape, old.stride(), dtype=dtype or old.dtype, device=device)
                new[old] = nn.Parameter(empty, old.requires_grad) if isinstance(old, nn.Parameter) else empty
    for module in model.modules():
        for name, old in list(_own_tensors(module)):
            if old in new:
                setattr(module, name, new[old])
