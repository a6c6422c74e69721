"""What a `weights` declaration says. `netdsl.checkpoints` applies it."""

from types import EllipsisType
from typing import NamedTuple

from netdsl.diagnostics.source import Span

#: One size may be -1, and a leading `...` stands for the shape of the network's weight.
StoredShape = tuple[int | EllipsisType, ...]


class Split(NamedTuple):
    axis: int = 0
    #: The fused axis holds this many runs, each with a share of every part.
    groups: int = 1


class Join(NamedTuple):
    """The place of one tensor among those that are concatenated."""

    axis: int
    position: int
    parts: int


class Rule(NamedTuple):
    pattern: str
    #: What replaces the match, for each part of the tensor. None ignores a part. Empty keeps the key.
    targets: tuple[str | None, ...]
    #: The new order of the axes. Empty swaps the last two.
    transpose: tuple[int, ...] | None = None
    split: Split | None = None
    reshape: bool = False
    span: Span | None = None
    #: The shape before `reshape`, if the rule states it.
    stored: StoredShape | None = None
    #: Each index of axis 0 becomes a tensor, and the `#` of the target is that index.
    unstack: bool = False
    #: The last `*` of the pattern is the tensor's index on a new axis 0.
    stack: bool = False
    join: Join | None = None
    add: float = 0


class KeyMapping(NamedTuple):
    name: str
    span: Span
    rules: tuple[Rule, ...]
