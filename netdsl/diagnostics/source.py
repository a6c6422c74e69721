"""Source text and positions in it."""

import re
from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple


class Source:
    """A program's text, with "\\n" line ends and no byte order mark. Imports are relative to `path`."""

    def __init__(self, text: str, name: str = "<string>", path: str | None = None) -> None:
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.name = name
        self.path = path

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer("\n", self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of an offset, both counted from 1."""
        line = bisect_right(self.line_starts, offset)
        return line, offset - self.line_starts[line - 1] + 1

    def line_text(self, line: int) -> str:
        start = self.line_starts[line - 1]
        end = self.text.find("\n", start)
        return self.text[start : end if end >= 0 else None]


class Span(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def brief(self) -> str:
        """The text on one line, short enough to quote in a message."""
        return shorten(" ".join(self.text.split()))

    @property
    def line(self) -> int:
        return self.source.position(self.start)[0]

    def to(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end)


def shorten(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot act on a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
