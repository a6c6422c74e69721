from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .state_space import (
    ShortConv,
    at_least_float32,
    clear_padding,
    decay_between,
    from_chunks,
    reset_decay,
    to_chunks,
)


def decayed_products(rows: Tensor, keys: Tensor, log_decay: Tensor) -> Tensor:
    """The dot product of row i with key j as it has decayed by step i, or 0 if i < j."""
    if log_decay.shape[-1] == 1:
        return (rows @ keys.mT) * decay_between(log_decay)
    # A decay for each channel has to be split between row and key, and overflows unless the split lies
    # between them. So each pass halves blocks of one size, and pairs the rows after each cut with the keys
    # before it.
    size = keys.shape[-2]
    position = torch.arange(size, device=keys.device)
    since_start = log_decay.cumsum(-2)
    products = torch.diag_embed((rows * keys).sum(-1))
    for level in range((size - 1).bit_length()):
        half = 2**level
        cut = position // (2 * half) * (2 * half) + half - 1
        after = position > cut
        span = since_start - since_start.index_select(-2, cut.clamp(max=size - 1))
        decay = (span * torch.where(after, 1, -1)[:, None]).exp()
        paired = (cut[:, None] == cut) & after[:, None] & ~after
        products = torch.where(paired, (rows * decay) @ (keys * decay).mT, products)
    return products


@torch.fx.wrap
def delta_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor,
    chunk_size: int,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """At every position, decays the state, moves `k @ state` towards `v` by `beta`, and reads `q @ state`.

    `q`, `k` and `v` are [B, T, heads, d], `beta` is [B, T, heads, 1], and `log_decay` is either. Returns the
    readings and the last state, [B, heads, d, d], in float32 or better.
    """
    length = q.shape[1]
    q, k, v, beta, log_decay = (to_chunks(each, chunk_size) for each in (q, k, v, beta, log_decay))
    scores, overlaps = decayed_products(torch.stack([q, k * beta]), k, log_decay).to(k.dtype).unbind()
    since_start = log_decay.cumsum(-2)
    decay, total = since_start.exp(), since_start[..., -1:, :]
    # Each write corrects the earlier ones of its chunk. One triangular system gives all of them, as
    # `values - erased @ state` for whatever state the chunk starts from.
    targets = torch.cat([v, k * decay], dim=-1) * beta
    solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    values, erased = solved.chunk(2, dim=-1)
    chunks = (values, erased, q * decay, scores, (k * (total - since_start).exp()).mT, total.exp().mT)
    if state is None:
        state = q.new_zeros(q.shape[0], q.shape[1], k.shape[-1], v.shape[-1])
    readings, state = run_chunks(chunks, state)
    return from_chunks(readings, length), state


