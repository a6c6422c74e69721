"""Keys and values that a step writes in place, without moving the others."""

import torch
from torch import Tensor


class History:
    """Tensors [..., T, d], written one after another. With a `window`, only that many positions are kept.

    A full window is a ring, in which each token replaces the oldest. One query needs no order of keys.
    """

    def __init__(self, like: Tensor, capacity: int, window: int | None) -> None:
        self.buffer = like.new_empty(*like.shape[:-2], 0, like.shape[-1])
        self.capacity, self.window = capacity, window
        self.end = self.oldest = 0
        #: While the history is fixed, the step's position when its first place was written.
        self.first = 0

    def extend(self, new: Tensor) -> Tensor:
        """Adds positions, and gives all that the new ones can see, in order."""
        if self.oldest:
            self.buffer, self.oldest = self.buffer.roll(-self.oldest, -2), 0
        start, end = self.end, self.end + new.shape[-2]
        if self.window and end > self.window:
            seen = torch.cat((self.buffer[..., max(start - self.window + 1, 0) : start, :], new), dim=-2)
            self.buffer, self.end = seen[..., -self.window :, :].clone(), self.window
            return seen
        if end > self.buffer.shape[-2]:
            size, old = max(self.capacity, start + end), self.buffer[..., :start, :]
            self.buffer = new.new_empty(*new.shape[:-2], min(size, self.window or size), new.shape[-1])
            self.buffer[..., :start, :] = old
        self.buffer.narrow(-2, start, end - start).copy_(new)
        self.end = end
        return self.buffer.narrow(-2, 0, end)

    def replace_oldest(self, new: Tensor) -> Tensor:
        """Adds one position to a full window, and gives all that it can see, in any order."""
        self.buffer.narrow(-2, self.oldest, 1).copy_(new)
        self.oldest = (self.oldest + 1) % self.end
        return self.buffer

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
