"""Keeps less for the backward pass: a cheap result is saved as the way to compute it again.

`torch.utils.checkpoint` would run whole layers again, with their hooks and their matrix products. Here only
pure functions of tensors run again, and what reads their results needs no change.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .products import NARROWEST

VIEWS = ("View", "UnsafeView", "ReshapeAlias", "Transpose", "T", "Permute", "Select", "SplitWithSizes")
VIEW_NODES = {f"{view}Backward0" for view in VIEWS}
# With fewer elements, a tensor's memory is not worth the time of keeping track of it.
SMALLEST_RECOMPUTED = 2**15
NO_CHANGE = nullcontext()


def hook_tables(*registers: Callable[..., Any]) -> list[Any]:
    """Where these functions put their hooks. torch tells that only through a hook's handle."""
    handles = [register(print) for register in registers]
    for handle in handles:
        handle.remove()
    return [handle.hooks_dict_ref() for handle in handles]


def hooks_of(layer: nn.Module) -> list[Any]:
    if "_hook_tables" not in vars(layer):
        registers = layer.register_forward_pre_hook, layer.register_forward_hook
        vars(layer)["_hook_tables"] = [] if isinstance(layer, jit.ScriptModule) else hook_tables(*registers)
    return list(vars(layer)["_hook_tables"])


GLOBAL_HOOK_TABLES = hook_tables(
    nn.modules.module.register_module_forward_pre_hook, nn.modules.module.register_module_forward_hook
)


def apply_recompute(model: nn.Module, *variants: type[nn.Module]) -> None:
    """Turns each layer into the variant that extends its class, if there is one. Its weights stay."""
    by_parent = {variant.__base__: variant for variant in variants}
    inner = [layer for layer in model.modules() if not (layer is model or isinstance(layer, nn.Embedding))]
    tables = [table for layer in inner for table in hooks_of(layer)]
    for layer in model.modules():
        if type(layer) in by_parent and not is_narrow(layer):
            layer.__class__ = by_parent[type(layer)]
            vars(layer)["_model_hook_tables"] = tables


def is_narrow(layer: nn.Module) -> bool:
    """Whether it is a linear layer or a feed-forward block too small to gain by a variant."""
    last = getattr(layer, "down", layer)
    return isinstance(last, nn.Linear) and last.out_features < NARROWEST


def may_be_overwritten(layer: nn.Module) -> bool:
    """A hook can change a result through `.data`, which leaves no trace. torch's own hooks do not."""
    own = [table for part in layer.modules() for table in hooks_of(part)]
    return has_foreign_hook([*GLOBAL_HOOK_TABLES, *vars(layer)["_model_hook_tables"], *own])


def has_foreign_hook(tables: list[Any]) -> bool:
    hooks = [hook for table in filter(None, tables) for hook in table.values()]
    homes = [str(getattr(hook, "__module__", "")) for hook in hooks]
    return not all(home.startswith(("torch.utils.module_tracker", "torch.distributed.")) for home in homes)


class Save(torch.autograd.Function):
    """Has autograd hold a tensor as it holds any other: checked for changes, or by the caller's own hooks."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor | None) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.new_empty(0)


# torch has no types for these.
apply_save: Any = Save.apply
unpack_dual: Any = torch.autograd.forward_ad.unpack_dual
jit: Any = torch.jit


def is_recording(x: Tensor, *others: Tensor) -> bool:
    """Whether eager autograd records a large tensor. A small one gets its answer at the least cost."""
    if type(x) is not Tensor or torch.compiler.is_dynamo_compiling():
        return False
    is_large = type(size := x.numel()) is int and size >= SMALLEST_RECOMPUTED
    return is_large and torch.is_grad_enabled() and is_eager(x, *others)


def is_eager(x: Tensor, *others: Tensor) -> bool:
    """Whether the call is under no tracer, forward mode or transform."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or jit.is_tracing() or x.is_meta:
        return False
    # `torch.func` has no public way to ask whether it is active, but it refuses this function.
    try:
        apply_save(x.detach(), None)
    except RuntimeError:
        return False
    return all(unpack_dual(each).tangent is None for each in (x, *others))


