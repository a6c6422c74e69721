from collections.abc import Callable
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Attention, merge_heads
from .cache import Cache, History
from .dot_product import DotProduct, look_back
from .latent_attention import LatentAttention
from .shortcuts import are_matrices, is_bare, side_by_side


@torch.fx.wrap
def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, grouped: bool
) -> Tensor:
    """The queries are at the last keys' positions, where torch's `is_causal` would put them at the first."""
    batch, heads, queries, width = q.shape
    if queries == k.shape[2]:
        return F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=grouped)
    if queries == 1:
        # One query sees every key. The heads of a group act as several queries, so each key is read once.
        q = q.reshape(batch, k.shape[1], heads // k.shape[1], width)
        return F.scaled_dot_product_attention(q, k, v, None, dropout, scale=scale).reshape(
            batch, heads, 1, v.shape[3]
        )
    seen = look_back(queries, k.shape[2], q.device) >= 0
    return F.scaled_dot_product_attention(q, k, v, seen, dropout, scale=scale, enable_gqa=grouped)


class CausalDotProduct(DotProduct):
    same_as = DotProduct

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return causal_attention(q, k, v, dropout, self.scale, self.grouped)


def remember(state: dict[str, Any], name: str, new: Tensor, cache: Cache, kernel: nn.Module) -> Tensor:
    """Adds positions to one of a layer's histories, and gives all that its kernel can see."""
    if name not in state:
        state[name] = History(new, cache.capacity, getattr(kernel, "window", None))
    history: History = state[name]
    if cache.position is None:
        return history.extend(new)
    return history.buffer.index_copy_(-2, history.place(cache), new.to(history.buffer.dtype))


def attend_in_place(kernel: Any, q: Tensor, k: Tensor, v: Tensor, seen: Tensor, mask: Tensor | None) -> Any:
    """One query, in a fixed cache. It is no longer at the last key, so `seen` says which keys it sees."""
    if isinstance(kernel, CausalDotProduct):
        rows = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        out = F.scaled_dot_product_attention(rows, k, v, seen, scale=kernel.scale)
        return out.reshape(*q.shape[:3], v.shape[3])
    kernel = copy(kernel)
    kernel.causal, kernel.window = False, None
    return kernel(q, k, v, mask=seen if mask is None else seen & mask.flatten(1))


def attend_to_past(
    kernel: nn.Module, q: Tensor, k: Tensor, v: Tensor, masks: dict[str, Tensor], state: Any, cache: Cache
) -> Tensor:
    """Runs a kernel on remembered keys, with masks that cover the same keys."""
    if "mask" in masks:
        masks["mask"] = remember(state, "mask", masks["mask"][..., None], cache, kernel)[..., 0]
    if cache.position is not None:
        return attend_in_place(kernel, q, k, v, state["keys"].seen(cache), masks.get("mask"))  # type: ignore[no-any-return]
    if "score_bias" in masks:
        masks["score_bias"] = masks["score_bias"][..., -k.shape[2] :]
    return kernel(q, k, v, **masks)  # type: ignore[no-any-return]


def settings_of(part: Any) -> object:
    """Equal for two modules without weights that were built alike."""
    attributes = getattr(part, "__dict__", None)
    if not attributes:
        return part
    public = [value for name, value in attributes.items() if not name.startswith("_")]
    return type(part), *map(settings_of, [*public, *attributes.get("_modules", {}).values()])


def rotation(rope: nn.Module, settings: object, x: Tensor, cache: Cache) -> Tensor:
    """RoPE at one position is one small matrix, which is computed once for all the layers that are alike."""
    matrix = cache.common.get(key := (settings, x.shape[-1], x.dtype, x.device))
    if matrix is None:
        basis = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        matrix = cache.common[key] = rope(basis[:, None], offset=cache.offset)[0][:, 0]
    return matrix


def bare_settings(rope: nn.Module) -> object:
    return settings_of(rope) if all(map(is_bare, rope.modules())) else None


def rotated(rope: nn.Module, q: Tensor, k: Tensor, cache: Cache) -> Any:
    if q.shape[2] > 1 or not (settings := cache.shortcut(rope, bare_settings)):
        return rope(q, k, offset=cache.offset)
    matrix = rotation(rope, settings, q, cache)
    return q @ matrix, k @ matrix


def quick_attention(layer: Attention) -> Callable[[Tensor, dict[str, Any], Cache], Tensor] | None:
    """The shortcut for one token after the first step: it sees every key, and needs no transposing."""
    rope, q_norm, k_norm, width = layer.rope, layer.q_norm, layer.k_norm, layer.head_dim
    inward, outward = side_by_side(layer.q_proj, layer.k_proj, layer.v_proj), side_by_side(layer.o_proj)
    settings = rope is None or bare_settings(rope)
    has_bare_norms = all(is_bare(norm) for norm in (q_norm, k_norm) if norm)
    if not (inward and outward and settings and has_bare_norms and is_bare(layer.kernel, CausalDotProduct)):
        return None
    scale = getattr(layer.kernel, "scale", None)

    def run(x: Tensor, state: dict[str, Any], cache: Cache) -> Tensor:
        q, k, v = inward(x.flatten(1))
        batch, kv_width = k.shape
        shape = (batch, kv_width // width, -1, width)
        q, k = q.reshape(-1, width), k.reshape(-1, width)
        if q_norm is not None and k_norm is not None:
            q, k = q_norm(q), k_norm(k)
        if rope is not None:
            matrix = rotation(rope, settings, q, cache)
            q, k = q.mm(matrix), k.mm(matrix)
        k, v = state["keys"].extend(k.view(*shape)), state["values"].extend(v.view(*shape))
        mixed = F.scaled_dot_product_attention(q.view(*shape), k, v, scale=scale)
        return outward(mixed.reshape(batch, -1))[0].view_as(x)

    return run


class CachedAttention(Attention):
    """Keeps the keys and values of earlier steps."""

    def forward(self, x: Tensor, cache: Cache | None = None, **masks: Tensor) -> Tensor:  # type: ignore[override]
        if cache is None:
            return super().forward(x, **masks)
        state = cache.state(is_steady="score_bias" not in masks)
        is_next_token = state and x.shape[1] == 1 and cache.batch and not masks and cache.position is None
        if is_next_token and (shortcut := cache.shortcut(self, quick_attention)):
            return shortcut(x, state, cache)  # type: ignore[no-any-return]
        q, kernel = self.queries(x), self.kernel
        k, v = self.keys_and_values(x)
        if self.rope is not None:
            q, k = rotated(self.rope, q, k, cache)
        k, v = remember(state, "keys", k, cache, kernel), remember(state, "values", v, cache, kernel)
        out: Tensor = self.o_proj(merge_heads(attend_to_past(kernel, q, k, v, masks, state, cache)))
        return out


class CachedCrossAttention(Attention):
    """Projects its context in the first step only."""

    def forward(self, x: Tensor, context: Tensor, cache: Cache | None = None, **masks: Tensor) -> Tensor:  # type: ignore[override]
        if cache is None:
            return super().forward(x, context, **masks)
        state = cache.state(is_steady=True)
        if not state:
            state["keys"], state["values"] = self.keys_and_values(context)
        mixed = self.kernel(self.queries(x), state["keys"], state["values"], **masks)
        out: Tensor = self.o_proj(merge_heads(mixed))
        return out


class CachedKernel(nn.Module):
    """Attention without projections that keeps the keys and values of earlier steps."""

    def __init__(self, kernel: nn.Module, has_heads: bool = True) -> None:
        super().__init__()
        self.kernel, self.has_heads = kernel, has_heads

    def forward(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None = None, **masks: Tensor) -> Tensor:
        if not self.has_heads:
            q, k, v = q[:, None], k[:, None], v[:, None]
        out: Tensor
        if cache is None:
            out = self.kernel(q, k, v, **masks)
        else:
            state, kernel = cache.state(is_steady="score_bias" not in masks), self.kernel
            k, v = remember(state, "keys", k, cache, kernel), remember(state, "values", v, cache, kernel)
            out = attend_to_past(kernel, q, k, v, masks, state, cache)
        return out if self.has_heads else out[:, 0]


class CachedLatentAttention(LatentAttention):
    """Keeps only the latents and the shared keys of earlier steps."""

    def forward(self, x: Tensor, cache: Cache | None = None, **masks: Tensor) -> Tensor:  # type: ignore[override]
        if cache is None:
            return super().forward(x, **masks)
        state = cache.state()
        latent, shared_key = self.compress(x)
        q, q_shared = torch.split(self.queries(x), [self.nope_dim, self.rope_dim], dim=-1)
        if self.rope is not None:
            q_shared, shared_key = rotated(self.rope, q_shared, shared_key, cache)
        past = remember(state, "latents", torch.cat((latent[:, None], shared_key), -1), cache, self.kernel)
        is_next_token = x.shape[1] == 1 and cache.length and not masks
        if is_next_token and is_bare(self.kernel) and are_matrices(self.kv_b_proj):
            mixed = self.attend_to_latents(q, q_shared, past)
        else:
            k, v = self.expand(past[:, 0, :, : self.kv_rank], past[..., self.kv_rank :])
            mixed = attend_to_past(self.kernel, torch.cat((q, q_shared), -1), k, v, masks, state, cache)
        out: Tensor = self.o_proj(merge_heads(mixed))
        return out

    def attend_to_latents(self, q: Tensor, q_shared: Tensor, past: Tensor) -> Tensor:
        """Moves the expansion from every key and value to the one query and its result."""
        by_head = self.kv_b_proj.weight.view(self.heads, -1, self.kv_rank)
        to_keys, to_values = by_head[:, : self.nope_dim], by_head[:, self.nope_dim :]
        q = torch.cat((torch.einsum("bhtn,hnr->bhtr", q, to_keys), q_shared), dim=-1)
        scale = getattr(self.kernel, "scale", None) or (self.nope_dim + self.rope_dim) ** -0.5
        mixed = causal_attention(q, past, past, 0.0, scale, True)
        return torch.einsum("bhtr,hvr->bhtv", mixed[..., : self.kv_rank], to_values)
