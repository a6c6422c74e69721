"""The checker's diagnostics as the editor shows them, and their fixes as code actions."""

import os

from lsprotocol import types

from netdsl.diagnostics.diagnostic import Diagnostic, Fix, Label
from netdsl.diagnostics.source import Span
from netdsl.syntax import tree
from netdsl.tools.editor.documents import Document

_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}


def diagnostics(document: Document, *, advised: bool = False) -> list[types.Diagnostic]:
    problems = document.advised if advised else document.analysis.diagnostics
    return [_converted(document, found) for found in problems]


def code_actions(document: Document, span: Span) -> list[types.CodeAction]:
    """The fixes of the problems on the lines of a span."""

    def is_near(found: Diagnostic) -> bool:
        place = _place(document, found)
        return _last_line(span) >= place.line and span.line <= _last_line(place)

    # Editors ask whenever the cursor moves, and trying the fixes is the dear part.
    if not any(map(is_near, document.analysis.diagnostics)):
        return []
    actions = []
    for found in filter(is_near, document.advised):
        fixes = [(fix, edit) for fix in found.fixes if (edit := _workspace_edit(document, fix))]
        shown = [_converted(document, found)]
        actions += [
            types.CodeAction(fix.text, types.CodeActionKind.QuickFix, shown, len(fixes) == 1, edit=edit)
            for fix, edit in fixes
        ]
    return actions


def _last_line(span: Span) -> int:
    return span.source.position(span.end)[0]


def _workspace_edit(document: Document, fix: Fix) -> types.WorkspaceEdit | None:
    changes: dict[str, list[types.TextEdit]] = {}
    for edit in fix.edits:
        if not (location := document.location(edit.span)):
            return None
        changes.setdefault(location.uri, []).append(types.TextEdit(location.range, edit.text))
    return types.WorkspaceEdit(changes) if changes else None


def _converted(document: Document, found: Diagnostic) -> types.Diagnostic:
    message, labels = found.message, list(found.related)
    if found.span.source.path and not document.owns(found.span.source):
        message = f"in {found.file}:{found.line}: {message}"
        labels.insert(0, Label(found.span, found.message))
    lines = [message, found.label, *(f"note: {note}" for note in found.notes)]
    lines += [f"help: {fix.text}" for fix in found.fixes]
    related = [
        types.DiagnosticRelatedInformation(location, label.text)
        for label in labels
        if (location := document.location(label.span))
    ]
    return types.Diagnostic(
        document.positions.range(_place(document, found)),
        "\n".join(filter(None, lines)),
        _SEVERITIES[found.severity],
        found.code,
        source="netdsl",
        tags=[types.DiagnosticTag.Unnecessary] if found.code == "E_UNUSED" else None,
        related_information=related or None,
    )


def _place(document: Document, found: Diagnostic) -> Span:
    """A problem in an imported file shows at the call that leads to it, or else at the import."""
    for span in (found.span, *found.callers):
        if document.owns(span.source):
            return span
    imports = [node.file for node in document.program.body if isinstance(node, tree.Import)]
    direct = {os.path.normpath(str(file.value)): file.span for file in reversed(imports)}
    place = Span(document.source, 0, 0)
    # Files are read depth first, so the others come after the direct import that leads to them.
    for source in document.analysis.graph.imports.values():
        place = direct.get(source.name, place)
        if source.name == found.file:
            break
    return direct.get(found.file, place)
