"""Linear layers with 8-bit weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.freezing.int8_kernels import IntegerProduct, RowProduct, works
from netdsl.freezing.packing import Packing, can_pack, is_faster, joined_bias

_MANY_ROWS = 32
# So many weights are turned back into floats at a time, to stay in the cache.
_SLAB = 2**20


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
        kind = self.kernel_for(x)
        return _product_of(kind, (self,))(x) if kind else self.in_floats(x)

    def in_floats(self, x: Tensor) -> Tensor:
        if not can_pack(x):
            return F.linear(x, self.weight, self.bias)
        rows, step = x.reshape(-1, x.shape[-1]), max(_SLAB // self.in_features, 256)
        out = rows.new_empty(len(rows), self.out_features)
        for first in range(0, self.out_features, step):
            some = slice(first, first + step)
            torch.mm(rows, self.levels[some].to(x.dtype).mul_(self.scales[some, None]).T, out=out[:, some])
        return (out if self.bias is None else out.add_(self.bias)).view(*x.shape[:-1], -1)

    def kernel_for(self, x: Tensor) -> Any:
        """None for floats: with many rows, some processors are faster in those than twice in integers."""
        if not (can_pack(x) and x.ndim > 1 and x.shape[-1] == self.in_features):
            return None
        rows = x.numel() // self.in_features
        if rows == 1 and works(RowProduct):
            return RowProduct

        def contenders() -> list[Callable[[], object]]:
            ways = self.in_floats, IntegerProduct(self.levels, self.scales, self.bias)
            return [partial(way, x.flatten(0, -2)[:1024]) for way in ways]

        kind = "floats", self.in_features, self.out_features, min(rows, 1024).bit_length()
        suits = works(IntegerProduct) and (rows < _MANY_ROWS or not is_faster(kind, contenders))
        return IntegerProduct if suits else None

    @staticmethod
    def together(*layers: "Int8Linear") -> Callable[[Tensor], Sequence[Tensor]]:
        """Layers that read the same tensor become one product."""
        widths = [layer.out_features for layer in layers]

        def run(x: Tensor) -> Sequence[Tensor]:
            if not (kind := layers[0].kernel_for(x)):
                return [layer.in_floats(x) for layer in layers]
            out = _product_of(kind, layers)(x)
            return out.split_with_sizes(widths, -1) if len(widths) > 1 else (out,)

        return run


def _product_of(kind: Any, layers: tuple[Int8Linear, ...]) -> Callable[[Tensor], Tensor]:
    packs, key = layers[0].packs, (kind, layers)
    if key not in packs:
        levels, scales = (
            torch.cat([getattr(layer, name) for layer in layers]) for name in ("levels", "scales")
        )
        packs[key] = kind(levels, scales.float(), joined_bias(layers, scales))
    return packs[key]  # type: ignore[no-any-return]
