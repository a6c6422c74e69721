"""How a model departs from a new build: what `save` records of that, and what it refuses."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import takewhile
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from netdsl.checkpoints.saved_format import Changes
from netdsl.runtime.building.adapters import TIED
from netdsl.runtime.building.externs import with_placeholders
from netdsl.runtime.building.models import factory, instantiate, tables_of
from netdsl.runtime.hooks import hook_tables
from netdsl.runtime.origin import Origin, unwrapped
from netdsl.runtime.weights.reading import dtype_name

_MACHINERY = frozenset(vars(nn.Module()))
_DEEPEST_ATTRIBUTE = 6


def changes_of(model: nn.Module, origin: Origin, dtype: str) -> Changes:
    """Raises `ValueError` for a change that a file cannot hold."""
    _check_wrappers(model)
    model = with_placeholders(unwrapped(model), origin.network.graph)
    new = _new_build(model, origin, torch.device("meta"))
    changes = Changes({}, {}, {}, {}, {})
    for path, module, built, outer_mode in _side_by_side("", model, new, model.training):
        _check_layer(path, module, built)
        if module.training != outer_mode:
            changes.training[path] = module.training
        changes.settings.update(_changed_settings(path, module, built))
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and dtype_name(buffer.dtype) != dtype:
                changes.dtypes[_join(path, name)] = dtype_name(buffer.dtype)
    tensors, built_tensors = model.state_dict(keep_vars=True), new.state_dict(keep_vars=True)
    _check_tensors(model, tensors)
    for key in tensors:
        changes.dtypes.pop(key, None)
    for key in tensors.keys() & built_tensors.keys():
        if tensors[key].requires_grad != built_tensors[key].requires_grad:
            changes.requires_grad[key] = tensors[key].requires_grad
    changes.ties.update(_changed_ties(tensors, origin.network.graph.ties))
    if tables_of(new):
        with torch.random.fork_rng(devices=[]):
            _check_tables(model, _new_build(model, origin, torch.device("cpu")))
    return changes


def current_dtype(model: nn.Module) -> str | None:
    """Empty buffers are there to follow the compute dtype, and so know it best."""
    markers = [buffer for buffer in model.buffers() if not buffer.numel()]
    tensors = [*markers, *model.parameters(), *model.buffers()]
    return next((dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()), None)


def ties_after(changes: Changes, ties: Mapping[str, str]) -> dict[str, str]:
    return {key: owner for key, owner in {**ties, **changes.ties}.items() if owner}


def retie(model: nn.Module, changes: Changes) -> None:
    # Those that become owners come first.
    for key, owner in sorted(changes.ties.items(), key=lambda tie: tie[1]):
        path, _, name = key.rpartition(".")
        old = model.get_parameter(key)
        weight = (
            model.get_parameter(owner) if owner else nn.Parameter(torch.empty_like(old), old.requires_grad)
        )
        setattr(model.get_submodule(path), name, weight)


def apply_changes(model: nn.Module, training: bool, changes: Changes) -> None:
    """All but ties and dtypes, which must be set before the weights are read."""
    model.train(training)
    for path, mode in changes.training.items():
        model.get_submodule(path).train(mode)
    for key, wanted in changes.requires_grad.items():
        model.get_parameter(key).requires_grad_(wanted)
    for key, value in changes.setting_values().items():
        path, _, name = key.rpartition(".")
        if not _can_be_set(module := model.get_submodule(path), name):
            raise AttributeError(f"`{key}` is not a setting")
        setattr(module, name, value)


def _new_build(model: nn.Module, origin: Origin, device: torch.device) -> nn.Module:
    """A model from a pickle has the classes of the release that wrote it."""
    new, kind = factory(origin)(device), type(model)
    if type(new) is kind or not kind.__module__.startswith("netdsl_generated"):
        return new
    return instantiate(kind, device, len(origin.network.graph.externs))


def _refuse(path: str, problem: str, advice: str = "") -> NoReturn:
    what = f"`{path}`" if path else "the model"
    advice = advice or "write the change into the program, and build that with `weights=model.state_dict()`"
    raise ValueError(f"{what} {problem}, so the model could not be restored; {advice}")


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _side_by_side(
    path: str, module: nn.Module, built: nn.Module, outer_mode: bool
) -> Iterator[tuple[str, nn.Module, nn.Module, bool]]:
    # Activation checkpointing changes neither keys nor results.
    module = getattr(module, "_checkpoint_wrapped_module", module)
    yield path, module, built, outer_mode
    ours, theirs = module._modules, built._modules
    for name in dict.fromkeys([*theirs, *ours]):
        child, built_child = ours.get(name), theirs.get(name)
        if child is not None and built_child is not None:
            yield from _side_by_side(_join(path, name), child, built_child, module.training)
        elif child is not built_child:
            _refuse(_join(path, name), "has been removed" if child is None else "has been added")


def _check_wrappers(model: nn.Module) -> None:
    inner = unwrapped(model)
    for wrapper in takewhile(lambda module: module is not inner, model.modules()):
        if any(hook_tables(wrapper)):
            _refuse("", f"has a hook on its {type(wrapper).__name__}", "remove the hook while you save")


def _check_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for key, weight in model.named_parameters():
        if tensors.get(key, weight) is not weight:
            _refuse(key, "is replaced by a hook on the state dict", "remove the hook while you save")
    # A file can tie weights, but each layer would go on to gather statistics of its own.
    owners: dict[int, str] = {}
    for key, buffer in model.named_buffers(remove_duplicate=False):
        if key in tensors and (owner := owners.setdefault(id(buffer), key)) != key:
            _refuse(key, f"is now shared with `{owner}`")


def _check_layer(path: str, module: nn.Module, built: nn.Module) -> None:
    kind, built_kind = type_before_parametrizations(module), type_before_parametrizations(built)
    if kind is not built_kind:
        advice = "merge its adapters first" if hasattr(module, "base_layer") else ""
        _refuse(path, f"is now a {kind.__module__}.{kind.__name__}, not a {built_kind.__name__}", advice)
    if list(map(len, hook_tables(module))) != list(map(len, hook_tables(built))):
        _refuse(path, "has a hook", "remove the hook while you save")


def _changed_settings(path: str, module: nn.Module, built: nn.Module) -> Iterator[tuple[str, str]]:
    for name in sorted((vars(module).keys() | vars(built).keys()) - _MACHINERY - {TIED}):
        # Other private attributes are caches, and no code reads one that a layer did not come with.
        is_read = hasattr(built, name) and (not name.startswith("_") or _can_be_set(built, name))
        value = getattr(module, name, None)
        if not is_read or _is_same(value, getattr(built, name), _DEEPEST_ATTRIBUTE):
            continue
        if not (_can_be_set(built, name) and _is_literal(value)):
            _refuse(path, f"has another `{name}` than it was built with")
        yield _join(path, name), repr(value)


def _can_be_set(module: nn.Module, name: str) -> bool:
    """The attributes of torch's layers keep their names, while those of generated classes may change."""
    is_torchs = type_before_parametrizations(module).__module__.startswith("torch.nn.")
    return is_torchs and name not in _MACHINERY and name in vars(module) and _is_literal(vars(module)[name])


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def _is_same(value: Any, built: Any, depth: int) -> bool:
    """Tensors and layers are compared in their own right."""
    if value is built or not depth:
        return True
    if isinstance(built, Tensor | nn.Module):
        return isinstance(value, Tensor if isinstance(built, Tensor) else nn.Module)
    if type(value) is not type(built):
        return type(value) in (int, float) and bool(value == built)
    if isinstance(built, list | tuple):
        return len(value) == len(built) and all(map(partial(_is_same, depth=depth - 1), value, built))
    if isinstance(built, dict):
        return _is_same(list(value.items()), list(built.items()), depth)
    if isinstance(built, MethodType):
        return value.__func__ is built.__func__
    if isinstance(built, FunctionType):
        return value.__code__ is built.__code__
    if isinstance(built, partial):
        return _is_same(
            (value.func, value.args, value.keywords), (built.func, built.args, built.keywords), depth
        )
    if hasattr(built, "__dict__") and not isinstance(built, type):
        public = [name for name in vars(built) if not name.startswith("_")]
        return all(_is_same(getattr(value, name, None), vars(built)[name], depth - 1) for name in public)
    return bool(value == built)


def _changed_ties(tensors: Mapping[str, Tensor], declared: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Weights that only share memory, as after `load_state_dict(assign=True)`, count as tied."""
    owners: dict[object, str] = {}
    for key in sorted(tensors, key=lambda key: key in declared):
        if isinstance(weight := tensors[key], nn.Parameter) and weight.numel():
            owner = owners.setdefault((weight.device, weight.data_ptr(), weight.shape, weight.stride()), key)
            if (owner := "" if owner == key else owner) != declared.get(key, ""):
                yield key, owner


def _check_tables(model: nn.Module, new: nn.Module) -> None:
    tables = tables_of(model)
    for key, built in tables_of(new).items():
        if key not in tables or not torch.equal(tables[key].cpu(), built.to(tables[key].dtype)):
            _refuse(key, "is not in the state dict and has other values in a new build", "make it a buffer")
