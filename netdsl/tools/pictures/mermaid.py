"""A picture as a Mermaid flowchart."""

import re
from collections.abc import Iterator
from itertools import count

from netdsl.diagnostics.source import printable
from netdsl.tools.pictures import labels
from netdsl.tools.pictures.picture import (
    CLUSTER_FILLS,
    CLUSTER_LINE,
    INK,
    SHARED_INK,
    SKIP_INK,
    TONES,
    Box,
    Cluster,
    Item,
    Picture,
    boxes_in,
)

_BRACKETS = {"layer": ('("', '")'), "port": ('(["', '"])'), "sign": ('(("', '"))'), "fork": ('(("', '"))')}
_DASHED = f"stroke:{SHARED_INK},stroke-dasharray:5 3"
#: Mermaid's `maxTextSize` and `maxEdges`. A diagram cannot raise them; only the page that shows it can.
MOST_CHARACTERS, MOST_ARROWS = 50_000, 500


def mermaid(picture: Picture, *, horizontal: bool = False) -> str:
    lines = list(_items(picture.items, count()))
    for arrow in picture.arrows:
        label = f'|"{_escaped(arrow.label)}"|' if arrow.label else ""
        line = "---" if arrow.target.form == "fork" else "-->"
        lines.append(f"{arrow.source.name} {line}{label} {arrow.target.name}")
    boxes = list(boxes_in(picture.items))
    styles = {tone: f"fill:{fill},stroke:{line},color:{INK}" for tone, (fill, line) in TONES.items()}
    for tone, style in (styles | {"shared": _DASHED}).items():
        if names := [box.name for box in boxes if (box.sharing if tone == "shared" else box.tone == tone)]:
            lines += [f"classDef {tone} {style}", f"class {','.join(names)} {tone}"]
    if skips := [str(at) for at, arrow in enumerate(picture.arrows) if arrow.is_skip]:
        lines.append(f"linkStyle {','.join(skips)} stroke:{SKIP_INK},stroke-width:2px")
    return "\n    ".join([f"flowchart {'LR' if horizontal else 'TB'}", *lines]) + "\n"


def _items(items: list[Item], numbers: Iterator[int]) -> Iterator[str]:
    for item in items:
        if isinstance(item, Cluster):
            name, heading = f"c{next(numbers)}", _repeated(item.title, item.repeat)
            title = labels.joined([heading, item.settings, *item.notes, item.sharing])
            yield f'subgraph {name}["{_escaped(title)}"]'
            yield from (f"    {line}" for line in _items(item.items, numbers))
            yield "end"
            outline = _DASHED if item.sharing else f"stroke:{CLUSTER_LINE}"
            yield f"style {name} fill:{CLUSTER_FILLS[0]},color:{INK},{outline}"
        else:
            opening, closing = _BRACKETS[item.form]
            yield f"{item.name}{opening}{_label(item)}{closing}"


def _label(box: Box) -> str:
    lines = [_escaped(_repeated(line, 1 if at else box.repeat)) for at, line in enumerate(box.lines)]
    small = labels.joined([labels.small_print(box), box.sharing])
    if small:
        lines.append(f"<small>{_escaped(small)}</small>")
    return "<br>".join(lines) or " "


def _repeated(text: str, repeat: int) -> str:
    return f"{text} x{repeat}".lstrip() if repeat > 1 else text


def _escaped(text: str) -> str:
    """A label is read as Markdown and then as HTML, so all that could mean something there becomes a code."""
    harmful = r"""["#$%&*:;<>@\\`|~{}]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=\])\(|(?<=^\d)[.)]"""
    return re.sub(harmful, lambda found: f"#{ord(found[0])};", printable(text))
