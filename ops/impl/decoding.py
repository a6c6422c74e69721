import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral, Real

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .cache import Cache
from .replaying import CAPTURE_LOCK, Replayer, can_replay

_MODE_LOCK = threading.Lock()
# By the id of a model: how many calls are using it, and the modules that were training before the first.
_EVALUATIONS: dict[int, tuple[int, list[nn.Module]]] = {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Holds a model in eval mode, until the last of any overlapping calls has ended."""
    with _MODE_LOCK:
        users, paused = _EVALUATIONS.get(id(model)) or (0, [m for m in model.modules() if m.training])
        _EVALUATIONS[id(model)] = users + 1, paused
        if not users:
            for module in paused:
                module.training = False
    try:
        yield
    finally:
        with _MODE_LOCK:
            users, paused = _EVALUATIONS.pop(id(model))
            if users > 1:
                _EVALUATIONS[id(model)] = users - 1, paused
            else:
                for module in paused:
                    module.training = True


@contextmanager
def stepping(
    model: nn.Module, cache: Cache, batch: int, count: int, last_only: bool, states: int
) -> Iterator[None]:
    """One step of `count` positions, in which the layers must take `states` states from the cache."""
    if not isinstance(cache, Cache) or cache.model() is not model:
        raise ValueError("the cache must come from this model's new_cache()")
    if cache.taken is not None:
        raise ValueError("the cache is in use, or a step failed half way through it: make a new one")
    if cache.length and batch != cache.batch:
        raise ValueError(f"the cache holds a batch of {cache.batch}, but this one is {batch}")
    cache.require_room(count, cache.longest)
    if cache.hooks_seen != RemovableHandle.next_id:
        cache.shortcuts, cache.hooks_seen = {}, RemovableHandle.next_id
    cache.taken, cache.batch, cache.last_only = 0, batch, last_only
    with evaluating(model), torch.inference_mode():
        yield
    if cache.taken != states:
        raise RuntimeError(
            f"{cache.taken} layers used the cache where {states} must: "
            "a wrapper, a hook or a replaced layer does not pass its `cache` argument on, exactly once"
        )
    cache.taken, cache.common = None, {}
    cache.length += count


def check_number(
    name: str, value: object, kind: type, low: float, high: float = math.inf, optional: bool = False
) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {'an int' if kind is Integral else 'a number'}, not {value!r}")
    if not (low <= value <= high and value < math.inf):  # type: ignore[operator]
        limits = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
        raise ValueError(f"{name} must be {limits}, not {value!r}")


class Sampler:
    """Picks one id from each row of logits [B, vocab]: the likeliest, or at a temperature a random one."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, generator: torch.Generator | None
    ) -> None:
        check_number("temperature", temperature, Real, 0)
        check_number("top_k", top_k, Integral, 1, optional=True)
        check_number("top_p", top_p, Real, 0, 1, optional=True)
        if top_p == 0:
            raise ValueError("top_p must be above 0, as 0 would leave no token")
        self.temperature, self.top_k, self.top_p, self.generator = temperature, top_k, top_p, generator

    def __call__(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # With the largest logit at zero, no temperature is small enough to overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p is None:
            return torch.multinomial(logits.softmax(-1), 1, generator=self.generator)
        logits, ids = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = logits.softmax(-1)
        if self.top_p is not None and self.top_p < 1:
            likelier = chances.cumsum(-1)[:, :-1]
            chances[:, 1:].masked_fill_(likelier >= self.top_p, 0)
        return ids.gather(-1, torch.multinomial(chances, 1, generator=self.generator))


def mask_for(mask: Tensor, ids: Tensor, cache: Cache) -> Tensor:
    """The prompt's mask in the first step. After that, every new token is kept."""
    return torch.ones_like(ids, dtype=mask.dtype) if cache.length else mask


def continued(
    model: nn.Module,
    step: Callable[[Tensor, Cache], Tensor],
    ids: Tensor,
    max_new_tokens: int,
    pick: Sampler,
    eos: int | Sequence[int] | None,
    vocab: int,
    cuda_graph: bool,
) -> Tensor:
    """The prompt and its continuation. `step` gives the logits of the last of the ids that it reads."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ids must be an int64 or int32 tensor, not {getattr(ids, 'dtype', type(ids))}")
    if ids.ndim != 2 or not ids.shape[1]:
        raise ValueError(f"ids must have the shape [B, T] with T >= 1, but it is {list(ids.shape)}")
    check_number("max_new_tokens", max_new_tokens, Integral, 0)
    stops = [] if eos is None else list(eos) if isinstance(eos, list | tuple | set) else [eos]
    for stop in stops:
        check_number("eos", stop, Integral, 0, vocab - 1)
    # A limit that `eos` may never reach gets its room as it is needed.
    cache: Cache = model.new_cache(ids.shape[1] + int(min(max_new_tokens, 1024)))  # type: ignore[operator]
    if not stops and ids.shape[1] + max_new_tokens - 1 > cache.longest:
        raise ValueError(
            f"the model has {cache.longest} positions, so a prompt of {ids.shape[1]} tokens leaves room for "
            f"{max(cache.longest - ids.shape[1] + 1, 0)} new ones, not {max_new_tokens}"
        )
    if cuda_graph and can_replay(model, ids.device):
        step = Replayer(step, max_new_tokens)
    parts, stop_ids = [ids], ids.new_tensor(stops)
    ended = ids.new_zeros(ids.shape[0], 1, dtype=torch.bool)
    with evaluating(model), torch.inference_mode():
        for _ in range(max_new_tokens):
            logits = step(parts[-1], cache).flatten(1)
            with CAPTURE_LOCK if logits.is_cuda else nullcontext():
                parts.append(pick(logits).to(ids))
            if stops:
                parts[-1] = torch.where(ended, parts[-2][:, -1:], parts[-1])
                ended = torch.isin(parts[-1], stop_ids)
                if ended.all():
                    break
    return torch.cat(parts, dim=1)
