"""Formats a whole program: its statements, its indentation, and the comments and blank lines between them."""

import re
from typing import NamedTuple

from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source, Span
from netdsl.formatter.pieces import Piece, pieces_of, tidy_comment
from netdsl.formatter.spacing import space
from netdsl.formatter.tokens import tokens_in
from netdsl.formatter.wrapping import INDENT, wrapped
from netdsl.syntax.logical_lines import logical_lines
from netdsl.syntax.parser import parse

_HEADERS = ("def", "for", "if", "elif", "else")


class _Entry(NamedTuple):
    """A statement, a header, or a comment on a line of its own."""

    depth: int
    text: str
    #: The first word, or "#".
    word: str
    follows_blank: bool = False


def formatted(source: Source) -> str:
    """The program in the one style. A program that does not parse raises `CheckError`."""
    if errors := parse(source).errors:
        raise CheckError(errors)
    entries = _entries(source)
    blanks = _blank_lines(entries)
    return "".join(
        [f"\n{entry.text}\n" if at in blanks else f"{entry.text}\n" for at, entry in enumerate(entries)]
    )


def _entries(source: Source) -> list[_Entry]:
    entries: list[_Entry] = []
    indents: list[int] = []
    position = 0
    for line in logical_lines(source):
        around = [indent for indent in indents if indent < line.indent]
        comments, is_apart = _comments(source.text[position : line.span.start], indents, len(around))
        first, *others = _statements(line.span, len(around))
        entries += [*comments, first._replace(follows_blank=is_apart), *others]
        indents, position = [*around, line.indent], line.span.end + 1
    return entries + _comments(source.text[position:] + "\n", indents, 0)[0]


def _comments(gap: str, indents: list[int], next_depth: int) -> tuple[list[_Entry], bool]:
    """The comments between two statements, and whether a blank line comes after them."""
    comments = []
    depth, is_apart = len(indents) - 1, False
    for line in gap.split("\n")[:-1]:
        if text := line.lstrip():
            # A comment stays in the body above for as long as it is indented like it.
            width = len(line[: -len(text)].expandtabs())
            depth = max(next_depth, min(depth, sum(indent <= width for indent in indents) - 1))
            comments.append(_Entry(depth, INDENT * depth + tidy_comment(text), "#", is_apart))
        is_apart = not text
    return comments, is_apart


def _statements(span: Span, depth: int) -> list[_Entry]:
    """A logical line, with a line for each of the statements that `:` and `;` joined."""
    tokens = list(tokens_in(span))
    line = pieces_of(tokens)
    comment, line[-1].after = line[-1].after, ""
    is_header = line[0].text in _HEADERS
    statements: list[list[Piece]] = [[]]
    for piece in line:
        if piece.text != ";":
            statements[-1].append(piece)
        if piece.text == ";" or (piece.text == ":" and is_header and len(statements) == 1):
            statements.append([])
    statements = [statement for statement in statements if statement]
    statements[-1][-1].after = comment
    entries = []
    for statement in statements:
        inner = depth + (is_header and statement is not statements[0])
        space(statement)
        entries.append(_Entry(inner, "\n".join(wrapped(statement, INDENT * inner)), statement[0].text))

    # `# allow:` covers the calls on its own line, so no call may move to or from that line.
    remarks = " ".join([token.text for token in tokens if token.kind == "COMMENT"])
    is_one_line = len(entries) == 1 and "\n" not in entries[0].text + span.text
    if remarks and (re.search(r"#\s*fmt: skip\b", remarks) or ("allow:" in remarks and not is_one_line)):
        as_written = span.source.text[tokens[0].start : tokens[-1].end].rstrip()
        return [_Entry(depth, INDENT * depth + as_written, line[0].text)]
    return entries


def _blank_lines(entries: list[_Entry]) -> set[int]:
    """The entries that get a blank line above them: the writer's, and one on each side of a block."""
    blanks = {at for at, entry in enumerate(entries) if entry.follows_blank}
    blocks: list[int] = []
    for at, entry in enumerate(entries):
        while blocks and entry.depth <= blocks[-1]:
            blocks.pop()
            blanks.add(at)
        if entry.word == "def":
            blocks.append(entry.depth)
            top = at
            # The comments directly above a block belong to it.
            while top and top not in blanks and entries[top - 1].word == "#":
                top -= 1
            blanks.add(top)
    return {at for at in blanks if at and entries[at].depth <= entries[at - 1].depth}
