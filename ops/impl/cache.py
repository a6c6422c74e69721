import math
import weakref
from collections.abc import Callable
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Cache:
    """What a model remembers of one batch of sequences. `capacity` is the length to expect."""

    def __init__(self, model: nn.Module, capacity: int = 0, longest: float = math.inf) -> None:
        self.model = weakref.ref(model)  # Weak, so that a deep copy belongs to the same model.
        self.capacity, self.longest = capacity, longest
        self.length = self.batch = 0  # Of what earlier steps have read.
        self.states: dict[int, dict[Any, Any]] = {}  # One for each run of a layer, by its turn.
        self.inputs: dict[str, Any] = {}  # What later steps must agree with, by the name of the input.
        self.padding: Tensor | None = None  # [B, 1]: how many places come before each row's first token.
        self.decoder: nn.Module | None = None  # What runs the steps of `generate`.
        self.count, self.taken, self.last_only = 0, 0, False  # Of the step under way: positions and states.

    def state(self) -> dict[Any, Any]:
        """The calling layer's own state, empty at first. A layer takes it exactly once in each run."""
        self.taken += 1
        return self.states.setdefault(self.taken - 1, {})

    def positions(self, device: torch.device) -> Tensor:
        """[1 or B, T]: where the step's tokens are in their rows. Padding is negative."""
        columns = torch.arange(self.length, self.length + self.count, device=device)[None]
        return columns if self.padding is None else columns - self.padding.to(device)

    def extend(self, *new: Tensor, window: int | None) -> list[Tensor]:
        """Adds positions to the calling layer's tensors [..., T, d], and gives all that they can see."""
        state = self.state()
        past = state.get("past", [x[..., :0, :] for x in new])
        seen = [torch.cat(pair, dim=-2) for pair in zip(past, new, strict=True)]
        state["past"] = [x[..., -window:, :].clone() for x in seen] if window else seen
        return seen

    def attend(self, kernel: Any, q: Tensor, *new: Tensor, mask: Tensor | None = None, **given: Any) -> Any:
        """Runs `kernel` on the keys and values of all steps so far, with a mask that covers the same keys."""
        if self.padding is not None:
            is_token = self.positions(q.device) >= 0
            new = tuple(x.where(is_token.view(self.batch, *[1] * (x.ndim - 3), -1, 1), 0) for x in new)
            mask = is_token if mask is None else is_token & mask.flatten(1)
        masks = [] if mask is None else [mask.flatten(1)[..., None]]
        seen = self.extend(*new, *masks, window=getattr(kernel, "window", None))
        return kernel(q, *seen[: len(new)], mask=seen[-1][..., 0] if masks else None, **given)

    def in_eval_mode(self, module: nn.Module, path: str = "") -> nn.Module:
        """A stand-in with the same weights and hooks, whose mode is apart from that of other threads."""
        is_patched, hooks = "forward" in vars(module), [v for k, v in vars(module).items() if "hooks" in k]
        if path and (is_patched or any(hooks)) and not any(part.training for part in module.modules()):
            return module
        if path and is_patched:
            raise ValueError(f"`{path[1:]}` has a patched forward, so call model.eval() before decoding")
        stand_in = object.__new__(type(module))
        attributes: Callable[[nn.Module], dict[str, Any]] = nn.Module.__getstate__  # Never compiled.
        for name, value in attributes(module).items():
            if isinstance(value, dict) and any(isinstance(child, nn.Module) for child in value.values()):
                value = {key: m and self.in_eval_mode(m, f"{path}.{key}") for key, m in value.items()}
            vars(stand_in)[name] = value
        stand_in.training = False
        return stand_in

    def start_generating(self, model: nn.Module, step: Any, sampler: Any, cuda_graph: bool) -> Any:
        """Gives the function from the latest ids to the next ones. CUDA graphs need netdsl's runtime."""
        self.decoder = self.in_eval_mode(model)
        return lambda ids: sampler(step(ids, self, last_only=True))


