"""Cuts an f-string into its text and its fields. The grammar parses the expression in each field."""

import re
from collections.abc import Callable

from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Span
from netdsl.syntax import lalr, tree
from netdsl.syntax.tree_transformer import TreeTransformer, unquoted

_TEXT = re.compile(r"(?:\\N\{[^{}]*\}|\\[^{}]|\{\{|\}\}|[^{}])*+")
_SPEC_TEXT = re.compile(r"[^{}]*")
_IN_FIELD = re.compile(r"""[()\[\]{}:#\\;]|!(?!=)|"[^"\\]*"|'[^'\\]*'""")
_BRACES = "write `{{` and `}}` for the braces themselves"


def parse_formatted(string: Span, transformer: TreeTransformer) -> tree.FormattedString:
    quote = string.text[1:4] if string.text.startswith(('"""', "'''"), 1) else string.text[1]
    source, at, end = string.source, string.start + 1 + len(quote), string.end - len(quote)

    def text(written: str) -> str:
        # The space keeps a last backslash or quote from joining the closing quote.
        return unquoted(f"{quote}{written.replace('{{', '{').replace('}}', '}')} {quote}")[:-1]

    parts, at = _parts(Span(source, at, end), _TEXT, text, transformer)
    if at < end:
        raise Refusal("E_SYNTAX", "this `}` closes no field", Span(source, at, at + 1), _BRACES)
    return tree.FormattedString(string, parts)


def _parts(
    span: Span, pattern: re.Pattern[str], text: Callable[[str], str], transformer: TreeTransformer
) -> tuple[tuple[str | tree.Field, ...], int]:
    """Reads as far as a `}` that closes no field, and also gives where that is."""
    (source, at, end), parts = span, list[str | tree.Field]()
    while found := pattern.match(source.text, at, end):
        if found[0]:
            parts.append(text(found[0]))
        at = found.end()
        if at == end or source.text[at] == "}":
            break
        field = _field(Span(source, at, end), transformer, in_spec=pattern is _SPEC_TEXT)
        echo = source.text[at + 1 : field.value.span.end] + _echo(field)
        parts += [echo, field] if _echo(field) else [field]
        at = field.span.end
    return tuple(parts), at


def _echo(field: tree.Field) -> str:
    """The `=` of `{width=}`, with the blanks around it."""
    found = re.compile(r"\s*=\s*").match(field.span.source.text, field.value.span.end)
    return found[0] if found else ""


def _field(rest: Span, transformer: TreeTransformer, in_spec: bool) -> tree.Field:
    (source, start, end), at = rest, _expression_end(rest)
    written = source.text[start + 1 : at].rstrip()
    value = _expression(Span(source, start + 1, start + 1 + len(written.removesuffix("="))), transformer)
    is_quoted = source.text.startswith("!r", at) or (written.endswith("=") and source.text[at] == "}")
    if source.text.startswith(("!r", "!s"), at, end):
        at += 2
    spec: tuple[str | tree.Field, ...] = ()
    if source.text[at] == ":" and not in_spec:
        spec, at = _parts(Span(source, at + 1, end), _SPEC_TEXT, str, transformer)
    if at == end or source.text[at] != "}":
        raise Refusal("E_SYNTAX", "this field should end here, with `}`", Span(source, at, at + 1))
    return tree.Field(Span(source, start, at + 1), value, is_quoted, spec)


def _expression_end(rest: Span) -> int:
    (source, start, end), depth = rest, 0
    for found in _IN_FIELD.finditer(source.text, start + 1, end):
        mark = found[0]
        if mark in ("#", "\\", ";"):
            message = f"a field of an f-string cannot hold `{mark}`"
            raise Refusal("E_SYNTAX", message, Span(source, *found.span()))
        if not depth and mark in ("}", ":", "!"):
            return found.start()
        depth += (mark in ("(", "[", "{")) - (mark in (")", "]", "}"))
    raise Refusal("E_SYNTAX", "this `{` is never closed", Span(source, start, start + 1), _BRACES)


def _expression(span: Span, transformer: TreeTransformer) -> tree.Expression:
    try:
        header, statements = lalr.parse_line(span, transformer)
        if header is None and type(statements[0]) is tree.Evaluate:
            return statements[0].value
    except lalr.Unexpected as error:
        span = error.span
    raise Refusal("E_SYNTAX", "a field of an f-string holds one expression", span, _BRACES)
