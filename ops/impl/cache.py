import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Cache:
    """What a model remembers of one batch of sequences. `capacity` is the length to make room for."""

    def __init__(self, model: nn.Module, capacity: int = 0, longest: float = math.inf) -> None:
        if not isinstance(capacity, int) or capacity < 0:
            raise ValueError(f"capacity must be an int of at least 0, not {capacity!r}")
        # A weak reference, so that a deep copy of the cache belongs to the same model.
        self.model = weakref.ref(model)
        self.capacity, self.longest = int(min(capacity, longest)), longest
        #: The number of positions that earlier steps have read, and the size of their batch.
        self.length = self.batch = 0
        #: One for each run of a layer, in order, so that the calls of a shared layer are kept apart.
        self.states: list[dict[str, Any]] = []
        #: Of the step under way: how many states it has taken, and what its layers have in common.
        self.taken: int | None = None
        self.common: dict[object, Tensor] = {}
        self.last_only = False
        #: By the id of a layer, and how many hooks torch had ever registered when they were found.
        self.shortcuts: dict[int, Any] = {}
        self.hooks_seen = 0
        #: Whether every layer can work with a fixed cache. In one, `position` [1] stands for `length`.
        self.is_steady = True
        self.position: Tensor | None = None

    def state(self, is_steady: bool = False) -> dict[str, Any]:
        """The calling layer's own state, empty at first. A layer takes it exactly once in each run."""
        assert self.taken is not None
        self.is_steady &= is_steady
        if self.taken == len(self.states):
            self.states.append({})
        self.taken += 1
        return self.states[self.taken - 1]

    def require_room(self, count: int, positions: float) -> None:
        self.longest = min(self.longest, positions)
        if (needed := self.length + count) > positions:
            raise ValueError(f"the model has {positions} positions, but the sequence would need {needed}")

    @property
    def offset(self) -> int | Tensor:
        return self.length if self.position is None else self.position

    def histories(self) -> list["History"]:
        return [value for state in self.states for value in state.values() if isinstance(value, History)]

    def fix(self, room: int, device: torch.device) -> None:
        """For `room` steps of one token, no tensor moves or grows, and no kernel depends on `length`."""
        self.position = torch.full((1,), self.length, device=device)
        for history in self.histories():
            history.fix(room, self.length)

    def release(self) -> None:
        if self.position is not None:
            self.position = None
            for history in self.histories():
                history.end = self.length - history.first

    def shortcut(self, layer: nn.Module, find: Callable[[Any], Any]) -> Any:
        """What `find` gives for a layer. It is asked once, and again after a hook has been added."""
        try:
            return self.shortcuts[id(layer)]
        except KeyError:
            return self.shortcuts.setdefault(id(layer), find(layer))


class History:
    """Tensors [..., T, d], written in place one after another. A `window` lets older positions go."""

    def __init__(self, like: Tensor, capacity: int, window: int | None = None) -> None:
        self.buffer = like.new_empty(*like.shape[:-2], 0, like.shape[-1])
        self.capacity, self.window = capacity, window
        self.end = self.size = 0
        #: In a fixed cache, the position that the buffer starts with.
        self.first = 0

    @property
    def kept(self) -> int:
        return self.end if self.window is None else min(self.end, self.window - 1)

    def move_to(self, buffer: Tensor) -> None:
        kept = self.kept
        buffer.narrow(-2, 0, kept).copy_(self.buffer.narrow(-2, self.end - kept, kept))
        self.buffer, self.end, self.size = buffer, kept, buffer.shape[-2]

    def fix(self, room: int, length: int) -> None:
        # GPU kernels want masks in multiples of 16. Hidden places are zeros, as 0 * NaN would be NaN.
        size = -(-(self.kept + room) // 16) * 16
        self.move_to(self.buffer.new_zeros(*self.buffer.shape[:-2], size, self.buffer.shape[-1]))
        self.first = length - self.end

    def extend(self, new: Tensor) -> Tensor:
        """Adds positions, and gives a view of all that the new ones can see."""
        count, kept = new.shape[-2], self.kept
        if self.end + count > self.size:
            size = self.capacity if self.capacity >= kept + count else 2 * kept + count
            size = size if self.window is None else min(size, 2 * self.window + count)
            self.move_to(new.new_empty(*new.shape[:-2], size, new.shape[-1]))
        self.buffer.narrow(-2, self.end, count).copy_(new)
        self.end += count
        return self.buffer.narrow(-2, self.end - count - kept, kept + count)

    def place(self, cache: Cache) -> Tensor:
        """Where the new position goes in a fixed cache."""
        assert cache.position is not None
        if (key := ("place", self.first)) not in cache.common:
            cache.common[key] = cache.position - self.first
        return cache.common[key]

    def seen(self, cache: Cache) -> Tensor:
        """[1, size]: the places of a fixed cache that the new position can see."""
        if (key := ("seen", self.first, self.size, self.window)) not in cache.common:
            behind = self.place(cache) - torch.arange(self.size, device=self.buffer.device)[None]
            cache.common[key] = (behind >= 0) & (behind < (self.window or self.size))
        return cache.common[key]


def at_position(layer: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Runs a layer that needs to know where in the sequence `x` starts."""
    if cache is None:
        return layer(x)  # type: ignore[no-any-return]
    cache.state(is_steady=True)
    return layer(x, offset=cache.offset)  # type: ignore[no-any-return]


def rest_of_table(table: Tensor, cache: Cache | None, axis: int, count: int) -> Tensor:
    """The next `count` positions of a table, after those that earlier steps have used."""
    if cache is None:
        return table
    cache.state(is_steady=True)
    cache.require_room(count, table.shape[axis])
    if cache.position is not None:
        return table.index_select(axis, cache.position)
    return table.narrow(axis, cache.length, count)


def wanted(x: Tensor, cache: Cache | None, axis: int = 1) -> Tensor:
    """The positions whose results the caller will read."""
    return x.narrow(axis, -1, 1) if cache is not None and cache.last_only else x


def once(layer: nn.Module, cache: Cache, *inputs: Any) -> Any:
    """Runs a layer that does not read the sequence in the first step only."""
    state = cache.state(is_steady=True)
    if not state:
        state["result"] = layer(*inputs)
    return state["result"]
