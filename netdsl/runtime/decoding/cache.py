"""The cache that takes the place of a generated file's own."""

import math
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.runtime.decoding import plain, replaying
from netdsl.runtime.decoding.history import History
from netdsl.runtime.decoding.sampler import FullSampler
from netdsl.runtime.decoding.shortcuts import OF_STEP, ignores_key_order
from netdsl.runtime.decoding.stand_in import Survey, stand_in, survey


def speed_up_decoding(generated: ModuleType) -> None:
    """Code from an earlier release, as a pickle holds it, keeps its own cache and sampler."""
    for name, own in list(vars(generated).items()):
        if isinstance(own, type) and own.__module__ == generated.__name__:
            for ours in (FastCache, FullSampler):
                if plain.is_copy(own, ours.__mro__[1]):
                    setattr(generated, name, ours)


class FastCache(plain.cache.Cache):
    """Runs the steps on a stand-in with shortcuts, and on a GPU from a CUDA graph."""

    #: While the cache is fixed, no tensor moves or grows, and this tensor [1] stands for `length`.
    position: Tensor | None = None

    def __init__(self, model: nn.Module, capacity: int = 0, longest: float = math.inf) -> None:
        if not isinstance(capacity, int) or capacity < 0:
            raise ValueError(f"capacity must be an int of at least 0, not {capacity!r}")
        super().__init__(model, int(min(capacity, longest)), longest)
        self.survey: Survey | None = None
        self.stand_in: nn.Module | None = None
        #: What the layers of the step under way have in common.
        self.common: dict[object, Any] = {}
        self.unordered: dict[object, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own stand-in, and must not copy the weights."""
        return vars(self) | {"stand_in": None, "unordered": {}}

    def in_eval_mode(self, model: nn.Module, path: str = "") -> nn.Module:
        """Before each call of `step` by itself, between which anything may have happened to the model."""
        self.common = {}
        found = survey(model)
        if self.length and self.survey and found.weights != self.survey.weights:
            raise ValueError(
                "the model's weights or layers have changed since they filled the cache: make a new one"
            )
        if self.stand_in is None or found != self.survey:
            self.stand_in, self.survey, self.unordered = stand_in(model), found, {}
        return self.stand_in

    def start_generating(self, model: nn.Module, step: Any, sampler: Any, cuda_graph: bool) -> Any:
        replays = cuda_graph and replaying.can_replay(model)
        self.decoder = stand_in(model, may_read_values=not replays)

        def next_logits(ids: Tensor, cache: FastCache) -> Any:
            cache.common = {}
            return step(ids, cache, last_only=True)

        run = replaying.Replayer(next_logits, sampler.count) if replays else next_logits

        def advance(ids: Tensor) -> Any:
            logits = run(ids, self)
            with replaying.CAPTURE_LOCK if logits.is_cuda else nullcontext():
                return sampler(logits)

        return advance

    def positions(self, device: torch.device) -> Tensor:
        """It is one tensor for a whole step, so that layers can share what they compute from it."""
        if device not in self.common:
            if self.position is None:
                self.common[device] = super().positions(device)
            else:
                position = self.position[None]
                self.common[device] = position if self.padding is None else position - self.padding
            setattr(self.common[device], OF_STEP, True)
        positions: Tensor = self.common[device]
        return positions

    def extend(self, *new: Tensor, window: int | None) -> list[Tensor]:
        if not (state := self.state()):
            state["past"] = [History(x, self.capacity, window) for x in new]
        return [history.extend(x) for history, x in zip(state["past"], new, strict=True)]

    def attend(self, kernel: Any, q: Tensor, *new: Tensor, mask: Tensor | None = None, **given: Any) -> Any:
        if self.count == 1 and self.length and self.batch and not given:
            if kernel not in self.unordered:
                self.unordered[kernel] = ignores_key_order(kernel)
            if self.unordered[kernel]:
                batch, heads, _, width = q.shape
                k, v = new
                rows = q.reshape(batch, k.shape[1], -1, width)
                return self.attend_to_all(kernel, rows, k, v, mask).reshape(batch, heads, 1, -1)
        return super().attend(kernel, q, *new, mask=mask, **given)

    def attend_to_all(self, kernel: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """One token. The heads of a group act as several queries [B, kv_heads, group, d] of the same keys."""
        keys, values, *masks = self.state()["past"]
        seen = None
        if self.position is None:
            append = History.replace_oldest if keys.end == keys.window else History.extend
        else:
            if (key := (keys.first, keys.buffer.shape[-2])) not in self.common:
                self.common[key] = keys.place_and_seen(self.position)
            place, seen = self.common[key]

            def append(self: History, new: Tensor) -> Tensor:
                return self.buffer.index_copy_(-2, place, new.to(self.buffer.dtype))

        k, v = append(keys, k), append(values, v)
        for history in masks:
            # A fixed history of masks is False wherever nothing has been written.
            shape = (len(history.buffer), 1, 1)
            new = history.buffer.new_ones(shape) if mask is None else mask.reshape(-1, 1, 1).expand(shape)
            seen = append(history, new).view(shape[0], 1, 1, -1)
        if vars(kernel).get("cap") is not None:
            out: Tensor = kernel.masked(q, k, v, q.new_zeros(1, 1), seen, None)
            return out
        out = F.scaled_dot_product_attention(q, k, v, seen, scale=kernel.scale)
        return out if mask is None or seen is None else torch.where(seen.any(-1, keepdim=True), out, 0.0)

    def can_fix(self) -> bool:
        """Whether the layers keep nothing but keys and values, and what the first step made once."""
        return self.length > 0 and all(state.keys() <= {"past", "once"} for state in self.states.values())

    def histories(self) -> list[History]:
        return [history for state in self.states.values() for history in state.get("past", ())]

    def fix(self, room: int, device: torch.device) -> None:
        """For `room` steps of one token, no kernel depends on `length`."""
        self.position = torch.full((1,), self.length, device=device)
        for history in self.histories():
            history.fix(room, self.length)

    def release(self) -> None:
        if self.position is not None:
            self.position = None
            for history in self.histories():
                history.release(self.length)
