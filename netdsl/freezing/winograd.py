"""3x3 convolution by Winograd's minimal filtering, with a quarter to a third of the multiplications.

Each tile of the input and each kernel are evaluated at a few points, multiplied there, and interpolated back
to a square of outputs. The two transforms are weighted sums of pixels. `embedding_bag` does such sums in one
pass, and its indices also do the padding, the tiling and the cropping.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

# By the side of a tile's outputs, with infinity as the last. Opposite pairs make the transforms sparse.
_PLACES = {3: (0.0, 1.0, -1.0, 0.5), 4: (0.0, 0.75, -0.75, 1.5, -1.5)}
# With fewer tiles, reading the weights takes longer than multiplying by them, and a side of 3 has fewer.
_FEW_TILES = 24
# Some tiles at a time, so that their points stay in the processor's cache.
_PIECE_ELEMENTS = 2**20

_count = partial(torch.arange, device="cpu")


class _Algorithm(NamedTuple):
    """Along one axis: outputs = to_outputs @ ((from_kernel @ kernel) * (from_tile @ tile))."""

    from_kernel: Tensor
    from_tile: Tensor
    to_outputs: Tensor


@cache
def _algorithm(side: int) -> _Algorithm:
    """A correlation is the transpose of a product of polynomials."""

    def evaluation(terms: int) -> Tensor:
        rows = [[place**power for power in range(terms)] for place in _PLACES[side]]
        return torch.tensor([*rows, [0.0] * (terms - 1) + [1.0]], dtype=torch.float64, device="cpu")

    interpolation = torch.linalg.inv(evaluation(side + 2)).round(decimals=12)
    return _Algorithm(evaluation(3), interpolation.T, evaluation(side).T)


def _shares(total: int, size: int) -> int:
    return -(-total // size)


def tile_count(result: torch.Size, side: int = 4) -> int:
    return result[0] * _shares(result[2], side) * _shares(result[3], side)


def best_side(result: torch.Size) -> int:
    return 3 if tile_count(result) < _FEW_TILES else 4


def point_count(side: int) -> int:
    return (side + 2) ** 2


def transformed_weight(weight: Tensor, side: int) -> Tensor:
    """[out, in, 3, 3] as the weight of a 1x1 convolution with a group for each point."""
    from_kernel = _algorithm(side).from_kernel
    points = torch.kron(from_kernel, from_kernel).float().mm(weight.reshape(-1, 9).T)
    return points.view(-1, weight.shape[1], 1, 1)


def transformed_bias(bias: Tensor, side: int) -> Tensor:
    """Values at the points that interpolate to the bias at every output."""
    ones = torch.linalg.pinv(_algorithm(side).to_outputs).sum(1)
    return torch.kron(torch.kron(ones, ones), bias.double()).float()


class _Sums(NamedTuple):
    """A sparse matrix, to multiply rows of channels by."""

    indices: Tensor
    offsets: Tensor
    factors: Tensor

    @classmethod
    def of(cls, indices: Tensor, factors: Tensor) -> "_Sums":
        """The last two axes hold the terms of one sum."""
        factors = factors.float().expand_as(indices).flatten(-2).flatten(0, -2)
        used = factors != 0
        counts, places = used.sum(1), used.flatten().nonzero()[:, 0]
        return cls(indices.take(places).int(), (counts.cumsum(0) - counts).int(), factors.take(places))

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.embedding_bag(rows, self.indices, self.offsets, False, 0, False, self.factors)[0]


class _Axis(NamedTuple):
    pixels: int
    padding: int
    outputs: int


@lru_cache(maxsize=16)
def _transforms(side: int, images: int, down: _Axis, across: _Axis) -> tuple[_Sums, _Sums]:
    """From [image, y, x] to [image, tile, tile, point, point], and from that to the result's pixels."""
    _, from_tile, to_outputs = _algorithm(side)
    points = side + 2

    def reading(axis: _Axis) -> tuple[Tensor, Tensor]:
        """The pixels and their factors, both [tile, point, term]."""
        at = _count(0, axis.outputs, side)[:, None, None] + _count(points).expand(points, -1) - axis.padding
        return at, from_tile * ((at >= 0) & (at < axis.pixels))

    def writing(axis: _Axis) -> tuple[Tensor, Tensor]:
        """The tile of each output, and its factors [output, point]."""
        return _count(axis.outputs) // side, to_outputs[_count(axis.outputs) % side]

    (y, by_y), (x, by_x) = reading(down), reading(across)
    y = y + _count(images)[:, None, None, None] * down.pixels
    inward = _Sums.of(
        y[..., None, :, None, :, None] * across.pixels + x[:, None, :, None],
        by_y[:, None, :, None, :, None] * by_x[:, None, :, None],
    )
    (y, by_y), (x, by_x) = writing(down), writing(across)
    y = y + _count(images)[:, None] * _shares(down.outputs, side)
    tiles = y[..., None] * _shares(across.outputs, side) + x
    outward = _Sums.of(
        tiles[..., None, None] * points**2 + _count(points**2).view(points, points),
        by_y[:, None, :, None] * by_x[:, None],
    )
    return inward, outward


class Piece(NamedTuple):
    """Some whole images, or a band of one. The slices are of all the batch's pixels."""

    inputs: slice
    outputs: slice
    tiles: int
    inward: _Sums
    outward: _Sums

    def __call__(self, pixels: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        """Its rows of the result. `multiply` applies the transformed weight."""
        points = self.inward(pixels[self.inputs]).view(1, self.tiles, 1, -1).permute(0, 3, 1, 2)
        products = multiply(points).permute(0, 2, 3, 1)
        return self.outward(products.reshape(self.inward.offsets.shape[0], -1))


def pieces(shape: torch.Size, result: torch.Size, side: int, padding: tuple[int, int]) -> Iterator[Piece]:
    """Cuts the convolution of an input of this shape into pieces that have few kinds of transform."""
    batch, channels, height, breadth = shape
    across = _Axis(breadth, padding[1], result[3])
    rows, columns = _shares(result[2], side), _shares(result[3], side)
    # Each piece reads all the weights, so where those are large the pieces are too.
    tiles = max(_PIECE_ELEMENTS // (point_count(side) * max(channels, result[1], 64)), result[1])
    most_rows = tiles // columns or 1
    images = _shares(batch, _shares(batch, most_rows // rows or 1))
    band = _shares(rows, _shares(rows, most_rows)) * side
    for first in range(0, batch, images):
        count = min(images, batch - first)
        for top in range(0, result[2], band):
            start, outputs = top - padding[0], min(band, result[2] - top)
            low, high = max(start, 0), min(start + outputs + 2, height)
            read, written = (first * height + low) * breadth, (first * result[2] + top) * result[3]
            yield Piece(
                slice(read, read + count * (high - low) * breadth),
                slice(written, written + count * outputs * result[3]),
                count * _shares(outputs, side) * columns,
                *_transforms(side, count, _Axis(high - low, low - start, outputs), across),
            )
