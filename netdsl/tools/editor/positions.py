"""Offsets in a source, to and from the protocol's lines and code units.

pygls has its own conversion, but it ends lines wherever `str.splitlines` does, and editors do not.
"""

from typing import NamedTuple

from lsprotocol import types

from netdsl.diagnostics.diagnostic import Edit
from netdsl.diagnostics.source import Source, Span

_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


class Positions(NamedTuple):
    encoding: str

    def _units(self, text: str) -> int:
        codec, size = _CODECS[self.encoding]
        return len(text.encode(codec, "surrogatepass")) // size

    def offset(self, source: Source, position: types.Position) -> int:
        """A position past the end of a line or of the text stands for that end."""
        if position.line >= len(source.line_starts):
            return len(source.text)
        offset, units = source.line_starts[position.line], position.character
        for character in source.line_text(position.line + 1):
            units -= self._units(character)
            if units < 0:
                break
            offset += 1
        return offset

    def span(self, source: Source, range: types.Range) -> Span:
        return Span(source, self.offset(source, range.start), self.offset(source, range.end))

    def position(self, source: Source, offset: int) -> types.Position:
        line, column = source.position(offset)
        return types.Position(line - 1, self._units(source.text[offset - column + 1 : offset]))

    def range(self, span: Span) -> types.Range:
        return types.Range(self.position(span.source, span.start), self.position(span.source, span.end))

    def edit(self, edit: Edit) -> types.TextEdit:
        return types.TextEdit(self.range(edit.span), edit.text)
