"""Nests a logical line's tokens by their brackets, and ties each comment and line break to a piece."""

import re
from collections.abc import Iterable

from netdsl.formatter.tokens import Token

CLOSERS = {"(": ")", "[": "]", "{": "}"}
_OPERANDS = ("NAME", "PINNED", "NUMBER", "STRING", "BRACKETS")


class Piece:
    """A token, or a pair of brackets with all that is between them."""

    __slots__ = ("above", "after", "gap", "is_operator", "kind", "starts_line", "text")

    def __init__(self, kind: str, text: str) -> None:
        self.kind, self.text = kind, text
        #: The space before it.
        self.gap = ""
        #: Whether it stands between two operands.
        self.is_operator = False
        self.starts_line = False
        #: The comments on lines of their own above it, and the one at the end of its line.
        self.above: list[str] = []
        self.after = ""

    @property
    def ends_operand(self) -> bool:
        return self.kind in _OPERANDS or self.text == "..."


class Brackets(Piece):
    """Once it is spaced, its `text` is its form on one line."""

    __slots__ = (
        "ends_in_comma",
        "first",
        "is_applied",
        "is_broken",
        "is_comprehension",
        "is_open",
        "items",
        "last",
        "opener",
    )

    def __init__(self, opener: str, is_applied: bool) -> None:
        super().__init__("BRACKETS", opener)
        self.opener = opener
        #: Whether these are the brackets of a call or of a subscript.
        self.is_applied = is_applied
        self.items: list[list[Piece]] = []
        self.ends_in_comma = False
        #: A comprehension is one item, whatever commas its targets have.
        self.is_comprehension = False
        #: The comment after the opening bracket, and those above the closing one.
        self.first = ""
        self.last: list[str] = []
        #: Whether the writer broke a line directly inside them, and whether they cannot go on one line.
        self.is_open = self.is_broken = False

    @property
    def is_subscript(self) -> bool:
        return self.is_applied and self.opener == "["

    @property
    def asks_for_lines(self) -> bool:
        """A trailing comma asks for one item a line, unless it is what makes a tuple."""
        makes_tuple = len(self.items) == 1 and self.opener == ("[" if self.is_applied else "(")
        return self.ends_in_comma and not makes_tuple


def pieces_of(tokens: Iterable[Token]) -> list[Piece]:
    """The tokens must be those of a line that parses."""
    line: list[Piece] = []
    item = line
    enclosing: list[tuple[Brackets, list[Piece]]] = []
    comments: list[str] = []
    starts_line = False
    for kind, text, _ in tokens:
        brackets = enclosing[-1][0] if enclosing else None
        if kind == "NEWLINE":
            starts_line = True
            assert brackets is not None
            brackets.is_open = True
        elif kind == "COMMENT":
            previous = item or (brackets.items[-1] if brackets and brackets.items else None)
            if brackets and (starts_line or comments or (previous and previous[-1].after)):
                comments.append(tidy_comment(text))
            elif previous:
                previous[-1].after = tidy_comment(text)
            elif brackets:
                brackets.first = tidy_comment(text)
        elif brackets and text == "," and not brackets.is_comprehension:
            brackets.items.append(item)
            item = []
        elif brackets and text == CLOSERS[brackets.opener]:
            brackets.ends_in_comma = bool(brackets.items) and not item
            brackets.items += [item] if item else []
            brackets.last, comments, starts_line = comments, [], False
            item = enclosing.pop()[1]
        else:
            is_applied = bool(item) and item[-1].ends_operand
            piece = Brackets(text, is_applied) if text in CLOSERS else Piece(kind, _tidy(kind, text))
            piece.above, piece.starts_line, comments, starts_line = comments, starts_line, [], False
            item.append(piece)
            if brackets and text == "for":
                brackets.is_comprehension = True
            if isinstance(piece, Brackets):
                enclosing.append((piece, item))
                item = []
    return line


def tidy_comment(text: str) -> str:
    text = text.rstrip()
    return text if text[1:2] in " !:#'" else f"# {text[1:].lstrip()}"


def _tidy(kind: str, text: str) -> str:
    if kind == "NUMBER" and not text.isdigit():
        if text[1] in "xXoObB":
            return text[:2].lower() + text[2:].upper()
        return re.sub(r"\.(?!\d)", ".0", re.sub(r"^\.", "0.", text.lower())).replace("e+", "e")
    if kind == "STRING" and text[0] in "fF":
        # Quotes inside a field must stay unlike those around it.
        return "f" + (text[1:] if "'" in text[1:].strip("'") else _tidy(kind, text[1:]))
    if kind == "STRING" and text[0] == "'" and '"' not in text:
        size = 3 if text.startswith("'''") else 1
        unescaped = re.sub(r"\\(')|(\\.)", r"\1\2", text[size:-size], flags=re.DOTALL)
        return '"' * size + unescaped + '"' * size
    return text
