"""Copies a model, and runs an optimised program over the copy's layers."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from inspect import signature
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from netdsl.ir.walking import layers_in
from netdsl.pickling import revive
from netdsl.runtime.freezing import passes
from netdsl.runtime.freezing.int8 import Int8Linear
from netdsl.runtime.freezing.tracing import Program, trace
from netdsl.runtime.hooks import GLOBAL_HOOKS, hook_tables, is_customized
from netdsl.runtime.origin import origin_of, unwrapped


class Frozen(nn.Module):
    """It takes the inputs of the model that it was made from, and records no gradients.

    Only the copy is state. The program is derived from it, so it is never stored, and it gives way to the
    copy while there is a hook that it does not know of.
    """

    def __init__(self, copy: nn.Module, ranks: dict[str, int], plugins: list[str]) -> None:
        super().__init__()
        #: By their paths: the highest rank of each layer's result, and the layers that plugins define.
        self._ranks, self._plugins = ranks, plugins
        self._copy = copy
        self.eval()
        self._trace()

    def _trace(self) -> None:
        self._graph = trace(self._copy, self._plugins)
        self._program: Callable[..., Any] | None = None
        parameters = signature(self._copy.forward).parameters.values()
        #: The program is that of a call without optional inputs. This counts the others, if there are any.
        self._required = next((at for at, each in enumerate(parameters) if each.default is None), None)
        layers = [layer for layer in self._copy.modules() if not is_customized(layer)]
        self._later_hooks = [*GLOBAL_HOOKS, *(table for layer in layers for table in hook_tables(layer))]

    def _fastest(self, inputs: int = 0) -> Callable[..., Any]:
        if self._graph is None or any(self._later_hooks) or inputs > (self._required or inputs):
            # A global hook is to see the model once, so only one of the two is called as a module.
            return self._copy.forward if is_customized(self) and not is_customized(self._copy) else self._copy
        if self._program is None and not torch.compiler.is_compiling():
            with torch.inference_mode(False), torch.no_grad():
                program = Program(self._graph, self._copy, self._ranks, self._plugins)
                passes.run(program)
                self._program = program.finished()
        return self._program or self._copy

    def forward(self, *args: Any, **keywords: Any) -> Any:
        inputs = sum(x is not None for x in (*args, *keywords.values())) if self._required else 0
        # A tiny model takes tens of microseconds, so even entering `no_grad` shows.
        if not torch.is_grad_enabled():
            return self._fastest(inputs)(*args, **keywords)
        with torch.no_grad():
            return self._fastest(inputs)(*args, **keywords)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if any(GLOBAL_HOOKS) and not is_customized(self):
            return self.forward(*args, **keywords)
        return super().__call__(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name not in ("generate", "step", "new_cache"):
            return super().__getattr__(name)
        if not hasattr(self._copy, "generate"):
            raise AttributeError(f"a frozen model has `{name}` only if it was built with generate=True")
        return getattr(self._copy, name)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError("a frozen model cannot be trained; train the original, and freeze it again")
        return super().train(False)

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        self._program = None
        return super()._apply(*args, **keywords)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        self._program = None
        super()._load_from_state_dict(*args, **keywords)

    def _replicate_for_data_parallel(self) -> Any:
        """The program holds the weights of the first device."""
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._graph = None
        return replica

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        del state["_graph"], state["_program"], state["_later_hooks"]
        return revive, ("frozen",), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The passes wait for the first call, as `torch.load` may not have read the weights yet."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._trace()

    def __repr__(self) -> str:
        return f"Frozen {self._copy!r}"


def blank_model() -> Frozen:
    return Frozen.__new__(Frozen)


def _copy_of(model: nn.Module) -> nn.Module:
    """It calls the same hooks, where `deepcopy` would give a recording hook a list of its own to fill."""
    layers = {id(layer): layer for layer in model.modules()}
    kept: dict[int, Any] = {}
    for layer in layers.values():
        for hook in (hook for table in hook_tables(layer) for hook in table.values()):
            if id(getattr(hook, "__self__", hook)) not in layers:
                kept[id(hook)] = hook
        # Pruning and `weight_norm` leave results of autograd on a layer, which `deepcopy` refuses.
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                kept[id(value)] = value.detach().clone()
    return deepcopy(model, kept)


def _quantize(model: nn.Module) -> None:
    """Replaces the plain linear layers that generated code calls. Those in other code stay."""
    converted = cache(Int8Linear)
    for parent in list(model.modules()):
        if type(parent).__module__ == type(model).__module__ or type(parent) is nn.ModuleList:
            for name, child in list(parent._modules.items()):
                if type(child) is nn.Linear and not is_customized(child) and child.weight.isfinite().all():
                    setattr(parent, name, converted(child))


def freeze(model: nn.Module, *, quantize: Literal["int8"] | None = None) -> Frozen:
    """A copy for inference that gives the results of `model.eval()`, within rounding.

    It works from the layers that the model holds now, so replaced layers and hooks are kept. The model is
    left as it is, and later changes to it do not reach the copy. `quantize="int8"` stores the weights of
    linear layers in 8 bits.
    """
    if quantize not in (None, "int8"):
        raise ValueError(f'quantize must be None or "int8", not {quantize!r}')
    layers = dict(layers_in(origin_of(model).network.graph.root, repeats=False))
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("a model on the meta device has no weights to freeze")
    with torch.inference_mode(False), torch.no_grad():
        copy = _copy_of(unwrapped(model)).eval().requires_grad_(False)
        if quantize:
            _quantize(copy)
    ranks: dict[str, int] = {}
    for path, layer in layers_in(origin_of(model).network.graph.root):
        ranks[path] = max(ranks.get(path, 0), len(layer.result_types[0].shape))
    plugins = [path for path, layer in layers.items() if not layer.operator.is_built_in]
    frozen = Frozen(copy, ranks, plugins)
    frozen._fastest()
    return frozen
