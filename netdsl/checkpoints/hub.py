"""Checkpoints on the Hugging Face Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from netdsl.checkpoints.folders import INDEX, SAFETENSORS_NAMES, USUAL_NAMES, merged, shard_names
from netdsl.checkpoints.headers import CheckpointError, Stored, dtype_name, read_header


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision

    def download(self, names: tuple[str, ...] = USUAL_NAMES, *, cached_only: bool = False) -> list[str]:
        """The paths of its weight files in the Hub's cache. Nothing else of the repository is fetched."""
        with self._client() as hub:
            for name in names:
                try:
                    path = hub.hf_hub_download(
                        self.name, name, revision=self.revision, local_files_only=cached_only
                    )
                except hub.errors.EntryNotFoundError as error:
                    absence = error
                    continue
                if not name.endswith(INDEX):
                    return [path]
                return [
                    hub.hf_hub_download(
                        self.name, shard, revision=_commit(path), local_files_only=cached_only
                    )
                    for shard in shard_names(path)
                ]
            if isinstance(absence, hub.errors.LocalEntryNotFoundError):
                raise absence
        raise CheckpointError(f"{self.name} has none of {', '.join(names)}")

    def headers(self) -> dict[str, Stored]:
        """Fetches only the start of each file. Without a connection, an earlier download serves."""
        try:
            with self._client() as hub:
                files = hub.get_safetensors_metadata(self.name, revision=self.revision).files_metadata
        except CheckpointError as failure:
            try:
                paths = self.download(SAFETENSORS_NAMES, cached_only=True)
            except CheckpointError:
                raise failure from failure.__cause__
            return merged((read_header(path).tensors for path in paths), self.name)
        shards = (
            {key: Stored(tuple(info.shape), dtype_name(info.dtype)) for key, info in file.tensors.items()}
            for file in files.values()
        )
        return merged(shards, self.name)

    @contextmanager
    def _client(self) -> Iterator[Any]:
        absent = f"{self.name} is not a file or folder here, and"
        try:
            import huggingface_hub
            import huggingface_hub.errors
        except ImportError:
            raise CheckpointError(
                f"{absent} the Hugging Face Hub needs `pip install 'netdsl[hub]'`"
            ) from None
        try:
            yield huggingface_hub
        except CheckpointError:
            raise
        except Exception as error:
            # The client's errors have no common base, and change with its HTTP library.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise CheckpointError(
                f"{absent} it could not be had from the Hugging Face Hub: {reason}"
            ) from error


def _commit(cached_file: str) -> str:
    """The cache names a folder for each commit. Shards must come from that of their index."""
    return os.path.basename(os.path.dirname(cached_file))