@contextmanager
def stepping(model: Any, cache: Cache, size: Any, last_only: bool, states: int, /, **optional: Any) -> Any:
    """Gives the model in eval mode, for a step of [B, T] positions whose layers take `states` states."""
    if not isinstance(cache, Cache) or cache.model() != model:
        raise ValueError("the cache must come from this model's new_cache()")
    if cache.count:
        raise ValueError("the cache is in use, or a step failed half way through it: make a new one")
    if cache.length and size[0] != cache.batch:
        raise ValueError(f"the cache holds a batch of {cache.batch}, but this one is {size[0]}")
    for name, tensor in optional.items():
        if cache.inputs.setdefault(name, tensor is None) != (tensor is None):
            raise ValueError(f"`{name}` must be given in every step on one cache, or in none")
    decoder = cache.decoder or cache.in_eval_mode(model)
    (cache.batch, cache.count), cache.taken, cache.last_only = size, 0, last_only
    with torch.inference_mode():
        yield decoder
    if cache.taken != states:
        raise RuntimeError("a wrapper, a hook or a replaced layer does not pass its `cache` argument on")
    cache.length, cache.count = cache.length + cache.count, 0


def room_left(cache: Cache) -> float:
    """How many more positions the longest row can take."""
    return cache.longest - cache.length + (0 if cache.padding is None else int(cache.padding.min()))


def require_room(cache: Cache, count: int) -> None:
    if isinstance(cache, Cache) and cache.length + count > cache.longest and count > room_left(cache):
        needed = cache.longest - room_left(cache) + count
        raise ValueError(f"the model has {cache.longest} positions, but the sequence would need {needed}")


def require_unchanged(cache: Cache, /, **inputs: Tensor) -> None:
    """What the first step made of the inputs without the sequence axis is used again by the later ones."""
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be one tensor for the whole batch, not a {type(value).__name__}")
    if not isinstance(cache, Cache) or cache.decoder is not None:
        return
    if not cache.length:
        cache.inputs |= {name: tensor.detach().clone() for name, tensor in inputs.items()}
    for name, tensor in inputs.items():
        first = cache.inputs.get(name, tensor)
        if first.shape != tensor.shape or not ((first == tensor) | (first.isnan() & tensor.isnan())).all():
            raise ValueError(f"`{name}` is not the one that filled the cache: make a new cache for it")


def once(layer: nn.Module, cache: Cache, *inputs: Any) -> Any:
    """Runs a layer that does not read the sequence in the first step only."""
    state = cache.state()
    if not state:
        state["once"] = layer(*inputs)
    return state["once"]


def at_position(layer: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Runs a layer that needs to know where in the sequence `x` is."""
    if cache is not None:
        cache.state()
    out: Tensor = layer(x, positions=None if cache is None else cache.positions(x.device))
    return out


def rest_of_table(table: Tensor, cache: Cache | None, axis: int) -> Tensor:
    """The entries of a table at the step's positions."""
    if cache is None:
        return table
    cache.state()
    cache.longest = min(cache.longest, table.shape[axis])
    require_room(cache, cache.count)
    positions = cache.positions(table.device)
    if cache.padding is None:
        return table.index_select(axis, positions[0])
    index = positions.clamp(min=0).view(cache.batch, -1, *[1] * (table.ndim - 2))
    return table.take_along_dim(index.movedim(1, axis), axis)


def rest_of_range(numbers: Tensor, cache: Cache | None, step: int) -> Tensor:
    """An `arange` over the step's positions, moved on to where they are in the sequence."""
    if cache is None:
        return numbers
    cache.state()
    return numbers[0] + step * cache.positions(numbers.device)[0]


def select_positions(x: Tensor, cache: Cache | None, axis: int = 1) -> Tensor:
    """The positions whose results the caller will read."""
    return x.narrow(axis, -1, 1) if cache is not None and cache.last_only else x
