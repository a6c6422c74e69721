"""Decides what an optimised model does with its live positions: which layers run on those alone.

A packed tensor is `[1, N, ...]`, with the N live positions of `[B, T, ...]` in their order. A layer that
cannot take one is given filler at the other positions, and none of its results there is read.
"""

from collections import Counter
from typing import NamedTuple

from netdsl.analysis.live_positions import LivePositions, Step, live_positions
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Operation, Value
from netdsl.operators import traits
from netdsl.operators.pattern import FLOATS
from netdsl.operators.positions import Cut, Keys, Labels, SamePosition

_FEWEST_ROWS, _FEWEST_SCORES = 128, 2**20


class Plan(NamedTuple):
    found: LivePositions
    #: The steps whose results are packed, by index.
    packed: set[int]
    #: For a loss over classes: the steps that make its scores, from the last product on. They run in chunks.
    heads: dict[int, list[int]]
    #: The steps whose inputs and results are all as in the plain build.
    untouched: set[int]

    @property
    def saves_work(self) -> bool:
        return bool(self.heads) or any(has_products(self.found.steps[at].operation) for at in self.packed)


def has_products(operation: Operation) -> bool:
    return traits.macs(operation.operator, operation.args) not in (0, None)


def chunk_rows(width: int, classes: int) -> int:
    """Each chunk reads a head's whole weight and adds to its gradient, so its scores may be as large."""
    return max(width, _FEWEST_ROWS, _FEWEST_SCORES // classes)


def plan_packing(graph: Graph) -> Plan:
    """For a graph without optional inputs."""
    found = live_positions(graph)
    heads = _find_heads(found)
    in_heads = {index for loss, steps in heads.items() for index in (*steps, loss)}
    packed, untouched, partial = set[int](), set[int](), set[Value]()
    for index, (step, reads, needed) in enumerate(zip(found.steps, found.reads, found.needed, strict=True)):
        reads_partial = not partial.isdisjoint(step.inputs)
        if index in in_heads:
            continue
        if (isinstance(reads, Keys) and reads.packs and (needed or found.read_by(index)[reads.source])) or (
            isinstance(reads, SamePosition) and reads.packs and needed and (reads_partial or _is_costly(step))
        ):
            packed.add(index)
        elif not reads_partial:
            untouched.add(index)
        if needed and index not in untouched:
            partial.update(step.outputs)
    return Plan(found, packed, heads, untouched)


def _is_costly(step: Step) -> bool:
    """An embedding is not. It runs everywhere, and so refuses the same ids as in the plain build."""
    takes_floats = any(value.type.dtype in FLOATS for value in step.inputs)
    return takes_floats and (has_products(step.operation) or bool(step.operation.weights))


def _find_heads(found: LivePositions) -> dict[int, list[int]]:
    makers = {value: index for index, step in enumerate(found.steps) for value in step.outputs}
    readers = Counter([*found.outputs.values(), *(value for step in found.steps for value in step.inputs)])
    heads = {}
    for loss in [index for index, reads in enumerate(found.reads) if isinstance(reads, Labels)]:
        chain, scores = list[int](), found.steps[loss].inputs[0]
        while scores in makers and readers[scores] == 1 and _runs_in_chunks(found, makers[scores]):
            chain.insert(0, makers[scores])
            step = found.steps[chain[0]]
            if has_products(step.operation):
                heads[loss] = chain
                break
            scores = step.inputs[0]
    return heads


def _runs_in_chunks(found: LivePositions, index: int) -> bool:
    """Whether a step turns each row of features into another, or only leaves positions out."""
    step, reads = found.steps[index], found.reads[index]
    if isinstance(reads, Cut):
        return reads.is_whole and isinstance(reads.cut, slice) and len(step.inputs[0].shape) == 3
    if len(step.outputs) != 1 or not step.inputs or not step.inputs[0].type.has_batch:
        return False
    (x, *others), operator, args = step.inputs, step.operation.operator, step.operation.args
    mixed = traits.mixes(operator, args)
    if mixed not in ((), (-1,), (len(x.shape) - 1,)) or x.shape[:-1] != step.outputs[0].shape[:-1]:
        return False
    if any(other.type.has_batch or (mixed == () and len(other.shape) > 1) for other in others):
        return False
    if reads is None:  # Without an axis of positions, as in a classifier.
        is_plain = operator.is_built_in and not (operator.declares("cached") or step.operation.buffers)
        return is_plain and has_products(step.operation) and mixed == (-1,)
    return reads == SamePosition()
