"""Copies a model, and runs the passes over the copy."""

import inspect
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any, Literal, Self

import torch
from torch import fx, nn

from netdsl.freezing import passes
from netdsl.freezing.linear import PackedLinear
from netdsl.freezing.quantizing import Int8Linear
from netdsl.freezing.tracing import is_bare, trace
from netdsl.runtime.building.generated_code import load_module
from netdsl.runtime.origin import origin_of, unwrapped


class Frozen(nn.Module):
    """It takes the inputs of the model that it was made from, and records no gradients."""

    def __init__(self, program: nn.Module, copy: nn.Module, can_generate: bool) -> None:
        super().__init__()
        self.program, self.decoder, self.table = program, copy if can_generate else None, repr(copy)
        self.source = inspect.getsource(sys.modules[type(copy).__module__])
        load_module(self.source, user=self)
        self.eval()

    def forward(self, *args: Any, **keywords: Any) -> Any:
        # A tiny model takes tens of microseconds, so this avoids every call that it can.
        program: Any = self._modules["program"]
        run = program.forward if isinstance(program, fx.GraphModule) else program
        if not torch.is_grad_enabled():
            return run(*args, **keywords)
        with torch.no_grad():
            return run(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name not in ("generate", "step", "new_cache"):
            return super().__getattr__(name)
        if self.decoder is None:
            raise AttributeError(f"a frozen model has `{name}` only if it was built with generate=True")
        return getattr(self.decoder, name)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError("a frozen model cannot be trained; train the original, and freeze it again")
        return super().train(False)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self.source,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:
        return f"Frozen {self.table}"


def _blank(source: str) -> Frozen:
    """The program calls functions of the generated file, so that is loaded before the rest is unpickled."""
    frozen = Frozen.__new__(Frozen)
    load_module(source, user=frozen)
    return frozen


def _replace_linears(model: nn.Module, convert: Callable[[nn.Linear], nn.Module]) -> None:
    """The plain linear layers that generated code calls. Those in other code stay."""
    converted = cache(convert)
    for parent in list(model.modules()):
        if type(parent).__module__ == type(model).__module__ or type(parent) is nn.ModuleList:
            for name, child in list(parent._modules.items()):
                if type(child) is nn.Linear and is_bare(child):
                    setattr(parent, name, converted(child))


def freeze(model: nn.Module, *, quantize: Literal["int8"] | None = None) -> Frozen:
    """A copy for inference that gives the results of `model.eval()`, within rounding.

    It works from the layers that the model holds now, so replaced layers and hooks are kept. The model is
    left as it is, and later changes to it do not reach the copy. `quantize="int8"` stores the weights of
    linear layers in 8 bits.
    """
    if quantize not in (None, "int8"):
        raise ValueError(f'quantize must be None or "int8", not {quantize!r}')
    origin = origin_of(model)
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("a model on the meta device has no weights to freeze")
    with torch.inference_mode(False), torch.no_grad():
        copy = deepcopy(unwrapped(model)).eval().requires_grad_(False)
        _replace_linears(copy, Int8Linear if quantize else PackedLinear.of)
        program = trace(copy, origin.network.graph)
        if program is not None:
            passes.run(program)
    return Frozen(copy if program is None else program.finished(), copy, origin.generate)
