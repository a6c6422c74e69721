import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def to_chunks(x: Tensor, size: int) -> Tensor:
    """[B, T, heads, d] -> [B, heads, chunks, size, d]. The zeros that fill the last chunk change no state."""
    x, length = at_least_float32(x).transpose(1, 2), x.shape[1]
    if isinstance(length, torch.SymInt):
        # torch.export can prove nothing about a computed padding, and specialises on a single chunk.
        positions = torch.arange((length // size + 2) * size, device=x.device).view(-1, size)
        return F.pad(x, (0, 0, 0, 1)).contiguous()[:, :, positions.clamp(max=length)]
    return torch.unflatten(F.pad(x, (0, 0, 0, -length % size)).contiguous(), 2, (-1, size))


def from_chunks(x: Tensor, length: int) -> Tensor:
    x = x.permute(0, 2, 3, 1, 4).flatten(1, 2)
    return x[:, torch.arange(length, device=x.device)] if isinstance(length, torch.SymInt) else x[:, :length]


def decay_between(log_decay: Tensor) -> Tensor:
    """[..., n, 1] -> [..., n, n]: the share of what step j wrote that is left at step i, or 0 if i < j."""
    # Summing each span by itself is exact where a difference of two running sums would cancel.
    spans = log_decay.expand(*log_decay.shape[:-1], log_decay.shape[-2]).tril(-1).cumsum(-2)
    return spans.exp().tril()


def reset_decay(a_log: Tensor, dt_bias: Tensor) -> None:
    """Draws decay rates from 1 to 16, and step sizes log-uniformly from 0.001 to 0.1."""
    with torch.no_grad():
        a_log.uniform_(1, 16).log_()
        # log(expm1(step)) undoes the softplus that the bias passes through.
        dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


def clear_padding(x: Tensor, cache: Any, axis: int = 1, fill: Tensor | float = 0) -> Tensor:
    """Overwrites the places before each row's first token, which only a cache's first step has."""
    if cache.padding is None or cache.length:
        return x
    is_token = (cache.positions(x.device) >= 0).view(cache.batch, -1, *[1] * (x.ndim - 2))
    return torch.where(is_token.movedim(1, axis), x, fill).to(x.dtype)


class ShortConv(nn.Conv1d):
    """A causal depthwise convolution over [B, T, channels]."""

    def __init__(self, channels: int, size: int, bias: bool = False) -> None:
        super().__init__(channels, channels, size, groups=channels, bias=bias)

    def forward(self, x: Tensor, state: dict[str, Tensor] | None = None) -> Tensor:
        """A `state` carries the last inputs from one call to the next."""
        reach = self.kernel_size[0] - 1
        padded = torch.cat((state["recent"], x), dim=1) if state else F.pad(x, (0, 0, reach, 0))
        if state is not None:
            state["recent"] = padded[:, x.shape[1] :].clone()
        return super().forward(padded.transpose(1, 2)).transpose(1, 2)


@torch.fx.wrap
def selective_scan(
    x: Tensor, write: Tensor, read: Tensor, log_decay: Tensor, chunk_size: int, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`state = exp(log_decay) * state + outer(write, x)`, then `y = read @ state`, at every position.

    `x` is [B, T, heads, d], `write` and `read` are [B, T, 1, n], and `log_decay` is [B, T, heads, 1].
    Returns `y` and the last state, [B, heads, n, d], in float32 or better.
    """
    length = x.shape[1]
    x, write, read, log_decay = (to_chunks(each, chunk_size) for each in (x, write, read, log_decay))
    decay, since_start = decay_between(log_decay), log_decay.cumsum(-2)
    within = (decay * (read @ write.mT)) @ x

    written = write.mT @ (x * decay[..., -1, :, None])
    first = torch.zeros_like(written[:, :, 0]) if state is None else state
    written = torch.cat([first.unsqueeze(2), written], dim=2)
    carried = decay_between(F.pad(since_start[..., -1, :], (0, 0, 1, 0)))
    states = (carried @ written.flatten(-2)).view_as(written)
    y = within + since_start.exp() * (read @ states[:, :, :-1])
    return from_chunks(y, length), states[:, :, -1]


class Mamba2(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int,
        d_state: int = 64,
        d_conv: int = 4,
        chunk_size: int = 64,
        bias: bool = False,
        conv_bias: bool = True,
    ) -> None:
        super().__init__()
        self.heads, self.inner, self.d_state, self.chunk_size = heads, heads * head_dim, d_state, chunk_size
        self.in_proj = nn.Linear(width, 2 * self.inner + 2 * d_state + heads, bias=bias)
        self.conv1d = ShortConv(self.inner + 2 * d_state, d_conv, bias=conv_bias)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.D = nn.Parameter(torch.empty(heads))
        self.norm = nn.RMSNorm(self.inner, eps=1e-5)
        self.out_proj = nn.Linear(self.inner, width, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_decay(self.A_log, self.dt_bias)
        nn.init.ones_(self.D)

    def forward(self, x: Tensor, cache: Any = None) -> Tensor:
        if cache is None or isinstance(cache, torch.fx.Proxy):  # When the layer is traced by itself.
            gate, x, step = self.split(self.in_proj(x))
            return self.mix(gate, self.conv1d(x), step, self.chunk_size)[0]
        # Zeros write nothing, so the state is still empty after a row's padding.
        state, (gate, x, step) = cache.state(), self.split(clear_padding(self.in_proj(x), cache))
        x = clear_padding(self.conv1d(x, state.setdefault("conv", {})), cache)
        out, last = self.mix(gate, x, step, min(self.chunk_size, x.shape[1]), state.get("scan"))
        state["scan"] = last.clone()  # It is a view of the states of all chunks.
        return out

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        return torch.split(x, [self.inner, self.inner + 2 * self.d_state, self.heads], dim=-1)

    def mix(
        self, gate: Tensor, x: Tensor, step: Tensor, chunk_size: int, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the scan's last state, given the convolution's result."""
        x, write, read = torch.split(F.silu(x), [self.inner, self.d_state, self.d_state], dim=-1)
        x = torch.unflatten(x, -1, (self.heads, -1))
        step = F.softplus(at_least_float32(step) + self.dt_bias).unsqueeze(-1)
        log_decay = -at_least_float32(self.A_log).exp().unsqueeze(-1) * step
        y, state = selective_scan(
            x * step, write.unsqueeze(2), read.unsqueeze(2), log_decay, chunk_size, state
        )
        y = (x * self.D.unsqueeze(-1) + y).flatten(2) * F.silu(gate)
        return self.out_proj(self.norm(y.type_as(self.D))), state
