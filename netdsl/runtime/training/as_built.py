"""Whether a model's layers still are what the proof of live positions was about, and nothing watches them."""

from collections.abc import Container
from typing import NamedTuple

from torch import nn
from torch.utils.module_tracker import ModuleTracker

from netdsl.runtime.hooks import GLOBAL_HOOKS, hook_tables, is_customized, kind_of

#: What `peft` puts in place of a linear layer. These work on each position by itself too.
_ADAPTERS = {"peft.tuners.lora.layer.Linear", "peft.utils.other.ModulesToSaveWrapper"}
#: `distribute` notes here the `patches_of` a layer whose hooks and `forward` only gather its weights.
#: Such a block, called with `_instead=function`, runs that function on its inputs while it has them.
#: On the model, it notes those blocks' paths.
GATHERING = "_netdsl_gathering"


class Expected(NamedTuple):
    kind: type
    #: The attributes that the proof rests on, and those that the program's own lines read.
    settings: dict[str, object]
    #: None stands for a child that may be anything.
    children: "dict[str, Expected | None]"


def expectation(layer: nn.Module, free: Container[str], prefix: str = "") -> Expected:
    """From a model that was just built. The layers at the `free` paths may be hooked or replaced."""
    children = {
        name: None if child is None or prefix + name in free else expectation(child, free, f"{prefix}{name}.")
        for name, child in layer._modules.items()
    }
    is_block = type(layer).__module__.startswith("netdsl_generated") and bool(children)
    settings = {
        name: value
        for name, value in vars(layer).items()
        if name == "causal" or (is_block and name != "training" and type(value) in (bool, int, float))
    }
    return Expected(kind_of(layer), settings, children)


def is_as_built(model: nn.Module, expected: Expected) -> bool:
    """The model's own hooks do not count, nor do those by which torch counts FLOPs."""
    owners = [getattr(hook, "__self__", None) for table in GLOBAL_HOOKS for hook in table.values()]
    return all(isinstance(owner, ModuleTracker) for owner in owners) and _has_children(model, expected)


def patches_of(layer: nn.Module) -> object:
    return vars(layer).get("forward"), [list(table) for table in hook_tables(layer)]


def _has_children(layer: nn.Module, expected: Expected) -> bool:
    children = layer._modules
    return all(
        wanted is None or _matches(children.get(name), wanted) for name, wanted in expected.children.items()
    )


def _matches(layer: nn.Module | None, expected: Expected) -> bool:
    if layer is None or "_compiled_call_impl" in vars(layer):
        return False
    if is_customized(layer) and vars(layer).get(GATHERING) != patches_of(layer):
        return False
    kind = kind_of(layer)
    if kind is not expected.kind:
        is_adapter = expected.kind is nn.Linear and f"{kind.__module__}.{kind.__name__}" in _ADAPTERS
        return is_adapter and not any(map(is_customized, layer.modules()))
    if not expected.settings.items() <= vars(layer).items() or len(layer._modules) != len(expected.children):
        return False
    return not expected.children or _has_children(layer, expected)
