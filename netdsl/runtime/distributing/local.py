"""Weights are DTensors at rest, and plain tensors while their block runs.

So the layers' code is that of one device, with every kernel and recipe of `optimize=True`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate

from netdsl.runtime.whole_model import WRAPPED


class Slot(NamedTuple):
    """Where a module holds a parameter or a buffer."""

    table: dict[str, Any]
    name: str


def slots_of(layers: Iterable[nn.Module]) -> list[Slot]:
    tables = (table for layer in layers for table in (layer._parameters, layer._buffers))
    return [Slot(table, name) for table in tables for name, tensor in table.items() if tensor is not None]


def replace_tensors(model: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Ties are kept."""
    new: dict[Tensor, Tensor] = {}
    for table, name in slots_of(model.modules()):
        old = table[name]
        table[name] = new[old] if old in new else new.setdefault(old, change(old))


def wrap(layer: nn.Module, method: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is called with the old method first. Unlike a hook, it runs again under checkpointing."""
    vars(layer).setdefault(WRAPPED, {}).setdefault(method, vars(layer).get(method))
    vars(layer)[method] = partial(wrapper, getattr(layer, method))


def call_with(
    slots: list[Slot],
    change: Callable[[Tensor], Tensor],
    run: Callable[..., Any],
    *args: Any,
    **keywords: Any,
) -> Any:
    """Calls `run` while each slot holds a changed tensor."""
    old = [table[name] for table, name in slots]
    new = {tensor: change(tensor) for tensor in dict.fromkeys(old)}
    swapped = [(slot, tensor) for slot, tensor in zip(slots, old, strict=True) if new[tensor] is not tensor]
    try:
        for (table, name), tensor in swapped:
            table[name] = new[tensor]
        return run(*args, **keywords)
    finally:
        for (table, name), tensor in swapped:
            table[name] = tensor


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)([map_floats(change, item) for item in value])
    if isinstance(value, dict):
        return {name: map_floats(change, item) for name, item in value.items()}
    return change(value) if isinstance(value, Tensor) and value.is_floating_point() else value


def run_on_local_weights(
    model: nn.Module,
    units: Collection[nn.Module],
    recomputed: Collection[nn.Module],
    kept: Collection[nn.Module],
    precision: str | None,
) -> None:
    """`units` are gathered by themselves. So are those that are `kept` in their own dtype."""
    dtype, apart = getattr(torch, precision) if precision else None, {*units, *kept}

    def local(tensor: Tensor) -> Tensor:
        return _plain(tensor).to(dtype) if dtype and tensor.is_floating_point() else _plain(tensor)

    rest = list(_modules_outside(model, apart))
    for layer in dict.fromkeys([*apart, *recomputed, model]):
        # A block that runs again may call a shared layer of the model's, whose own call has ended.
        slots = slots_of(
            dict.fromkeys([*_modules_outside(layer, apart), *(rest if layer in recomputed else ())])
        )
        wrap(layer, "forward", partial(call_with, slots, _plain if layer in kept else local))
    for layer in kept:
        wrap(layer, "forward", partial(_in_own_dtype, layer, dtype))
    if dtype:
        wrap(model, "forward", partial(_with_inputs_in, dtype))
    for name in ("generate", "step") if hasattr(type(model), "new_cache") else ():
        wrap(model, name, partial(call_with, slots_of(rest), _stored))


def _stored(tensor: Tensor) -> Tensor:
    """The same object at each step, by which a cache knows its weights. `to_local` makes a new one."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _in_own_dtype(layer: nn.Module, dtype: Any, run: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    own = next((buffer.dtype for buffer in layer.buffers() if buffer.is_floating_point()), torch.float32)
    return map_floats(lambda x: x.to(dtype), _with_inputs_in(own, run, *args, **keywords))


def _with_inputs_in(dtype: torch.dtype, run: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    args, keywords = map_floats(lambda x: x.to(dtype), (args, keywords))
    return run(*args, **keywords)


def _modules_outside(layer: nn.Module, apart: Collection[nn.Module]) -> Iterator[nn.Module]:
    yield layer
    for child in layer.children():
        if child not in apart:
            yield from _modules_outside(child, apart)


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    if mesh.mesh_dim_names == ("tensor",):
        return tensor.to_local()
    # A scalar, which FSDP does not take. Its gradient is averaged here.
    axes = zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)
    summed = [Replicate() if name == "tensor" or size == 1 else Partial("avg") for name, size in axes]
    return tensor.redistribute(mesh, tensor.placements).to_local(grad_placements=summed)
