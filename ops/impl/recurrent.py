"""States and masks for torch's recurrent networks. A mask is bool[B, T], and True at the tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .cache import Cache


@torch.fx.wrap
def torch_state(state: Tensor | None) -> Any:
    """[B, layers, hidden] -> [layers, B, hidden], or a pair of those from [B, 2, layers, hidden]."""
    if state is None:
        return None
    state = state.movedim(0, -2).contiguous()
    return state.unbind() if state.ndim == 4 else state


@torch.fx.wrap
def with_state(result: tuple[Tensor, Any]) -> tuple[Tensor, Tensor]:
    """A network's result, with its state as one tensor that has the batch first."""
    out, state = result
    return out, (state if isinstance(state, Tensor) else torch.stack(state)).movedim(-2, 0)


def tokens_first(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Moves each row's tokens to its start, with zeros after them. Also gives where each position went."""
    places = torch.where(mask, mask.cumsum(1) - 1, mask.shape[1] - (~mask).cumsum(1))[..., None]
    return torch.zeros_like(x).scatter(1, places.expand_as(x), x.where(mask[..., None], 0)), places


def tokens_back(out: Tensor, places: Tensor, mask: Tensor) -> Tensor:
    return out.gather(1, places.expand_as(out)).where(mask[..., None], 0)


@torch.fx.wrap
def run_masked(network: nn.Module, x: Tensor, mask: Tensor, state: Tensor | None = None) -> Tensor:
    """For a network that only runs forwards, whose results no later padding can change."""
    x, places = tokens_first(x, mask)
    return tokens_back(network(x, torch_state(state))[0], places, mask)


def run_to_lengths(
    network: nn.Module, x: Tensor, lengths: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Reads only the first `lengths` positions of each row."""
    if x.is_meta or len(x) == 0:  # Neither can be packed.
        return with_state(network(x, torch_state(state)))
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    packed, end = network(packed, torch_state(state))
    return with_state((pad_packed_sequence(packed, batch_first=True, total_length=x.shape[1])[0], end))


@torch.fx.wrap
def run_packed(
    network: nn.Module, x: Tensor, mask: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The results, and the state after each row's last token. A row without one keeps its state."""
    x, places = tokens_first(x, mask)
    lengths = mask.sum(1)
    out, end = run_to_lengths(network, x, lengths.clamp(min=1), state)
    has_tokens = (lengths > 0).view(-1, *[1] * (end.ndim - 1))
    return tokens_back(out, places, mask), end.where(has_tokens, 0 if state is None else state)


def resume(
    network: nn.Module,
    x: Tensor,
    cache: Cache | None,
    mask: Tensor | None = None,
    state: Tensor | None = None,
) -> Tensor:
    """Runs a network from where the last step left it, or from `state` in the first."""
    kept = {} if cache is None else cache.state()
    if cache is not None and cache.padding is not None and not kept:
        is_token = cache.positions(x.device) >= 0
        mask = is_token if mask is None else mask & is_token
    state = kept.get("state", state)
    if mask is None:
        out, kept["state"] = with_state(network(x, torch_state(state)))
    else:
        out, kept["state"] = run_packed(network, x, mask, state)
    return out
