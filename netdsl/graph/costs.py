"""Counts over a solved network."""

from collections import Counter

from netdsl.graph.nodes import Block, Operation, Step, layers_in
from netdsl.operators import traits
from netdsl.shapes.dims import Dim, Shape, evaluate, product


def elements(shape: Shape) -> int:
    """The size of a weight."""
    return evaluate(product(shape), {})


def count_parameters(block: Block, counts: dict[Operation, int]) -> int:
    """Each shared instance counts once. Ties are left to the caller, as they may reach outside the block."""
    return sum([step_parameters(step, counts) for step in block.members])


def step_parameters(step: Step, counts: dict[Operation, int]) -> int:
    """`counts` remembers the operations that have been counted."""
    if step.callee:
        return count_parameters(step.callee, counts)
    operation = step.operation
    assert operation is not None
    if operation not in counts:
        own = sum(map(elements, operation.weights.values()))
        counts[operation] = count_parameters(operation.block, counts) if operation.block else own
    return counts[operation]


def count_macs(block: Block) -> Dim:
    """The multiply-adds that the layers declare for one run of a block."""
    runs = Counter(layer for _, layer in layers_in(block))
    return sum([(traits.macs(layer.operator, layer.args) or 0) * times for layer, times in runs.items()])
