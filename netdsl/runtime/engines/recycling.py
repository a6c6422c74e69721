"""Arrays for results. The system zeroes fresh memory page by page, which can take a tenth of a call."""

import weakref
from collections import deque
from math import prod
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
#: The allocator reuses the memory of fewer numbers by itself.
_LEAST_SIZE = 2**20


class Recycler:
    """For one output. It keeps the memory of the last large result that nothing refers to any more."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.spare = dtype, deque[Any](maxlen=1)

    def take(self, shape: tuple[int, ...]) -> Array:
        if (size := prod(shape)) < _LEAST_SIZE:
            return np.empty(shape, self.dtype)
        try:
            block: Array = self.spare.pop()
        except IndexError:
            block = np.empty(size, self.dtype)
        if not size <= block.size <= 2 * size:
            block = np.empty(size, self.dtype)
        return block[:size].reshape(shape)

    def lend(self, taken: Array) -> Array:
        """The caller's array, as the engine holds on to the one that it wrote."""
        if taken.base is None:
            return taken
        # A view of a plain view would refer to the block, and not keep `lent` alive.
        lent = np.frombuffer(taken.data, self.dtype)
        weakref.finalize(lent, self.spare.append, taken.base)
        return lent.reshape(taken.shape)