class Recompute(torch.autograd.Function):
    """Stands for `function(*inputs)`. A `result` that is given keeps its own backward pass."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], result: Tensor | None, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.function, ctx.has_result, ctx.rerun = function, result is not None, None
        kind = inputs[0].device.type
        dtype, is_on = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.autocast = partial(torch.autocast, kind, dtype, is_on, cache_enabled=False)
        return (function(*inputs) if result is None else result).detach()

    @staticmethod
    def run(ctx: Any, inputs: list[Any]) -> Any:
        with torch.set_grad_enabled(not ctx.has_result), ctx.autocast():
            return ctx.function(*inputs)

    @staticmethod
    def rerun(ctx: Any) -> Any:
        """Its inputs, copies of them that are leaves, and their result. One run serves a backward pass."""
        if ctx.rerun is None:
            inputs = ctx.saved_tensors
            leaves = [x if x is None else nn.Parameter(x.detach(), x.requires_grad) for x in inputs]
            ctx.rerun = inputs, leaves, Recompute.run(ctx, leaves)
        return ctx.rerun

    @staticmethod
    def result(ctx: Any) -> Any:
        """With the strides that it first had, so that the saved views of it mean the same."""
        out = Recompute.rerun(ctx)[2].detach()
        return (
            out if out.stride() == ctx.strides else out.new_empty_strided(out.shape, ctx.strides).copy_(out)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.has_result:
            ctx.rerun = None
            return None, grad, *[None for _ in ctx.needs_input_grad[2:]]
        (inputs, sources, result), ctx.rerun = Recompute.rerun(ctx), None
        if create_graph := torch.is_grad_enabled():
            # A second derivative must reach the real inputs. Through views, their hooks do not fire here.
            sources = [x.view_as(x) for x in inputs]
            result = Recompute.run(ctx, sources)
        wanted = [x for x in sources if x.requires_grad]
        grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph) if wanted else ())
        return None, None, *[next(grads) if x.requires_grad else None for x in sources]


apply_rerun: Any = Recompute.apply


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls a pure function, and saves only its inputs."""
    if not is_recording(*inputs):
        return function(*inputs)
    return watched(apply_rerun(function, None, *inputs))


def recomputable(result: Tensor, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Notes that a result came from a pure function, which need not run again unless the result is saved."""
    if not (is_recording(result) and result.requires_grad):
        return result
    return watched(apply_rerun(function, result, *inputs))


def watched(result: Tensor) -> Tensor:
    """A layer of the caller's may yet overwrite the result, after which it has to be saved as it is."""
    ctx: Any = result.grad_fn
    if ctx is not None and result.nbytes == result.untyped_storage().nbytes():
        # An alias counts the same in-place changes, and each of those gives a view of it a new `grad_fn`.
        alias = result.detach()
        alias.data = result.new_empty(0)
        witness = alias.requires_grad_().view(0)
        ctx.watch = weakref.ref(result), result.data_ptr(), witness, witness.grad_fn
        ctx.strides = result.stride()
    return result


def origin_of(tensor: Tensor) -> tuple[Any, bool]:
    """The autograd node behind a tensor's views and at most one cast, and whether there is such a cast."""
    node: Any = tensor.grad_fn
    while node is not None and node.name() in VIEW_NODES:
        node = node.next_functions[0][0]
    is_cast = node is not None and node.name() == "ToCopyBackward0" and tensor.ndim < 4
    return node.next_functions[0][0] if is_cast else node, is_cast


def is_recomputable(tensor: Tensor) -> bool:
    """Whether it is a view or a cast of a watched result that has not changed."""
    node, is_cast = origin_of(tensor)
    if not hasattr(node, "watch"):
        return False
    result, address, witness, unchanged = node.watch
    source = result() if is_cast else tensor
    if source is None or source.device != tensor.device:
        return False
    return source.untyped_storage().data_ptr() == address and witness.grad_fn is unchanged


def saving_recipes(layer: nn.Module, x: Tensor) -> AbstractContextManager[None]:
    """In it, autograd saves recipes in place of the tensors that have one."""
    if not is_recording(x) or may_be_overwritten(layer):
        return NO_CHANGE
    anchor = torch.empty(0, device="cpu", requires_grad=True)

    def save(tensor: Tensor) -> Callable[[], Any]:
        # Only the innermost hooks run, so these step aside for the caller's, such as those of checkpointing.
        hooks.__exit__()
        try:
            with torch.enable_grad():
                holder = apply_save(anchor, tensor.detach())
        finally:
            hooks.__enter__()
        return lambda: holder.grad_fn.saved_tensors[0]

    def pack(tensor: Tensor) -> Callable[[], Any]:
        node, is_cast = origin_of(tensor)
        weight = getattr(node, "variable", None) if is_cast else None
        if type(weight) is nn.Parameter and weight.is_contiguous() and weight.device == tensor.device:
            saved = save(weight)  # In place of autocast's copy.

            def source() -> Any:
                return saved().contiguous()

        elif is_recomputable(tensor):
            source = partial(Recompute.result, node)
        else:
            return save(tensor)
        dtype, view = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: source().to(dtype).as_strided(*view)

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda recipe: recipe())
    return hooks
