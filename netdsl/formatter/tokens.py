"""The grammar's tokens, with comments and line ends kept. The text need not parse."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from netdsl.diagnostics.source import Span
from netdsl.syntax import grammar

CONSTANTS = ("True", "False", "None", "...")
_TERMINALS = ("PINNED", "STRING", "NAME", "NUMBER", "COMMENT", "AUGMENTED")


class Token(NamedTuple):
    #: A terminal of the grammar, or KEYWORD, NEWLINE or SIGN.
    kind: str
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@cache
def keywords() -> frozenset[str]:
    words = grammar.tables().literals
    return frozenset(word for word in words if word.isidentifier() and word not in CONSTANTS)


@cache
def _pattern() -> re.Pattern[str]:
    patterns = grammar.tables().patterns
    named = "|".join(f"(?P<{name}>{patterns[name]})" for name in _TERMINALS)
    return re.compile(rf"{named}|(?P<NEWLINE>\n)|\\[ \t]*\n|(?P<SIGN>->|\.\.\.|\*\*|//|[<>=!]=|\S)")


def tokens_in(span: Span) -> Iterator[Token]:
    reserved = keywords()
    for found in _pattern().finditer(span.source.text, span.start, span.end):
        if kind := found.lastgroup:
            yield Token("KEYWORD" if found[0] in reserved else kind, found[0], found.start())
