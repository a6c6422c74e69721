"""Inlay hints: each statement's output shape, and each width that was inferred."""

from collections.abc import Iterator

from lsprotocol import types

from netdsl.diagnostics.source import Span
from netdsl.evaluator.sites import appended_arguments
from netdsl.ir.nodes import Call, OpCall
from netdsl.operators.arguments import INFERRED
from netdsl.shapes.dims import Poly, is_open
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.layers import distinct, shapes_text, written_call

_WIDEST = 60
_MOST_LISTED = 24


def inlay_hints(document: Document, visible: Span) -> list[types.InlayHint]:
    hints = [*_shapes(document, visible), *_widths(document, visible)]
    return sorted(hints, key=lambda hint: (hint.position.line, hint.position.character))


def _shapes(document: Document, visible: Span) -> Iterator[types.InlayHint]:
    by_end: dict[int, list[str]] = {}
    for calls in document.layers.results:
        statement = document.scopes.statement_before(calls[0].span.start) if calls else None
        end = max(statement.span.end, calls[-1].span.end) if statement else -1
        if visible.start <= end <= visible.end:
            by_end.setdefault(end, []).append(shapes_text([out for call in calls for out in call.outputs]))
    for end, texts in by_end.items():
        if shapes := distinct(texts):
            label, tooltip = _alternatives(shapes)
            position = document.positions.position(document.source, end)
            yield types.InlayHint(
                position, f"-> {label}", types.InlayHintKind.Type, tooltip=tooltip, padding_left=True
            )


def _widths(document: Document, visible: Span) -> Iterator[types.InlayHint]:
    for (_, end), calls in document.layers.runs.items():
        first, node = calls[0], written_call(calls[0])
        if not (isinstance(first, OpCall) and node and visible.start <= end <= visible.end):
            continue
        # The keyword-only ones, such as `in_features`, would only repeat the line above.
        names = [
            argument.name for argument in first.operation.operator.positional if argument.default is INFERRED
        ]
        for name in names:
            if not (widths := distinct(_inferred(call, name) for call in calls)):
                continue
            label, tooltip = _alternatives(widths)
            edit = appended_arguments(node, f"{name}={label}")
            edit = edit._replace(span=edit.span._replace(source=document.source))
            can_be_written = label.isdigit() and not calls[0].shared and not document.is_library
            yield types.InlayHint(
                document.positions.position(document.source, edit.span.start),
                edit.text,
                types.InlayHintKind.Parameter,
                [document.positions.edit(edit)] if can_be_written else None,
                tooltip or "inferred",
            )


def _inferred(call: Call, name: str) -> str:
    if not isinstance(call, OpCall) or name in call.operation.given:
        return ""
    width = getattr(call.operation.args, name, None)
    return str(width) if isinstance(width, int | Poly) and not is_open(width) else ""


def _alternatives(texts: list[str]) -> tuple[str, str | None]:
    """A label for a line that gave different results on different runs, and a list of them if it is cut."""
    if len(texts) == 1 or len(" | ".join(texts)) <= _WIDEST:
        return " | ".join(texts), None
    listed = [*texts[:_MOST_LISTED], "..."] if len(texts) > _MOST_LISTED else texts
    return f"{texts[0]} and {len(texts) - 1} more", "\n".join(listed)
