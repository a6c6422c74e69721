"""Runs the convolutions of a large batch a few images at a time.

Smaller feature maps stay in the processor's cache, and the allocator reuses their memory. It returns large
ones to the system, and then pays for every page again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from netdsl.freezing.convolution import FusedConv
from netdsl.freezing.packing import can_pack
from netdsl.freezing.pointwise import activate_, add_
from netdsl.freezing.tracing import Program

# In elements. glibc never reuses a block of 32 MiB, and below that whole batches were no slower.
_TOO_LARGE, _PIECE = 2**23, 2**21
_POOLS = (nn.MaxPool2d, nn.AvgPool2d)


class InPieces(nn.Module):
    """`depths` gives the largest feature map of each stage, in elements for each pixel of the input."""

    def __init__(self, stages: Sequence[nn.Module], depths: Sequence[float]) -> None:
        super().__init__()
        self.stages, self.depths = nn.ModuleList(stages), list(depths)

    def forward(self, x: Tensor) -> Tensor:
        is_too_large = can_pack(x) and self.depths[0] * x.numel() / x.shape[1] >= _TOO_LARGE
        return self._run(x, list(self.stages), is_too_large)

    def _run(self, x: Tensor, stages: list[nn.Module], may_split: bool = True) -> Tensor:
        """The stages that are larger than a piece run on each half of the batch."""
        large = 0
        if may_split and len(x) > 1:
            pixels = x.numel() // x.shape[1]
            large = sum(depth * pixels > _PIECE for depth in self.depths[: len(stages)])
        if large:
            x = torch.cat([self._run(half, stages[:large]) for half in x.chunk(2)])
        for stage in stages[large:]:
            x = stage(x)
        return x


def split_large_batches(program: Program) -> None:
    for first in list(program.graph.nodes):
        if first._erased or not program.module(first, FusedConv) or len(first.all_input_nodes) > 1:
            continue
        source, stages = first.all_input_nodes[0], _stages(program, first)
        nodes = [node for stage, _ in stages for node in stage]
        if sum(bool(program.module(node, FusedConv)) for node in nodes) < 2:
            continue
        inputs = [source, *(stage[-1] for stage, _ in stages)]
        parts = [program.part(start, stage) for start, (stage, _) in zip(inputs, stages, strict=False)]
        with program.graph.inserting_after(nodes[-1]):
            call = program.call(InPieces(parts, [depth for _, depth in stages]), source)
        nodes[-1].replace_all_uses_with(call)
        for node in reversed(nodes):
            program.graph.erase_node(node)


def _stages(program: Program, first: fx.Node) -> list[tuple[list[fx.Node], float]]:
    """Each has one input and one result, and smaller feature maps than the stage before it."""
    stages: list[tuple[list[fx.Node], float]] = []
    for nodes, depth in _blocks(program, first):
        while stages and stages[-1][1] <= depth:
            nodes = stages.pop()[0] + nodes
        stages.append((nodes, depth))
    return stages


def _blocks(program: Program, node: fx.Node) -> Iterator[tuple[list[fx.Node], float]]:
    """The layers from here on that treat each image apart, cut wherever only one tensor is still needed."""
    (source,) = node.all_input_nodes
    # The channels of each tensor, and its share of the pixels. The source's channels do not matter.
    sizes = {source: (0, 1.0)}
    block: list[fx.Node] = []
    unread: dict[fx.Node, int] = {}
    while all(read in sizes for read in node.all_input_nodes):
        layer: Any = program.module(node, FusedConv, *_POOLS)
        if not (layer or node.target in (activate_, add_)):
            return
        channels, share = sizes[node.all_input_nodes[0]]
        if isinstance(layer, FusedConv):
            channels, share = len(layer.weight), share / math.prod(layer.geometry[1])
        elif layer:
            share /= layer.stride**2 if isinstance(layer.stride, int) else math.prod(layer.stride)
        sizes[node], unread[node] = (channels, share), len(node.users)
        block.append(node)
        for read in unread.keys() & node.all_input_nodes:
            unread[read] -= 1
        unread = {value: count for value, count in unread.items() if count}
        if list(unread) == [node]:
            yield block, max(math.prod(sizes[member]) for member in block)
            sizes, block = {node: sizes[node]}, []
        node = node.next
