"""Runs a stretch of convolutions as a whole: with its kernels looked up once, and a large batch in pieces.

The feature maps of a piece stay in the processor's cache, and the allocator reuses their memory. It returns
large ones to the system, and then pays for every page again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

from netdsl.freezing import onednn
from netdsl.freezing.convolution import FusedConv
from netdsl.freezing.packing import MOST_SIZES, Packing
from netdsl.freezing.pointwise import activate_, add_
from netdsl.freezing.tracing import Program

# In elements. glibc never reuses a block of 32 MiB, and below that whole batches were no slower.
_TOO_LARGE, _PIECE = 2**23, 2**21
_POOLS = (nn.MaxPool2d, nn.AvgPool2d)


class Stages(Packing):
    """`depths` gives the largest feature map of each stage, in elements for each pixel of the input."""

    def __init__(self, stages: Sequence[nn.Module], depths: Sequence[float]) -> None:
        super().__init__()
        self.stages, self.depths = nn.ModuleList(stages), list(depths)

    def forward(self, x: Tensor) -> Tensor:
        if onednn.can_run(x):
            is_too_large = self.depths[0] * x.numel() / x.shape[1] >= _TOO_LARGE
            if is_too_large:
                _keep_freed_pieces()
            return self._run(x, len(self.depths), is_too_large)
        for stage in self.stages:
            x = stage(x)
        return x

    def _run(self, x: Tensor, count: int, may_split: bool = True) -> Tensor:
        """The first `count` stages. Those that are larger than a piece run on each half of the batch."""
        large = 0
        if may_split and len(x) > 1:
            pixels = x.numel() // x.shape[1]
            large = sum(depth * pixels > _PIECE for depth in self.depths[:count])
        if large:
            x = torch.cat([self._run(half, large) for half in x.chunk(2)])
        for at in range(large, count):
            x = self._stage(at, x.contiguous(memory_format=torch.channels_last))
        return x

    def _stage(self, at: int, x: Tensor) -> Any:
        key = at, x.shape, torch.get_num_threads()
        if (run := self.packs.get(key)) is None:
            if len(self.packs) >= MOST_SIZES * len(self.depths):
                self.packs = {}
            run = self.packs[key] = _bound_to_kernels(self.stages[at])
        return run(x)


@cache
def _keep_freed_pieces() -> None:
    """glibc keeps twice the largest block under 32 MiB that it has seen freed. This one is never touched."""
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def _bound_to_kernels(stage: nn.Module) -> Callable[[Tensor], Any]:
    """The stage's code for one input size, in which a convolution gives way to its kernel when it first runs.

    Between two kernels the processor's caches are cold, and a module's call and checks take 30 microseconds.
    """

    def first_call(name: str, layer: FusedConv, *inputs: Tensor) -> Any:
        layers[name] = layer.kernel_for(*inputs) or layer
        return layers[name](*inputs)

    layers = vars(stand_in := SimpleNamespace())
    for name, layer in stage._modules.items():
        layers[name] = partial(first_call, name, layer) if isinstance(layer, FusedConv) else layer
    return partial(type(stage).forward, stand_in)


def join_convolutions(program: Program) -> None:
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
            call = program.call(Stages(parts, [depth for _, depth in stages]), source)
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
