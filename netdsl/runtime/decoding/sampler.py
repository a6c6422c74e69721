"""The sampler that takes the place of a generated file's own, with the options that only the runtime has."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from netdsl.runtime.decoding import plain

Prompts = TypeVar("Prompts", Tensor, list[Tensor])


@runtime_checkable
class Streamer(Protocol):
    """As in `transformers`: it is given the prompts, then the ids [B] of each new position, then the end."""

    def put(self, value: Any, /) -> None: ...

    def end(self) -> None: ...


class FullSampler(plain.decoding.Sampler):
    """It also names the very argument that is wrong, where the plain one states all the ranges."""

    def __init__(
        self,
        rows: list[Tensor],
        vocab: int,
        count: int,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        eos: Any,
        generator: torch.Generator | None,
        *,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        stop: Sequence[Sequence[int]] | None = None,
        streamer: Streamer | None = None,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
        _check_number("max_new_tokens", count, Integral, 0)
        _check_number("temperature", temperature, Real, 0)
        _check_number("top_k", vocab if top_k is None else top_k, Integral, 1)
        _check_number("top_p", 1 if top_p is None else top_p, Real, 1e-30, 1)
        for token in eos if isinstance(eos, list | tuple | set) else [] if eos is None else [eos]:
            _check_number("eos", token, Integral, 0, vocab - 1)
        super().__init__(rows, vocab, count, temperature, top_k, top_p, eos, generator)
        _check_number("min_p", 0 if min_p is None else min_p, Real, 0, 1)
        _check_number("repetition_penalty", repetition_penalty, Real, 1e-30)
        if min_p and self.temperature == 0:
            raise ValueError("min_p limits random draws: pass a temperature above 0, such as 1")
        if streamer is not None and not isinstance(streamer, Streamer):
            raise TypeError(
                "streamer must have the methods `put` and `end`, as `transformers.TextStreamer` does"
            )
        self.min_p, self.penalty, self.streamer = min_p, repetition_penalty, streamer
        self.seen = _ids_in(rows, vocab) if rows and repetition_penalty != 1 else None
        self.takes_the_largest = self.temperature == 0 and self.seen is None
        # Only these two need each token in Python, for which a GPU has to be waited for.
        self.reads_tokens = stop is not None or streamer is not None
        if self.reads_tokens:
            self.stops = [[int(token)] for token in self.stops] + _stop_sequences(stop, vocab)
        self.new: list[list[int]] = [[] for _ in rows]
        self.unfinished, self.streamed = set(range(len(rows))), 0
        if streamer is not None:
            prompts = [row.cpu() for row in rows]
            streamer.put(torch.stack(prompts) if len(set(map(len, prompts))) == 1 else prompts)

    def __call__(self, logits: Tensor) -> Tensor:
        if self.seen is not None:
            logits = logits.flatten(1).to(torch.promote_types(logits.dtype, torch.float32))
            penalized = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(self.seen.to(logits.device), penalized, logits)
        return super().__call__(logits)

    def draw(self, chances: Tensor) -> Tensor:
        if self.min_p:
            chances = chances.masked_fill(chances < self.min_p * chances.amax(-1, keepdim=True), 0)
        return super().draw(chances)

    def goes_on(self, ids: Tensor, live: Tensor) -> Tensor:
        if self.seen is not None:
            index = ids.to(self.seen.device, torch.int64)
            self.seen.scatter_(1, index, self.seen.gather(1, index) | live.to(index.device))
        if not self.reads_tokens:
            return super().goes_on(ids, live)
        for at, ((token,), (is_live,)) in enumerate(zip(ids.tolist(), live.tolist(), strict=True)):
            if is_live:
                self.new[at].append(token)
                if any(self.new[at][-len(stop) :] == stop for stop in self.stops):
                    self.unfinished.remove(at)
        if self.streamer is not None:
            self.stream(self.streamer)
        return live & live.new_tensor([[at in self.unfinished] for at in range(len(live))])

    def stream(self, streamer: Streamer) -> None:
        """Hands on the positions that every row has reached. One that has stopped repeats its last token."""
        reached = min((len(self.new[at]) for at in self.unfinished), default=max(map(len, self.new)))
        for position in range(self.streamed, reached):
            streamer.put(torch.tensor([row[min(position, len(row) - 1)] for row in self.new], device="cpu"))
        self.streamed = reached

    def append(self, ids: Prompts, new: Tensor) -> Prompts:
        if self.streamer is not None:
            self.streamer.end()
        if isinstance(ids, Tensor) or not self.reads_tokens:
            return super().append(ids, new)
        return [torch.cat((row, row.new_tensor(more))) for row, more in zip(ids, self.new, strict=True)]


def _check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    if not issubclass(type(value), kind) or type(value) is bool:
        raise TypeError(f"{name} must be {'an int' if kind is Integral else 'a number'}, not {value!r}")
    if not low <= value <= high or value == math.inf:
        limits = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
        raise ValueError(f"{name} must be {limits}, not {value!r}")


def _ids_in(rows: list[Tensor], vocab: int) -> Tensor:
    """[B, vocab]. A model may read ids that it has no logit for."""
    every_id = torch.arange(vocab, device=rows[0].device)
    return torch.stack([torch.isin(every_id, row) for row in rows])


def _stop_sequences(stop: Any, vocab: int) -> list[list[int]]:
    def as_list(value: Any) -> list[Any]:
        items = value.tolist() if isinstance(value, Tensor) else value
        if not isinstance(items, list | tuple):
            raise TypeError(f"stop must be a list of lists of ids, as in [[13, 198], [2]], not {stop!r}")
        return list(items)

    sequences = [] if stop is None else [as_list(sequence) for sequence in as_list(stop)]
    for sequence in sequences:
        if not sequence:
            raise ValueError("a sequence in stop must have at least one id")
        for token in sequence:
            _check_number("an id in stop", token, Integral, 0, vocab - 1)
    return sequences
