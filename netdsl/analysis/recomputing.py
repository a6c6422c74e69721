"""Chooses the blocks that a memory budget has to run again in the backward pass."""

import re
from collections.abc import Iterator, Mapping

from netdsl.analysis.liveness import liveness
from netdsl.analysis.memory import ITEM_BYTES, Timeline
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Block, BlockCall, Call
from netdsl.ir.walking import walk
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import evaluate, product


def read_bytes(size: object) -> int:
    """A number of bytes, or a text such as `2GiB` or `500 MB`."""
    parts = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not parts:
        raise ValueError(f"{size!r} is not a size like '2GiB', '500MB' or a number of bytes")
    number, prefix, is_binary = parts.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))


def candidates(block: Block) -> Iterator[Call]:
    """The outermost blocks that do not just hold a loop over others, in the order that they run."""
    for call in liveness(block).times:
        if isinstance(call, BlockCall) and any(
            each.block and each.run is not None for each in walk(call.block)
        ):
            yield from candidates(call.block)
        elif call.block:
            yield call


def choose_blocks(
    graph: Graph,
    timeline: Timeline,
    limit: float,
    sizes: Mapping[str, int],
    shares: Mapping[str, float] | None = None,
    extra: Mapping[str, int] | None = None,
) -> tuple[list[Call], float]:
    """The fewest from the start that leave at most `limit` bytes saved, or else all; and the bytes left.

    The first blocks are the last to run again, by when the others' activations have been freed. `shares` has
    the part of its positions that a layer runs on, and `extra` what it saves beyond its declaration, by path.
    """
    shares, extra = shares or {}, extra or {}
    saved = [
        (sum([evaluate(size, sizes) for size in run.saved]) + extra.get(run.path, 0))
        * shares.get(run.path, 1)
        for run in timeline.runs
    ]
    left, chosen = sum(saved) + sum(evaluate(size, sizes) for size in timeline.saved_like_weights), []
    for call in candidates(graph.root):
        if left <= limit:
            break
        span = timeline.spans[call]
        floats = [value for value in call.inputs if value.type.dtype in FLOATS]
        inputs = sum(ITEM_BYTES[x.type.dtype] * evaluate(product(x.shape), sizes) for x in floats)
        gain = sum(saved[at] for at in span) - inputs * (
            shares.get(timeline.runs[span[0]].path, 1) if span else 0
        )
        if gain > 0:
            left -= gain
            chosen.append(call)
    return chosen, left
