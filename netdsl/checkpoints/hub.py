"""Checkpoints on the Hugging Face Hub."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from netdsl.checkpoints.folders import (
    CONFIG,
    INDEX,
    PICKLE_ENDINGS,
    SAFETENSORS_NAMES,
    USUAL_NAMES,
    is_file_name,
    shard_names,
)
from netdsl.checkpoints.headers import CheckpointError, Header, Stored, dtype_name, no_header, read_header
from netdsl.extras import install_advice

T = TypeVar("T")


class Repository:
    """The checkpoint at `path` in a repository, which is a file, a folder or "" for the root."""

    def __init__(self, name: str, revision: str | None, path: str) -> None:
        self.name, self.revision = name, revision
        self._folder, self._file = posixpath.split(path) if is_file_name(path) else (path, "")
        #: Once one file has been fetched, the others come from its commit.
        self._commit = revision

    def download(self) -> list[str]:
        """The paths of its weight files in the Hub's cache."""
        with self._client() as hub:
            return self._each_file(hub, USUAL_NAMES, lambda name: self._fetch(hub, name))

    def headers(self) -> list[Header]:
        """Fetches only the start of each file. Without a connection, an earlier download serves."""
        if self._file.removesuffix(INDEX).endswith(PICKLE_ENDINGS):
            raise no_header(self._file)
        with self._client() as hub:
            try:
                return self._each_file(hub, SAFETENSORS_NAMES, lambda name: self._remote_header(hub, name))
            except (CheckpointError, hub.errors.RevisionNotFoundError):
                raise
            except Exception as failure:
                try:
                    paths = self._each_file(hub, SAFETENSORS_NAMES, lambda name: self._fetch(hub, name, True))
                except (CheckpointError, hub.errors.EntryNotFoundError):
                    raise failure from failure.__cause__
        return [read_header(path) for path in paths]

    def config_file(self, is_required: bool) -> str | None:
        with self._client() as hub:
            try:
                return self._fetch(hub, CONFIG)
            except Exception as error:
                # The cache also remembers that a file does not exist.
                known = hub.try_to_load_from_cache(self.name, self._path(CONFIG), revision=self._commit)
                if known or _is_not_found(error):
                    return None
                if is_required:
                    raise
                raise CheckpointError(
                    f"the {CONFIG} of {self.name} is not in the cache, and could not be had from the "
                    'Hugging Face Hub; to load without it, pass `may_differ=["*"]` or `--may-differ "*"`'
                ) from error

    def address(self) -> str:
        commit = f"@{quote(self._commit, safe='')}" if self._commit else ""
        return f"hf://{self.name}{commit}/{self._folder}".removesuffix("/")

    def beside(self, names: Iterable[str]) -> list[str]:
        """Fetches those of these files that it has. Without a connection, those in the cache serve."""
        paths, unreachable = [], None
        with self._client() as hub:
            for name in names:
                try:
                    paths.append(self._fetch(hub, name, cached_only=unreachable is not None))
                except hub.errors.EntryNotFoundError as error:
                    known = hub.try_to_load_from_cache(self.name, self._path(name), revision=self._commit)
                    if not known and not _is_not_found(error):
                        unreachable = unreachable or error
            if unreachable and not paths:
                raise unreachable
        return paths

    def _each_file(self, hub: Any, usual: tuple[str, ...], get: Callable[[str], T]) -> list[T]:
        names, unreachable = (self._file,) if self._file else usual, None
        for name in names:
            try:
                if not name.endswith(INDEX):
                    return [get(name)]
                index = self._fetch(hub, name)
            except (hub.errors.RevisionNotFoundError, hub.errors.RepositoryNotFoundError):
                raise
            except Exception as error:
                if not _is_not_found(error):
                    if not isinstance(error, hub.errors.LocalEntryNotFoundError):
                        raise
                    unreachable = error
            else:
                return [get(shard) for shard in shard_names(index)]
        if unreachable:
            raise unreachable
        lack = f"{'no file' if self._file else 'none of'} {', '.join(map(self._path, names))}"
        # A mirror may not say which of the two it lacks.
        revision = f"no revision `{self.revision}`, or in it " if self.revision else ""
        raise CheckpointError(f"{self.name} has {revision}{lack}")

    def _path(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def _fetch(self, hub: Any, name: str, cached_only: bool = False) -> str:
        remote = self._path(name)
        path: str = hub.hf_hub_download(
            self.name, remote, revision=self._commit, local_files_only=cached_only
        )
        # The cache names a folder for each commit.
        self._commit = Path(path).parents[remote.count("/")].name
        return path

    def _remote_header(self, hub: Any, name: str) -> Header:
        file = hub.parse_safetensors_file_metadata(self.name, self._path(name), revision=self._commit)
        tensors = {
            key: Stored(tuple(info.shape), dtype_name(info.dtype)) for key, info in file.tensors.items()
        }
        return Header(tensors, dict(file.metadata or {}))

    @contextmanager
    def _client(self) -> Iterator[Any]:
        absent = f"{self.name} is not a file or folder here, and"
        try:
            import huggingface_hub
            import huggingface_hub.errors
        except ImportError:
            raise CheckpointError(
                f"{absent} the Hugging Face Hub needs its client; {install_advice('hub')}"
            ) from None
        try:
            yield huggingface_hub
        except CheckpointError:
            raise
        except huggingface_hub.errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{self.name} has no revision `{self.revision}`; name a branch, a tag or a commit"
            ) from error
        except Exception as error:
            # The client's errors have no common base, and change with its HTTP library.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise CheckpointError(
                f"{absent} it could not be had from the Hugging Face Hub: {reason}"
            ) from error


def _is_not_found(error: BaseException) -> bool:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)
