"""Tensor parallelism from axis roles. Each device runs its heads or hidden features, and DTensor adds up."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from netdsl.analysis.layouts import Split, Splits
from netdsl.runtime.distributing.local import call_with, map_floats, slots_of, wrap

#: Where a layer with a LoRA adapter has the factor that runs over its outputs, and over its inputs.
_FACTORS = {0: "lora_B", 1: "lora_A"}


def placed(tensor: Tensor, mesh: DeviceMesh, axis: int | None) -> DTensor:
    placement = Replicate() if axis is None else Shard(axis)
    return distribute_tensor(tensor, mesh, [placement] * mesh.ndim, src_data_rank=None)


def split_axes(model: nn.Module, splits: Splits, tensor: int) -> dict[Tensor, int]:
    """The axis along which each weight is dealt out."""
    if tensor == 1:
        return {}
    axes = {
        weight: role.axis
        for path, split in splits.layers.items()
        for key, role in split.weights.items()
        for weight in _with_factors(model, f"{path}.{key}", role.axis)
    }
    return axes | {
        weight: 0 for layer in _vocabularies(model, splits, tensor) for weight in layer.parameters()
    }


def _vocabularies(model: nn.Module, splits: Splits, tensor: int) -> list[Any]:
    """They stay whole if one has an adapter."""
    layers = [model.get_submodule(path) for path in splits.vocabularies(tensor)]
    return layers if all(isinstance(layer, nn.Embedding | nn.Linear) for layer in layers) else []


def _base(layer: nn.Module) -> nn.Module:
    return getattr(layer, "base_layer", layer)


def _with_factors(model: nn.Module, key: str, axis: int) -> Iterator[Tensor]:
    path, _, name = key.rpartition(".")
    layer: Any = model.get_submodule(path)
    if not hasattr(_base(layer), name) or (_base(layer) is not layer and not _is_plain_lora(layer)):
        raise ValueError(f"`{path}` has been replaced, and only plain LoRA can be split over devices")
    yield getattr(_base(layer), name)
    if _base(layer) is not layer and name == "weight":
        yield from getattr(layer, _FACTORS[axis]).parameters()


def _is_plain_lora(layer: Any) -> bool:
    return hasattr(layer, "lora_A") and not layer.lora_variant and not any(layer.lora_bias.values())


def split_layers(model: nn.Module, splits: Splits, mesh: DeviceMesh) -> None:
    for path, split in splits.layers.items():
        layer = model.get_submodule(path)
        wrap(layer, "forward", _SplitLayer(layer, split, mesh))
    for layer in _vocabularies(model, splits, mesh.size()):
        is_table = isinstance(layer, nn.Embedding)
        wrap(layer, "forward", partial(_look_up, mesh, layer) if is_table else partial(_score, mesh))


def _entering(mesh: DeviceMesh, x: Tensor) -> Tensor:
    """What every device has whole gets a part of its gradient from each."""
    if x.requires_grad and torch.is_grad_enabled():
        x = x.view_as(x)  # A view keeps the recipe of `optimize=True`, which a DTensor would lose.
        x.register_hook(partial(_summed, mesh))  # type: ignore[no-untyped-call]
    return x


def _summed(mesh: DeviceMesh, x: Tensor) -> Tensor:
    return DTensor.from_local(x, mesh, [Partial()]).full_tensor()


def _cut(mesh: DeviceMesh, x: Tensor, axis: int) -> Tensor:
    return DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(axis)]).to_local()


def _look_up(mesh: DeviceMesh, table: nn.Embedding, run: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """DTensor's own lookup would make a gradient for the whole table. A wrong id fails everywhere."""
    count, padding, rank = table.num_embeddings, table.padding_idx, mesh.get_local_rank()
    rows = count // mesh.size()
    is_here = ids // rows == rank
    table.padding_idx = padding % rows if padding is not None and padding // rows == rank else None
    try:
        found = run(torch.where((ids >= 0) & (ids < count), ids % rows, ids))
    finally:
        table.padding_idx = padding
    return _summed(mesh, torch.where(is_here[..., None], found, 0))


def _score(mesh: DeviceMesh, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return DTensor.from_local(run(_entering(mesh, x)), mesh, [Shard(x.ndim - 1)]).full_tensor()


class _SplitLayer:
    """Runs a layer on this device's heads or hidden features, with one sum in each direction."""

    def __init__(self, layer: nn.Module, split: Split, mesh: DeviceMesh) -> None:
        self.layer, self.split, self.mesh = layer, split, mesh
        weights = [slot for slot in slots_of(layer.modules()) if isinstance(slot.table[slot.name], DTensor)]
        self.whole = [slot for slot in weights if slot.table[slot.name].placements[-1].is_replicate()]
        # Each device adds a part of the bias of a projection out of the heads.
        outward = [key.rpartition(".")[0] for key, role in split.weights.items() if role.axis]
        projections = slots_of(_base(layer.get_submodule(path)) for path in outward)
        self.biases = [slot for slot in projections if slot.name == "bias"]
        self.drops_out = any(vars(part).get("dropout") for part in layer.modules())

    def __call__(self, run: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        mesh, roles, entering = self.mesh, self.split.inputs, partial(_entering, self.mesh)
        args = map_floats(entering, args)
        for name, x in keywords.items():
            keywords[name] = (
                _cut(mesh, x, roles[name].axis)
                if name in roles and x is not None
                else map_floats(entering, x)
            )
        run = partial(call_with, self.biases, lambda bias: bias / mesh.size(), run)
        with self._own_draws(args[0].device) if self.drops_out and self.layer.training else nullcontext():
            results = call_with(self.whole, entering, run, *args, **keywords)
        if keywords.get("return_logits"):
            results = results[0], results[1] / mesh.size()  # Every device has the router's whole logits.
        return map_floats(partial(_summed, mesh), results)

    def _own_draws(self, device: torch.device) -> AbstractContextManager[None]:
        """Different heads drop different scores."""
        return _seeded(int(torch.randint(2**31, (), device="cpu")) + self.mesh.get_local_rank(), device)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


def draw_alike(model: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
    """The devices that repeat a layer must drop out and sample alike, however the processes are seeded."""
    if "tensor" not in (mesh.mesh_dim_names or ()) or dist.get_backend() == "fake":
        return
    seed = torch.randint(2**31, (), device="cpu").to(device)
    dist.broadcast(seed, 0)
    seeds = random.Random(f"{int(seed)} {dist.get_rank() // mesh['tensor'].size()}")

    def seeded(run: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        with _seeded(seeds.getrandbits(31), device):
            return run(*args, **keywords)

    for name in ("forward", "generate") if hasattr(type(model), "new_cache") else ("forward",):
        wrap(model, name, seeded)
