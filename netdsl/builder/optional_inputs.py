"""Which optional inputs are given in one variant. Each is decided only when the program asks."""

from collections.abc import Mapping
from typing import Any

from netdsl.builder.drafts import Tensor
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Span


class OptionalInputs:
    """An optional input is a tensor in every variant, so that it can be handed on undecided."""

    def __init__(self, given: Mapping[str, bool]) -> None:
        #: Whether each input is given, in the order of asking.
        self.given = dict(given)
        #: The part of it that the program has been told so far.
        self.answers: dict[str, bool] = {}
        #: Those that were first asked for in this variant. They are absent here, and given in a later one.
        self.forks: dict[str, Span] = {}
        self.names: dict[Tensor, str] = {}

    def name_of(self, value: Any) -> str | None:
        return self.names.get(value.original) if type(value) is Tensor else None

    def ask(self, value: Any, span: Span) -> Any:
        """None for an optional input that is absent, and otherwise the value."""
        if (name := self.name_of(value)) is None:
            return value
        value.original.used = True
        if name not in self.given:
            self.given[name], self.forks[name] = False, span
        self.answers[name] = self.given[name]
        return value if self.given[name] else None

    def require(self, value: Any, span: Span) -> None:
        """Refuses a value that is, or holds, an input that may be absent."""
        if type(value) in (tuple, list):
            for item in value:
                self.require(item, span)
        elif (name := self.name_of(value)) and not self.given.get(name):
            value.original.used = True
            state = "is None here" if name in self.given else "may be None here"
            message = f"the optional input `{name}` {state}, so it cannot be used as a tensor"
            advice = f"test `{name} is None` first, and use it only where it is given"
            raise Refusal("E_ARGUMENT", message, span, advice)
