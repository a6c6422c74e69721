"""Diagnostics as text, in the layout of rustc's."""

from collections.abc import Iterator, Sequence
from unicodedata import combining, east_asian_width

from netdsl.diagnostics.diagnostic import Diagnostic, Label
from netdsl.diagnostics.source import printable
from netdsl.diagnostics.wording import count

#: Text with the name of its rich style, or "".
Styled = list[tuple[str, str]]

_FRAME = "bold blue"
_WIDEST = 160


def plain(pieces: Styled) -> str:
    return "".join(text for text, _ in pieces)


def render(diagnostics: Sequence[Diagnostic]) -> Styled:
    pieces: Styled = []
    for diagnostic in diagnostics:
        for line in _lines(diagnostic):
            pieces += [*((printable(text), style) for text, style in line), ("\n", "")]
        pieces.append(("\n", ""))
    errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
    if errors > 1:
        return [*pieces, (count(errors, "error"), "bold red")]
    return pieces[:-2]


def _lines(diagnostic: Diagnostic) -> Iterator[Styled]:
    colour = "bold red" if diagnostic.severity == "error" else "bold yellow"
    primary = Label(diagnostic.span, diagnostic.label)
    labels = [primary, *diagnostic.related]
    margin = " " * len(str(max(label.span.line for label in labels)))
    yield [(f"{diagnostic.severity}[{diagnostic.code}]", colour), (f": {diagnostic.message}", "bold")]
    for source in dict.fromkeys(label.span.source for label in labels):
        here = [label for label in labels if label.span.source is source]
        line, column = source.position(here[0].span.start)
        yield [
            (f"{margin}{'-->' if here[0] is primary else ':::'} ", _FRAME),
            (f"{source.name}:{line}:{column}", ""),
        ]
        yield [(f"{margin} |", _FRAME)]
        shown = None
        for label in sorted(here, key=lambda label: label.span.line):
            line = label.span.line
            text, indent, width = _excerpt(label)
            if shown and line > shown[0] + 1:
                yield [("...", _FRAME)]
            if shown != (line, text):
                yield [(f"{line:>{len(margin)}} |", _FRAME), (f" {text}".rstrip(), "")]
            mark, style = ("^", colour) if label is primary else ("-", _FRAME)
            yield [(f"{margin} | ", _FRAME), (f"{' ' * indent}{mark * width} {label.text}".rstrip(), style)]
            shown = line, text
    footer = [("note", note) for note in diagnostic.notes] + [("help", fix.text) for fix in diagnostic.fixes]
    if footer:
        yield [(f"{margin} |", _FRAME)]
    for kind, text in footer:
        yield [(f"{margin} = ", _FRAME), (kind, "bold cyan" if kind == "help" else "bold"), (f": {text}", "")]


def _excerpt(label: Label) -> tuple[str, int, int]:
    """The label's first line as shown, and the terminal cells before and under its span."""
    line, column = label.span.source.position(label.span.start)
    text = label.span.source.line_text(line)
    start, end = column - 1, column - 1 + label.span.end - label.span.start
    before, marked, after = text[:start], text[start:end], text[end:]
    if len(text) > _WIDEST:
        part = _WIDEST // 3
        before = before if len(before) <= part else "..." + before[-part:]
        marked, after = (piece if len(piece) <= part else piece[:part] + "..." for piece in (marked, after))
    before, marked, after = (printable(piece.replace("\t", "    ")) for piece in (before, marked, after))
    return before + marked + after, _cells(before), max(1, _cells(marked.rstrip()))


def _cells(text: str) -> int:
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if not combining(c))
