"""Slow, plain references for attention, and the copying of weights into `transformers` modules."""

import math
import re

import torch

#: `transformers` computes angles, norms and softmaxes in float32, whatever the model's dtype.
FLOAT32 = {"rtol": 1e-4, "atol": 1e-4}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def causal_bias(length):
    return torch.full((1, 1, length, length), -math.inf, dtype=torch.float64).triu(1)


def filled_from(ours, theirs, *renames):
    """`theirs` in float64, holding our weights. Each rename is a regex and its replacement for our keys."""
    state = {}
    for key, value in (ours if isinstance(ours, dict) else ours.state_dict()).items():
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        state[key] = value
    theirs.double().eval().load_state_dict(state)
    return theirs


def with_stacked_experts(state):
    """Our state dict with each mixture's weights laid out as `transformers` has them."""
    stacked = {key.replace("router", "gate"): value for key, value in state.items() if "experts." not in key}
    for key, router in state.items():
        if key.endswith("router.weight"):
            prefix = key.replace("router.weight", "experts")
            gate, up, down = [
                torch.stack([state[f"{prefix}.{index}.{name}.weight"] for index in range(len(router))])
                for name in ("gate", "up", "down")
            ]
            stacked |= {f"{prefix}.gate_up_proj": torch.cat((gate, up), 1), f"{prefix}.down_proj": down}
    return stacked


def heads_of(x, heads):
    return torch.stack(x.chunk(heads, dim=-1), dim=1)


def joined(x):
    return torch.cat(x.unbind(1), dim=-1)


def looped_attention(q, k, v, sees=lambda b, t, s: True, score=lambda value, b, h, t, s: value, scale=None):
    """One query at a time, over only the keys that it sees."""
    batch, heads, queries, width = q.shape
    out = q.new_zeros(batch, heads, queries, v.shape[-1])
    for b, h, t in torch.cartesian_prod(*map(torch.arange, (batch, heads, queries))).tolist():
        group = h // (heads // k.shape[1])
        keys = [s for s in range(k.shape[2]) if sees(b, t, s)]
        if keys:
            scores = [score(q[b, h, t] @ k[b, group, s] * (scale or width**-0.5), b, h, t, s) for s in keys]
            out[b, h, t] = torch.stack(scores).softmax(0) @ v[b, group, keys]
    return out


def looped_layer(layer, x, context, heads, kv_heads=None, prepare=lambda x: x, **options):
    q = prepare(heads_of(layer.q_proj(x), heads))
    k = prepare(heads_of(layer.k_proj(context), kv_heads or heads))
    v = heads_of(layer.v_proj(context), kv_heads or heads)
    return layer.o_proj(joined(looped_attention(q, k, v, **options)))
