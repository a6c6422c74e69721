"""One `init=`, `trainable=` or `tie=` as a call gave it."""

from typing import Any, NamedTuple

from netdsl.checker.computing import wrong
from netdsl.checker.values import POISON, Call, Silent, argument_node, describe
from netdsl.diagnostics.diagnostic import Edit, Fix
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import nearest
from netdsl.graph.graph import Init
from netdsl.graph.nodes import Block, Step
from netdsl.syntax import tree

_LONGEST_KEY = 1000
#: The types of the values, the key that a value given alone has, and an example.
_FORMS: dict[str, tuple[tuple[type, ...], str | None, str]] = {
    "init": ((int, float, Init), None, '`init={"weight": normal(std=0.02), "bias": 0}`'),
    "trainable": ((bool,), "*", '`trainable=False` or `trainable={"bias": False}`'),
    "tie": ((str,), "weight", '`tie="wte"` or `tie={"weight": "wte.weight"}`'),
}


class Setting(NamedTuple):
    step: Step
    call: Call
    keyword: str
    #: Values by key or glob.
    entries: dict[str, Any]
    #: The enclosing blocks, innermost first.
    blocks: list[Block]

    def span_of(self, text: str | None = None) -> Span:
        """Where this string stands in the setting's value, or else the whole value."""
        value = argument_node(self.call.node, self.keyword)
        parts = (
            [part for pair in value.pairs for part in pair] if isinstance(value, tree.Dictionary) else [value]
        )
        found = (part for part in parts if isinstance(part, tree.Literal) and part.value == text)
        return next(found, value or self.call.node).span

    def respelling(self, text: str, known: list[str]) -> Fix | None:
        span, match = self.span_of(text), nearest(text, known[:2000])
        edits = (Edit(span, f'"{match}"'),) if span.text[0] in "\"'" else ()
        return Fix(f'did you mean "{match}"?', edits) if match else None


def read_entries(keyword: str, value: Any, span: Span) -> dict[str, Any]:
    kinds, lone_key, example = _FORMS[keyword]
    entries = {lone_key: value} if lone_key and type(value) in kinds else value
    if entries is POISON or (type(entries) is dict and any(item is POISON for item in entries.values())):
        raise Silent
    if type(entries) is not dict or not all(type(key) is str and len(key) < _LONGEST_KEY for key in entries):
        raise wrong(f"`{keyword}` cannot be {describe(value)}", span, f"write {example}")
    for item in entries.values():
        if type(item) not in kinds or (type(item) is str and len(item) >= _LONGEST_KEY):
            raise wrong(f"`{keyword}` cannot give a weight {describe(item)}", span, f"write {example}")
    return dict(entries)
