"""Lays spaced pieces out on lines. Lines break only inside brackets, and the writer's own breaks are kept."""

from collections.abc import Iterator
from itertools import pairwise

from netdsl.formatter.pieces import CLOSERS, Brackets, Piece
from netdsl.formatter.spacing import flat, is_broken

WIDTH = 110
INDENT = "    "
Item = list[Piece]
#: The operators that a long expression is split at, the loosest first.
_SPLITS = ("for", "if else", "or", "and", "< > == != <= >= in not is", "+ -", "* / // % @")


def wrapped(pieces: Item, indent: str, end: str = "") -> list[str]:
    """One line, unless brackets in it must be opened. `end` is the comma that follows the pieces."""
    lines, line = [], indent
    for at, piece in enumerate(pieces):
        line += piece.gap if at else ""
        if isinstance(piece, Brackets) and (piece.is_broken or _overflows(pieces, at, len(line), end)):
            lines += [_commented(line + piece.opener, piece.first), *_inside(piece, indent + INDENT)]
            line = indent + CLOSERS[piece.opener]
        else:
            line += piece.text
    return [*lines, _commented(line + end, pieces[-1].after)]


def _commented(line: str, comment: str) -> str:
    return f"{line}  {comment}" if comment else line


def _can_open(piece: Piece) -> bool:
    if not isinstance(piece, Brackets):
        return False
    return piece.is_broken or sum(map(len, piece.items)) > (2 if piece.is_subscript else 0)


def _overflows(pieces: Item, at: int, column: int, end: str) -> bool:
    """Whether the brackets at `at` push the line past the margin before any later ones could be opened."""
    if not _can_open(pieces[at]):
        return False
    width, rest = len(pieces[at].text), 0
    for later in range(at + 1, len(pieces)):
        rest += len(pieces[later].gap)
        if _can_open(pieces[later]):
            return column + width + rest + 1 > WIDTH
        rest += len(pieces[later].text)
    # Opening a short call does not make up for the long message of an `assert` after it.
    return column + width + rest + len(end) > WIDTH and rest < width


def _inside(brackets: Brackets, indent: str) -> Iterator[str]:
    rows = _rows(brackets, indent)
    # A comma after a single item could turn it into a tuple.
    takes_comma = (
        brackets.ends_in_comma or len(rows) > 1 or (brackets.opener == "{" and len(brackets.items) == 1)
    ) and not brackets.is_comprehension
    for row in rows:
        end = "," if takes_comma or row is not rows[-1] else ""
        if len(row) == 1:
            yield from _item_lines(row[0], indent, end)
        else:
            yield from (indent + comment for comment in row[0][0].above)
            yield _commented(indent + ", ".join(map(flat, row)) + end, row[-1][-1].after)
    yield from (indent + comment for comment in brackets.last)


def _rows(brackets: Brackets, indent: str) -> list[list[Item]]:
    """The items that share each line."""
    items, room = brackets.items, WIDTH - len(indent)
    alone = [is_broken(item) or len(_parts(item)) > 1 for item in items]
    if not any(item[0].starts_line for item in items[1:]):
        # The items of a collection get a line each, unless the writer gave them one together.
        may_share = brackets.is_open or (brackets.is_applied and not brackets.ends_in_comma)
        fits = not any(alone) and len(brackets.text) - len("()") <= room
        return [items] if items and may_share and fits else [[item] for item in items]
    rows: list[list[Item]] = []
    left = 0
    for item, is_alone in zip(items, alone, strict=True):
        width = len(flat(item)) + len(",")
        if item[0].starts_line or is_alone or width > left:
            rows.append([])
            left = room
        rows[-1].append(item)
        left = 0 if is_alone else left - width - len(" ")
    return rows


def _parts(item: Item) -> list[Item]:
    """An item, cut at its comments and where the writer broke the line beside an operator."""
    parts = [item[:1]]
    for at, (left, piece) in enumerate(pairwise(item), start=1):
        is_split = piece.is_operator and piece.gap and (piece.starts_line or _is_last_on_line(item, at))
        if left.after or piece.above or is_split:
            parts.append([])
        parts[-1].append(piece)
    return parts


def _is_last_on_line(item: Item, at: int) -> bool:
    """Such an operator moves down to its right operand, unless a comment is in the way."""
    return at + 1 < len(item) and item[at + 1].starts_line and not (item[at].after or item[at + 1].above)


def _item_lines(item: Item, indent: str, end: str) -> Iterator[str]:
    parts = _parts(item)
    if len(parts) == 1 and len(indent + flat(item) + end) > WIDTH and not is_broken(item):
        parts = _at_operators(item)
    if len(parts) == 1:
        yield from (indent + comment for comment in item[0].above)
        yield from wrapped(item, indent, end)
        return
    for part in parts:
        yield from _item_lines(part, indent, end if part is parts[-1] else "")


def _at_operators(item: Item) -> list[Item]:
    # The value of a keyword or a key reads better in one piece.
    if any(piece.text == "for" for piece in item[1:]) or not any(piece.text in ("=", ":") for piece in item):
        for signs in map(str.split, _SPLITS):
            cuts = [at for at, piece in enumerate(item) if at and piece.is_operator and piece.text in signs]
            if item[0].text == "for":
                cuts = [at for at in cuts if item[at].text in ("for", "if")]
            if cuts:
                return [item[start:stop] for start, stop in pairwise([0, *cuts, len(item)])]
    return [item]
