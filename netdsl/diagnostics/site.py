"""The place where a front end asked for a layer."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from netdsl.diagnostics.diagnostic import Edit
from netdsl.diagnostics.source import Span


class KeywordSpans(NamedTuple):
    """Of `name=value`, and of its name alone."""

    whole: Span
    key: Span


class Site:
    """It knows only its span, so errors point at the whole call and their advice has no edits.

    A front end that has a syntax tree overrides the methods. All the runs of one call have the same site,
    which is how a layer in a loop keeps its name. An argument's `place` is its keyword, or its position
    counted from the end.
    """

    __slots__ = ("span",)

    def __init__(self, span: Span) -> None:
        self.span = span

    def argument(self, place: int | str | None) -> Span:
        """The span of an argument's value, or failing that of the whole call."""
        return self.span

    def keyword(self, name: str) -> KeywordSpans | None:
        return None

    def string(self, keyword: str, text: str | None) -> Span:
        """Where this string stands in a keyword's value, or failing that the whole value."""
        return self.span

    def operands(self, ports: Collection[str], arguments: Collection[int] | None) -> list[Span | None]:
        """The span of the tensor at each port, given the places of the positional `arguments`, if known."""
        return [None] * len(ports)

    def set_arguments(
        self, given: Mapping[str, int | str], values: Mapping[str, object], variadic: str = ""
    ) -> tuple[Edit, ...]:
        """Edits that give arguments these values. None removes one."""
        return ()

    def insert_layer(self, layer: str, operand: Span | None) -> tuple[Edit, ...]:
        """Edits that pass an operand, or else the omitted input, through a layer such as `squeeze(-1)`.

        The layer may also be `~`.
        """
        return ()

    def append_layer(self, layer: str) -> tuple[Edit, ...]:
        """Edits that pass the result through a layer."""
        return ()

    def replace_layer(self, layer: str, operand: Span | None) -> tuple[Edit, ...]:
        """Edits that apply another layer to the operand, or with "" none."""
        return ()

    def replace_number(self, number: float, magnitude: str) -> tuple[Edit, ...]:
        """Edits that give another magnitude to a number, where the call spells it out."""
        return ()
