"""Turns values into strings, for f-strings and `str`. Python formats only plain numbers and strings here."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from netdsl.builder.failures import argument_error
from netdsl.builder.layer_names import WholeName
from netdsl.builder.quoting import describe
from netdsl.builder.state import State
from netdsl.diagnostics.source import Span
from netdsl.evaluator import arithmetic
from netdsl.shapes.dims import Poly
from netdsl.syntax import tree

_SPEC = r"(?:.?[<>=^])?[-+ ]?z?#?\d{0,4}[_,]?(?:\.\d{1,3})?[bdeEfFgGosxX%]?"


class Texts:
    """Remembers the strings that it made, since such a string is a layer's whole name."""

    def __init__(self, state: State) -> None:
        self.state = state
        #: By the identity of their strings. The last int that went into one may number the layers of a loop.
        self._made: dict[int, WholeName] = {}

    def made(self, value: Any) -> WholeName | None:
        return self._made.get(id(value))

    def formatted(
        self, parts: Iterable[str | tree.Field], evaluate: Callable[[tree.Expression], Any], in_message: bool
    ) -> str:
        """In the message of an `assert`, a free dimension is shown by its name."""
        pieces: list[Any] = []
        for part in parts:
            if isinstance(part, str):
                pieces.append(part)
                continue
            value, spec = evaluate(part.value), ""
            if part.spec:
                spec = self.formatted(part.spec, evaluate, in_message)
            if not in_message:
                value = arithmetic.number(self.state, value, part.span, "a string")
            if part.is_quoted or type(value) not in (int, float, bool, str):
                value = spelled(self.state, value, part.span, in_message)
            pieces.append(_with_spec(value, spec, part.span) if spec else value)
        return self.joined(pieces)

    def joined(self, pieces: list[str | float]) -> str:
        texts, length, number = list[str](), 0, None
        for piece in pieces:
            text = str(piece)
            if type(piece) is int and piece >= 0:
                number = slice(length, length + len(text))
            elif (inner := self.made(piece)) and inner.number:
                number = slice(length + inner.number.start, length + inner.number.stop)
            texts.append(text)
            length += len(text)
        arithmetic.allow_items(self.state, length)
        # Two or more pieces join into a new object, never into one that a literal is too.
        whole = "".join([*texts, ""])
        self._made[id(whole)] = WholeName(whole, number)
        return whole


def spelled(state: State, value: Any, span: Span, in_message: bool = False) -> str:
    """As `repr` would."""
    if in_message and type(value) is Poly:
        return str(state.decided(value, span, "a string"))
    value = arithmetic.number(state, value, span, "a string")
    if value is None or type(value) in (int, float, bool, str, range):
        text = repr(value)
    elif type(value) in (list, tuple, dict):
        items, length = [], 0
        for item in value:
            items.append(spelled(state, item, span, in_message))
            if type(value) is dict:
                items[-1] += f": {spelled(state, value[item], span, in_message)}"
            length += len(items[-1])
            arithmetic.check_length(length)
        form: dict[type, str] = {list: "[{}]", dict: "{{{}}}", tuple: "({},)" if len(items) == 1 else "({})"}
        text = form[type(value)].format(", ".join(items))
    else:
        raise argument_error(f"{describe(value)} cannot be put into a string", span)
    state.budget.charge(1 + len(text) // 8)
    return text


def _with_spec(value: float | str, spec: str, span: Span) -> str:
    try:
        if re.fullmatch(_SPEC, spec, re.ASCII):
            return format(value, spec)
    except ValueError:
        pass
    advice = "formats are Python's, such as `02d`, `.3f` and `>8`, with a width below 10,000"
    raise argument_error(f"{describe(spec)} is no format for {describe(value)}", span, advice)
