"""Gives each process its share of the values: a checkpoint's, a new model's, or those of process 0."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from netdsl.checkpoints.choosing import Choices, find_fit
from netdsl.checkpoints.fit import Fit, Transfer
from netdsl.runtime.building import models
from netdsl.runtime.distributing.local import replace_tensors
from netdsl.runtime.origin import origin_of
from netdsl.runtime.weights.filling import fill_tensors, is_plain, take
from netdsl.runtime.weights.reading import Checkpoint, WeightSource


def share_of(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """This process's part of a tensor, and its place in the whole."""
    ranges = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        # FSDP cuts what tensor parallelism has left, each as `torch.chunk` does.
        for at in reversed(range(mesh.ndim)):
            if (axis := getattr(tensor.placements[at], "dim", None)) is not None:
                step = -(-len(ranges[axis]) // mesh.size(at))
                ranges[axis] = ranges[axis][mesh.get_local_rank(at) * step :][:step]
        tensor = tensor.to_local()
    return tensor, tuple([slice(each.start, each.stop) for each in ranges])


def _take_share(target: Tensor, whole: Tensor) -> None:
    local, place = share_of(target)
    local.copy_(whole[place].reshape(local.shape))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )


class Values:
    """Making it raises all that can be known to be wrong, and leaves the model as it is."""

    def __init__(self, inner: nn.Module, weights: WeightSource | None, choices: Choices) -> None:
        self._inner, self._origin = inner, origin_of(inner)
        self._checkpoint, self._fit = None, None
        network = self._origin.network
        if weights is not None:
            self._checkpoint = models.open_checkpoint(self._origin, weights, choices)
            self._fit = find_fit(network.graph, network.options, self._checkpoint.contents, choices)
            if self._fit.supplied:
                raise ValueError("load the weights of an `extern` into its module, and skip= them here")
        else:
            models.refuse_choices(choices)
        tensors = self._own_tensors()
        read = {tensors[each.key] for each in self._fit.transfers} if self._fit else set()
        self._new_keys = [key for key, x in tensors.items() if x.is_meta and x.numel() and x not in read]
        known = _tensors(self._twin()) if self._new_keys else {}
        if unknown := [key for key in self._new_keys if key not in known and ".lora_" not in key]:
            raise ValueError(
                f"`{unknown[0]}` is on the meta device, and the program does not say how it starts"
            )
        if self._new_keys:
            fresh = [key for key in self._new_keys if key in known]
            if not models.can_start_empty(self._twin(), fresh):
                raise ValueError(
                    "a plugin's layer cannot start on the meta device; build the model on the CPU"
                )
            models.require_values(network.graph, self._fit.skipped if self._fit else None)
        self._held = {key: x.detach() for key, x in tensors.items() if not (x.is_meta or x in read)}

    def _own_tensors(self) -> dict[str, Tensor]:
        """By the program's keys, also where `peft` has wrapped a layer."""
        return {key.replace(".base_layer.", "."): x for key, x in _tensors(self._inner).items()}

    def _twin(self) -> nn.Module:
        return models.factory(self._origin)(torch.device("meta"))

    @torch.no_grad()
    def fill(self, device: torch.device) -> None:
        self._inner.to_empty(device=device)
        targets, done = self._own_tensors(), set[Tensor]()
        for key, whole in self._whole_values(device):
            if targets[key] not in done and whole.numel():
                whole = whole.to(device).contiguous()
                dist.broadcast(whole, 0)
                _take_share(targets[key], whole)
                done.add(targets[key])
        if self._checkpoint and self._fit:
            _read_shares(targets, self._checkpoint, self._fit)
            self._origin.pretrained = self._checkpoint.pretrained
            models.remember_fit(self._origin, self._checkpoint, self._fit)

    def _whole_values(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        while self._held:
            yield self._held.popitem()
        targets = self._own_tensors()
        for key in self._new_keys:
            if ".lora_" in key:
                yield key, _new_factor(key, targets[key], device)
        if keys := [key for key in self._new_keys if ".lora_" not in key]:
            yield from _new_values(self._twin(), keys, device)


def _new_factor(key: str, like: Tensor, device: torch.device) -> Tensor:
    """As `peft` starts them by default, so that the adapter adds nothing at first."""
    factor = torch.zeros(like.shape, dtype=like.dtype, device=device)
    return nn.init.kaiming_uniform_(factor, a=5**0.5) if ".lora_A." in key else factor


def _new_values(twin: Any, keys: list[str], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Initialises a few layers of a second model at a time, up to the size of the largest tensor."""
    tensors = _tensors(twin)
    room = max(tensor.nbytes for tensor in tensors.values())
    batches: list[list[str]] = [[]]
    used = 0
    for key in keys:
        if used + tensors[key].nbytes > room:
            batches, used = [*batches, []], 0
        batches[-1].append(key)
        used += tensors[key].nbytes
    for batch in batches:
        models.initialize(twin, batch, device)
        yield from ((key, x.detach()) for key, x in _tensors(twin).items() if key in batch)
        replace_tensors(twin, _on_meta)


def _on_meta(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return tensor
    return nn.Parameter(tensor.to("meta")) if isinstance(tensor, nn.Parameter) else tensor.to("meta")


def _read_shares(targets: dict[str, Tensor], checkpoint: Checkpoint, fit: Fit) -> None:
    """A tensor that is stored as it is used is read in part. Any other is put together whole first."""
    for group in _groups(fit):
        if all(_is_as_used(each, targets[each.key], fit) for each in group):
            for each in group:
                _read_rows(each, targets[each.key], checkpoint, fit)
            continue
        owners = {fit.owner(each.key): targets[each.key] for each in group}
        wholes = {key: torch.empty(x.shape, dtype=x.dtype, device="cpu") for key, x in owners.items()}
        fill_tensors({each.key: wholes[fit.owner(each.key)] for each in group}, checkpoint, fit, group)
        for key, target in owners.items():
            _take_share(target, wholes.pop(key))


def _is_as_used(transfer: Transfer, target: Tensor, fit: Fit) -> bool:
    shape = tuple(target.shape)
    return bool(shape) and transfer.shape == shape and is_plain(transfer, shape, fit)


def _read_rows(transfer: Transfer, target: Tensor, checkpoint: Checkpoint, fit: Fit) -> None:
    local, (rows, *others) = share_of(target)
    checkpoint.prepare(transfer.source, fit)
    for start, chunk in checkpoint.chunks(transfer.source, rows):
        ours = local[start - rows.start :][: len(chunk)]
        take(ours, chunk[:, *others], transfer, fit, checkpoint.name, is_copy=transfer in fit.copies)


def _groups(fit: Fit) -> list[list[Transfer]]:
    """The transfers that are linked by a stored tensor or a weight, in their order."""
    leaders: dict[object, object] = {}

    def leader(node: object) -> object:
        while node in leaders:
            node = leaders[node]
        return node

    for each in fit.transfers:
        if (source := leader(("stored", each.source))) != (weight := leader(fit.owner(each.key))):
            leaders[source] = weight
    groups: dict[object, list[Transfer]] = {}
    for each in fit.transfers:
        groups.setdefault(leader(fit.owner(each.key)), []).append(each)
    return list(groups.values())
