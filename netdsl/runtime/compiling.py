"""`torch.compile`, one distinct block at a time."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from netdsl.graph import nodes
from netdsl.graph.nodes import Block, Step
from netdsl.runtime.inductor import with_head_start
from netdsl.runtime.origin import network_of, unwrapped
from netdsl.shapes.dims import Poly

Model = TypeVar("Model", bound=nn.Module)


def compile(model: Model, **options: Any) -> Model:
    """Compiles the model's repeated parts in place, and returns it. `options` go to `torch.compile`.

    Layers that are alike share one compiled graph, so the time to the first step does not grow with depth.
    The state dict is unchanged, and copies of the model are not compiled.
    """
    if "dynamic" in options:
        raise ValueError(
            "`dynamic` is not an option here: the program's free dimensions are the dynamic ones"
        )
    root, block = unwrapped(model), network_of(model).graph.root
    if all(weight.is_cpu for weight in root.parameters()):
        options = with_head_start(options)
    regions = [(module, step.inputs) for step in _regions(block) if (module := _submodule(root, step.path))]
    compiled: dict[object, Callable[..., Any]] = {}
    for module, inputs in regions or [(root, block.parameters)]:
        key = _likeness(module, inputs)
        if key not in compiled:
            compiled[key] = torch.compile(_own_copy(_call), dynamic=False, **options)
        # This is the attribute that `nn.Module.compile` sets, and that copying leaves out.
        module._compiled_call_impl = _CompiledCall(module, compiled[key], inputs)
    return model


def _submodule(root: nn.Module, path: str) -> nn.Module | None:
    """None for a layer that is a function call."""
    try:
        return root.get_submodule(path)
    except AttributeError:
        return None


def _regions(block: Block) -> Iterator[Step]:
    """The outermost steps that repeat. A block that runs once is searched for them, or else is one itself."""
    for step in block.members:
        inner = list(_regions(step.callee)) if step.callee and step.run is None else []
        if any(found.run is not None for found in inner):
            yield from inner
        elif step.block or step.run is not None:
            yield step


def _likeness(module: nn.Module, inputs: list[nodes.Tensor]) -> object:
    weights = tuple(weight.shape for weight in module.parameters())
    return type(module), weights, tuple(tensor.shape for tensor in inputs)


def _call(module: nn.Module, *args: Any, **keywords: Any) -> Any:
    return module._call_impl(*args, **keywords)  # type: ignore[no-untyped-call]


def _own_copy(function: Any) -> Any:
    """torch keeps at most eight graphs for one code object, and a network may have more distinct blocks."""
    return FunctionType(function.__code__.replace(), function.__globals__)


class _CompiledCall:
    def __init__(self, module: nn.Module, compiled: Callable[..., Any], inputs: list[nodes.Tensor]) -> None:
        self.module, self.compiled = module, compiled
        self.free_axes = [[at for at, dim in enumerate(t.shape) if isinstance(dim, Poly)] for t in inputs]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        values = (*args, *keywords.values())
        # A step of generation keeps its cache in Python objects, so each token would be compiled anew.
        if torch.compiler.is_compiling() or any(type(value).__name__ == "Cache" for value in values):
            return _call(self.module, *args, **keywords)
        for value, axes in zip(values, self.free_axes, strict=False):
            for axis in axes if isinstance(value, Tensor) else ():
                torch._dynamo.maybe_mark_dynamic(value, axis)
        return self.compiled(self.module, *args, **keywords)
