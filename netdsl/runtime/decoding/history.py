"""Keys and values that a step of one token writes in place, without moving the others."""

import torch
from torch import Tensor

from netdsl.runtime.decoding import plain


class RingHistory(plain.cache.History):
    """A full window is a ring, in which each token replaces the oldest. One query needs no order of keys."""

    oldest = 0
    #: While the history is fixed, the step's position when its first place was written.
    first = 0

    def extend(self, new: Tensor) -> Tensor:
        if self.oldest:
            self.buffer, self.oldest = self.buffer.roll(-self.oldest, -2), 0
        return super().extend(new)

    def append(self, new: Tensor) -> Tensor:
        """Adds one position, and gives all that it can see, in any order."""
        if self.end == self.window:
            self.buffer.narrow(-2, self.oldest, 1).copy_(new)
            self.oldest = (self.oldest + 1) % self.end
            return self.buffer
        return plain.cache.History.extend(self, new)

    def fix(self, room: int, length: int) -> None:
        """Makes room for that many tokens after the first `length`."""
        # GPU kernels want masks in multiples of 16. Hidden places are zeros, as 0 * NaN would be NaN.
        size = (self.end + room + 15) // 16 * 16
        *leading, _, width = self.buffer.shape
        buffer = self.buffer.new_zeros(*leading, min(size, self.window or size), width)
        buffer[..., : self.end, :] = self.buffer[..., : self.end, :].roll(-self.oldest, -2)
        self.buffer, self.oldest, self.first = buffer, 0, length - self.end

    def place_and_seen(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """In a fixed history: where the token at `position` [1] goes, and the places [1, S] that it sees."""
        size, written = self.buffer.shape[-2], position - self.first
        return written % size, torch.arange(size, device=position.device)[None] <= written

    def release(self, length: int) -> None:
        size, written = self.buffer.shape[-2], length - self.first
        self.end, self.oldest = min(written, size), written % size if written > size else 0
