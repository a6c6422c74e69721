"""The layer table as HTML, for notebooks."""

from html import escape

from netdsl.ir.graph import Graph
from netdsl.reports.table import HEADINGS, Row, cells, flattened, requirement_texts, rows, sections, signature

# Inline, as notebooks drop style sheets from saved output. No colour is set, so that any theme suits.
_CELL = "padding:2px 10px;white-space:pre;text-align:"
_NUMBER = f"{_CELL}right"
_CODE = f"{_CELL}left;font-family:monospace"
_STYLES = (f"{_NUMBER};opacity:0.6", f"{_CODE};font-weight:bold", _CODE, _CODE, _CODE, _NUMBER)
_HEADING_STYLES = (_NUMBER, *[f"{_CELL}left"] * 4, _NUMBER)
#: A longer table scrolls.
_MOST_ROWS = 30


def html_table(graph: Graph) -> str:
    tied = {key.rpartition(".")[0] for key in graph.ties}
    body = [
        _line("td", (*texts, _parameters(row, tied)), _STYLES)
        for texts, (_, row) in zip(cells(graph), flattened(rows(graph)), strict=True)
    ]
    for section in sections(graph):
        title = _fact(section.title, f"-> {section.outputs}")
        body.append(f'<tr><td colspan="{len(_STYLES)}" style="{_CELL}left">{title}</td></tr>')
        body += [_line("td", (*texts, _parameters(row, tied)), _STYLES) for texts, row in section.rows]
    requirements = ", ".join(requirement_texts(graph))
    head = _line("th", (*HEADINGS, "parameters"), _HEADING_STYLES)
    height = ";max-height:40em" if len(body) > _MOST_ROWS else ""
    parts = [
        _fact("Network", signature(graph)),
        f'<div style="overflow:auto{height}"><table style="border-collapse:collapse;margin:0.5em 0">',
        f"<thead>{head}</thead><tbody>",
        *body,
        "</tbody></table></div>",
        _fact("Parameters", graph.parameter_text),
        *([_fact("Requires", requirements)] if requirements else []),
    ]
    return "\n".join(["<div>", *parts, "</div>"])


def _parameters(row: Row, tied: set[str]) -> str:
    notes = (" each" if row.repeat > 1 else "") + (" (tied)" if row.first.path in tied else "")
    return f"{row.parameters:,}{notes}" if row.parameters else ""


def _line(tag: str, texts: tuple[str, ...], styles: tuple[str, ...]) -> str:
    items = (
        f'<{tag} style="{style}">{escape(text)}</{tag}>' for text, style in zip(texts, styles, strict=True)
    )
    return f"<tr>{''.join(items)}</tr>"


def _fact(name: str, text: str) -> str:
    return f"<div><b>{name}:</b> <code>{escape(text)}</code></div>"
