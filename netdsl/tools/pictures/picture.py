"""What a picture shows, in no format. All of its text is plain, and each format escapes it."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

Item: TypeAlias = "Box | Cluster"
#: A `port` is an input or an output, a `sign` is arithmetic, and a `fork` is a dot where an arrow divides.
#: An `entrance` is an unseen point on an arrow.
Form: TypeAlias = Literal["layer", "port", "sign", "fork", "entrance"]

INK, FAINT_INK, SKIP_INK, SHARED_INK = "#1f2933", "#5f6b7a", "#2563b0", "#b4372f"
CLUSTER_FILLS, CLUSTER_LINE = ("#f5f7fa", "#ffffff"), "#b6bfca"
#: The fill and the outline of each tone.
TONES = {
    "dense": ("#dcebfa", "#6f9fd0"),
    "convolution": ("#d9f0e3", "#62a987"),
    "attention": ("#fde5cc", "#dd9a55"),
    "embedding": ("#fbe0e6", "#d58599"),
    "normalization": ("#fbf4cd", "#c4b256"),
    "block": ("#e7e2f7", "#9486c8"),
    "plain": ("#ffffff", "#9aa5b1"),
    "port": ("#e4e7eb", "#9aa5b1"),
}


class Box:
    """A layer, a few layers in a row, or a block that is not opened."""

    def __init__(self, number: int, form: Form, lines: list[str], tone: str = "plain") -> None:
        self.number, self.name = number, f"n{number}"
        self.form, self.lines, self.tone = form, lines, tone
        #: Small print, such as the layer's name.
        self.notes: list[str] = []
        #: Of one repeat, without the weights that another box has counted.
        self.parameters = 0
        self.repeat = 1
        #: How it shares weights, if it does.
        self.sharing = ""


class Cluster(NamedTuple):
    """An opened block, or the layers of a loop."""

    title: str
    settings: str
    notes: list[str]
    repeat: int
    sharing: str
    items: list[Item]


class Arrow(NamedTuple):
    source: Box
    target: Box
    #: The shape, where it is news.
    shape: str = ""
    #: The port at either end, where there is a choice.
    port: str = ""
    #: Whether it goes around other layers, which its tensor also feeds.
    is_skip: bool = False

    @property
    def label(self) -> str:
        return f"{self.port}: {self.shape}" if self.port and self.shape else self.port or self.shape


class Picture(NamedTuple):
    caption: str
    items: list[Item]
    #: In an order in which every box's inputs come before its outputs.
    arrows: list[Arrow]


def boxes_in(items: list[Item]) -> Iterator[Box]:
    for item in items:
        yield from boxes_in(item.items) if isinstance(item, Cluster) else (item,)


def depths(links: Iterable[tuple[Box, Box, *tuple[object, ...]]]) -> dict[Box, int]:
    """The length of the longest way to each box. A link starts with its source and its target."""
    found: dict[Box, int] = {}
    for link in links:
        depth = found.setdefault(link[0], 0) + 1
        if depth > found.get(link[1], 0):
            found[link[1]] = depth
    return found
