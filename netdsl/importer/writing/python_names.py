"""Names from the original's Python: of its variables and its classes."""

import re

from netdsl.diagnostics.source import Span
from netdsl.ir.names import identifier

#: Names that say no more than `x` does, or are too long for a line.
_VAGUE = re.compile(
    r"_|x\d*|y|h|out|outputs?|input|result|res|hidden_states?|input_tensor|sample|features?|values"
)
_LONGEST = 16
_ASSIGNED = re.compile(r"\s*([A-Za-z_][\w, ]*?)\s*=\s*")
#: A word of a class's name. `ReLU`, `ViT` and `NeXt` are one each.
_LETTERS = r"[A-Z][a-z]{1,2}(?:[A-Z]{1,2}|Xt)(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_WORD = re.compile(rf"(?:{_LETTERS})(?:[0-9]+(?:D(?![a-z])|[a-z]*))*")


def is_telling(name: str) -> bool:
    return name.isidentifier() and len(name) <= _LONGEST and not _VAGUE.fullmatch(name)


def assigned_names(span: Span) -> list[str]:
    """The variables that a call's results go to, if it is the whole right side of an assignment."""
    text = span.source.text
    start, end = text.rfind("\n", 0, span.start) + 1, text.find("\n", span.end)
    match = _ASSIGNED.fullmatch(text, start, span.start)
    if not match or text[span.end : end].partition("#")[0].strip():
        return []
    return [name.strip() for name in match[1].split(",")]


def snake_case(class_name: str) -> str:
    return "_".join(_WORD.findall(identifier(class_name, "block"))).lower()
