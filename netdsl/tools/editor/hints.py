"""Inlay hints: each statement's output shape, and each width that was inferred."""

from collections.abc import Iterator

from lsprotocol import types

from netdsl.diagnostics.diagnostic import Edit
from netdsl.diagnostics.source import Span
from netdsl.graph.nodes import Step
from netdsl.operators.arguments import INFERRED
from netdsl.shapes.dims import Poly, is_open
from netdsl.syntax import tree
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.layers import distinct, shapes_text

_WIDEST = 60
_MOST_LISTED = 24


def inlay_hints(document: Document, visible: Span) -> list[types.InlayHint]:
    hints = [*_shapes(document, visible), *_widths(document, visible)]
    return sorted(hints, key=lambda hint: (hint.position.line, hint.position.character))


def _shapes(document: Document, visible: Span) -> Iterator[types.InlayHint]:
    by_end: dict[int, list[str]] = {}
    for steps in document.layers.results:
        statement = document.scopes.statement_before(steps[0].span.start) if steps else None
        end = max(statement.span.end, steps[-1].span.end) if statement else -1
        if visible.start <= end <= visible.end:
            by_end.setdefault(end, []).append(shapes_text([out for step in steps for out in step.outputs]))
    for end, texts in by_end.items():
        if shapes := distinct(texts):
            label, tooltip = _alternatives(shapes)
            position = document.positions.position(document.source, end)
            yield types.InlayHint(
                position, f"-> {label}", types.InlayHintKind.Type, tooltip=tooltip, padding_left=True
            )


def _widths(document: Document, visible: Span) -> Iterator[types.InlayHint]:
    for (_, end), steps in document.layers.runs.items():
        node, operation = steps[0].node, steps[0].operation
        if not (operation and isinstance(node, tree.Call) and visible.start <= end <= visible.end):
            continue
        # The keyword-only ones, such as `in_features`, would only repeat the line above.
        names = [argument.name for argument in operation.operator.positional if argument.default is INFERRED]
        given = (*node.arguments, *node.keywords)
        at = given[-1].span.end if given else end - len(")")
        for name in names:
            if not (widths := distinct(_inferred(step, name) for step in steps)):
                continue
            label, tooltip = _alternatives(widths)
            edit = Edit(Span(document.source, at, at), f"{', ' if given else ''}{name}={label}")
            can_be_written = label.isdigit() and not steps[0].shared and not document.is_library
            yield types.InlayHint(
                document.positions.position(document.source, at),
                edit.text,
                types.InlayHintKind.Parameter,
                [document.positions.edit(edit)] if can_be_written else None,
                tooltip or "inferred",
            )


def _inferred(step: Step, name: str) -> str:
    if step.operation is None or name in step.operation.given:
        return ""
    width = getattr(step.operation.args, name, None)
    return str(width) if isinstance(width, int | Poly) and not is_open(width) else ""


def _alternatives(texts: list[str]) -> tuple[str, str | None]:
    """A label for a line that gave different results on different runs, and a list of them if it is cut."""
    if len(texts) == 1 or len(" | ".join(texts)) <= _WIDEST:
        return " | ".join(texts), None
    listed = [*texts[:_MOST_LISTED], "..."] if len(texts) > _MOST_LISTED else texts
    return f"{texts[0]} and {len(texts) - 1} more", "\n".join(listed)
