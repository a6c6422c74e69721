"""Gives each process its share of the values: a checkpoint's, a new model's, or those of process 0."""

import re
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from netdsl.checkpoints.choosing import Choices, find_fit
from netdsl.checkpoints.fit import Fit, Transfer
from netdsl.ir.walking import layers_in
from netdsl.runtime.building import models
from netdsl.runtime.distributing.agreeing import failing_together
from netdsl.runtime.distributing.local import replace_tensors
from netdsl.runtime.origin import origin_of
from netdsl.runtime.weights.filling import fill_tensors, is_plain, take
from netdsl.runtime.weights.reading import Checkpoint, WeightSource

#: In the keys of `peft`: the place of a wrapped layer, of its trainable copy, and of an adapter's factors.
_PEFTS_WRAPPER = re.compile(r"\.(base_layer|original_module)\.")
_PEFTS_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\.")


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
        originals = {key: _PEFTS_COPY.sub(".", key) for key in tensors if _PEFTS_COPY.search(key)}
        self._copies = {
            key: of for key, of in originals.items() if tensors[key].is_meta or tensors[of] in read
        }
        first_keys = {x: key for key, x in reversed(tensors.items())}
        #: What process 0 sends. The order must not depend on which processes have a model on the meta device.
        self._sent = {
            key: x.detach()
            for key, x in tensors.items()
            if first_keys[x] == key and x.numel() and x not in read and key not in self._copies
        }
        self._new_keys = [key for key, x in self._sent.items() if x.is_meta and not _FACTOR.search(key)]
        if self._new_keys:
            self._check_new_keys()

    def _check_new_keys(self) -> None:
        graph, twin = self._origin.network.graph, self._twin()
        known = _tensors(twin)
        if unknown := [key for key in self._new_keys if key not in known]:
            raise ValueError(
                f"`{unknown[0]}` is on the meta device, and the program does not say how it starts"
            )
        # The model's own `reset_parameters` fills the program's `weight(...)` and `buffer(...)`.
        bare = {path for root in graph.roots for path, layer in layers_in(root) if layer.operator.is_tensor}
        if not models.can_start_empty(twin, [key for key in self._new_keys if key not in bare]):
            raise ValueError("a plugin's layer cannot start on the meta device; build the model on the CPU")
        models.require_values(graph, self._fit.skipped if self._fit else None)

    @property
    def sent_keys(self) -> list[str]:
        return list(self._sent)

    def _own_tensors(self) -> dict[str, Tensor]:
        """By the program's keys, also where `peft` has wrapped a layer."""
        return {_PEFTS_WRAPPER.sub(".", key): x for key, x in _tensors(self._inner).items()}

    def _twin(self) -> nn.Module:
        return models.factory(self._origin)(torch.device("meta"))

    @torch.no_grad()
    def fill(self, device: torch.device) -> None:
        self._inner.to_empty(device=device)
        targets = self._own_tensors()
        # Every process draws the new values, so that processes which were seeded alike stay so.
        new = _new_values(self._twin, self._new_keys, device)
        for key in list(self._sent):
            whole = self._sent.pop(key)
            if whole.is_meta:
                whole = _new_factor(key, whole, device) if _FACTOR.search(key) else next(new)
            whole = whole.to(device, targets[key].dtype).contiguous()
            dist.broadcast(whole, 0)
            _take_share(targets[key], whole)
        if self._checkpoint and self._fit:
            with failing_together():
                _read_shares(targets, self._checkpoint, self._fit)
            self._origin.pretrained = self._checkpoint.pretrained
            models.remember_fit(self._origin, self._checkpoint, self._fit)
        for key, original in self._copies.items():
            targets[key].copy_(targets[original])


def _new_factor(key: str, like: Tensor, device: torch.device) -> Tensor:
    """As `peft` starts them by default, so that the adapter adds nothing at first."""
    factor = torch.zeros_like(like, device=device)
    if ".lora_A." in key:
        nn.init.kaiming_uniform_(factor, a=5**0.5)
    elif ".lora_embedding_B." in key:
        nn.init.normal_(factor)
    return factor


def _new_values(make: Callable[[], nn.Module], keys: list[str], device: torch.device) -> Iterator[Tensor]:
    """Initialises a few modules of a second model at a time, up to the size of the largest tensor."""
    twin = make()
    sizes = {key: x.nbytes for key, x in _tensors(twin).items()}
    room, used, ready = max(sizes.values()), 0, dict[str, Tensor]()
    # A module's tensors are drawn together: weight norm's lengths depend on its directions.
    by_module: dict[str, list[str]] = {}
    for key in keys:
        by_module.setdefault(key.rpartition(".")[0], []).append(key)
    batches: list[list[str]] = [[]]
    for own in by_module.values():
        size = sum(sizes[key] for key in own)
        if used and used + size > room:
            batches, used = [*batches, []], 0
        batches[-1] += own
        used += size
    for key in keys:
        if key not in ready:
            batch = batches.pop(0)
            models.initialize(twin, batch, device)
            ready |= {name: x.detach() for name, x in _tensors(twin).items() if name in batch}
            replace_tensors(twin, _on_meta)
        yield ready.pop(key)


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
