"""Copies of a module, so that the user's own is never run or changed."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def copied(
    module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
) -> nn.Module:
    """`convert` gives the data of each parameter and buffer. Ties are kept, and buffers get new memory."""
    memo: dict[int, Any] = {}
    for weight in module.parameters():
        memo[id(weight)] = nn.Parameter(convert(weight.detach()), weight.requires_grad)
    for buffer in module.buffers():
        memo[id(buffer)] = convert(buffer.detach().clone())
    # `deepcopy` shares functions, so a hook or a lambda that names `self` would reach the original.
    cells: dict[int, tuple[CellType, CellType]] = {}
    for value in _attributes(module):
        if isinstance(value, FunctionType) and value.__closure__:
            own = tuple(cells.setdefault(id(cell), (cell, CellType()))[1] for cell in value.__closure__)
            function = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, own)
            function.__kwdefaults__ = value.__kwdefaults__
            memo[id(value)] = update_wrapper(function, value)
        elif isinstance(value, torch.Tensor) and not value.is_leaf:
            # torch cannot copy a tensor that has a history, such as the weight that `weight_norm` leaves.
            memo[id(value)] = value.detach().clone()
    twin = copy.deepcopy(module, memo)
    for old, new in cells.values():
        with suppress(ValueError):  # The variable has no value.
            new.cell_contents = memo.get(id(old.cell_contents), old.cell_contents)
    return twin


def _attributes(module: nn.Module) -> Iterator[Any]:
    """With the items of lists and dicts, where hooks are too."""
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, dict):
                yield from value.values()
            else:
                yield from value if isinstance(value, list | tuple) else [value]


def in_mode(module: nn.Module, *, training: bool) -> nn.Module:
    """A copy. A class's own `train` often returns nothing."""
    twin = copied(module)
    twin.train(training)
    return twin


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters go to the meta device. Buffers keep their values, which the program needs."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        return (
            None
            if weight is None or weight.is_meta
            else nn.Parameter(weight.to("meta"), weight.requires_grad)
        )

    with register_module_parameter_registration_hook(cast(Any, to_meta)):
        yield


def fill_unsaved_buffers(module: nn.Module) -> None:
    """On the meta device, a model of `transformers` lacks tables that only its config gives."""
    saved = module.state_dict().keys()
    missing = [key for key, buffer in module.named_buffers() if buffer.is_meta and key not in saved]
    if missing and type(module).__module__.startswith("transformers.") and hasattr(module, "config_class"):
        with torch.device("cpu"), without_weights():
            fresh = type(module)(copy.deepcopy(module.config))
        for key, buffer in fresh.named_buffers():
            if key in missing:
                path, _, name = key.rpartition(".")
                setattr(module.get_submodule(path), name, buffer)
