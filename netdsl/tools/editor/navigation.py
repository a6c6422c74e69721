"""Go to definition, and the outline of a file."""

import inspect
from contextlib import suppress

from lsprotocol import types

from netdsl.diagnostics.source import Span
from netdsl.operators.declaration import Operator
from netdsl.syntax import tree
from netdsl.tools.editor.callees import callee_of, original
from netdsl.tools.editor.cursor import NAMES, Word, word_at
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.scopes import Binding, statements_in

_OUTLINED = {
    "block": types.SymbolKind.Function,
    "param": types.SymbolKind.Constant,
    "input": types.SymbolKind.Variable,
}


def definition(document: Document, offset: int) -> types.Location | None:
    word = word_at(document.source, offset)
    target = word and _target(document, word)
    if isinstance(target, Operator):
        return _declaration(document, target)
    return document.location(target) if target else None


def _target(document: Document, word: Word) -> Span | Operator | None:
    name, offset, scopes, call = word.span.text, word.span.start, document.scopes, word.cursor.call
    statement = scopes.statement_before(offset)
    if isinstance(statement, tree.Import):
        for theirs, ours in statement.names:
            if word.span in (theirs.span, ours.span):
                return original(document, scopes, Binding(ours, "import", statement))[1].name.span
        library = document.workspace.imported_by(scopes.source, statement.file.value)
        return Span(library.source, 0, 0) if library else None
    if word.kind == "STRING" and call and call.items[-1] and call.items[-1][0].text == "tie":
        step = document.layers.named(name[1:-1])
        return step.span if step else None
    if word.kind not in NAMES or word.preceding == ".":
        return None
    if word.is_keyword_argument:
        callee = callee_of(document, call)
        parameters = callee.origin.parameters if callee and isinstance(callee.origin, tree.Def) else ()
        return next((parameter.name.span for parameter in parameters if parameter.name.name == name), None)
    is_declaration = scopes.is_in("weights", offset) or scopes.is_in("config", offset)
    operator = None if is_declaration else document.registry.find(name)
    binding = scopes.find(name, offset, callable=word.following == "(")
    binding = binding or (None if operator else scopes.find(name, offset))
    return original(document, scopes, binding)[1].name.span if binding else operator


def _declaration(document: Document, operator: Operator) -> types.Location | None:
    """An operator of a family that is made in a loop has no class statement, and leads to its file."""
    line, path = 0, None
    with suppress(OSError, TypeError):
        path = inspect.getsourcefile(type(operator))
        line = inspect.getsourcelines(type(operator))[1] - 1
    uri, start = document.workspace.uri_of(path), types.Position(line, 0)
    return types.Location(uri, types.Range(start, start)) if uri else None


def outline(document: Document) -> list[types.DocumentSymbol]:
    symbols = []
    for name, kind, node in document.scopes.top:
        if kind in _OUTLINED:
            *_, last = statements_in([node])
            whole, selected = map(document.positions.range, (node.span.to(last.span), name.span))
            symbols.append(types.DocumentSymbol(name.name, _OUTLINED[kind], whole, selected))
    return symbols
