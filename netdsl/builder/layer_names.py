"""Which names a layer can have, and when the names of two layers clash."""

import re
from typing import Any, NamedTuple

from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.source import Span
from netdsl.ir.names import MODULE_ATTRIBUTES, RUN

_LONGEST_NAME = 200
#: torch.fx writes names into the code that it runs, so they hold no quotes or backslashes.
_PART = r"[\w+/:@=,-]+(?: [\w+/:@=,-]+)*"
_KEY = rf"{_PART}(?:\.{_PART})*"
#: How the private attributes of `nn.Module` and of generated models start.
_PRIVATE = tuple(
    """__ _apply _as_built _backward_ _buffers _call_impl _compiled_ _forward_ _get_backward _get_name
    _initialize _is_full _keeping_ _load_ _maybe_warn _modules _named_members _netdsl _non_persistent
    _parameters _register_ _replicate_ _save_to _slow_forward _state_dict _step _version
    _wrapped_""".split()  # noqa: SIM905
)


class WholeName(NamedTuple):
    """A `name=` that gains no run count in a loop."""

    text: str
    #: Where a number in it tells the runs of a loop apart.
    number: slice | None = None

    def in_loop(self) -> tuple[str, int | None]:
        """The name that all the runs share, and this one's number."""
        if self.number is None:
            return self.text, None
        before, after = self.text[: self.number.start], self.text[self.number.stop :]
        return before + RUN + after, int(self.text[self.number])


def name_problem(name: Any) -> tuple[str, str, str | None] | None:
    """The code, message and advice for a name that no layer can have."""
    if not isinstance(name, str):
        return "E_ARGUMENT", f"`name` takes a string, not {describe(name)}", None
    is_key = len(name) <= _LONGEST_NAME and (name.isidentifier() or re.fullmatch(_KEY, name))
    if not (is_key and _is_normal(name)):
        advice = "join parts with dots, each made of letters, digits, spaces and `_ - + / : @ = ,`"
        return "E_NAME", f"{describe(name)} cannot name a layer", advice
    for part in name.split("."):
        if part in MODULE_ATTRIBUTES or part.startswith(_PRIVATE):
            message = f"a layer cannot be called `{part}`: that is an attribute of every built module"
            return "E_NAME", message, f"call it `{part.strip('_')}_layer`"
    return None


def _is_normal(name: str) -> bool:
    """Python reads an attribute's name in this form, and so would miss any other."""
    if name.isascii():
        return True
    from unicodedata import is_normalized

    return is_normalized("NFKC", name)


class Labels:
    """The layers of a block by their whole names, and the containers that the dots in those imply."""

    def __init__(self) -> None:
        self._layers: dict[str, Span] = {}
        self._containers: dict[str, tuple[str, Span]] = {}

    def add(self, label: str, span: Span) -> Refusal | None:
        containers = [label[:at] for at, sign in enumerate(label) if sign == "."]
        if label in self._layers:
            return named_twice(label, span, self._layers[label])
        if label in self._containers:
            inner, other = self._containers[label]
            return _clash(label, inner, span, Label(other, f"this is `{inner}`"))
        for outer in containers:
            if outer in self._layers:
                return _clash(outer, label, span, Label(self._layers[outer], f"this is `{outer}`"))
        self._layers[label] = span
        for outer in containers:
            self._containers.setdefault(outer, (label, span))
        return None


def named_twice(name: str, span: Span, first: Span) -> Refusal:
    related = (Label(first, f"this is `{name}` already"),)
    return Refusal("E_NAME", f"two layers of one block are called `{name}`", span, related=related)


def _clash(outer: str, inner: str, span: Span, other: Label) -> Refusal:
    message = f"`{outer}` cannot be both a layer and the container of `{inner}`"
    advice = f"rename one, or make `{outer}` a block with the layer `{inner[len(outer) + 1 :]}` in it"
    return Refusal("E_NAME", message, span, advice, related=(other,))
