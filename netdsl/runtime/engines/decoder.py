"""`generate` on OpenVINO. The model's own loop and sampler run; only the logits come from here."""

from collections.abc import Callable
from functools import cache
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netdsl.runtime.decoding import plain
from netdsl.runtime.decoding.cache import FastCache
from netdsl.runtime.decoding.sampler import FullSampler
from netdsl.runtime.engines.checking import distance
from netdsl.runtime.engines.choosing import MOST_FIXED_WEIGHTS
from netdsl.runtime.engines.guessing import Guesser, guesses_for
from netdsl.runtime.engines.loading import Unsupported, is_installed, load, refusals_of
from netdsl.runtime.engines.preparing import require_exportable, show_progress
from netdsl.runtime.engines.recycling import Array
from netdsl.runtime.engines.runner import Settings
from netdsl.runtime.engines.sessions import Requests, infer
from netdsl.runtime.engines.step_graph import for_one_token, pads_prompts, step_graph, vocabulary_size
from netdsl.runtime.origin import network_of

#: A step reads at most so much of a prompt, as its mask has a row for each token.
_LONGEST_STEP = 1024
#: Keys that no token can see any more are dropped once they are this many, and half of the cache.
_MANY_UNSEEN = 256
#: A change of program copies the cache. It waits one more single step for each so many positions.
_POSITIONS_PER_STEP = 32


class Decoder:
    """Raises `Unsupported` unless OpenVINO gives the logits of the model's own steps."""

    engine = "openvino"

    def __init__(self, model: Any, settings: Settings) -> None:
        if settings.engine == "onnxruntime" or not is_installed(self.engine):
            raise Unsupported("only OpenVINO decodes")
        require_exportable(model)
        self.model, self.vocab = model, vocabulary_size(model)
        graph = step_graph(model)
        show_progress(model, "compiling it for OpenVINO")
        with refusals_of(self.engine):
            self.states, self.compiled = graph.states, Requests(graph.model).compiled
            # With fixed sizes, a step computes no shapes.
            self.for_one_token = None
            if network_of(model).graph.parameter_count <= MOST_FIXED_WEIGHTS:
                self.for_one_token = Requests(for_one_token(graph.model)).compiled
            error = self._error()
        if error > settings.tolerance:
            raise Unsupported(f"the logits of OpenVINO were off by {error:.1e}")

    def _error(self) -> float:
        """Over a padded prompt, one token and several, and on each program."""
        ids = torch.randint(min(self.vocab, 50), (2, 8), generator=torch.Generator().manual_seed(0))
        cache, sequences, found, expected = self.model.new_cache(), Sequences(self, 2), [], []
        positions = torch.arange(8).repeat(2, 1)
        if pads_prompts(self.model):
            cache.padding = torch.tensor([[0], [2]])
            positions -= cache.padding
        for part in (slice(0, 4), slice(4, 5), slice(5, 8)):
            found.append(sequences.step(ids[:, part].numpy(), positions[:, part].numpy(), wanted=1))
            expected.append(self.model.step(ids[:, part], cache, last_only=True))
        if self.for_one_token:
            cache, sequences = self.model.new_cache(), Sequences(self, 1)
            for at in range(4):
                found.append(sequences.step(ids[:1, at, None].numpy(), np.array([[at]]), wanted=1))
                expected.append(self.model.step(ids[:1, at, None], cache))
        if any(logits is None for logits in found):
            raise Unsupported("it computes NaN or infinities, which engines do not keep")
        return distance(list(map(torch.from_numpy, found)), expected)

    def logits_of(self, ids: Tensor) -> Tensor | None:
        """Of every position. None if torch might give others."""
        sequences, positions = Sequences(self, len(ids)), np.indices(ids.shape)[1]
        parts = []
        for start in range(0, ids.shape[1], _LONGEST_STEP):
            some, places = (x[:, start : start + _LONGEST_STEP] for x in (ids.long().numpy(), positions))
            if (logits := sequences.step(some, places, wanted=some.shape[1])) is None:
                return None
            parts.append(torch.from_numpy(logits))
        return torch.cat(parts, 1)

    def new_cache(self, capacity: int = 0) -> FastCache:
        own = self.model.new_cache()
        return _EngineCache(self, self.model, capacity, own.longest)

    def __getattr__(self, name: str) -> Any:
        """It stands for the model in the model's own `generate`."""
        return getattr(vars(self).get("model"), name)


