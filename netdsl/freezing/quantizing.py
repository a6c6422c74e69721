"""Linear layers with 8-bit weights."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.freezing.packing import Packing, can_pack, is_faster, joined_bias

# Activations use 7 bits, as two products of 8 can overflow the 16-bit sums of processors without VNNI.
_LARGEST = 63
_ZERO_POINT = 64
_MANY_ROWS = 32
# So many weights are turned back into floats at a time, to stay in the cache.
_SLAB = 2**20


class _IntegerProduct:
    """Multiplies by 8-bit weights in integers.

    Language models have outliers that 7 bits cannot hold. So each row goes in twice, as its rounded value
    and as the remainder. That gives 14 bits, and costs little where reading the weights is the bottleneck.
    """

    def __init__(self, levels: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        zeros = torch.zeros(len(scales), dtype=torch.int64)
        with warnings.catch_warnings(action="ignore"):
            weight = torch._make_per_channel_quantized_tensor(levels, scales.double() / _LARGEST, zeros, 0)
            self.packed = torch.ops.quantized.linear_prepack(weight, None)
        self.kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
        self.places = torch.tensor([[1, 1 / (2 * _LARGEST)]], dtype=torch.float32, device="cpu")
        self.offset = self.places.new_zeros(()) if bias is None else bias

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.ndim == 2 and len(rows) == 1:
            # One row is a step of generation, where every call counts, and its scale can be a plain number.
            peak = torch.linalg.vector_norm(rows, math.inf).item()
            if 1e-30 < peak < math.inf:
                return torch.addmm(
                    self.offset, self.places, self._twice(rows * (_LARGEST / peak)), alpha=peak
                )
        peaks = rows.abs().amax(-1, keepdim=True).clamp_min_(1e-30)
        coarse, fine = self._twice(torch.div(rows, peaks).mul_(_LARGEST)).chunk(2)
        return torch.addcmul(self.offset, coarse.add_(fine, alpha=1 / (2 * _LARGEST)), peaks)

    def _twice(self, scaled: Tensor) -> Any:
        rounded = scaled.round()
        both = torch.cat((rounded, scaled.sub_(rounded).mul_(2 * _LARGEST)))
        return self.kernel(both, 1.0, _ZERO_POINT, self.packed)


@cache
def _has_integer_kernel() -> bool:
    try:
        product = _IntegerProduct(torch.full((1, 64), 127, dtype=torch.int8), torch.ones(1), None)
        return abs(product(torch.ones(1, 64)).item() - 127 * 64) < 1
    except (AttributeError, RuntimeError):
        return False


class Int8Linear(Packing):
    """Each output has its own scale."""

    levels: Tensor
    scales: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        weight = linear.weight.to(torch.promote_types(linear.weight.dtype, torch.float32))
        peaks = weight.abs().amax(1).clamp_min(1e-30)
        self.register_buffer("levels", (weight / peaks[:, None]).mul_(127).round_().to(torch.int8))
        self.register_buffer("scales", (peaks / 127).to(linear.weight.dtype))
        self.register_buffer("bias", None if linear.bias is None else linear.bias.detach())

    @property
    def weight(self) -> Tensor:
        return self.levels.to(self.scales.dtype).mul_(self.scales[:, None])

    def forward(self, x: Tensor) -> Tensor:
        return _product_of(self)(x) if self.suits_integers(x) else self.in_floats(x)

    def in_floats(self, x: Tensor) -> Tensor:
        if not can_pack(x):
            return F.linear(x, self.weight, self.bias)
        rows, step = x.reshape(-1, x.shape[-1]), max(_SLAB // self.in_features, 256)
        out = rows.new_empty(len(rows), self.out_features)
        for first in range(0, self.out_features, step):
            some = slice(first, first + step)
            torch.mm(rows, self.levels[some].to(x.dtype).mul_(self.scales[some, None]).T, out=out[:, some])
        return (out if self.bias is None else out.add_(self.bias)).view(*x.shape[:-1], -1)

    def suits_integers(self, x: Tensor) -> bool:
        """With many rows, some processors are faster in floats than twice in integers."""
        if not (can_pack(x) and _has_integer_kernel()):
            return False
        rows = x.numel() // self.in_features
        return rows < _MANY_ROWS or not is_faster(
            ("floats", self.levels.shape, min(rows, 1024).bit_length()),
            lambda: [partial(run, x.flatten(0, -2)[:1024]) for run in (self.in_floats, _product_of(self))],
        )

    @staticmethod
    def together(*layers: "Int8Linear") -> Callable[[Tensor], Sequence[Tensor]]:
        """Layers that read the same tensor become one product."""
        widths = [layer.out_features for layer in layers]

        def run(rows: Tensor) -> Sequence[Tensor]:
            if layers[0].suits_integers(rows):
                out = _product_of(*layers)(rows)
                return out.split_with_sizes(widths, -1) if len(widths) > 1 else (out,)
            return [layer(rows) for layer in layers]

        return run


def _product_of(*layers: Int8Linear) -> Callable[[Tensor], Tensor]:
    packs: dict[Any, _IntegerProduct] = layers[0].packs
    if layers not in packs:
        levels, scales = (
            torch.cat([getattr(layer, name) for layer in layers]) for name in ("levels", "scales")
        )
        packs[layers] = _IntegerProduct(levels, scales, joined_bias(layers, scales))
    return packs[layers]
