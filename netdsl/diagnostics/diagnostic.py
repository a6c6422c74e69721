"""The diagnostic: one value that feeds the terminal, JSON and the editor."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from netdsl.diagnostics.source import Span


class Label(NamedTuple):
    span: Span
    text: str


class Edit(NamedTuple):
    """Replaces the text of a span."""

    span: Span
    text: str


class Fix(NamedTuple):
    """A piece of advice, with the edits that carry it out if there are any."""

    text: str
    edits: tuple[Edit, ...] = ()


class Diagnostic(NamedTuple):
    code: str
    message: str
    span: Span
    #: Shown under the span.
    label: str = ""
    #: Other places that take part, such as where a conflicting number came from.
    related: tuple[Label, ...] = ()
    #: The block calls and loop iterations that led here, innermost first.
    notes: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    #: The block calls that led here, innermost first.
    callers: tuple[Span, ...] = ()

    @property
    def severity(self) -> str:
        return "warning" if self.code.startswith("W_") else "error"

    @property
    def file(self) -> str:
        return self.span.source.name

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int:
        return self.span.source.position(self.span.start)[1]

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            **_location(self.span),
            "label": self.label,
            "related": [{"message": label.text, **_location(label.span)} for label in self.related],
            "notes": list(self.notes),
            "fixes": [
                {"message": fix.text, "edits": [{"text": e.text, **_location(e.span)} for e in fix.edits]}
                for fix in self.fixes
            ],
        }


def _location(span: Span) -> dict[str, object]:
    (line, column), (end_line, end_column) = span.source.position(span.start), span.source.position(span.end)
    return {
        "file": span.source.name,
        "line": line,
        "column": column,
        "end_line": end_line,
        "end_column": end_column,
    }


class Refusal(Exception):
    """Carries an error up to the place where checking can go on."""

    def __init__(self, code: str, message: str, span: Span, *fixes: Fix | str | None, **details: Any) -> None:
        advice = tuple(Fix(fix) if isinstance(fix, str) else fix for fix in fixes if fix)
        self.diagnostic = Diagnostic(code, message, span, fixes=advice, **details)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    for edit in sorted(edits, key=lambda edit: edit.span.start, reverse=True):
        text = text[: edit.span.start] + edit.text + text[edit.span.end :]
    return text
