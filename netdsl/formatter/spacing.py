"""The spaces between pieces."""

from itertools import pairwise

from netdsl.formatter.pieces import CLOSERS, Brackets, Piece

_PREFIXES = ("+", "-", "~", "*", "**")
_NOT_OPERATORS = (",", ":", "=", ".")


def flat(pieces: list[Piece]) -> str:
    return "".join([piece.gap + piece.text for piece in pieces])[len(pieces[0].gap) :]


def is_broken(pieces: list[Piece]) -> bool:
    """Whether comments or the writer's line breaks keep the pieces from going on one line."""
    return any(isinstance(piece, Brackets) and piece.is_broken for piece in pieces)


def space(pieces: list[Piece], within: Brackets | None = None) -> None:
    """Sets the gaps of a statement, or of one item inside brackets."""
    previous = None
    for piece in pieces:
        if isinstance(piece, Brackets):
            _space_inside(piece)
        if previous:
            piece.is_operator = previous.ends_operand and not (
                piece.ends_operand or piece.text in _NOT_OPERATORS
            )
            piece.gap = "" if _touch(previous, piece) else " "
        previous = piece
    for at, piece in enumerate(pieces):
        # A keyword argument, or the default of a parameter that has no shape.
        is_keyword = piece.text == "=" and within and at == 1
        if is_keyword or (piece.text == "**" and piece.is_operator and _is_simple_power(pieces, at)):
            piece.gap = pieces[at + 1].gap = ""
    if within and within.is_subscript:
        _space_slice(pieces)


def _space_inside(brackets: Brackets) -> None:
    for item in brackets.items:
        space(item, brackets)
    inside = ", ".join(map(flat, brackets.items)) + ("," if brackets.ends_in_comma else "")
    brackets.text = brackets.opener + inside + CLOSERS[brackets.opener]
    is_open = brackets.is_open and bool(inside or brackets.first or brackets.last)
    brackets.is_broken = is_open or brackets.asks_for_lines or any(map(is_broken, brackets.items))


def _touch(left: Piece, right: Piece) -> bool:
    if right.text == ".":
        # Joined to a number, the dot would become a part of it.
        return left.kind != "NUMBER"
    if right.text in (",", ":") or (isinstance(right, Brackets) and right.is_applied):
        return True
    return left.text == "." or (left.text in _PREFIXES and not left.is_operator)


def _is_simple_power(pieces: list[Piece], at: int) -> bool:
    """`2**level` and `x**-1`, but `(a + b) ** 2` and `2 ** depths[0]`."""
    end = at + 1
    while pieces[end].text in ("+", "-", "~"):
        end += 1
    base, exponent, rest = pieces[at - 1], pieces[end], pieces[end + 1 : end + 2]
    is_whole = pieces[at - 2].text != "." and not any(p.text == "." or p.ends_operand for p in rest)
    return is_whole and {base.kind, exponent.kind} <= {"NAME", "NUMBER"}


def _space_slice(pieces: list[Piece]) -> None:
    """`x[1:n]`, but `x[1 : n + 1]`."""
    is_simple = not any(
        piece.is_operator or piece.kind == "BRACKETS" or piece.text == "." for piece in pieces
    )
    for left, right in pairwise(pieces):
        if ":" in (left.text, right.text):
            right.gap = "" if is_simple or left.text == right.text else " "