class Sequences:
    """The keys and values of one batch. A wrong guess stays in the engine's cache, hidden by the mask."""

    def __init__(self, decoder: Decoder, batch: int) -> None:
        self.decoder, self.request = decoder, decoder.compiled.create_infer_request()
        self.rows = np.arange(batch, dtype=np.int32)
        #: For each window, [B, S]: the position of each key. Padding and wrong guesses are negative.
        self.keys = {window: np.empty((batch, 0), np.int64) for window in decoder.states}
        #: How many steps in a row had one token, and whether `request` is of the program for those.
        self.single_steps, self.is_fixed = 0, False

    def step(self, ids: Array, positions: Array, wanted: int) -> Array | None:
        """The logits of the last `wanted` positions. None if torch might give others."""
        for start in range(0, count := ids.shape[1], _LONGEST_STEP):
            part = slice(start, start + _LONGEST_STEP)
            logits = self._step(ids[:, part], positions[:, part], wanted if part.stop >= count else 1)
            if logits is None:
                break
        return logits

    def _step(self, ids: Array, positions: Array, wanted: int) -> Array | None:
        batch, count = ids.shape
        self._choose_program(ids.size)
        masks = [self._mask(window, positions) for window in self.keys]
        inputs = [ids, np.maximum(positions, 0), np.arange(count - wanted, count), self.rows, *masks]
        logits, alarm = np.empty((batch, wanted, self.decoder.vocab), np.float32), np.empty((), np.float32)
        infer(self.request, inputs, [logits, alarm])
        return logits if isfinite(alarm) else None

    def _choose_program(self, tokens: int) -> None:
        self.single_steps = self.single_steps + 1 if tokens == 1 else 0
        cached = max(keys.shape[1] for keys in self.keys.values())
        is_steady = self.single_steps > cached // _POSITIONS_PER_STEP or (self.is_fixed and tokens == 1)
        if self.decoder.for_one_token and cached and is_steady != self.is_fixed:
            states = {state.name: state.state for state in self.request.query_state()}
            program = self.decoder.for_one_token if is_steady else self.decoder.compiled
            self.request, self.is_fixed = program.create_infer_request(), is_steady
            for state in self.request.query_state():
                state.state = states[state.name]

    def _mask(self, window: int | None, positions: Array) -> Array:
        """[B, 1, T, S]. It takes note of the new keys."""
        first = np.maximum(positions - window + 1, 0) if window else 0 * positions
        if self.keys[window].shape[1] > _MANY_UNSEEN:
            self._drop_unseen(window, (self.keys[window] >= first[:, :1]).any(0))
        keys = self.keys[window] = np.concatenate((self.keys[window], positions), axis=1)
        seen = (keys[:, None] >= first[..., None]) & (keys[:, None] <= positions[..., None])
        # Padding sees itself, as a softmax of nothing is NaN.
        new = np.arange(-positions.shape[1], 0)
        seen[:, new, new] = True
        return np.where(seen[:, None], np.float32(0), np.float32(-np.inf))

    def _drop_unseen(self, window: int | None, is_seen: Any) -> None:
        # The engine takes no empty state.
        is_seen[-1] = True
        if len(is_seen) - (seen := is_seen.sum()) < max(_MANY_UNSEEN, seen):
            return
        self.keys[window] = self.keys[window][:, is_seen]
        for state in self.request.query_state():
            if state.name in self.decoder.states[window]:
                state.state = load("openvino").Tensor(np.ascontiguousarray(state.state.data[:, :, is_seen]))

    def take_back(self, count: int) -> None:
        for keys in self.keys.values():
            keys[:, keys.shape[1] - count :] = -1


class _EngineCache(FastCache):
    def __init__(self, decoder: Decoder, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.engine = decoder

    def start_generating(self, model: nn.Module, step: Any, sampler: Any, cuda_graph: bool) -> Any:
        model, start_in_torch = self.engine.model, super().start_generating
        if step != model.step:
            # It passes more inputs than the ids.
            return start_in_torch(model, step, sampler, cuda_graph)
        lookahead = _Lookahead(self, sampler.count)
        is_greedy = isinstance(sampler, FullSampler) and sampler.takes_the_largest
        in_torch: Callable[[Tensor], Any] | None = None

        def advance(ids: Tensor) -> Any:
            nonlocal in_torch
            if in_torch is None and (logits := lookahead.next_logits(ids.numpy())) is not None:
                if is_greedy:
                    return torch.from_numpy(logits.argmax(-1))
                # torch's threads spin after their work, and would take the cores from the engine's next step.
                with _openmp().limit(limits=1):
                    return sampler(torch.from_numpy(logits))
            if in_torch is None:
                # torch reads all again, and gives its own NaN or its own error.
                self.length, in_torch = 0, start_in_torch(model, step, sampler, cuda_graph)
                ids = ids.new_tensor([row.tokens for row in lookahead.guessers])
            return in_torch(ids)

        return advance


@cache
def _openmp() -> Any:
    """Its limit holds for the calling thread alone, unlike that of `torch.set_num_threads`."""
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    return ThreadpoolController().select(user_api="openmp")


class _Lookahead:
    """Reads guessed tokens with each real one. While they come true, their logits are there already."""

    def __init__(self, cache: _EngineCache, count: int) -> None:
        self.cache, self.left = cache, count
        self.guessers: list[Guesser] = []
        #: For each guessed position that is still ahead, its tokens and the logits after them.
        self.ahead: list[tuple[list[int], Array]] = []

    def next_logits(self, ids: Array) -> Array | None:
        cache, (batch, count), rows = self.cache, ids.shape, ids.tolist()
        if not self.guessers:
            self.guessers, self.sequences = [Guesser() for _ in rows], Sequences(cache.engine, batch)
        for guesser, row in zip(self.guessers, rows, strict=True):
            guesser.extend(row)
        plain.cache.require_room(cache, count)
        room, self.left = plain.cache.room_left(cache) - count, self.left - 1
        if not all(0 <= token < 2**24 for row in rows for token in row):
            return None
        start, cache.length = cache.length, cache.length + count
        if self.ahead and self.ahead[0][0] == [row[0] for row in rows] and count == 1:
            return self.ahead.pop(0)[1]
        if self.ahead:
            self.sequences.take_back(len(self.ahead))
        # One guess is not worth leaving the quicker program for.
        least, most = 3 if self.sequences.is_fixed else 1, min(room, self.left) if count == 1 else 0
        guesses = guesses_for(self.guessers, least, most)
        ids = np.array([row + guess for row, guess in zip(rows, guesses, strict=True)], np.int64)
        padding = np.zeros((batch, 1), np.int64) if cache.padding is None else cache.padding.numpy()
        logits = self.sequences.step(ids, start + np.arange(ids.shape[1]) - padding, 1 + len(guesses[0]))
        if logits is None:
            return None
        columns = enumerate(zip(*guesses, strict=True), start=1)
        self.ahead = [(list(tokens), logits[:, at : at + 1]) for at, tokens in columns]
        return logits[:, :1]
