"""RoPE in few kernels, from a table that layers share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .embedding import token_positions
from .rotary import Rotary, rotate_halves


class RealTurns(NamedTuple):
    """Three kernels, in any dtype. There is a cosine for each feature, and a sine for each pair."""

    cos: Tensor
    sin: Tensor
    are_halves: bool

    def turn(self, x: Tensor, back: bool = False) -> Tensor:
        out, sign = x * self.cos, -1 if back else 1
        (a, b), (new_a, new_b) = (
            y.chunk(2, -1) if self.are_halves else (y[..., ::2], y[..., 1::2]) for y in (x, out)
        )
        new_a.addcmul_(b, self.sin, value=-sign)
        new_b.addcmul_(a, self.sin, value=sign)
        return out

    def arranged(self, weights: Sequence[Any], back: bool = False) -> list[Any]:
        return list(weights)


class ComplexTurns(NamedTuple):
    """One complex product of neighbouring features. Going forward, it overwrites its input."""

    angles: Tensor
    opposite: Tensor
    are_halves: bool

    def turn(self, x: Tensor, back: bool = False) -> Tensor:
        if back:
            pairs = torch.view_as_complex(torch.unflatten(x.transpose(1, 2).contiguous(), -1, (-1, 2)))
            return torch.view_as_real(pairs.transpose(1, 2) * self.opposite).flatten(-2)
        torch.view_as_complex(torch.unflatten(x, -1, (-1, 2))).mul_(self.angles)
        return x

    def arranged(self, weights: Sequence[Any], back: bool = False) -> list[Any]:
        """Makes neighbours of each head's halves in the weights and biases of the queries and keys.

        Scores do not depend on the order of the features.
        """
        group = (2, self.angles.shape[1])[:: -1 if back else 1]
        return [
            w.unflatten(0, (-1, *group)).transpose(1, 2).flatten(0, 2)
            if self.are_halves and at < 4 and w is not None
            else w
            for at, w in enumerate(weights)
        ]


def settings_of(part: Any) -> object:
    """Equal for two modules without weights that were built alike."""
    attributes = getattr(part, "__dict__", None)
    if not attributes:
        return part
    public = [value for name, value in attributes.items() if not name.startswith("_")]
    return type(part), *map(settings_of, [*public, *attributes.get("_modules", {}).values()])


TURNS: dict[object, RealTurns | ComplexTurns] = {}


def shared_turns(rope: Rotary, x: Tensor, dtype: torch.dtype, may_reorder: bool) -> RealTurns | ComplexTurns:
    """For the heads, of this dtype, that are projected from x [B, T, D]."""
    are_halves = rope.rotate is rotate_halves
    # Reordering the weights pays only if the activations are larger.
    can_pair = not are_halves or (may_reorder and x.shape[0] * x.shape[1] >= 2 * x.shape[2])
    is_complex = can_pair and x.is_cpu and dtype.itemsize >= 4
    key = settings_of(rope), x.shape[1], dtype, x.device, is_complex
    # A CUDA graph would go on reading a table that has since been freed.
    tables = {} if x.is_cuda and torch.cuda.is_current_stream_capturing() else TURNS
    if (turns := tables.get(key)) is None:
        if len(tables) >= 4:
            tables.clear()
        cos, sin = (table.to(dtype) for table in rope.cos_and_sin(token_positions(x)))
        if is_complex:
            turns = ComplexTurns(torch.complex(cos, sin), torch.complex(cos, -sin), are_halves)
        else:
            turns = RealTurns(
                cos.repeat(1, 2) if are_halves else cos.repeat_interleave(2, 1), sin, are_halves
            )
        tables[key] = turns
    return turns
