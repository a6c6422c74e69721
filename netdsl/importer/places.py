"""Finds the line of Python that is running."""

import inspect
import linecache
import os
import re
import sys
from functools import lru_cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from netdsl.diagnostics.source import Source, Span
from netdsl.importer.trace import NOWHERE

TORCH_FOLDER = str(Path(torch.__file__).parent) + os.sep
#: In a checkout, the operators lie beside the package.
_OWN_FOLDERS = tuple(
    str(folder) + os.sep for folder in (Path(__file__).parents[1], *import_module("netdsl.ops").__path__)
)


class Place(NamedTuple):
    """One instruction of a function."""

    code: CodeType
    offset: int

    @property
    def span(self) -> Span:
        return _span(self)


def is_users_file(file: str) -> bool:
    return not file.startswith((TORCH_FOLDER, *_OWN_FOLDERS))


def callers() -> list[FrameType]:
    """The frames of the module being captured, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame and not (
        frame.f_code.co_name == "capture" and frame.f_code.co_filename.startswith(_OWN_FOLDERS)
    ):
        if not frame.f_code.co_filename.startswith(_OWN_FOLDERS):
            frames.append(frame)
        frame = frame.f_back
    return frames


def innermost_place() -> Place | None:
    return next((Place(frame.f_code, frame.f_lasti) for frame in callers()), None)


def users_place() -> Place | None:
    """The innermost outside torch, or for a module made only of torch's own, the innermost `forward`."""
    frames = callers()
    own = [frame for frame in frames if is_users_file(frame.f_code.co_filename)]
    own = own or [frame for frame in frames if frame.f_code.co_name == "forward"]
    return Place(own[0].f_code, own[0].f_lasti) if own else None


def users_scope() -> dict[str, Any] | None:
    return next((frame.f_globals for frame in callers() if is_users_file(frame.f_code.co_filename)), None)


def forward_span(module: torch.nn.Module) -> Span:
    return heading_span(type(module).forward)


def heading_span(function: Any) -> Span:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return NOWHERE
    source, start, _ = Place(code, 0).span
    heading = re.compile(r"def \w+").search(source.text, start)
    return Span(source, *heading.span()) if heading else Span(source, start, start)


def forget_sources() -> None:
    """A file may have been edited since the last import."""
    linecache.checkcache()
    _span.cache_clear()
    source_of.cache_clear()


@lru_cache(maxsize=256)
def source_of(file: str) -> Source:
    path = Path(file)
    name = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return Source("".join(linecache.getlines(file)), str(name), file)


@lru_cache(maxsize=16384)
def _span(place: Place) -> Span:
    source = source_of(place.code.co_filename)
    # An instruction takes two bytes.
    first, last, start, end = next(islice(place.code.co_positions(), place.offset // 2, None))
    first = first or place.code.co_firstlineno
    if (last or first) > len(source.line_starts) or not source.text:
        # There is no text, as after `exec`, so only the line's number can be shown.
        return Span(Source("\n" * first, source.name), first - 1, first - 1)

    def offset(line: int, column: int | None) -> int:
        return source.line_starts[line - 1] + len(
            source.line_text(line).encode()[:column].decode(errors="ignore")
        )

    return Span(source, offset(first, start or 0), offset(last or first, end))
