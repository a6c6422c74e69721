"""Counts the parameters of a solved network."""

from collections.abc import Callable
from math import prod
from typing import cast

from netdsl.ir.nodes import Block, BlockCall, Call, Operation
from netdsl.shapes.dims import Shape

#: The size of a weight.
elements = cast(Callable[[Shape], int], prod)


def count_parameters(block: Block, counts: dict[Operation, int]) -> int:
    """Each shared instance counts once. Ties are left to the caller, as they may reach outside the block."""
    total = 0
    for call in block.members:
        known = counts.get(call.target)  # type: ignore[arg-type]
        total += call_parameters(call, counts) if known is None else known
    return total


def call_parameters(call: Call, counts: dict[Operation, int]) -> int:
    """`counts` remembers the operations that have been counted."""
    if isinstance(call, BlockCall):
        return count_parameters(call.block, counts)
    operation = call.operation
    if operation not in counts:
        own = sum(map(elements, operation.weights.values()))
        counts[operation] = count_parameters(operation.block, counts) if operation.block else own
    return counts[operation]
