"""From what a user calls a checkpoint to its files, headers and config."""

import errno
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from netdsl.checkpoints.choosing import Contents
from netdsl.checkpoints.configs import Config, read_config
from netdsl.checkpoints.folders import CONFIG, is_file_name, is_pickle, local_files, merged
from netdsl.checkpoints.headers import no_header, read_header
from netdsl.checkpoints.hub import Repository

_NAME = r"(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)"
_PLAIN_NAME = re.compile(rf"{_NAME}(?:@(?P<revision>\S+))?", re.ASCII)
#: The revision follows the name, as in the Hub's own addresses, or the path.
_ADDRESS = re.compile(
    rf"hf://{_NAME}(?:@(?P<revision>refs/[^/]+/[^/]+|[^/]+))?(?:/(?P<path>[^@]*))?(?:@(?P<last>\S+))?",
    re.ASCII,
)


class Location:
    """A checkpoint on this machine or on the Hub."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self._repository = None if os.path.exists(self.name) else _repository(source)

    def files(self) -> list[str]:
        return self._repository.download() if self._repository else local_files(self.name)

    def config(self, is_required: bool = False) -> Config:
        hub = self._repository
        path = hub.config_file(is_required) if hub else os.path.join(self.folder(), CONFIG)
        if path and os.path.isfile(path):
            return read_config(path)
        if is_required:
            absent = "No such repository, or no config.json in it" if hub else "No config.json there"
            raise FileNotFoundError(errno.ENOENT, absent, self.name)
        return {}

    def folder(self) -> str:
        """A name for its folder that means the same later: an absolute path, or an address with a commit."""
        if self._repository:
            return self._repository.address()
        return os.path.abspath(self.name if os.path.isdir(self.name) else os.path.dirname(self.name))

    def beside(self, names: Iterable[str]) -> list[str]:
        """The paths of those of these files that its folder has."""
        if self._repository:
            return self._repository.beside(names)
        return [path for name in names if os.path.isfile(path := os.path.join(self.folder(), name))]

    def contents(self, with_config: bool) -> Contents:
        """Neither reads nor downloads the weights."""
        if self._repository:
            headers = self._repository.headers()
        else:
            files = self.files()
            for file in filter(is_pickle, files):
                raise no_header(file)
            headers = [read_header(file) for file in files]
        stored = merged((header.tensors for header in headers), self.name)
        metadata = headers[0].metadata if headers else {}
        return Contents(self.name, stored, metadata, self.config() if with_config else {})


def _repository(source: str | os.PathLike[str]) -> Repository:
    """A mistyped path must not go to the network, so a name counts only if it looks like no path here."""
    path = os.fspath(source)
    if isinstance(source, str) and (address := _ADDRESS.fullmatch(path)):
        revision = address["revision"] or address["last"]
        return Repository(address["name"], revision and unquote(revision), (address["path"] or "").strip("/"))
    plain = _PLAIN_NAME.fullmatch(path) if isinstance(source, str) else None
    if plain and not is_file_name(path) and not os.path.isdir(plain["owner"]):
        return Repository(plain["name"], plain["revision"], "")
    message = "No such file or directory"
    if not os.path.isabs(path):
        message += " (a Hugging Face repository is hf://OWNER/NAME or hf://OWNER/NAME/PATH)"
    raise FileNotFoundError(errno.ENOENT, message, path)
