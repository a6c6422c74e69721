"""The copy of a model that runs the steps: in eval mode, with shortcuts, and with the model's own weights.

The model itself is not touched, so other threads see no change. Only the modules that must differ are copied.
"""

from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.utils.hooks import RemovableHandle

from netdsl.runtime.decoding import plain
from netdsl.runtime.decoding.shortcuts import Shortcuts
from netdsl.runtime.hooks import is_bare

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
#: They leave out a compiled `forward`, which would run the module itself.
_attributes: Callable[[nn.Module], dict[str, Any]] = nn.Module.__getstate__
_reads_mode: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


class Survey(NamedTuple):
    """What may change between two steps."""

    #: What filled the cache.
    weights: list[object]
    #: What only makes a stand-in out of date.
    settings: list[object]


def survey(model: nn.Module) -> Survey:
    modules, found = [model], Survey([], [RemovableHandle.next_id])
    for module in modules:
        own = vars(module)
        modules += [child for child in own["_modules"].values() if child is not None]
        found.settings.append((own["training"], "forward" in own))
        found.weights.append(id(module))
        for weight in own["_parameters"].values():
            # An offloaded weight is a new meta tensor after each use, and inference tensors count no changes.
            if weight is not None and not weight.is_meta:
                found.weights.append((id(weight), weight.is_inference() or weight._version))
    return found


def stand_in(model: nn.Module, may_read_values: bool = True) -> nn.Module:
    """Without `may_read_values`, no shortcut takes a tensor's values into Python."""
    shortcuts, generated = Shortcuts(may_read_values), type(model).__module__
    has_experts: Callable[[type], bool] = cache(
        lambda kind: plain.extends(kind, plain.experts.MixtureOfExperts)
    )

    may_read_mode: Callable[[type], bool] = cache(lambda kind: _may_read_mode(kind, generated))
    is_known: Callable[[type], bool] = cache(lambda kind: _is_known(kind, generated))

    def needs_copy(module: nn.Module) -> bool:
        # Another thread may call `train()` meanwhile, so a known layer is copied even in eval mode.
        return (module.training or is_known(type(module))) and may_read_mode(type(module))

    def is_training(module: nn.Module) -> bool:
        return any(part.training and may_read_mode(type(part)) for part in module.modules())

    def visit(module: nn.Module, path: str, is_hooked: bool) -> nn.Module:
        """`is_hooked` holds for all inside a layer with a hook, which may swap their weights at each call."""
        has_hooks = bool(path) and not is_bare(module)
        # Experts are too many to visit, and each sees few of the tokens.
        if (has_hooks or has_experts(type(module))) and not any(map(needs_copy, module.modules())):
            return module
        patch = has_hooks and vars(module).get("forward")
        if patch and getattr(patch, "__self__", None) is not module:
            if is_training(module):
                raise ValueError(f"`{path[1:]}` has a patched forward, so call model.eval() before decoding")
            return module
        is_hooked, copy, own = is_hooked or has_hooks, module, module._modules
        children = {name: child and visit(child, f"{path}.{name}", is_hooked) for name, child in own.items()}
        if children != own or needs_copy(module):
            # As attributes, children are found without a call of `nn.Module.__getattr__`.
            changes = {**children, "_modules": children, "training": False}
            copy = _shallow_copy(module, changes)
            if has_hooks and not is_training(module):
                _relay_hooks(module, copy, kept=[*changes, "forward", *_FORWARD_HOOKS])
        changes = {} if is_hooked else shortcuts.changes_to(copy)
        return _shallow_copy(copy, changes) if changes else copy

    return visit(model, "", False)


def _relay_hooks(module: nn.Module, copy: nn.Module, kept: list[str]) -> None:
    """The copy's hooks are called with the very module that they were put on."""

    def relay(hooks: dict[int, Any], key: int, called: nn.Module, *arguments: Any) -> Any:
        result = hooks[key](module, *arguments) if key in hooks else None
        # A hook may set an attribute, as pruning does.
        vars(called).update({name: value for name, value in _attributes(module).items() if name not in kept})
        return result

    for table in _FORWARD_HOOKS:
        hooks = vars(module)[table]
        vars(copy)[table] = {key: partial(relay, hooks, key) for key in hooks}


def _shallow_copy(module: nn.Module, changes: dict[str, Any]) -> nn.Module:
    copy = object.__new__(type(module))
    vars(copy).update(_attributes(module))
    if getattr(patch := vars(copy).get("forward"), "__self__", None) is module:
        vars(copy)["forward"] = MethodType(patch.__func__, copy)  # type: ignore[union-attr]
    vars(copy).update(changes)
    return copy


def _is_known(kind: type, generated: str) -> bool:
    return kind.__module__.startswith((generated, "torch.nn.modules."))


def _may_read_mode(kind: type, generated: str) -> bool:
    """The code of torch's layers and of the generated file is searched. Any other may do anything."""
    if not _is_known(kind, generated):
        return True
    if kind not in _reads_mode:
        classes = [base for base in kind.__mro__ if base not in (nn.Module, object)]
        _reads_mode[kind] = _mentions_training([part for base in classes for part in vars(base).values()])
    return _reads_mode[kind]


def _mentions_training(parts: list[Any]) -> bool:
    """Whether these functions do, or those of their own files that they name."""
    codes = [(part.__code__, part.__globals__) for part in parts if isinstance(part, FunctionType)]
    seen = {code for code, _ in codes}
    for code, names in codes:
        if "training" in code.co_names:
            return True
        named = [getattr(names.get(name), "__code__", None) for name in code.co_names]
        for inner in (*named, *code.co_consts):
            if isinstance(inner, CodeType) and inner.co_filename == code.co_filename and inner not in seen:
                seen.add(inner)
                codes.append((inner, names))
    return False