def delta_step(
    state: Tensor, values: Tensor, erased: Tensor, q: Tensor, scores: Tensor, k: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    written = values - erased @ state
    return q @ state + scores @ written, decay * state + k @ written


def run_chunks(chunks: tuple[Tensor, ...], state: Tensor) -> tuple[Tensor, Tensor]:
    """Passes the state through `delta_step` for each chunk, along axis 2."""
    if not isinstance(chunks[0].shape[2], torch.SymInt):
        readings = []
        for chunk in zip(*[each.unbind(2) for each in chunks], strict=True):
            reading, state = delta_step(state, *chunk)
            readings.append(reading)
        return torch.stack(readings, dim=2), state

    # A Python loop would fix the length of an exported program. The tensors of this one cannot share memory.
    chunks = tuple(each.clone() for each in chunks)

    def step(index: Tensor, readings: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The tracer does not know that all have one batch size.
        chunk = [each.index_select(2, index).reshape(*state.shape[:2], *each.shape[3:]) for each in chunks]
        reading, state = delta_step(state, *chunk)
        return index + 1, readings.index_copy(2, index, reading.unsqueeze(2)), state

    start = (state.new_zeros(1, dtype=torch.int64), state.new_zeros(chunks[0].shape), state)
    _, stacked, state = torch.while_loop(lambda index, out, _: index[0] < out.shape[2], step, start)
    return stacked, state


class DeltaAttention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int,
        decays: int,
        conv_size: int,
        chunk_size: int,
        bias: bool,
        eps: float,
    ) -> None:
        super().__init__()
        self.heads, self.head_dim, self.chunk_size = heads, head_dim, chunk_size
        inner = heads * head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, inner, bias=bias) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            ShortConv(inner, conv_size) if conv_size else None for _ in range(3)
        )
        self.b_proj = nn.Linear(width, heads, bias=False)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(decays))
        self.o_norm = nn.RMSNorm(head_dim, eps=eps)
        self.o_proj = nn.Linear(inner, width, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_decay(self.A_log, self.dt_bias)

    def forward(self, x: Tensor, cache: Any = None) -> Tensor:
        layers = (self.q_proj, self.q_conv1d), (self.k_proj, self.k_conv1d), (self.v_proj, self.v_conv1d)
        if cache is None or isinstance(cache, torch.fx.Proxy):  # When the layer is traced by itself.
            qkv = [project(x) if conv is None else conv(project(x)) for project, conv in layers]
            return self.mix(x, qkv, self.chunk_size)[0]
        # Zeros write nothing, so the state is still empty after a row's padding.
        state, x, qkv = cache.state(), clear_padding(x, cache), []
        for at, (project, conv) in enumerate(layers):
            projected = clear_padding(project(x), cache)
            qkv.append(projected if conv is None else conv(projected, state.setdefault(at, {})))
        out, state["scan"] = self.mix(x, qkv, min(self.chunk_size, x.shape[1]), state.get("scan"))
        return out

    def mix(
        self, x: Tensor, qkv: list[Tensor], chunk_size: int, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the scan's last state, given the convolutions' results."""
        q, k, v = (self.by_head(F.silu(each)) for each in qkv)
        q = q * (torch.rsqrt(q.square().sum(-1, keepdim=True) + 1e-6) * self.head_dim**-0.5)
        k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + 1e-6)
        beta = self.by_head(self.b_proj(x)).sigmoid()
        step, gate = self.gates(x)
        rate = at_least_float32(self.A_log).exp().unsqueeze(-1)
        log_decay = -rate * self.by_head(F.softplus(at_least_float32(step) + self.dt_bias))
        y, state = delta_scan(q, k, v, beta, log_decay, chunk_size, state)
        return self.o_proj(gate * self.o_norm(y.type_as(self.A_log)).flatten(2)), state

    def gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The decay's step size before its bias and softplus, and the output gate."""
        raise NotImplementedError

    def by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(at_least_float32(x), -1, (self.heads, -1))


class GatedDeltaNet(DeltaAttention):
    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int,
        conv_size: int = 4,
        chunk_size: int = 64,
        bias: bool = False,
        eps: float = 1e-6,
    ) -> None:
        super().__init__(width, heads, head_dim, heads, conv_size, chunk_size, bias, eps)
        self.a_proj = nn.Linear(width, heads, bias=False)
        self.g_proj = nn.Linear(width, heads * head_dim, bias=False)

    def gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.a_proj(x), F.silu(self.g_proj(x))


class KimiDeltaAttention(DeltaAttention):
    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int,
        gate_rank: int,
        conv_size: int = 4,
        chunk_size: int = 64,
        bias: bool = False,
        eps: float = 1e-6,
    ) -> None:
        inner = heads * head_dim
        super().__init__(width, heads, head_dim, inner, conv_size, chunk_size, bias, eps)
        self.f_a_proj = nn.Linear(width, gate_rank, bias=False)
        self.f_b_proj = nn.Linear(gate_rank, inner, bias=False)
        self.g_a_proj = nn.Linear(width, gate_rank, bias=False)
        self.g_b_proj = nn.Linear(gate_rank, inner, bias=False)

    def gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.f_b_proj(self.f_a_proj(x)), torch.sigmoid(self.g_b_proj(self.g_a_proj(x)))
