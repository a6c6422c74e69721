"""A picture in Graphviz's language."""

from collections.abc import Iterator
from functools import lru_cache
from html import escape
from itertools import count

from netdsl.diagnostics.source import printable
from netdsl.tools.pictures import labels
from netdsl.tools.pictures.picture import (
    CLUSTER_FILLS,
    CLUSTER_LINE,
    FAINT_INK,
    INK,
    SHARED_INK,
    SKIP_INK,
    TONES,
    Arrow,
    Box,
    Cluster,
    Form,
    Item,
    Picture,
    boxes_in,
)
from netdsl.tools.pictures.placement import Layout, layout, with_entrances

_FONT = "Helvetica,Arial,sans-serif"
_SMALL = 9
# A weight that outdoes Graphviz's wish to keep clusters narrow.
_STRAIGHT = 1000
_FORMS: dict[str, dict[str, object]] = {
    "layer": {},
    "port": {"margin": "0.14,0.03", "height": 0.26, "penwidth": 0},
    "sign": {"shape": "circle", "margin": 0, "width": 0.22, "height": 0.22, "fixedsize": True, "color": INK},
    "fork": {"shape": "point", "width": 0.05, "color": FAINT_INK, "fillcolor": FAINT_INK},
    "entrance": {"shape": "point", "width": 0.005, "penwidth": 0.5, "color": FAINT_INK},
}


def dot(picture: Picture, *, horizontal: bool = False) -> str:
    picture = picture if horizontal else with_entrances(picture)
    hints, font = layout(picture), {"fontname": _FONT, "fontsize": 11, "fontcolor": INK}
    page = {"rankdir": "LR" if horizontal else "TB", "ranksep": 0.2, "nodesep": 0.22, "pad": 0.12}
    caption = _Markup(_text(" ") + "<br/>" + _text(picture.caption, _SMALL, FAINT_INK))
    lines = [
        f"graph {_attributes(**page, **font, label=caption, tooltip=' ')}",
        f"node {_attributes(shape='box', style='rounded,filled', margin='0.1,0.03', height=0.28, **font)}",
        f"edge {_attributes(color=FAINT_INK, arrowsize=0.55, **font)}",
        *_items(picture.items, count(), 0, horizontal),
        *(_arrow(arrow, hints) for arrow in picture.arrows),
        *(f"{{rank=same; {arrow.source.name}; {arrow.target.name}}}" for arrow in hints.rungs),
    ]
    return "\n    ".join(["digraph network {", *lines]) + "\n}\n"


def _items(items: list[Item], numbers: Iterator[int], depth: int, horizontal: bool) -> Iterator[str]:
    for item in items:
        if isinstance(item, Box):
            yield _box(item)
            continue
        number = next(numbers)
        lines = [
            *_frame(item, f"title{number}", depth, horizontal),
            *_items(item.items, numbers, depth + 1, horizontal),
        ]
        yield from (f"subgraph cluster_{number} {{", *(f"    {line}" for line in lines), "}")


def _frame(cluster: Cluster, name: str, depth: int, horizontal: bool) -> Iterator[str]:
    heading = f"<b>{_text(f'{cluster.title}  {_times(cluster.repeat)}'.strip())}</b>"
    small = _small_print(labels.joined(cluster.notes), cluster.sharing)
    title = _stacked([heading, _text(cluster.settings, _SMALL), small], "left")
    look = _attributes(
        label=title if horizontal else "",
        labeljust="l",
        labelloc="b",
        style="rounded,filled,dashed" if cluster.sharing else "rounded,filled",
        fillcolor=CLUSTER_FILLS[depth % 2],
        color=SHARED_INK if cluster.sharing else CLUSTER_LINE,
    )
    yield f"graph {look}"
    if not horizontal:
        entrance = next(boxes_in(cluster.items)).name
        yield f"{name} {_attributes(label=title, shape='plain', style='solid')}"
        yield f"{{rank=same; {name} -> {entrance} {_attributes(style='invis')}}}"


def _box(box: Box) -> str:
    lines = [_text(line) for line in box.lines]
    fill, outline = TONES[box.tone]
    look: dict[str, object] = {"fillcolor": fill, "color": outline, **_FORMS[box.form]}
    if box.sharing:
        look |= {"style": "rounded,filled,dashed", "color": SHARED_INK}
    if box.form == "sign":
        look["label"] = _Markup(lines[0])
        if words := labels.joined([*box.notes, _times(box.repeat)]):
            look["xlabel"] = _Markup(_text(words, _SMALL, FAINT_INK))
    elif lines:
        lines[0] += f"<b>{_text('  ' + _times(box.repeat))}</b>" if box.repeat > 1 else ""
        look["label"] = _stacked([*lines, _small_print(labels.small_print(box), box.sharing)], "center")
    return f"{box.name} {_attributes(**look)}"


def _arrow(arrow: Arrow, hints: Layout) -> str:
    source, target = arrow.source, arrow.target
    is_straight = hints.follows.get(target) is source and arrow not in hints.rungs
    is_rising = source in hints.rising
    look = _arrow_look(arrow.label, arrow.is_skip, source.form, target.form, is_straight, is_rising)
    return f"{target.name} -> {source.name}{look}" if is_rising else f"{source.name} -> {target.name}{look}"


@lru_cache(maxsize=256)
def _arrow_look(
    label: str, is_skip: bool, source: Form, target: Form, is_straight: bool, is_rising: bool
) -> str:
    look: dict[str, object] = {}
    if label:
        look["label"] = _Markup(_text(f"  {label} ", _SMALL))
    if is_skip:
        look |= {"color": SKIP_INK, "penwidth": 1.3}
    if target in ("fork", "entrance"):
        look |= {"arrowhead": "none", "headclip": False}
    if source == "entrance":
        look["tailclip"] = False
    if is_skip and target == "layer":
        # A shortcut's layer stands level with the first layer that it goes around.
        look["weight"] = 2
    if is_straight:
        look["weight"] = _STRAIGHT
    if is_rising:
        look["dir"] = "back"
    return f" {_attributes(**look)}".rstrip()


def _stacked(lines: list[str], align: str) -> "_Markup":
    rows = "".join(f'<tr><td align="{align}">{line}</td></tr>' for line in lines if line)
    return _Markup(f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>')


def _times(repeat: int) -> str:
    return f"{labels.TIMES}{repeat}" if repeat > 1 else ""


def _small_print(notes: str, sharing: str) -> str:
    separator = " · " if notes and sharing else ""
    return _text(notes + separator, _SMALL, FAINT_INK) + _text(sharing, _SMALL, SHARED_INK)


class _Markup(str):
    """Graphviz's HTML, in which all text has been through `_text`."""


def _text(text: str, size: int | None = None, colour: str = INK) -> str:
    # Even in its HTML, Graphviz replaces `\N` and the like.
    escaped = escape(printable(text)).replace("\\", "\\\\")
    return f'<font point-size="{size}" color="{colour}">{escaped}</font>' if size and text else escaped


def _attributes(**values: object) -> str:
    pairs = [f"{key}=<{v}>" if isinstance(v, _Markup) else f'{key}="{v}"' for key, v in values.items()]
    return f"[{', '.join(pairs)}]" if pairs else ""
