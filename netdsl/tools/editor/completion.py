"""Completion: names, operators, a call's keywords and their values, dtypes, and what can be imported."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from lsprotocol import types
from lsprotocol.types import CompletionItem as Item
from lsprotocol.types import CompletionItemKind as Kind

from netdsl.diagnostics.source import Span
from netdsl.formatter.tokens import keywords
from netdsl.operators.pattern import DTYPES, FLOATS
from netdsl.operators.registry import Registry
from netdsl.reports.reference import operator_page, summary
from netdsl.tools.editor import vocabulary
from netdsl.tools.editor.callees import callee_of
from netdsl.tools.editor.cursor import Cursor, cursor_at, keyword_of
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.markup import markdown
from netdsl.tools.editor.scopes import Binding
from netdsl.tools.editor.signatures import assigned

_KINDS = {
    "block": Kind.Function,
    "import": Kind.Module,
    "param": Kind.Constant,
    "dimension": Kind.TypeParameter,
}


def completions(document: Document, offset: int) -> list[Item]:
    """The most particular come first. The editor narrows them down by what has been typed."""
    source, cursor = document.source, cursor_at(document.source, offset)
    last = cursor.before[-1] if cursor.before and cursor.before[-1].end == offset else None
    if cursor.in_comment or (last and last.kind in ("NUMBER", "STRING")):
        return []
    if last and last.kind == "UNFINISHED":
        typed = document.positions.range(Span(source, last.start + 1, offset))
        texts = dict.fromkeys(_strings(document, cursor_at(source, last.start)))
        return [Item(text, kind=Kind.Value, text_edit=types.TextEdit(typed, text)) for text in texts]
    if last and last.kind in ("NAME", "KEYWORD"):
        cursor = cursor_at(source, last.start)
    items: dict[str, Item] = {}
    for item in _items(document, cursor):
        item.sort_text = f"{len(items):05}"
        items.setdefault(item.label, item)
    return list(items.values())


def resolved(registry: Registry, item: Item) -> Item:
    """An operator's whole page is sent only when the editor is about to show it."""
    if item.data == "operator" and (operator := registry.find(item.label)):
        item.documentation = markdown(operator_page(operator, examples=False))
    return item


def _plain(labels: Iterable[str], kind: Kind) -> list[Item]:
    return [Item(label, kind=kind) for label in labels]


def _items(document: Document, cursor: Cursor) -> Iterable[Item]:
    words = [token.text for token in cursor.before]
    match words:
        case [*_, "."]:
            return _plain(vocabulary.MEMBERS, Kind.Property)
        case ["dtype", ":"]:
            return _plain(FLOATS, Kind.Unit)
        case ["input" | "output", ":"] | ["input" | "output", _, ":"]:
            return _plain(DTYPES, Kind.Unit)
        case ["from", _]:
            return _plain(["import"], Kind.Keyword)
        case ["from", file, "import", *_] if words[-1] != "as":
            library = document.workspace.imported_by(document.source, file[1:-1])
            found = library.top if library else []
            return [_of_binding(b) for b in found if b.kind not in ("input", "dimension")]
        case ["def" | "param" | "input" | "for" | "from"] | ["def", _, "("] | [*_, "as"]:
            return []
    if document.scopes.is_in("config", cursor.offset):
        params = [binding for binding in document.scopes.top if binding.kind == "param"]
        return [*map(_of_binding, params), *_functions(vocabulary.CONFIG_FORMS)]
    if document.scopes.is_in("weights", cursor.offset):
        return [*_arguments(document, cursor), *_functions(vocabulary.WEIGHT_ACTIONS), Item("None")]
    return [*_arguments(document, cursor), *_names(document, cursor)]


def _arguments(document: Document, cursor: Cursor) -> Iterator[Item]:
    call = cursor.call
    callee = callee_of(document, call)
    if callee is None or call is None or call is not cursor.brackets[-1]:
        return
    *given, current = assigned(document, callee, call)
    if current and len(call.items[-1]) == (2 if keyword_of(call.items[-1]) else 0):
        yield from _plain(current.choices, Kind.EnumMember)
    if not call.items[-1]:
        # The current tensor is seldom passed by name, so it comes last.
        for parameter in sorted(
            callee.keywords, key=lambda p: callee.reads_current and p in callee.parameters[:1]
        ):
            if parameter not in given:
                help = markdown(parameter.help)
                yield Item(f"{parameter.name}=", kind=Kind.Field, detail=parameter.label, documentation=help)


def _names(document: Document, cursor: Cursor) -> Iterator[Item]:
    scopes = document.scopes.visible(cursor.offset)
    operators = {operator.name: operator for operator in document.registry.operators()}
    for binding in (binding for scope in scopes for binding in scope):
        if binding.is_callable or binding.name.name not in operators:
            yield _of_binding(binding)
    if not cursor.before and len(scopes) == 1:
        for word, help in vocabulary.DECLARATIONS.items():
            yield Item(word, kind=Kind.Keyword, documentation=markdown(help))
    for name, operator in sorted(operators.items()):
        help = summary(operator)
        yield Item(name, kind=Kind.Class, detail=operator.signature(6), documentation=help, data="operator")
    yield from _functions(vocabulary.FUNCTIONS)
    yield from _plain([*sorted(keywords()), "True", "False", "None"], Kind.Keyword)


def _functions(functions: dict[str, tuple[str, str]]) -> Iterator[Item]:
    for name, (parameters, help) in functions.items():
        yield Item(name, kind=Kind.Function, detail=f"{name}({parameters})", documentation=markdown(help))


def _of_binding(binding: Binding) -> Item:
    kind = _KINDS.get(binding.kind, Kind.Variable)
    return Item(binding.name.name, kind=kind, detail=binding.statement.span.brief)


def _strings(document: Document, cursor: Cursor) -> list[str]:
    """What a string that opens at the cursor could say."""
    if [token.text for token in cursor.before] in (["from"], ["import"]):
        return _net_files(document)
    call = cursor.call
    callee = callee_of(document, call)
    parameter = assigned(document, callee, call)[-1] if callee and call else None
    if parameter and parameter.name == "tie":
        return re.findall(r"""\bname\s*=\s*["'](\w+)["']""", document.source.text)
    return [choice[1:-1] for choice in parameter.choices if choice[0] == '"'] if parameter else []


def _net_files(document: Document) -> list[str]:
    names = []
    with suppress(OSError):
        names = os.listdir(os.path.dirname(document.source.path or ""))
    return sorted(name for name in names if name.endswith(".net") and name != document.source.name)
