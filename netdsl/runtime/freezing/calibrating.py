"""What the examples show of a layer's input, and weights that are rounded to suit it."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Layer = nn.Linear | nn.Conv2d

#: Only the products among so many neighbouring inputs are noted, so that the work is linear in the weights.
_BLOCK = 512
#: Of each call, at most so many positions go into the sums.
_POSITIONS = 2048
#: A channel counts as at least this share of the mean, since other inputs may make more use of it.
_FAINTEST = 0.1


class InputStatistics:
    """A feature is what one weight of an output multiplies: a channel, at one place in the kernel."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.groups, self.count = layer, getattr(layer, "groups", 1), 0
        features, channels = layer.weight[0].numel(), self.groups * layer.weight.shape[1]
        self.block = max(size for size in range(1, _BLOCK + 1) if features % size == 0)
        #: For each channel.
        self.low, self.high = (layer.weight.new_full((channels,), end) for end in (math.inf, -math.inf))
        #: The sums of the features' products, within each block.
        self.products = layer.weight.new_zeros(self.groups * features // self.block, self.block, self.block)

    def add(self, x: Tensor) -> None:
        others: tuple[int, ...]
        if isinstance(self.layer, nn.Conv2d):
            others, rows = (0, 2, 3), _patches(self.layer, x)
        else:
            x = x.reshape(-1, x.shape[-1])
            others, rows = (0,), x[_some_of(len(x))]
        self.low, self.high = self.low.minimum(x.amin(others)), self.high.maximum(x.amax(others))
        blocks = rows.view(len(rows), -1, self.block).transpose(0, 1)
        self.products.baddbmm_(blocks.mT, blocks)
        self.count += len(rows)

    def is_usable(self) -> bool:
        """Whether the examples reached the layer, with finite numbers that are not all near zero."""
        ends = torch.cat((self.low, self.high))
        return bool(ends.isfinite().all() and self.products.isfinite().all() and self.products.max() > 1e-30)

    def weight_peaks(self) -> Tensor:
        """For each channel, the largest of the weights that read it."""
        weight = torch.unflatten(self.layer.weight.abs(), 0, (self.groups, -1))
        return weight.transpose(1, 2).flatten(2).amax(2).flatten()

    def rounded(self, weight: Tensor, gains: Tensor, largest: int) -> Tensor:
        """The levels of weights [outputs, features], from `-largest` to `largest`.

        Each weight makes up for the errors of those rounded before it, as in GPTQ. The layer multiplies the
        features by `gains` first.
        """
        by_block = gains.view(-1, self.block)
        products = self.products.double() * by_block[:, :, None] * by_block[:, None]
        diagonal = products.diagonal(dim1=1, dim2=2)
        # The fewer the positions, the less their correlations are trusted.
        diagonal += (0.003 + 0.1 * self.block / self.count) * diagonal.mean()
        lower = torch.linalg.cholesky(products)
        shares = (lower / lower.diagonal(dim1=1, dim2=2)[:, None]).float().mT.contiguous()
        # [blocks, features of a block, outputs of a group]
        exact = weight.view(self.groups, -1, weight.shape[1]).mT.reshape(len(shares), self.block, -1)
        errors = exact.new_zeros(exact.shape)
        for at in reversed(range(self.block)):
            own, done = slice(at, at + 1), slice(at + 1, None)
            wanted = torch.baddbmm(exact[:, own], shares[:, own, done], errors[:, done])
            errors[:, own] = exact[:, own] - wanted.round_().clamp_(-largest, largest)
        errors = errors.view(self.groups, weight.shape[1], -1).mT
        return (weight - errors.flatten(0, 1)).round_().to(torch.int8)


def smoothing_gains(seen: Collection[InputStatistics]) -> dict[Layer, Tensor]:
    """The factors that share each channel's range between the input and the weights, as in SmoothQuant.

    Layers that read one tensor get the same factors, so that it is rounded only once.
    """
    readers: dict[object, list[InputStatistics]] = defaultdict(list)
    for each in seen:
        readers[tuple(each.low.tolist()), tuple(each.high.tolist())].append(each)
    gains: dict[Layer, Tensor] = {}
    for alike in readers.values():
        of_weights = torch.stack([_relative(each.weight_peaks()) for each in alike]).amax(0)
        of_input = _relative(torch.maximum(-alike[0].low, alike[0].high))
        gains |= {each.layer: (of_weights / of_input).sqrt() for each in alike}
    return gains


def _relative(peaks: Tensor) -> Tensor:
    return (peaks / peaks.mean()).nan_to_num(1).clamp_min(_FAINTEST)


def _some_of(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_POSITIONS]


def _patches(conv: Any, x: Tensor) -> Tensor:
    """[positions, features]"""
    spans = [step * (size - 1) + 1 for step, size in zip(conv.dilation, conv.kernel_size, strict=True)]
    down, across = [span // 2 for span in spans] if isinstance(conv.padding, str) else conv.padding
    x = F.pad(x, (across, across, down, down))
    windows = x.unfold(2, spans[0], conv.stride[0]).unfold(3, spans[1], conv.stride[1]).movedim(1, 3)
    places = windows.shape[:3]
    chosen = windows[torch.unravel_index(_some_of(places.numel()), places)]
    return chosen[..., :: conv.dilation[0], :: conv.dilation[1]].flatten(1).contiguous()
