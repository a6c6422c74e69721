"""The text to train on, split into a training part and a held-out part."""

import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

#: Every tenth piece is held out, so that both parts span the whole text.
PIECE_BYTES, HELD_OUT_EVERY = 2048, 10
LEAST_BYTES = PIECE_BYTES * HELD_OUT_EVERY


class Text(NamedTuple):
    training: torch.Tensor
    held_out: torch.Tensor


def split(kind: str, data: bytes) -> Text:
    if len(data) < LEAST_BYTES:
        raise ValueError(f"the text `{kind}` has {len(data):,} bytes, but each kind needs {LEAST_BYTES:,}")
    pieces = torch.frombuffer(bytearray(data), dtype=torch.uint8).split(PIECE_BYTES)
    training = [piece for number, piece in enumerate(pieces, 1) if number % HELD_OUT_EVERY]
    return Text(torch.cat(training), torch.cat(pieces[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]))


def standard_library() -> dict[str, bytes]:
    """Python's top-level modules, and the language reference that `help()` shows."""
    from pydoc_data.topics import topics

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    # Topics repeat each other's sections, which would put held-out text into the training part.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    return {"code": b"".join(map(Path.read_bytes, modules)), "prose": "\n\n".join(paragraphs).encode()}


def user_texts(specs: list[str]) -> dict[str, bytes]:
    """Each is `PATH` or `KIND=PATH`, a file or a folder. Paths of one kind are joined."""
    texts: dict[str, bytes] = {}
    for spec in specs:
        kind, _, name = ("", "", spec) if Path(spec).exists() else spec.partition("=")
        path = Path(name or spec)
        found = sorted(path.rglob("*"))
        visible = [f for f in found if f.is_file() and all(p[0] != "." for p in f.relative_to(path).parts)]
        files = visible if path.is_dir() else [path]
        kind = kind or path.resolve().stem
        texts[kind] = texts.get(kind, b"") + b"".join(map(Path.read_bytes, files))
    return texts
