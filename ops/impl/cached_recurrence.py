"""Steps through layers that know nothing of a cache."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .cache import Cache
from .state_space import clear_padding


def recur(network: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Runs one of torch's recurrent networks from where the last step left it."""
    state = {} if cache is None else cache.state()
    if cache is None or cache.padding is None or state:
        result: tuple[Tensor, Any] = network(x, state["hidden"]) if state else network(x)
        out, state["hidden"] = result
        return out
    # torch skips padding only at the end, so each row is rotated there and back.
    length, padding = x.shape[1], cache.padding.to(x.device)
    columns = torch.arange(length, device=x.device)
    x = x.take_along_dim(((columns + padding) % length)[..., None], 1)
    packed = pack_padded_sequence(x, length - padding[:, 0].cpu(), batch_first=True, enforce_sorted=False)
    packed, state["hidden"] = network(packed)
    out = pad_packed_sequence(packed, batch_first=True)[0]
    return out.take_along_dim(((columns - padding) % length)[..., None], 1)


def after_recent(state: dict[Any, Any], x: Tensor, reach: int, axis: int) -> Tensor:
    """`x` after the positions that came just before it, of which at most `reach` are kept."""
    if state:
        x = torch.cat((state["recent"], x), dim=axis)
    kept = min(reach, x.shape[axis])
    # A copy, as a view would keep the whole prompt alive.
    state["recent"] = x.narrow(axis, x.shape[axis] - kept, kept).clone()
    return x


def resume_convolution(
    layer: Any, x: Tensor, cache: Cache | None, reach: int, replicate: bool = False
) -> Tensor:
    """Runs a causal convolution whose padding, after the first step, is the inputs that came before."""

    def pad(x: Tensor) -> Tensor:
        assert cache is not None
        state = cache.state()
        if not state:
            fill: Tensor | float = 0.0
            if replicate and cache.padding is not None:
                fill = x.take_along_dim(cache.padding.to(x.device)[..., None], 2)
            x = layer.pad(clear_padding(x, cache, 2, fill))
        return after_recent(state, x, reach, 2)

    out: Tensor = layer(x) if cache is None else layer(x, pad=pad)
    return out


def rerun_recent(layer: nn.Module, x: Tensor, cache: Cache | None, reach: int, axis: int) -> Tensor:
    """Runs a layer that looks at most `reach` positions back, on those and the new ones."""
    out: Tensor = layer(
        x if cache is None else after_recent(cache.state(), clear_padding(x, cache, axis), reach, axis)
    )
    return out if cache is None else out.narrow(axis, -x.shape[axis], x.shape[axis])


def delayed(x: Tensor, cache: Cache | None, axis: int, delay: int, fill: float) -> Tensor:
    """Moves every position `delay` places later."""
    length = x.shape[axis]
    if cache is not None:
        x = after_recent(cache.state(), clear_padding(x, cache, axis, fill), delay, axis)
    padded = nn.functional.pad(x.transpose(axis, -1), (delay, 0), value=fill).transpose(axis, -1)
    return padded.narrow(axis, x.shape[axis] - length, length)


def running_total(x: Tensor, cache: Cache | None, axis: int, is_product: bool = False) -> Tensor:
    """`cumsum` or `cumprod`, from where the last step left it. In 16 bits a total would soon stop growing."""
    if cache is None:
        return x.cumprod(axis) if is_product else x.cumsum(axis)
    state, is_float = cache.state(), x.is_floating_point()
    wide = torch.promote_types(x.dtype, torch.float32) if is_float else torch.int64
    if is_product:
        totals: Tensor = clear_padding(x.to(wide), cache, axis, 1).cumprod(axis) * state.get("total", 1)
    else:
        totals = clear_padding(x.to(wide), cache, axis).cumsum(axis) + state.get("total", 0)
    if cache.padding is not None and not cache.length:
        # Padding gets the first token's total, as a 0 there could be a divisor or make an index of -1.
        first = totals.take_along_dim(cache.padding.to(x.device).view(-1, *[1] * (x.ndim - 1)), axis)
        totals = clear_padding(totals, cache, axis, first)
    state["total"] = totals.narrow(axis, -1, 1).clone()
    return totals.to(x.dtype) if is_float else totals
