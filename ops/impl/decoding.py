import math
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .cache import Cache

Prompts = TypeVar("Prompts", Tensor, list[Tensor])


class Sampler:
    """Picks the ids that continue the `rows`: the likeliest, or at a temperature random ones."""

    def __init__(
        self, rows: Any, vocab: int, count: int, temperature: float, k: Any, p: Any, eos: Any, generator: Any
    ) -> None:
        self.rows, self.count, self.temperature, self.generator = rows, count, temperature, generator
        self.top_k, self.top_p = vocab if k is None else k, 1 if p is None else p
        self.stops = [] if eos is None else list(eos) if isinstance(eos, list | tuple | set) else [eos]
        if not (count >= 0 and 0 <= temperature < math.inf and self.top_k >= 1 and 0 < self.top_p <= 1):
            raise ValueError("needs max_new_tokens >= 0, 0 <= temperature < inf, top_k >= 1, 0 < top_p <= 1")
        if not all(0 <= stop < vocab for stop in self.stops):
            raise ValueError(f"eos must be from 0 to {vocab - 1}, not {eos!r}")
        if temperature == 0 and (k or p):
            raise ValueError("top_k and top_p limit random draws: pass a temperature above 0, such as 1")

    def __call__(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits.flatten(1).argmax(-1, keepdim=True)
        logits = logits.flatten(1).to(torch.promote_types(logits.dtype, torch.float32))
        # With the largest logit at zero, no temperature is small enough to overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k >= logits.shape[-1] and self.top_p == 1:
            return self.draw(logits.softmax(-1))
        logits, ids = logits.topk(min(self.top_k, logits.shape[-1]))
        chances = logits.softmax(-1)
        if self.top_p < 1:
            chances[:, 1:].masked_fill_(chances.cumsum(-1)[:, :-1] >= self.top_p, 0)
        return ids.gather(-1, self.draw(chances))

    def draw(self, chances: Tensor) -> Tensor:
        return torch.multinomial(chances, 1, generator=self.generator)

    def goes_on(self, ids: Tensor, live: Tensor) -> Tensor:
        """Which of the `live` rows [B, 1] do not stop with their new `ids`."""
        return live & ~torch.isin(ids, ids.new_tensor(self.stops)) if self.stops else live

    def append(self, ids: Prompts, new: Tensor) -> Prompts:
        """In a list, each row ends at its own stop."""
        if isinstance(ids, Tensor):
            return torch.cat((ids, new.to(ids)), dim=1)
        ends = (torch.isin(new, new.new_tensor(self.stops)).cumsum(1) == 0).sum(1) + 1
        return [torch.cat((row, more[:end].to(row))) for row, more, end in zip(ids, new, ends, strict=True)]


def prompt_rows(ids: Tensor | list[Tensor]) -> list[Tensor]:
    is_list = isinstance(ids, list | tuple)
    for part in ids if is_list else [ids]:
        if not isinstance(part, Tensor) or part.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"ids must be int64 or int32 tensors, not {getattr(part, 'dtype', type(part))}")
        if part.ndim != (1 if is_list else 2) or not part.shape[-1]:
            raise ValueError(f"ids must be [B, T] or a list of [T], with T >= 1, not {list(part.shape)}")
    return list(ids)


def mask_rows(name: str, mask: Any, rows: list[Tensor]) -> list[Tensor]:
    parts = list(mask) if isinstance(mask, list | tuple | Tensor) else []
    if [getattr(part, "shape", None) for part in parts] != [row.shape for row in rows]:
        raise ValueError(f"`{name}` must be shaped as `ids` is, with one entry for each token")
    if any(part.dtype != torch.bool and (part != part.bool()).any() for part in parts):
        raise ValueError(f"`{name}` must hold only True and False, or 1 and 0")
    return [part.to(row.device, torch.bool) for part, row in zip(parts, rows, strict=True)]


def without_padding(rows: list[Tensor], name: str, mask: Any) -> list[Tensor]:
    if mask is not None:
        rows = [row[is_token] for row, is_token in zip(rows, mask_rows(name, mask, rows), strict=True)]
    if 0 in (lengths := list(map(len, rows))):
        raise ValueError(f"`{name}` hides every token of prompt {lengths.index(0)}")
    return rows


