from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import Cache
from .convolution import Conv, SpectralConv
from .delta_rule import DeltaAttention, GatedDeltaNet, KimiDeltaAttention
from .state_space import Mamba2


def recur(network: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Runs one of torch's recurrent networks from where the last step left it."""
    if cache is None:
        return network(x)[0]  # type: ignore[no-any-return]
    state = cache.state()
    out, state["hidden"] = network(x, state.get("hidden"))
    return out  # type: ignore[no-any-return]


def after_recent(state: dict[str, Any], name: str, x: Tensor, reach: int, axis: int) -> Tensor:
    """`x` after the positions that came just before it, of which at most `reach` are kept."""
    if name in state:
        x = torch.cat((state[name], x), dim=axis)
    kept = min(reach, x.shape[axis])
    # A copy, as a view would keep the whole prompt alive.
    state[name] = x.narrow(axis, x.shape[axis] - kept, kept).clone()
    return x


def run_after_recent(
    layer: nn.Module, x: Tensor, state: dict[str, Any], name: str, reach: int, axis: int = 1
) -> Tensor:
    """Runs a layer that looks at most `reach` positions back, on those and the new ones."""
    out: Tensor = layer(after_recent(state, name, x, reach, axis))
    return out.narrow(axis, -x.shape[axis], x.shape[axis])


def replay(layer: nn.Module, x: Tensor, cache: Cache | None, reach: int, axis: int) -> Tensor:
    if cache is None:
        return layer(x)  # type: ignore[no-any-return]
    return run_after_recent(layer, x, cache.state(), "recent", reach, axis)


def delayed(x: Tensor, cache: Cache | None, axis: int, delay: int, fill: float) -> Tensor:
    """Moves every position `delay` places later."""
    length = x.shape[axis]
    if cache is not None:
        x = after_recent(cache.state(), "recent", x, delay, axis)
    padded = F.pad(x.transpose(axis, -1), (delay, 0), value=fill).transpose(axis, -1)
    return padded.narrow(axis, x.shape[axis] - length, length)


class CachedConv(Conv):
    """A causal convolution whose padding, after the first step, is the inputs that came before."""

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        if cache is None:
            return super().forward(x)
        state = cache.state()
        x = x.mT if self.channels_last else x
        if not state and self.pad is not None:
            x = self.pad(x)
        reach = (self.weight.shape[2] - 1) * self.options.get("dilation", 1)
        x = self.convolve(
            after_recent(state, "recent", x, reach, 2), self.kernel(), self.bias, **self.options
        )
        return x.mT if self.channels_last else x


class CachedSpectralConv(CachedConv, SpectralConv):
    """The same with spectral normalisation."""


class CachedMamba2(Mamba2):
    """Keeps the state of the scan, and the last inputs of the convolution."""

    def __init__(self, width: int, d_conv: int = 4, **options: Any) -> None:
        super().__init__(width, d_conv=d_conv, **options)
        self.reach = d_conv - 1

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        if cache is None:
            return super().forward(x)
        state = cache.state()
        gate, x, step = self.project(x)
        x = run_after_recent(self.conv1d, x, state, "recent", self.reach)
        out, last = self.mix(gate, x, step, min(self.chunk_size, x.shape[1]), state.get("scan"))
        state["scan"] = last.clone()  # It is a view of the states of all chunks.
        return out


class CachedDeltaAttention(DeltaAttention):
    """Keeps the state of the scan, and the last inputs of the convolutions."""

    def __init__(self, width: int, conv_size: int = 4, **options: Any) -> None:
        super().__init__(width, conv_size=conv_size, **options)
        self.reach = max(conv_size - 1, 0)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        if cache is None:
            return super().forward(x)
        state = cache.state()
        qkv = [
            run_after_recent(self.q_conv1d, self.q_proj(x), state, "q", self.reach),
            run_after_recent(self.k_conv1d, self.k_proj(x), state, "k", self.reach),
            run_after_recent(self.v_conv1d, self.v_proj(x), state, "v", self.reach),
        ]
        out, state["scan"] = self.mix(x, qkv, min(self.chunk_size, x.shape[1]), state.get("scan"))
        return out


class CachedGatedDeltaNet(CachedDeltaAttention, GatedDeltaNet):
    """With one decay for each head."""


class CachedKimiDeltaAttention(CachedDeltaAttention, KimiDeltaAttention):
    """With one decay for each channel."""
