"""Lets a model that was built with `optimize=True` skip positions, though FSDP has hooks on its layers.

The program that skips runs one layer at a time. Here it enters each block through the block's own call, so
the collectives are those of the plain `forward`, in the same order, and each process may choose for itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from netdsl.runtime.distributing.local import wrap
from netdsl.runtime.hooks import is_customized, kind_of
from netdsl.runtime.training.as_built import GATHERING, patches_of
from netdsl.runtime.whole_model import WRAPPED


@contextmanager
def allowing_skips(model: nn.Module, blocks: list[str]) -> Iterator[None]:
    """Around the code that adds the hooks and wrappers. A layer that the caller has hooked stays as it is."""
    untouched = {path: x for path, x in model.named_modules(remove_duplicate=False) if not is_customized(x)}
    entered = {path: untouched[path] for path in blocks if path in untouched}
    linears = [layer for layer in untouched.values() if kind_of(layer) is nn.Linear]
    kinds = {layer: kind_of(layer) for layer in (*entered.values(), *linears)}
    for block in set(entered.values()):
        wrap(block, "forward", _run_or_instead)
    yield
    for layer, kind in kinds.items():
        if is_customized(layer):
            _note(layer, patches_of(layer))
            if kind_of(layer) is not kind:  # FSDP has made a subclass.
                type(layer).same_as = kind
    _note(model, set(entered))


def _run_or_instead(run: Callable[..., Any], *args: Any, _instead: Any = None, **keywords: Any) -> Any:
    return (_instead or run)(*args, **keywords)


def _note(layer: nn.Module, value: object) -> None:
    vars(layer)[GATHERING] = value
    vars(layer)[WRAPPED][GATHERING] = None  # Saving leaves it out.
