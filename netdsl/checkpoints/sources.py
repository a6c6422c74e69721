"""From what a user calls a checkpoint to its files and headers."""

import errno
import os
import re

from netdsl.checkpoints.folders import INDEX, PICKLE_ENDINGS, is_pickle, local_files, merged
from netdsl.checkpoints.headers import CheckpointError, Stored, read_header
from netdsl.checkpoints.hub import Repository

_REPOSITORY = re.compile(r"(hf://)?((\w[\w.-]*)/\w[\w.-]*)(?:@(\S+))?", re.ASCII)


def _repository(source: str | os.PathLike[str]) -> Repository | None:
    """A mistyped path must not go to the network, so a name counts only if it looks like no path here."""
    path = os.fspath(source)
    if os.path.exists(path):
        return None
    match = _REPOSITORY.fullmatch(path) if isinstance(source, str) else None
    is_file_name = path.endswith((".safetensors", INDEX, *PICKLE_ENDINGS))
    if match and (match[1] or not (is_file_name or os.path.isdir(match[3]))):
        return Repository(match[2], match[4])
    hint = "" if is_file_name or os.path.isabs(path) else " (a Hugging Face repository is hf://OWNER/NAME)"
    raise FileNotFoundError(errno.ENOENT, f"No such file or directory{hint}", path)


def files_of(source: str | os.PathLike[str]) -> list[str]:
    repository = _repository(source)
    return repository.download() if repository else local_files(os.fspath(source))


def headers_of(source: str | os.PathLike[str]) -> dict[str, Stored]:
    """The checkpoint's keys, shapes and dtypes, without reading or downloading its weights."""
    if repository := _repository(source):
        return repository.headers()
    files = local_files(os.fspath(source))
    for file in filter(is_pickle, files):
        raise CheckpointError(
            f"{file} is a torch pickle, which has no header to check: "
            "`net.build(weights=...)` checks it as it loads it"
        )
    return merged((read_header(file).tensors for file in files), os.fspath(source))
