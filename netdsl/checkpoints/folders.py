"""Which files of a folder or a repository make up its checkpoint."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import TypeVar

from netdsl.checkpoints.headers import CheckpointError

T = TypeVar("T")

CONFIG = "config.json"
INDEX = ".index.json"
#: The names that `transformers` and `diffusers` write.
SAFETENSORS_NAMES = tuple(
    f"{stem}.safetensors{index}" for stem in ("model", "diffusion_pytorch_model") for index in ("", INDEX)
)
_PICKLE_NAMES = tuple(
    f"{stem}.bin{index}" for stem in ("pytorch_model", "diffusion_pytorch_model") for index in ("", INDEX)
)
USUAL_NAMES = (*SAFETENSORS_NAMES, *_PICKLE_NAMES)
PICKLE_ENDINGS = (".pt", ".pth", ".bin", ".ckpt")


def is_file_name(path: str) -> bool:
    return path.endswith((".safetensors", INDEX, *PICKLE_ENDINGS))


def shard_names(index: str) -> list[str]:
    """The files that an index lists. They lie beside it."""
    with open(index, "rb") as file:
        try:
            names = sorted(set(json.load(file)["weight_map"].values()))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise CheckpointError(
                f"{index} is not an index of shards: it has no readable weight_map"
            ) from None
    for name in names:
        if type(name) is not str or os.path.basename(name) != name or not name.isprintable():
            raise CheckpointError(f"{index} lists {name!r}, which is not a file of its folder")
    return names


def local_files(path: str) -> list[str]:
    if os.path.isdir(path):
        return _in_folder(path)
    if path.endswith(INDEX):
        return [os.path.join(os.path.dirname(path), name) for name in shard_names(path)]
    return [path]


def _in_folder(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if os.path.isfile(os.path.join(folder, name)))
    names = [name for name in names if not name.startswith(".")]
    preferred: list[str | tuple[str, ...]] = [*SAFETENSORS_NAMES, f".safetensors{INDEX}", ".safetensors"]
    preferred += [*_PICKLE_NAMES, PICKLE_ENDINGS]
    for wanted in preferred:
        found = [
            name for name in names if (name == wanted if wanted in USUAL_NAMES else name.endswith(wanted))
        ]
        # Shards that lack an index still belong together. Other files may be different checkpoints.
        if len(found) > 1 and not all("-of-" in name for name in found):
            raise CheckpointError(f"{folder} holds several checkpoints ({', '.join(found[:5])}); name one")
        if found:
            return [file for name in found for file in local_files(os.path.join(folder, name))]
    raise CheckpointError(f"{folder} holds no checkpoint: no .safetensors file and no torch state dict")


def is_pickle(path: str) -> bool:
    """Whether `torch.save` wrote the file, in its zip form or its older one."""
    with open(path, "rb") as file:
        start = file.read(9)
    return start.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")) or (
        path.endswith(PICKLE_ENDINGS) and not start.endswith(b"{")
    )


def merged(shards: Iterable[Mapping[str, T]], name: str) -> dict[str, T]:
    whole: dict[str, T] = {}
    for shard in shards:
        if repeated := whole.keys() & shard.keys():
            raise CheckpointError(f"{name} holds {min(repeated)!r} in two of its shards")
        whole |= shard
    return whole
