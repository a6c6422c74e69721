"""Saving a distributed model: every process calls, and process 0 writes."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

#: The methods of a module that `distribute` has replaced, with what the instance had in their place.
WRAPPED = "_netdsl_wrapped"


def is_distributed(model: nn.Module) -> bool:
    return isinstance(model, nn.Module) and any(WRAPPED in vars(layer) for layer in model.modules())


def write_once(model: nn.Module, write: Callable[[nn.Module], None]) -> None:
    """`write` gets an ordinary model on the CPU. All processes wait for it, and all raise its error."""
    with torch.no_grad():
        whole = _plain_copy(model, {}, {})
    errors: list[Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            write(whole)
        except Exception as error:
            is_plain = type(error).__module__ == "builtins"
            dist.broadcast_object_list([error if is_plain else ValueError(str(error))], 0)
            raise
    dist.broadcast_object_list(errors, 0)
    if errors[0]:
        raise errors[0]


def _plain_copy(layer: Any, layers: dict[nn.Module, nn.Module], tensors: dict[Tensor, Tensor]) -> nn.Module:
    """Without what `distribute` added. The caller's own changes stay, for `save` to record or refuse."""
    from torch.distributed.fsdp import FSDPModule

    if layer in layers:
        return layers[layer]
    kind = type(layer)
    if isinstance(layer, FSDPModule):
        layer.reshard()
        kind = kind.__bases__[-1]
    plain: nn.Module = object.__new__(kind)
    layers[layer] = plain
    own = vars(plain)
    own.update(
        {name: copy(value) if isinstance(value, dict) else value for name, value in vars(layer).items()}
    )
    for name, method in own.pop(WRAPPED, {}).items():
        del own[name]
        own.update({name: method} if method else {})
    for table in [value for name, value in own.items() if name.endswith("_hooks")]:
        for key in [key for key, hook in table.items() if _is_distribution_hook(hook)]:
            del table[key]
    for table in (own["_parameters"], own["_buffers"]):
        for name, tensor in table.items():
            if tensor is not None and tensor not in tensors:
                tensors[tensor] = _whole(tensor)
            table[name] = tensors.get(tensor)
    own["_modules"] = {
        name: x if x is None else _plain_copy(x, layers, tensors) for name, x in own["_modules"].items()
    }
    return plain


def _is_distribution_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.")


def _whole(tensor: Any) -> Tensor:
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    whole = whole.detach().to("cpu" if dist.get_rank() == 0 else "meta")
    return nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else whole
