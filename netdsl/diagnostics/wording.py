"""Small pieces of English that many messages share."""

from collections.abc import Iterable

from netdsl.diagnostics.diagnostic import Edit, Fix
from netdsl.diagnostics.source import Span


def listing(items: Iterable[object], conjunction: str = "and", most: int = 12) -> str:
    """`a, b and c`"""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def nearest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_lower_case = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower()[:100], by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[matches[0]] if matches else None


def respelling(span: Span, known: Iterable[str]) -> Fix | None:
    """The fix that replaces a misspelt name by the nearest known one."""
    match = nearest(span.text, known)
    return Fix(f"did you mean `{match}`?", (Edit(span, match),)) if match else None
