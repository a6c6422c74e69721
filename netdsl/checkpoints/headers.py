"""The header of a safetensors file. The library's reader needs torch or numpy, and `check` has neither."""

import json
import os
from math import prod
from typing import Any, NamedTuple

#: The size in bytes and torch's name of each dtype that can be loaded.
DTYPES = {
    "F64": (8, "float64"),
    "F32": (4, "float32"),
    "F16": (2, "float16"),
    "BF16": (2, "bfloat16"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E5M2": (1, "float8_e5m2"),
    "I64": (8, "int64"),
    "I32": (4, "int32"),
    "I16": (2, "int16"),
    "I8": (1, "int8"),
    "U8": (1, "uint8"),
    "BOOL": (1, "bool"),
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000


class CheckpointError(OSError, ValueError):
    """A checkpoint cannot be found, read or written. The text names it and says why."""


class Stored(NamedTuple):
    """A tensor of a checkpoint."""

    shape: tuple[int, ...]
    #: Torch's name for it, or the file's if it cannot be loaded.
    dtype: str
    #: Where its bytes start, if they lie in a safetensors file on this machine.
    file: str = ""
    offset: int = 0


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def no_header(path: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is a torch pickle, which has no header to check: "
        "`net.build(weights=...)` checks it as it loads it"
    )


def dtype_name(code: str) -> str:
    return DTYPES[code][1] if code in DTYPES else code


def read_header(path: str) -> Header:
    with open(path, "rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(_LENGTH_BYTES + 1)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if len(start) <= _LENGTH_BYTES:
            raise CheckpointError(f"{path} is truncated: it has only {size} bytes")
        if start.startswith(b"version h"):
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if not start.endswith(b"{") or not 0 < length <= _LONGEST_HEADER:
            raise CheckpointError(f"{path} is not a safetensors file")
        data_start = _LENGTH_BYTES + length
        if size < data_start:
            raise CheckpointError(f"{path} is truncated: it ends inside its header, after {size:,} bytes")
        text = b"{" + file.read(length - 1)
    try:
        header, end = _parse(json.loads(text), path, data_start)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged safetensors header: {error}") from None
    if size != end:
        state = "truncated" if size < end else "damaged"
        raise CheckpointError(f"{path} is {state}: it has {size:,} bytes, and its header promises {end:,}")
    return header


def _parse(entries: dict[str, Any], path: str, data_start: int) -> tuple[Header, int]:
    """The header, with its tensors in the order of their bytes, and where the file should end."""
    metadata = entries.pop("__metadata__", None) or {}
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise ValueError("its metadata is not a dict of strings")
    tensors, position = {}, 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        shape, code, (start, end) = tuple(entry["shape"]), str(entry["dtype"]), entry["data_offsets"]
        if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end)):
            raise ValueError(f"the sizes of {key!r} are not counts")
        has_size = end - start == prod(shape) * DTYPES[code][0] if code in DTYPES else end >= start
        if start != position or not has_size:
            raise ValueError(f"the bytes of {key!r} do not agree with its shape and its neighbours")
        tensors[key], position = Stored(shape, dtype_name(code), path, data_start + start), end
    return Header(tensors, metadata), data_start + position
