"""Reads the tensors of a checkpoint, with little memory beyond that of the model that takes them."""

import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from netdsl.checkpoints.choosing import Contents
from netdsl.checkpoints.config_origin import Pretrained
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.folders import is_pickle, merged
from netdsl.checkpoints.headers import CheckpointError, Stored, read_header
from netdsl.checkpoints.saved_format import config_in
from netdsl.checkpoints.sources import Location
from netdsl.runtime.origin import network_of, origin_of, unwrapped

WeightSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Tensor] | nn.Module

_CHUNK_BYTES = 2**21
_MOST_BYTES_OF_ORIGINALS = 2**25
#: The usual places of the state dict in a training script's file.
_USUAL_PLACES = ("state_dict", "model", "model_state_dict")
_DEEPEST_PLACE = 3


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def headers_of(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    return {key: Stored(tuple(tensor.shape), dtype_name(tensor.dtype)) for key, tensor in tensors.items()}


def folded_weight(gain: Tensor, direction: Tensor) -> Tensor:
    """The weight that torch's `weight_norm` computes from its two tensors."""
    wide = direction.to(torch.promote_types(direction.dtype, torch.float32))
    axes = [axis for axis in range(wide.ndim) if not gain.ndim or gain.shape[axis] == 1]
    return wide * (gain / (torch.linalg.vector_norm(wide, dim=axes, keepdim=True) if axes else wide.abs()))


class Checkpoint:
    """Each tensor can be read once. Files are read and not mapped, so the model outlives changes to them."""

    def __init__(self, source: WeightSource, *, with_config: bool = False, needs_values: bool = True) -> None:
        self._needs_values = needs_values
        #: Copies of the first few tensors that loading rounds, so that they can be given back exactly.
        self.originals: dict[str, Tensor] = {}
        self._loaded: dict[str, Tensor] = {}
        #: The storages that nobody else holds, so that a weight may take one over.
        self._spare: set[int] = set()
        self._metadata: dict[str, str] = {}
        self._parts: tuple[str, ...] = ()
        self.pretrained: Pretrained | None = None
        config: dict[str, Any] = {}
        optional: frozenset[str] = frozenset()
        program = None
        if isinstance(source, nn.Module):
            state = {key: value for key, value in source.state_dict().items() if isinstance(value, Tensor)}
            buffers = source.named_buffers(remove_duplicate=False)
            others = {key: t for key, t in buffers if key not in state and t.layout == torch.strided}
            self.name, optional = f"the {type(source).__name__} module", frozenset(others)
            self.stored = self._hold(self._tensors_in(state | others, self.name))
            if hasattr(source, "config_class"):
                # A model of `transformers`.
                theirs = cast(Any, source).config.to_dict()
                config, folder = theirs if with_config else {}, theirs.get("_name_or_path") or ""
                folder = os.path.abspath(folder) if os.path.isdir(folder) else ""
                self.pretrained = Pretrained(theirs | {"architectures": [type(source).__name__]}, folder)
            with suppress(TypeError):
                self.pretrained = origin_of(source).pretrained
                program = network_of(source).graph if unwrapped(source) is source else None
        elif isinstance(source, Mapping):
            self.name, self.stored = "the state dict", self._hold(self._tensors_in(source, "weights="))
        elif isinstance(source, str | os.PathLike):
            location = Location(source)
            self.name, self.stored = location.name, merged(map(self._open, location.files()), location.name)
            config = dict(location.config()) if with_config else {}
            self.pretrained = Pretrained(config, location.folder()) if config else None
            if not config and (saved := config_in(self._metadata, self.name)):
                self.pretrained = Pretrained(saved, "")
        else:
            kinds = "a path, a Hub name or a state dict, or a torch module"
            raise TypeError(f"weights takes {kinds}, not {type(source).__name__}")
        self.contents = Contents(
            self.name, self.stored, self._metadata, config, self._parts, optional, program
        )

    def _open(self, path: str) -> dict[str, Stored]:
        if not is_pickle(path):
            stored, self._metadata = read_header(path)
            return stored
        tensors = self._tensors_in(_unpickled(path), path)
        self._spare |= {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        return self._hold(tensors)

    def _tensors_in(self, found: Any, name: str) -> dict[str, Tensor]:
        """Of several state dicts, each key starts with the name of its own."""
        if not isinstance(found, Mapping):
            raise CheckpointError(f"{name} holds a {type(found).__name__}, not a state dict")
        parts = dict(_state_dicts_in(found, _DEEPEST_PLACE))
        beside = {key: value for key, value in found.items() if isinstance(value, Tensor)}
        if parts and any(str(key).endswith(".weight") for key in beside):
            parts["top_level"] = beside
        if len(parts) > 1:
            self._parts = tuple(parts)
            found = {
                f"{part}.{key}": value for part, tensors in parts.items() for key, value in tensors.items()
            }
        elif parts:
            (found,) = parts.values()
        for key, value in found.items():
            if not isinstance(key, str) or not isinstance(value, Tensor):
                raise CheckpointError(f"{name} is not a state dict: {key!r} holds a {type(value).__name__}")
            if hasattr(value, "full_tensor"):
                raise CheckpointError(
                    f"{name} holds only one process's share of {key!r}; "
                    "write a distributed model with `netdsl.save`, and load that file"
                )
            if (value.is_meta and self._needs_values) or value.layout != torch.strided:
                raise CheckpointError(f"{name} has no dense values for {key!r}")
        return {key: value.detach() for key, value in found.items()}

    def _hold(self, tensors: dict[str, Tensor]) -> dict[str, Stored]:
        self._loaded |= tensors
        return headers_of(tensors)

    def prepare(self, key: str, fit: Fit) -> None:
        """Makes a folded weight or a slice readable like any stored tensor."""
        if key in self.stored:
            return
        if pair := fit.folds.get(key):
            for name in pair:
                self.keep_original(name)
            self.stored |= self._hold({key: folded_weight(*map(self.read, pair))})
            return
        if fit.stored[key].file:
            # A saved tie that the program has undone.
            self.stored[key] = fit.stored[key]
            return
        whole = key.rpartition("[")[0]
        self.prepare(whole, fit)
        names, stored = fit.routing.slices[whole], self.stored[whole]
        if whole in self._loaded:
            self.stored |= self._hold(dict(zip(names, self._loaded.pop(whole), strict=True)))
            return
        for index, name in enumerate(names):
            offset = stored.offset + index * _bytes(stored) // len(names)
            self.stored[name] = stored._replace(shape=stored.shape[1:], offset=offset)

    def keep_original(self, key: str) -> None:
        kept = sum(tensor.nbytes for tensor in self.originals.values())
        if key not in self.originals and kept + _bytes(self.stored[key]) <= _MOST_BYTES_OF_ORIGINALS:
            self._loaded[key] = self.read(key)
            self.originals[key] = self._loaded[key].to("cpu", copy=True)

    def kept(self, key: str) -> Tensor | None:
        """A tensor that no weight takes, if it is in memory already or there is room for it."""
        if key in self.stored and key not in self._loaded:
            self.keep_original(key)
        tensor = self.originals.get(key, self._loaded.get(key))
        return None if tensor is None or tensor.is_meta else tensor

    def read(self, key: str) -> Tensor:
        """The result may be the caller's own tensor, so it must not be changed or kept."""
        if key in self._loaded:
            return self._loaded.pop(key)
        stored = self.stored[key]
        tensor = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="cpu")
        _read(stored, 0, tensor)
        return tensor

    def read_whole(self, key: str, target: Tensor, submit: Callable[..., object]) -> bool:
        """Fills a tensor with no copy in between, if it has the stored one's form. `submit` runs a read."""
        stored = self.stored[key]
        has_form = target.is_cpu and target.is_contiguous() and dtype_name(target.dtype) == stored.dtype
        if has_form and key not in self._loaded:
            submit(_read, stored, 0, target)
            return True
        if not has_form or not self._is_spare(self._loaded[key]):
            return False
        target.data = self._loaded.pop(key).view(target.shape)
        self._spare.remove(target.untyped_storage().data_ptr())
        return True

    def _is_spare(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return (
            tensor.is_contiguous() and storage.nbytes() == tensor.nbytes and storage.data_ptr() in self._spare
        )

    def chunks(self, key: str, only: slice = slice(None)) -> Iterator[tuple[int, Tensor]]:
        """Runs of rows, each with the index of its first. A scalar is one row. A run lasts until the next."""
        stored = self.stored[key]
        rows, *row_shape = stored.shape or (1,)
        dtype: torch.dtype = getattr(torch, stored.dtype)
        row_bytes = prod(row_shape) * dtype.itemsize
        step = max(1, min(rows, _CHUNK_BYTES // max(1, row_bytes)))
        start, stop, _ = only.indices(rows)
        if key in self._loaded:
            whole = self._loaded.pop(key).reshape(rows, *row_shape)[:stop]
            yield from ((first, whole[first : first + step]) for first in range(start, stop, step))
            return
        buffer = torch.empty(step, *row_shape, dtype=dtype, device="cpu")
        for first in range(start, stop, step):
            _read(stored, first * row_bytes, buffer[: stop - first])
            yield first, buffer[: stop - first]


def _bytes(stored: Stored) -> int:
    dtype: torch.dtype = getattr(torch, stored.dtype)
    return prod(stored.shape) * dtype.itemsize


def _read(stored: Stored, skipped_bytes: int, target: Tensor) -> None:
    raw = target.detach().view(-1).view(torch.uint8)
    with open(stored.file, "rb") as file:
        file.seek(stored.offset + skipped_bytes)
        if file.readinto(raw.numpy().data) != len(raw):
            raise CheckpointError(f"{stored.file} was truncated while it was being read")
    if sys.byteorder == "big":
        raw.copy_(raw.view(-1, target.element_size()).flip(1).flatten())


def _unpickled(path: str) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise CheckpointError(
                f"{path} holds a `{named[1]}`, and loading that could run code; write it with "
                "`torch.save(model.state_dict(), ...)`, or, if you trust the file, build inside "
                f"`with torch.serialization.safe_globals([{named[1]}]):`"
            ) from error
        raise CheckpointError(
            f"{path} is not a plain state dict, and loading anything else could run code; "
            "write it with `torch.save(model.state_dict(), ...)`"
        ) from error
    except Exception as error:
        # A damaged pickle can fail in any way.
        raise CheckpointError(f"{path} is truncated, damaged or not a file of torch's") from error


def _state_dicts_in(found: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """The state dicts among a dict's values, by path. Metrics and an optimiser's state are not such."""
    for name, value in found.items():
        if not isinstance(name, str) or not isinstance(value, Mapping) or "param_groups" in value:
            continue
        keys = [key for key, item in value.items() if isinstance(key, str) and isinstance(item, Tensor)]
        if any("." in key or key == "weight" or name in _USUAL_PLACES for key in keys):
            yield name, value
        elif depth > 1:
            yield from ((f"{name}.{path}", inner) for path, inner in _state_dicts_in(value, depth - 1))
