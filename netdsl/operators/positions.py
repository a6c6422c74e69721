"""The answers of `traits.reads`: which positions of its inputs a layer reads, in training as in eval mode.

A position is an index `[b, t]` into a tensor with a batch. Inputs are named by their `Port.slot`, and one
that an answer does not mention is read whole. See `netdsl.analysis.live_positions`.
"""

from typing import NamedTuple, TypeAlias


class SamePosition(NamedTuple):
    """Each position of the results reads that position of the inputs, which may broadcast."""

    #: Whether it gives the same for `[1, N, ...]`, whichever positions those N are.
    packs: bool = True


class Keys(NamedTuple):
    """Each position reads its own in the first input, and those of its row in the input `source`."""

    source: int = 0
    #: A `bool[B, S]` that is False at the positions of `source` that none reads.
    mask: int | None = None
    causal: bool = False
    #: Whether its module is the built-in `Attention`, whose projections can run on packed positions.
    packs: bool = False


class Cut(NamedTuple):
    """It reads `x[:, cut]`. If `is_whole`, that is all that it does."""

    cut: int | slice
    is_whole: bool = True


class Kept(NamedTuple):
    """It reads the first input where a `bool[B, T]` is True."""

    mask: int


class Labels(NamedTuple):
    """It reads the scores `[..., classes]` of its first input where there is a label."""

    labels: int
    ignore_index: int
    reduction: str
    class_weights: int | None
    #: False if the scores are log-probabilities.
    takes_logits: bool
    label_smoothing: float = 0.0


Reads: TypeAlias = SamePosition | Keys | Cut | Kept | Labels
