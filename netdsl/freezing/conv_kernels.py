"""The ways to run a frozen float32 convolution on the CPU. Each makes a kernel for one input size."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from netdsl.freezing import onednn, winograd
from netdsl.freezing.onednn import Forms, Geometry
from netdsl.freezing.packing import is_faster
from netdsl.freezing.pointwise import NO_ACTIVATION, Activation

#: It takes a channels-last input, and may take a residual of the result's shape.
Kernel = Callable[..., Tensor]

# Below these the transforms or the larger weights cost more than Winograd's method saves.
_WINOGRAD_CHANNELS, _WINOGRAD_TILES = 32, 12
# Above this, the time that it takes to call oneDNN no longer matters.
_FEW_MULTIPLICATIONS = 2**24
_FEW_CHANNELS = 8


class Job(NamedTuple):
    """`activation(conv(x) + residual)`"""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    activation: Activation = NO_ACTIVATION
    #: Whether nothing else needs the residual, so that the result may take its place.
    owns_residual: bool = False

    def result_shape(self, shape: torch.Size) -> torch.Size:
        axes = zip(shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sizes = [(n + 2 * pad - gap * (kernel - 1) - 1) // stride + 1 for n, kernel, pad, stride, gap in axes]
        return torch.Size((shape[0], len(self.weight), *sizes))


def direct(job: Job, shape: torch.Size, forms: Forms) -> Kernel:
    weight = onednn.packed(lambda: job.weight, job.weight.shape, job.geometry, shape, forms)
    return onednn.convolution(weight, *job[1:])


def as_product(job: Job, shape: torch.Size, forms: Forms) -> Kernel:
    """A 1x1 convolution is a matrix product, which takes far less time to call."""
    if "matrix" not in forms:
        forms["matrix"] = job.weight.flatten(1).T.contiguous()
    matrix, finish, result = forms["matrix"], job.activation.in_place, job.result_shape(shape)
    product = torch.mm if job.bias is None else partial(torch.addmm, job.bias)
    rows, strides = (
        (result.numel() // result[1], shape[1]),
        (result[1:].numel(), 1, result[3] * result[1], result[1]),
    )

    def run(x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = product(x.as_strided(rows, (rows[1], 1)), matrix).as_strided(result, strides)
        return finish(out if residual is None else out.add_(residual))

    return run


def by_torch(job: Job, shape: torch.Size, forms: Forms) -> Kernel:
    """For a tiny job, torch has a kernel of its own that is quicker to call."""
    padding, stride, dilation, groups = job.geometry
    if "channels_last" not in forms:
        forms["channels_last"] = job.weight.contiguous(memory_format=torch.channels_last)
    weight, finish = forms["channels_last"], job.activation.in_place

    def run(x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = F.conv2d(x, weight, job.bias, stride, padding, dilation, groups)
        return finish(out if residual is None else out.add_(residual))

    return run


def padded_first(job: Job, shape: torch.Size, forms: Forms) -> Kernel:
    """With few channels, a padded copy of the input costs less than the kernel's care at the edges."""
    down, across = job.geometry.padding
    larger = torch.Size((*shape[:2], shape[2] + 2 * down, shape[3] + 2 * across))
    inner = direct(job._replace(geometry=job.geometry._replace(padding=(0, 0))), larger, forms)
    margins = (0, 0, across, across, down, down)
    return lambda x, residual=None: inner(F.pad(x.permute(0, 2, 3, 1), margins).permute(0, 3, 1, 2), residual)


def by_winograd(job: Job, shape: torch.Size, forms: Forms) -> Kernel:
    result, finish = job.result_shape(shape), job.activation.in_place
    side = winograd.best_side(result)
    pieces = list(winograd.pieces(shape, result, side, job.geometry.padding))
    geometry = Geometry(groups=winograd.point_count(side))
    bias = None if job.bias is None else winograd.transformed_bias(job.bias, side)
    weight = partial(winograd.transformed_weight, job.weight, side)
    products = {}
    for tiles in {piece.tiles for piece in pieces}:
        points = (1, geometry.groups * shape[1], tiles, 1)
        packed = onednn.packed(weight, (job.weight.shape, side), geometry, points, forms)
        products[tiles] = onednn.convolution(packed, bias, geometry)

    def run(x: Tensor, residual: Tensor | None = None) -> Tensor:
        pixels, added = _pixels(x), None if residual is None else _pixels(residual)
        if len(pieces) == 1:
            out = pieces[0](pixels, products[pieces[0].tiles])
            finish(out if added is None else out.add_(added))
        else:
            out = x.new_empty(pieces[-1].outputs.stop, result[1])
            for piece in pieces:
                part, target = piece(pixels, products[piece.tiles]), out[piece.outputs]
                finish(
                    target.copy_(part) if added is None else torch.add(part, added[piece.outputs], out=target)
                )
        return out.view(result[0], *result[2:], -1).permute(0, 3, 1, 2)

    return run


def _pixels(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def _rival(job: Job, result: torch.Size) -> Callable[[Job, torch.Size, Forms], Kernel] | None:
    """The way that may beat the direct one."""
    padding, stride, dilation, groups = job.geometry
    outputs, inputs, *window = job.weight.shape
    if window == [1, 1] and job.geometry == Geometry():
        return as_product if result.numel() * inputs < _FEW_MULTIPLICATIONS else None
    if groups == 1 and result.numel() * job.weight[0].numel() < _FEW_MULTIPLICATIONS // 4:
        return by_torch
    if groups == 1 and inputs < _FEW_CHANNELS:
        return padded_first if max(padding) > 1 else None
    suits = window == [3, 3] and stride == dilation == (1, 1) and groups == 1 and max(padding) <= 1
    is_large = min(inputs, outputs) >= _WINOGRAD_CHANNELS and winograd.tile_count(result) >= _WINOGRAD_TILES
    return by_winograd if suits and is_large else None


def fastest(job: Job, x: Tensor, forms: Forms) -> Kernel:
    rival = _rival(job, job.result_shape(x.shape))
    if rival is None:
        return direct(job, x.shape, forms)

    def contenders() -> list[Callable[[], object]]:
        return [partial(way(job, x.shape, dict(forms)), x) for way in (rival, direct)]

    kind = job.weight.shape, job.geometry, x.numel().bit_length(), x.shape[2].bit_length()
    return (rival if is_faster(kind, contenders) else direct)(job, x.shape, forms)
