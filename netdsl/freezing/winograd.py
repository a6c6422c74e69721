"""3x3 convolution by Winograd's minimal filtering, F(4x4, 3x3): a quarter of the multiplications.

Each 6x6 tile of the input and each kernel are evaluated at 6x6 points, multiplied there, and interpolated
back to 4x4 outputs. All three steps are matrix products.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE, _OUTPUTS = 6, 4
POINTS = _TILE * _TILE
# A few images at a time, so that their tiles stay in the processor's cache.
_CHUNK_ELEMENTS = 2**20
# With infinity as the sixth. These lose fewer digits than 0, 1, -1, 2 and -2.
_PLACES = (0.0, 1.0, -1.0, 0.5, -2.0)


def _evaluation(terms: int) -> Tensor:
    """Gives a polynomial's values at the points from its coefficients."""
    rows = [[point**power for power in range(terms)] for point in _PLACES] + [[0.0] * (terms - 1) + [1.0]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


@cache
def _transforms() -> tuple[Tensor, ...]:
    """For kernels, input tiles and output tiles. A correlation is the transpose of a polynomial product."""
    matrices = (
        _evaluation(3),
        torch.linalg.inv(_evaluation(_TILE)).T.contiguous(),
        _evaluation(_OUTPUTS).T.contiguous(),
    )
    return tuple(torch.kron(matrix, matrix).float() for matrix in matrices)


def transformed(weight: Tensor) -> Tensor:
    """[out, in, 3, 3] as the weight of a 1x1 convolution with a group for each point."""
    return (_transforms()[0] @ weight.reshape(-1, 9).T).view(-1, weight.shape[1], 1, 1)


def tile_count(x: Tensor) -> int:
    """Of one image."""
    return -(-x.shape[2] // _OUTPUTS) * -(-x.shape[3] // _OUTPUTS)


def convolve(x: Tensor, multiply: Callable[[Tensor], Tensor], bias: Tensor | None, width: int) -> Tensor:
    """With stride 1 and padding 1, to `width` channels. `multiply` applies the `transformed` weight.

    The result is channels-last, and may be a view of a larger tensor.
    """
    _, to_points, to_outputs = _transforms()
    batch, channels, height, breadth = x.shape
    rows, columns = -(-height // _OUTPUTS), -(-breadth // _OUTPUTS)
    margins = (0, 0, 1, columns * _OUTPUTS - breadth + 1, 1, rows * _OUTPUTS - height + 1)
    out = x.new_empty(batch, rows, _OUTPUTS, columns, _OUTPUTS, width)
    images = max(1, _CHUNK_ELEMENTS // (rows * columns * POINTS * channels))
    for part, target in zip(torch.split(x, images), torch.split(out, images), strict=True):
        padded = F.pad(part.permute(0, 2, 3, 1), margins)
        tiles = (
            padded.unfold(1, _TILE, _OUTPUTS)
            .unfold(2, _TILE, _OUTPUTS)
            .movedim(3, 5)
            .reshape(-1, POINTS, channels)
        )
        points = torch.bmm(to_points.expand(len(tiles), -1, -1), tiles)
        products = multiply(points.view(1, len(tiles), 1, -1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        outputs = torch.bmm(to_outputs.expand(len(tiles), -1, -1), products.reshape(-1, POINTS, width))
        blocks = outputs.view(-1, rows, columns, _OUTPUTS, _OUTPUTS, width).transpose(2, 3)
        torch.add(blocks, 0 if bias is None else bias, out=target)
    return out.flatten(3, 4).flatten(1, 2)[:, :height, :breadth].permute(0, 3, 1, 2)
