from typing import Any

import torch
from torch import Tensor, nn

from .attention import merge_heads, split_heads
from .normalization import RMSNorm


class LatentAttention(nn.Module):
    """DeepSeek's attention: keys and values expand from one narrow latent, beside a shared rotary key."""

    def __init__(
        self,
        width: int,
        heads: int,
        kernel: nn.Module,
        *,
        kv_rank: int,
        q_rank: int | None = None,
        nope_dim: int,
        rope_dim: int = 0,
        value_dim: int,
        bias: bool = False,
        eps: float = 1e-6,
        rope: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.heads, self.q_rank, self.kv_rank = heads, q_rank, kv_rank
        self.nope_dim, self.rope_dim, self.value_dim = nope_dim, rope_dim, value_dim
        if q_rank:
            self.q_a_proj = nn.Linear(width, q_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(q_rank, eps=eps)
            self.q_b_proj = nn.Linear(q_rank, heads * (nope_dim + rope_dim), bias=False)
        else:
            self.q_proj = nn.Linear(width, heads * (nope_dim + rope_dim), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, kv_rank + rope_dim, bias=bias)
        self.kv_a_layernorm = RMSNorm(kv_rank, eps=eps)
        self.kv_b_proj = nn.Linear(kv_rank, heads * (nope_dim + value_dim), bias=False)
        self.o_proj = nn.Linear(heads * value_dim, width, bias=bias)
        self.rope, self.kernel = rope, kernel

    def queries(self, x: Tensor) -> Tensor:
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.q_rank else self.q_proj(x)
        return split_heads(q, self.nope_dim + self.rope_dim)

    def compress(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latent [B, T, kv_rank], and the key [B, 1, T, rope_dim] that all heads share."""
        latent, shared_key = self.kv_a_proj_with_mqa(x).split([self.kv_rank, self.rope_dim], dim=-1)
        return self.kv_a_layernorm(latent), shared_key[:, None]

    def rotate(self, q: Tensor, shared_key: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.rope is None:
            return q, shared_key
        rotated, shared_key = self.rope(q[..., self.nope_dim :], shared_key, positions=positions)
        return torch.cat((q[..., : self.nope_dim], rotated), dim=-1), shared_key

    def attend(self, q: Tensor, latent: Tensor, shared_key: Tensor, **masks: Tensor) -> Tensor:
        both = split_heads(self.kv_b_proj(latent), self.nope_dim + self.value_dim)
        k = torch.cat((both[..., : self.nope_dim], shared_key.expand(-1, self.heads, -1, -1)), dim=-1)
        out: Tensor = self.kernel(q, k, both[..., self.nope_dim :], **masks)
        return out

    def attend_to_past(self, q: Tensor, past: Tensor, **masks: Tensor) -> Tensor:
        return self.attend(q, past[:, 0, :, : self.kv_rank], past[..., self.kv_rank :], **masks)

    def forward(self, x: Tensor, cache: Any = None, **given: Tensor) -> Tensor:
        """A `cache` holds only the latents and the shared keys of earlier positions."""
        latent, shared_key = self.compress(x)
        positions = given.pop("position_ids", cache and cache.positions(x.device))
        q, shared_key = self.rotate(self.queries(x), shared_key, positions)
        if cache is None:
            mixed = self.attend(q, latent, shared_key, **given)
        else:
            mixed = cache.attend(
                self.attend_to_past, q, torch.cat((latent[:, None], shared_key), -1), **given
            )
        out: Tensor = self.o_proj(merge_heads(mixed))
        return out
