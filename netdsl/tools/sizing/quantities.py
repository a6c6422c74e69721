"""Reading and writing counts, byte sizes and tables of them."""

import re
from collections.abc import Collection, Sequence

from netdsl.analysis.costs import Quantity
from netdsl.diagnostics.render import Styled
from netdsl.diagnostics.source import printable
from netdsl.tools.usage import UsageError

_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_BAR_CELLS = 10


def read_count(text: str) -> int:
    """`124M`, `1.5B`, `3e6` or `124,439,808`."""
    digits = re.sub(r"(?<=\d)[,_](?=\d{3})", "", text.strip().lower())
    if parts := re.fullmatch(r"(\d{1,30})(?:\.(\d{1,30}))?(?:e\+?(\d\d?))? ?([kmbgt]?)", digits):
        whole, fraction, exponent, suffix = parts.groups("")
        scaled = int(whole + fraction) * 10 ** (int(exponent or 0) + _POWERS[suffix])
        count, remainder = divmod(scaled, 10 ** len(fraction))
        if count and not remainder:
            return int(count)
    raise UsageError(f"{text!r} is not a count like 124M, 1.5B, 350k or 85000")


def count_text(count: Quantity) -> str:
    return count if isinstance(count, str) else f"{count:,}"


def bytes_text(size: Quantity) -> str:
    if isinstance(size, str):
        return size
    power = min(max(abs(size).bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
    return f"{size / 1024**power:,.{1 if power else 0}f} {_BYTE_UNITS[power]}"


def text_of(field: str, value: Quantity) -> str:
    """A value of one of the fields of `Costs`."""
    return bytes_text(value) if field.endswith("_bytes") else count_text(value)


def percent_text(change: int, base: int) -> str:
    """` (+1.25%)`, or nothing where there is no ratio."""
    return f" ({change / base:+,.2%})" if base and change else ""


def bar(part: Quantity, whole: Quantity) -> str:
    """A share as a bar and a percentage. Formulas have none."""
    if isinstance(part, str) or isinstance(whole, str) or not part:
        return ""
    return f"{'#' * round(_BAR_CELLS * part / whole):.<{_BAR_CELLS}} {part / whole:4.0%}"


def columns(
    lines: Sequence[Sequence[str]], right: Collection[int] = (), styles: Sequence[str] = ("bold",)
) -> Styled:
    """A table whose first line is its headings. The last cell of a short line runs on to the right."""
    lines = [[printable(cell) for cell in line] for line in lines]
    count = len(lines[0])
    measured = [line if len(line) == count else line[:-1] for line in lines]
    widths = [max(len(line[at]) for line in measured if at < len(line)) for at in range(count)]
    pieces: Styled = []
    for number, line in enumerate(lines):
        runs_on = len(line) < count
        while len(line) > 1 and not line[-1]:
            line = line[:-1]
        for at, cell in enumerate(line):
            is_last = at == len(line) - 1
            if is_last and runs_on:
                pieces.append((cell, "red"))
                continue
            text = cell.rjust(widths[at]) if at in right else cell if is_last else cell.ljust(widths[at])
            style = "bold" if not number else styles[at] if at < len(styles) else ""
            pieces.append((text if is_last else f"{text}  ", style))
        pieces.append(("\n", ""))
    return pieces
