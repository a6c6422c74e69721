"""A page of prose, tables and code, which reads the same as Markdown and in a terminal."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from netdsl.diagnostics.render import Styled, plain
from netdsl.diagnostics.source import printable

_NARROWEST_COLUMN = 30
# A word, in which a code span counts as one letter, so that no formula is broken across lines.
_WORD = r"(?:`[^`]*`|\S)+"


class Heading(NamedTuple):
    text: str
    level: int = 2


class Prose(NamedTuple):
    """Markdown. In a terminal only its code spans stand out."""

    text: str


class Grid(NamedTuple):
    """A table. In a terminal its last column wraps."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Code(NamedTuple):
    pieces: Styled
    language: str = "text"


Part: TypeAlias = Heading | Prose | Grid | Code


def markdown(parts: Sequence[Part]) -> str:
    return "\n\n".join(map(_markdown, parts)) + "\n"


def _markdown(part: Part) -> str:
    if isinstance(part, Heading):
        return f"{'#' * part.level} {part.text}"
    if isinstance(part, Prose):
        return part.text
    if isinstance(part, Code):
        return f"```{part.language}\n{plain(part.pieces)}\n```"
    lines = [part.headings, ["---"] * len(part.headings), *part.rows]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def styled(parts: Sequence[Part], width: int) -> Styled:
    lines: list[Styled] = []
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        lines += _lines(part, width)
        if following is not None and not isinstance(part, Heading):
            lines.append([])
    return [piece for line in lines for piece in (*_trimmed(line), ("\n", ""))][:-1]


def _lines(part: Part, width: int) -> Iterator[Styled]:
    if isinstance(part, Heading):
        yield [(part.text, "bold underline" if part.level == 1 else "bold")]
    elif isinstance(part, Prose):
        for index, paragraph in enumerate(part.text.split("\n\n")):
            if index:
                yield []
            is_laid_out = re.search(r"^(\s|[-*|] |```)", paragraph, re.MULTILINE)
            yield from map(_inline, paragraph.split("\n")) if is_laid_out else _wrapped(paragraph, width)
    elif isinstance(part, Code):
        line: Styled = [("    ", "")]
        for text, style in part.pieces:
            first, *rest = text.split("\n")
            line.append((first, style))
            for piece in rest:
                yield line
                line = [("    ", ""), (piece, style)]
        yield line
    else:
        yield from _grid(part, width)


def _grid(grid: Grid, width: int) -> Iterator[Styled]:
    rows = [[_inline(cell) for cell in row[:-1]] for row in grid.rows]
    if any(grid.headings):
        rows.insert(0, [[(heading, "dim")] for heading in grid.headings[:-1]])
    widths = [max(len(plain(cell)) for cell in column) + 2 for column in zip(*rows, strict=True)]
    # Where the last column has no room beside the others, it goes under them.
    is_beside = 2 + sum(widths) + _NARROWEST_COLUMN <= width
    margin = 2 + sum(widths) if is_beside else 6
    lasts = [list(_wrapped(row[-1], width - margin)) for row in grid.rows]
    if any(grid.headings):
        lasts.insert(0, [[(grid.headings[-1], "dim")]] if is_beside else [])
    for cells, last in zip(rows, lasts, strict=True):
        line: Styled = [("  ", "")]
        for cell, room in zip(cells, widths, strict=True):
            line += [*cell, (" " * (room - len(plain(cell))), "")]
        yield line + (last.pop(0) if is_beside and last else [])
        yield from ([(" " * margin, ""), *more] for more in last)


def _wrapped(text: str, width: int) -> Iterator[Styled]:
    line = ""
    for word in re.findall(_WORD, " ".join(text.split())):
        if line and len(f"{line} {word}".replace("`", "")) > width:
            yield _inline(line)
            line = ""
        line = f"{line} {word}".lstrip()
    if line:
        yield _inline(line)


def _inline(text: str) -> Styled:
    pieces = re.split("`([^`]+)`", text)
    return [(piece, "cyan" if index % 2 else "") for index, piece in enumerate(pieces)]


def _trimmed(line: Styled) -> Styled:
    pieces = [(printable(text), style) for text, style in line]
    while pieces and not pieces[-1][0].strip():
        pieces.pop()
    return pieces
