"""Products of float32 rows and 8-bit weights on the CPU. Each output has a scale.

Both operators take ordinary integer tensors. torch's quantised tensor types are deprecated.
"""

import math
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

# Activations use 7 bits, as two products of 8 can overflow the 16-bit sums of processors without VNNI.
_LARGEST = 63
_ZERO_POINT = 64
# The sums of so many outputs fit in the registers of AVX2.
_BLOCK = 96


class IntegerProduct:
    """Multiplies by 8-bit weights in integers.

    Language models have outliers that 7 bits cannot hold. So each row goes in twice, as its rounded value
    and as the remainder. That gives 14 bits, and costs little where reading the weights is the bottleneck.
    """

    def __init__(self, levels: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self.weight = packed, scales / _LARGEST, torch.zeros_like(scales, dtype=torch.int64)
        self.kernel = torch.ops.onednn.qlinear_pointwise.default
        self.offset = scales.new_zeros(()) if bias is None else bias

    def __call__(self, rows: Tensor) -> Tensor:
        # Integers hold neither NaN nor infinity, so such a row gets NaN back through its scale.
        peaks = rows.abs().amax(-1, keepdim=True).clamp_min_(1e-30).nan_to_num_(math.nan, math.nan)
        scaled = torch.div(rows, peaks).mul_(_LARGEST)
        rounded = scaled.round()
        both = torch.cat((rounded, scaled.sub_(rounded).mul_(2 * _LARGEST))).add_(_ZERO_POINT + 0.5)
        levels = both.flatten(0, -2).to(torch.uint8, memory_format=torch.contiguous_format)
        sums = self.kernel(
            levels, 1.0, _ZERO_POINT, *self.weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        coarse, fine = sums.view(2, *rows.shape[:-1], -1)
        return torch.addcmul(self.offset, coarse.add_(fine, alpha=1 / (2 * _LARGEST)), peaks)


class RowProduct:
    """Multiplies one row of floats by 8-bit weights, at the speed at which they can be read.

    The product is a weighted sum of the rows of the transposed weights, which an 8-bit `embedding_bag`
    works out. There is a bag for each block of outputs.
    """

    def __init__(self, levels: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = levels.shape
        self.blocks = -(-self.outputs // _BLOCK)
        padded = F.pad(levels, (0, 0, 0, -self.outputs % _BLOCK))
        # A row of the table is unsigned bytes, then a float32 factor and offset.
        unsigned = (padded.view(torch.uint8) ^ 128).view(self.blocks, _BLOCK, self.inputs).mT
        ending = scales.new_tensor([1, -128]).view(torch.uint8).expand(self.blocks, self.inputs, -1)
        self.bags = torch.cat((unsigned, ending), 2).flatten(0, 1), *_bags(self.blocks, self.inputs)
        self.kernel = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
        self.scales, self.bias = scales, bias

    def __call__(self, row: Tensor) -> Tensor:
        shape = row.shape[:-1]
        factors = row.expand(self.blocks, *shape, -1).reshape(-1).contiguous()
        sums = self.kernel(*self.bags, False, 0, False, factors, None, False)
        out: Tensor = sums.as_strided((*shape, self.outputs), (*[self.outputs] * len(shape), 1))
        return out.mul_(self.scales) if self.bias is None else torch.addcmul(self.bias, out, self.scales)


@lru_cache(maxsize=64)
def _bags(count: int, size: int) -> tuple[Tensor, Tensor]:
    """The indices and offsets of bags of consecutive rows."""
    indices = torch.arange(count * size, dtype=torch.int32, device="cpu")
    return indices, indices[::size].contiguous()


@cache
def is_available(kind: type[IntegerProduct | RowProduct]) -> bool:
    """Their operators are private, and not in every build of torch."""
    ones = torch.ones(1, 64, dtype=torch.float32, device="cpu")
    try:
        return abs(kind((127 * ones).to(torch.int8), ones[0, :1], None)(ones).item() - 127 * 64) < 1
    except (AttributeError, RuntimeError):
        return False
