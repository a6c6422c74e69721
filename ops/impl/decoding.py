import math
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .cache import Cache

Prompts = TypeVar("Prompts", Tensor, list[Tensor])


def check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    if not issubclass(type(value), kind) or type(value) is bool:
        raise TypeError(f"{name} must be {'an int' if kind is Integral else 'a number'}, not {value!r}")
    if not low <= value <= high or value == math.inf:
        limits = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
        raise ValueError(f"{name} must be {limits}, not {value!r}")


class Sampler:
    """Picks one id from each row of logits: the likeliest, or at a temperature a random one."""

    def __init__(
        self, count: int, temperature: float, top_k: Any, top_p: Any, eos: Any, vocab: int, generator: Any
    ) -> None:
        self.count, self.temperature, self.generator = count, temperature, generator
        self.top_k, self.top_p = vocab if top_k is None else top_k, 1 if top_p is None else top_p
        self.stops = [] if eos is None else list(eos) if isinstance(eos, list | tuple | set) else [eos]
        check_number("max_new_tokens", count, Integral, 0)
        check_number("temperature", temperature, Real, 0)
        check_number("top_k", self.top_k, Integral, 1)
        check_number("top_p", self.top_p, Real, 1e-30, 1)
        for stop in self.stops:
            check_number("eos", stop, Integral, 0, vocab - 1)
        if temperature == 0 and (top_k or top_p):
            raise ValueError("top_k and top_p limit random draws: pass a temperature above 0, such as 1")

    def __call__(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits.flatten(1).argmax(-1, keepdim=True)
        logits = logits.flatten(1).to(torch.promote_types(logits.dtype, torch.float32))
        # With the largest logit at zero, no temperature is small enough to overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k >= logits.shape[-1] and self.top_p == 1:
            return torch.multinomial(logits.softmax(-1), 1, generator=self.generator)
        logits, ids = logits.topk(min(self.top_k, logits.shape[-1]))
        chances = logits.softmax(-1)
        if self.top_p < 1:
            chances[:, 1:].masked_fill_(chances.cumsum(-1)[:, :-1] >= self.top_p, 0)
        return ids.gather(-1, torch.multinomial(chances, 1, generator=self.generator))


def prompt_rows(ids: Tensor | list[Tensor]) -> list[Tensor]:
    is_list = isinstance(ids, list | tuple)
    for part in ids if is_list else [ids]:
        if not isinstance(part, Tensor) or part.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"ids must be int64 or int32 tensors, not {getattr(part, 'dtype', type(part))}")
        if part.ndim != (1 if is_list else 2) or not part.shape[-1]:
            raise ValueError(f"ids must be [B, T] or a list of [T], with T >= 1, not {list(part.shape)}")
    return list(ids)


def require_room_to_generate(rows: list[Tensor], sampler: Sampler, positions: int) -> None:
    """The last token is never read. With `eos`, only running out of positions is an error."""
    length = max(map(len, rows), default=0)
    if not sampler.stops and length + sampler.count - 1 > positions:
        raise ValueError(
            f"the model has {positions} positions, so a prompt of {length} tokens leaves room for "
            f"{max(positions - length + 1, 0)} new ones, not {sampler.count}"
        )


@torch.inference_mode()
def decode_padded(model: Any, step: Any, rows: list[Tensor], sampler: Sampler, cuda_graph: bool) -> Tensor:
    """The new tokens. One step reads all prompts, padded on the left. An ended row repeats its last token."""
    if not rows:
        return torch.empty(0, 0 if sampler.stops else sampler.count)
    width = max(map(len, rows))  # A row's first token pads it, as the model may be unable to read id 0.
    ids = torch.stack([torch.cat((row[:1].expand(width - len(row)), row)) for row in rows])
    cache: Cache = model.new_cache(width + int(min(sampler.count, 1024)))  # `eos` may come early.
    if any(len(row) < width for row in rows):
        cache.padding = ids.new_tensor([[width - len(row)] for row in rows], dtype=torch.int64)
    advance = cache.start_generating(model, step, sampler, cuda_graph)
    parts, stops, ended = [ids], ids.new_tensor(sampler.stops), ids.new_zeros(len(rows), 1, dtype=torch.bool)
    for _ in range(sampler.count):
        parts.append(advance(parts[-1]).to(ids))
        if sampler.stops:
            parts[-1] = torch.where(ended, parts[-2][:, -1:], parts[-1])
            if (ended := torch.isin(parts[-1], stops)).all():
                break
            if cache.padding is not None:
                cache.padding += ended  # An ended row stays in place, so it uses up no table of positions.
    return torch.cat(parts, dim=1)[:, width:]


