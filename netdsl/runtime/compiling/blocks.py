"""`torch.compile`, one distinct block at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import signature
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.utils._pytree import tree_leaves

from netdsl.analysis.likeness import Likeness, same_function
from netdsl.ir.nodes import Block, BlockCall, Call, Value
from netdsl.ir.walking import layers_in
from netdsl.runtime.compiling.inductor import for_the_cpu
from netdsl.runtime.hooks import is_bare
from netdsl.runtime.origin import network_of, unwrapped
from netdsl.shapes.dims import Poly

Model = TypeVar("Model", bound=nn.Module)
#: It marks an axis of a tensor as the free dimension of that name.
Mark = Callable[[Tensor, int, str], None]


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
        options = for_the_cpu(options, root.training)
    likeness = Likeness(same_function)
    regions = [
        (module, call.inputs, call.block or call.target, likeness.of_call(call))
        for call in _regions(block)
        if (module := _submodule(root, call.path))
    ]
    compiled: dict[object, _Compiled] = {}
    for module, inputs, content, number in regions or [(root, block.parameters, block, 0)]:
        key = number, tuple(value.shape for value in inputs)
        if key not in compiled:
            compiled[key] = _Compiled(inputs, options, _may_hide_sizes(content))
        if module is root:
            compiled[key].names = list(signature(root.forward).parameters)
        # This is the attribute that `nn.Module.compile` sets, and that copying leaves out.
        module._compiled_call_impl = partial(compiled[key], module)
    return model


def _submodule(root: nn.Module, path: str) -> nn.Module | None:
    """None for a layer that is a function call."""
    try:
        return root.get_submodule(path)
    except AttributeError:
        return None


def _regions(block: Block) -> Iterator[Call]:
    """The outermost calls that repeat. A block that runs once is searched for them, or else is one itself."""
    for call in block.members:
        inner = list(_regions(call.block)) if isinstance(call, BlockCall) and call.run is None else []
        if any(found.run is not None for found in inner):
            yield from inner
        elif call.block or call.run is not None:
            yield call


def _call(module: nn.Module, *args: Any, **keywords: Any) -> Any:
    return module._call_impl(*args, **keywords)  # type: ignore[no-untyped-call]


def _own_copy(function: Any) -> Any:
    """torch keeps at most eight graphs for one code object, and a network may have more distinct blocks."""
    return FunctionType(function.__code__.replace(), function.__globals__)


def _may_hide_sizes(content: Any) -> bool:
    """With hidden sizes, Inductor gets the layouts of convolutions and the sizes of padded tensors wrong."""
    layers = [layer for _, layer in layers_in(content)] if isinstance(content, Block) else [content]
    return all(layer.operator.ignores_sizes for layer in layers)


class _Compiled:
    """The compiled call of all the modules that are alike.

    It uses the first of three ways to treat the free sizes that torch can compile. An "unbacked" size is
    hidden from the traced code, so one graph serves all. A dynamic one needs another graph for a size of 1,
    and a fixed one for each size.
    """

    def __init__(self, inputs: Sequence[Value], options: dict[str, Any], may_hide_sizes: bool) -> None:
        self.free = [
            [(at, str(dim)) for at, dim in enumerate(t.shape) if isinstance(dim, Poly)] for t in inputs
        ]
        #: The names of the inputs, where callers may pass any of them by keyword.
        self.names: list[str] = []
        ways: list[tuple[Mark | None, dict[str, Any]]] = [(None, options)]
        if any(self.free) and not options.get("disable"):
            ways.insert(0, (_make_dynamic, options))
            if may_hide_sizes:
                ways.insert(0, (_hide, options | {"fullgraph": True}))
        self.ways = [(mark, torch.compile(_own_copy(_call), dynamic=False, **given)) for mark, given in ways]

    def __call__(self, module: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        values = (*args, *(map(keywords.get, self.names[len(args) :]) if self.names else keywords.values()))
        # A step of generation keeps its cache in Python objects, so each token would be compiled anew.
        if torch.compiler.is_compiling() or any(hasattr(value, "start_generating") for value in values):
            return _call(module, *args, **keywords)
        # Dynamo does not guard on hooks, so a graph would carry one block's hooks into the blocks like it.
        if not all(map(is_bare, module.modules())):
            return _call(module, *args, **keywords)
        tensors = [pair for pair in zip(values, self.free, strict=False) if isinstance(pair[0], Tensor)]
        if not all(tensor.numel() for tensor, _ in tensors):
            return _call(module, *args, **keywords)
        errors, ways = torch._dynamo.exc, self.ways
        while True:
            mark, compiled = ways[0]
            try:
                # The backward pass is compiled at once, so that its failure is caught here too.
                with (
                    _marked(tensors if mark else [], mark),
                    functorch_config.patch(force_non_lazy_backward_lowering=True),
                ):
                    result = compiled(module, *args, **keywords)
            except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit):
                if not (ways := ways[1:]):
                    raise
            else:
                # Only now, as a bad input fails in every way.
                self.ways = ways
                _refuse_second_derivatives(result)
                return result


def _refuse_second_derivatives(result: Any) -> None:
    """A compiled backward pass has no derivative. torch does not always say so, and leaves terms out."""

    def check(grads: object) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a compiled model has no second derivative (`create_graph=True`); "
                "use the plain build or `optimize=True`"
            )

    for tensor in tree_leaves(result):
        # A result that is a view is made anew from its base, outside the compiled graph.
        for each in (tensor, tensor._base) if isinstance(tensor, Tensor) else ():
            if each is not None and each.grad_fn and each.grad_fn.name() == "CompiledFunctionBackward":
                each.grad_fn.register_prehook(check)


def _make_dynamic(tensor: Tensor, axis: int, name: str) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def _hide(tensor: Tensor, axis: int, name: str) -> None:
    torch._dynamo.decorators.mark_unbacked(
        tensor, axis, hint_override=max(tensor.shape[axis], 2), shape_id=name, min=1
    )


@contextmanager
def _marked(tensors: list[tuple[Tensor, Any]], mark: Any) -> Iterator[None]:
    """Marks are attributes, and the tensors may be the caller's, so they are taken off again."""
    before = [(tensor, set(vars(tensor))) for tensor, _ in tensors]
    try:
        for tensor, free in tensors:
            for axis, name in free:
                if axis < tensor.ndim:
                    mark(tensor, axis, name)
        yield
    finally:
        for tensor, names in before:
            for name in vars(tensor).keys() - names:
                delattr(tensor, name)
