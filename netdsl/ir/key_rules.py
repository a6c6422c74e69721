"""What a `weights` declaration says. `netdsl.checkpoints` applies it."""

from typing import NamedTuple

from netdsl.diagnostics.source import Span


class Split(NamedTuple):
    axis: int = 0
    #: The fused axis holds this many runs, each with a share of every part.
    groups: int = 1


class Rule(NamedTuple):
    pattern: str
    #: What replaces the match, for each part of the tensor. None ignores a part. Empty keeps the key.
    targets: tuple[str | None, ...]
    #: The new order of the axes. Empty swaps the last two.
    transpose: tuple[int, ...] | None = None
    split: Split | None = None
    reshape: bool = False
    span: Span | None = None


class KeyMapping(NamedTuple):
    name: str
    span: Span
    rules: tuple[Rule, ...]
