"""How a check goes on after an error: what failed is poisoned, and nothing that it reaches is reported."""

from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Span


class Poison:
    """The value of something that failed. What is computed from it is poison too."""


POISON = Poison()


class AlreadyReported(Exception):
    """Gives up, without a second error, on something whose inputs an earlier error has poisoned."""


def argument_error(message: str, span: Span, advice: str | None = None) -> Refusal:
    return Refusal("E_ARGUMENT", message, span, advice)
