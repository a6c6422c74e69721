"""The error for a wrong flag or keyword, as opposed to a wrong program."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from netdsl.network import Network


class UsageError(ValueError):
    """What was asked cannot be done as it was put. On the command line, the exit status is 2."""


def called_with(network: "Network", given: Iterable[str]) -> "Network":
    try:
        return network.variant(given)
    except ValueError as error:
        raise UsageError(error) from None
