"""Linear layers with 8-bit weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.pickling import revive
from netdsl.runtime.freezing.int8_kernels import IntegerProduct, RowProduct, is_available

# From here on, turning the weights into floats costs less than multiplying each row twice in integers.
_MANY_ROWS = 32
# So many weights are turned back into floats at a time, to stay in the cache.
_SLAB = 2**20

Kernel = type[IntegerProduct] | type[RowProduct]


class Int8Linear(nn.Linear):
    """Each output has its own scale."""

    levels: Tensor
    scales: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        weight = linear.weight.to(torch.promote_types(linear.weight.dtype, torch.float32))
        peaks = weight.abs().amax(1).clamp_min(1e-30)
        self.register_buffer("levels", (weight / peaks[:, None]).mul_(127).round_().to(torch.int8))
        self.register_buffer("scales", (peaks / 127).to(linear.weight.dtype))
        self.register_buffer("bias", None if linear.bias is None else linear.bias.detach())
        #: The weights as the kernels want them. They are dropped whenever the real ones may change.
        self.packs: dict[object, Callable[[Tensor], Tensor]] = {}

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.levels.to(self.scales.dtype).mul_(self.scales[:, None])

    def forward(self, x: Tensor) -> Tensor:
        kernel = self._kernel_for(x)
        return _product_of(kernel, (self,))(x) if kernel else self.in_floats(x)

    def in_floats(self, x: Tensor) -> Tensor:
        if not self._suits_the_cpu(x):
            return F.linear(x, self.weight, self.bias)
        rows, step = x.reshape(-1, x.shape[-1]), max(_SLAB // self.in_features, 256)
        out = rows.new_empty(len(rows), self.out_features)
        for first in range(0, self.out_features, step):
            some = slice(first, first + step)
            torch.mm(rows, self.levels[some].to(x.dtype).mul_(self.scales[some, None]).T, out=out[:, some])
        return (out if self.bias is None else out.add_(self.bias)).view(*x.shape[:-1], -1)

    def _suits_the_cpu(self, x: Tensor) -> bool:
        """The kernels take real float32 tensors."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor:  # type: ignore[attr-defined, no-untyped-call]
            return False
        is_float32 = x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
        return x.is_cpu and is_float32 and x.ndim > 1 and x.shape[-1] == self.in_features and x.numel() > 0

    def _kernel_for(self, x: Tensor) -> Kernel | None:
        if not self._suits_the_cpu(x):
            return None
        rows = x.numel() // self.in_features
        if rows == 1 and is_available(RowProduct):
            return RowProduct
        return IntegerProduct if rows < _MANY_ROWS and is_available(IntegerProduct) else None

    @staticmethod
    def together(*layers: "Int8Linear") -> Callable[[Tensor], Sequence[Tensor]]:
        """Layers that read the same tensor become one product."""
        widths = [layer.out_features for layer in layers]

        def run(x: Tensor) -> Sequence[Tensor]:
            if not (kernel := layers[0]._kernel_for(x)):
                return [layer.in_floats(x) for layer in layers]
            out = _product_of(kernel, layers)(x)
            return out.split_with_sizes(widths, -1) if len(widths) > 1 else (out,)

        return run

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        self.packs = {}
        return super()._apply(*args, **keywords)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        self.packs = {}
        super()._load_from_state_dict(*args, **keywords)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return revive, ("int8 linear",), self.__getstate__() | {"packs": {}}  # type: ignore[no-untyped-call]


def blank_layer() -> Int8Linear:
    return Int8Linear.__new__(Int8Linear)


def joined_bias(layers: Sequence[nn.Linear], like: Tensor) -> Tensor | None:
    """That of linear layers whose outputs stand side by side."""
    if all(layer.bias is None for layer in layers):
        return None
    return torch.cat(
        [like.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
    )


def _product_of(kernel: Kernel, layers: tuple[Int8Linear, ...]) -> Callable[[Tensor], Tensor]:
    packs, key = layers[0].packs, (kernel, layers)
    if key not in packs:
        levels = torch.cat([layer.levels for layer in layers])
        scales = torch.cat([layer.scales for layer in layers]).float()
        packs[key] = kernel(levels, scales, joined_bias(layers, like=scales))
    return packs[key]
