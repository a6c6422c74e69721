"""Reads a program's bytes."""

import os
from typing import BinaryIO

import netdsl
from netdsl import limits
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source, Span

#: What the name of a network that ships in the package starts with: `netdsl:llama.net`.
SHIPPED = "netdsl:"


def located(name: str, folder: str = "") -> str:
    """The absolute path of a shipped file, or of one that is named from `folder`."""
    if name.startswith(SHIPPED):
        # In a source checkout `examples/` lies beside the package, as `ops/` does.
        name, folder = name.removeprefix(SHIPPED), os.path.join(netdsl.__path__[-1], "examples")
    return os.path.abspath(os.path.join(folder, name))


def read_file(path: str, name: str | None = None) -> Source:
    with open(located(path) if path.startswith(SHIPPED) else path, "rb") as file:
        return read_stream(file, name or path, located(path))


def read_stream(stream: BinaryIO, name: str, path: str | None = None) -> Source:
    data = stream.read(limits.FILE_BYTES + 1)
    if len(data) > limits.FILE_BYTES:
        raise too_large(name)
    try:
        return Source(data.decode("utf-8"), name, path)
    except UnicodeDecodeError as error:
        source = Source(data[: error.start].decode("utf-8"), name, path)
        where = Span(source, len(source.text), len(source.text))
        message = f"the file is not UTF-8 text (byte 0x{data[error.start]:02x}); save it as UTF-8"
        raise CheckError([Diagnostic("E_SYNTAX", message, where)]) from None


def too_large(name: str) -> CheckError:
    message = f"the file is larger than {limits.FILE_BYTES // 2**20} MiB"
    return CheckError([Diagnostic("E_LIMIT", message, Span(Source("", name), 0, 0))])
