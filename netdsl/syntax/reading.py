"""Reads a program's bytes."""

import os
from typing import BinaryIO

from netdsl import limits
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source, Span


def read_file(path: str, name: str | None = None) -> Source:
    with open(path, "rb") as file:
        return read_stream(file, name or path, os.path.abspath(path))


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