@torch.inference_mode()
def decode_staggered(model: Any, step: Any, rows: list[Tensor], sampler: Sampler) -> Tensor:
    """For layers that know no padding: long prompts are still being read while short ones are continued."""
    if not rows or not sampler.count:
        return torch.empty(len(rows), 0 if sampler.stops else sampler.count)
    cache: Cache = model.new_cache(max(map(len, rows)) + int(min(sampler.count, 1024)))
    advance = cache.start_generating(model, step, sampler, cuda_graph=False)
    tokens: list[list[int]] = [row.tolist() for row in rows]
    new: list[list[int]] = [[] for _ in rows]
    live = set(range(len(rows)))
    while live:
        start, end = cache.length, min(len(tokens[at]) for at in live)
        parts = [row[start:end] + row[-1:] * (end - max(len(row), start)) for row in tokens]
        picked = advance(rows[0].new_tensor(parts)).flatten().tolist()
        for at in [at for at in live if len(tokens[at]) == end]:
            tokens[at].append(picked[at])
            new[at].append(picked[at])
            if len(new[at]) == sampler.count or picked[at] in sampler.stops:
                live.remove(at)
    longest = max(map(len, new))
    return rows[0].new_tensor([row + row[-1:] * (longest - len(row)) for row in new])


def append_tokens(ids: Prompts, new: Tensor, stops: list[int]) -> Prompts:
    """In a list, each row ends at its own stop."""
    if isinstance(ids, Tensor):
        return torch.cat((ids, new.to(ids)), dim=1)
    ends = (torch.isin(new, new.new_tensor(stops)).cumsum(1) == 0).sum(1) + 1
    return [torch.cat((row, more[:end].to(row))) for row, more, end in zip(ids, new, ends, strict=True)]


class PromptMasks:
    """A model's inputs of bool[B, T]. Where all that are named in `padding` are False, there is no token.

    Those in `inverted` mean the opposite, and are held negated.
    """

    def __init__(
        self, ids: Any, masks: dict[str, Any], padding: list[str], side: str = "left", inverted: Any = ()
    ) -> None:
        self.rows, self.inverted = prompt_rows(ids), inverted
        by_row = {name: self.split(name, mask) for name, mask in masks.items()}
        for at, row in enumerate(self.rows if padding else []):
            is_token = torch.stack([by_row[name][at] for name in padding]).any(0)
            self.rows[at] = row[is_token]
            if not len(self.rows[at]):
                raise ValueError(f"`{padding[0]}` hides every token of prompt {at}")
            for mask in by_row.values():
                mask[at] = mask[at][is_token]
        self.masks = {name: pad_sequence(mask, True, 1, side) for name, mask in by_row.items() if mask}

    def split(self, name: str, mask: Any) -> list[Tensor]:
        if mask is None:
            return [torch.ones_like(row, dtype=torch.bool) for row in self.rows]
        parts = list(mask) if isinstance(mask, list | tuple | Tensor) else []
        if [getattr(part, "shape", None) for part in parts] != [row.shape for row in self.rows]:
            raise ValueError(f"`{name}` must be shaped as `ids` is, with one entry for each token")
        if any(part.dtype != torch.bool and (part != part.bool()).any() for part in parts):
            raise ValueError(f"`{name}` must hold only True and False, or 1 and 0")
        parts = [part.to(row.device, torch.bool) for part, row in zip(parts, self.rows, strict=True)]
        return [~part for part in parts] if name in self.inverted else parts

    def part(self, name: str, ids: Tensor, cache: Cache) -> Tensor:
        """A mask at the positions of a step. It shows each new token."""
        given = self.masks[name][:, cache.length : cache.length + ids.shape[1]]
        shown = F.pad(given, (0, ids.shape[1] - given.shape[1]), value=True)
        return ~shown if name in self.inverted else shown