def require_room_to_generate(sampler: Sampler, positions: int) -> None:
    """The last token is never read. With `eos`, only running out of positions is an error."""
    length = max(map(len, sampler.rows), default=0)
    if not sampler.stops and length + sampler.count - 1 > positions:
        raise ValueError(
            f"the model has {positions} positions, so a prompt of {length} tokens leaves room for "
            f"{max(positions - length + 1, 0)} new ones, not {sampler.count}"
        )


@torch.inference_mode()
def decode_padded(model: Any, step: Any, sampler: Sampler, cuda_graph: bool) -> Tensor:
    """The new tokens. One step reads all prompts, padded on the left. An ended row repeats its last token."""
    if not (rows := sampler.rows):
        return torch.empty(0, 0 if sampler.stops else sampler.count)
    width = max(map(len, rows))  # A row's first token pads it, as the model may be unable to read id 0.
    ids = torch.stack([torch.cat((row[:1].expand(width - len(row)), row)) for row in rows])
    cache: Cache = model.new_cache(width + int(min(sampler.count, 1024)))  # `eos` may come early.
    if any(len(row) < width for row in rows):
        cache.padding = ids.new_tensor([[width - len(row)] for row in rows], dtype=torch.int64)
    advance = cache.start_generating(model, step, sampler, cuda_graph)
    parts, live = [ids], ids.new_ones(len(rows), 1, dtype=torch.bool)
    while len(parts) <= sampler.count and (not sampler.stops or live.any()):
        parts.append(torch.where(live, advance(parts[-1]).to(ids), parts[-1][:, -1:]))
        live = sampler.goes_on(parts[-1], live)
        if cache.padding is not None:
            cache.padding += ~live  # An ended row stays in place, so it uses up no table of positions.
    return torch.cat(parts, dim=1)[:, width:]


@torch.inference_mode()
def decode_staggered(model: Any, step: Any, sampler: Sampler) -> Tensor:
    """For layers that know no padding: long prompts are still being read while short ones are continued."""
    rows: list[Tensor] = sampler.rows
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
        picked = advance(rows[0].new_tensor(parts))
        is_due = [at in live and len(row) == end for at, row in enumerate(tokens)]
        goes_on = sampler.goes_on(picked, picked.new_tensor(is_due, dtype=torch.bool)[:, None])
        for at in [at for at in live if is_due[at]]:
            new[at].append(int(picked[at]))
            tokens[at].append(new[at][-1])
            if len(new[at]) == sampler.count or not goes_on[at]:
                live.remove(at)
    longest = max(map(len, new))
    return rows[0].new_tensor([row + row[-1:] * (longest - len(row)) for row in new])


class PromptMasks:
    """A model's inputs of bool[B, T]. Where all that are named in `padding` are False, there is no token.

    Those in `inverted` mean the opposite, and are held negated.
    """

    def __init__(
        self, ids: Any, masks: dict[str, Any], padding: list[str], side: str = "left", inverted: Any = ()
    ) -> None:
        self.rows, self.inverted = prompt_rows(ids), inverted
        by_row = {name: self.split(name, mask) for name, mask in masks.items()}
        if hiding := [by_row[name] for name in padding]:
            is_token = [torch.stack(row).any(0) for row in zip(*hiding, strict=True)]
            self.rows = without_padding(self.rows, padding[0], is_token)
            by_row = {name: without_padding(mask, name, is_token) for name, mask in by_row.items()}
        self.masks = {name: pad_sequence(mask, True, 1, side) for name, mask in by_row.items() if mask}

    def split(self, name: str, mask: Any) -> list[Tensor]:
        if mask is None:
            return [torch.ones_like(row, dtype=torch.bool) for row in self.rows]
        parts = mask_rows(name, mask, self.rows)
        return [~part for part in parts] if name in self.inverted else parts

    def part(self, name: str, ids: Tensor, cache: Cache) -> Tensor:
        """A mask at the positions of a step. It shows each new token."""
        given = self.masks[name][:, cache.length : cache.length + ids.shape[1]]
        shown = F.pad(given, (0, ids.shape[1] - given.shape[1]), value=True)
        return ~shown if name in self.inverted else shown
