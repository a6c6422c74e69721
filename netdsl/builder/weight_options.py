"""One `init=`, `trainable=` or `tie=` as a call gave it."""

from typing import Any, NamedTuple

from netdsl.builder.drafts import DraftBlock, Step
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Edit, Fix
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import nearest
from netdsl.ir.graph import Init
from netdsl.operators.declaration import OWN_KEY

_LONGEST_KEY = 1000
#: The types of the values, the key that a value given alone has, and an example.
_FORMS: dict[str, tuple[tuple[type, ...], str | None, str]] = {
    "init": ((int, float, Init), None, '`init={"weight": normal(std=0.02), "bias": 0}`'),
    "trainable": ((bool,), "*", '`trainable=False` or `trainable={"bias": False}`'),
    "tie": ((str,), "weight", '`tie="wte"` or `tie={"weight": "wte.weight"}`'),
}


class Setting(NamedTuple):
    step: Step
    #: Where it is written: for a shared instance, where that was made.
    site: Site
    keyword: str
    #: Values by key or glob.
    entries: dict[str, Any]
    #: The enclosing blocks, innermost first.
    blocks: list[DraftBlock]

    def span_of(self, text: str | None = None) -> Span:
        """Where this string stands in the setting's value, or else the whole value."""
        return self.site.string(self.keyword, text)

    def respelling(self, text: str, known: list[str]) -> Fix | None:
        span, match = self.span_of(text), nearest(text, known[:2000])
        edits = (Edit(span, f'"{match}"'),) if span.text[0] in "\"'" else ()
        return Fix(f'did you mean "{match}"?', edits) if match else None


def read_entries(keyword: str, value: Any, span: Span, is_tensor: bool) -> dict[str, Any]:
    """A layer that `is_tensor` has one key, so its value may stand alone."""
    kinds, lone_key, example = _FORMS[keyword]
    if is_tensor and lone_key != "*":
        lone_key, example = OWN_KEY, example.partition(" or ")[0] if lone_key else "`init=normal(std=0.02)`"
    entries = {lone_key: value} if lone_key is not None and type(value) in kinds else value
    if entries is POISON or (type(entries) is dict and any(item is POISON for item in entries.values())):
        raise AlreadyReported
    if type(entries) is not dict or not all(type(key) is str and len(key) < _LONGEST_KEY for key in entries):
        raise argument_error(f"`{keyword}` cannot be {describe(value)}", span, f"write {example}")
    for item in entries.values():
        if type(item) not in kinds or (type(item) is str and len(item) >= _LONGEST_KEY):
            raise argument_error(
                f"`{keyword}` cannot give a weight {describe(item)}", span, f"write {example}"
            )
    return {OWN_KEY if is_tensor and key == "weight" else key: item for key, item in entries.items()}
