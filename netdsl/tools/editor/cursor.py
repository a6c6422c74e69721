"""What surrounds the cursor, read from tokens, since the line that is being typed seldom parses."""

from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Source, Span
from netdsl.formatter.pieces import CLOSERS
from netdsl.formatter.tokens import Token, tokens_in
from netdsl.syntax.logical_lines import logical_lines

NAMES = ("NAME", "PINNED")


class OpenBracket(NamedTuple):
    text: str
    #: The name that it calls, if it does.
    callee: Token | None
    #: The tokens of each item so far. The last one is under the cursor.
    items: list[list[Token]]


class Cursor(NamedTuple):
    offset: int
    #: The tokens of its logical line up to it, without comments and line ends. A string may be unfinished.
    before: list[Token]
    #: Outermost first.
    brackets: list[OpenBracket]
    in_comment: bool

    @property
    def call(self) -> OpenBracket | None:
        return next((bracket for bracket in reversed(self.brackets) if bracket.callee), None)


class Word(NamedTuple):
    """The token under the cursor."""

    span: Span
    kind: str
    #: As it is at the start of the token.
    cursor: Cursor
    #: The text of the next token.
    following: str

    @property
    def preceding(self) -> str:
        return self.cursor.before[-1].text if self.cursor.before else ""

    @property
    def is_keyword_argument(self) -> bool:
        call = self.cursor.call
        return self.following == "=" and call is not None and not self.cursor.brackets[-1].items[-1]


def keyword_of(item: list[Token]) -> str | None:
    return item[0].text if len(item) > 1 and item[1].text == "=" else None


def _line_around(source: Source, offset: int) -> Span:
    """The logical line at an offset. One with an unclosed bracket takes in the blank lines after it."""
    last = None
    with suppress(Refusal):
        for line in takewhile(lambda line: line.span.start <= offset, logical_lines(source)):
            last = line
    if last and (offset <= last.span.end or last.unclosed is not None):
        return last.span
    return Span(source, source.text.rfind("\n", 0, offset) + 1, offset)


def cursor_at(source: Source, offset: int) -> Cursor:
    before: list[Token] = []
    brackets: list[OpenBracket] = []
    in_comment = False
    for token in tokens_in(Span(source, _line_around(source, offset).start, offset)):
        in_comment = token.kind == "COMMENT"
        if in_comment or token.kind == "NEWLINE":
            continue
        if is_unfinished := token.text in ("'", '"') and "\n" not in source.text[token.start : offset]:
            token = Token("UNFINISHED", source.text[token.start : offset], token.start)
        if brackets and token.text in CLOSERS.values():
            inner = brackets.pop()
            if brackets:
                brackets[-1].items[-1].extend([*(part for item in inner.items for part in item), token])
        elif brackets and token.text == ",":
            brackets[-1].items.append([])
        elif brackets:
            brackets[-1].items[-1].append(token)
        if token.text in CLOSERS:
            brackets.append(OpenBracket(token.text, _callee(before) if token.text == "(" else None, [[]]))
        before.append(token)
        if is_unfinished:
            break
    return Cursor(offset, before, brackets, in_comment)


def _callee(before: list[Token]) -> Token | None:
    is_name = before and before[-1].kind in NAMES
    return before[-1] if is_name and not (len(before) > 1 and before[-2].text in ("def", ".")) else None


def word_at(source: Source, offset: int) -> Word | None:
    tokens = [t for t in tokens_in(_line_around(source, offset)) if t.kind not in ("COMMENT", "NEWLINE")]
    touching = [at for at, token in enumerate(tokens) if token.start <= offset <= token.end]
    if not touching:
        return None
    # Just past a name, the cursor still means that name and not the sign after it.
    at = max(touching, key=lambda at: (tokens[at].kind != "SIGN", at))
    token, following = tokens[at], "".join(later.text for later in tokens[at + 1 : at + 2])
    return Word(Span(source, token.start, token.end), token.kind, cursor_at(source, token.start), following)
