"""Turns the sets of live positions into indices for one call, and moves tensors between them."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netdsl.analysis.live_positions import Labelled, Masked, Placed, Positions, Seen, Term
from netdsl.ir.nodes import Value
from netdsl.shapes.dims import evaluate


class Packing:
    """The positions where a `bool[B, T]` is True. A tensor that is packed by it is `[1, count, ...]`."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.index = mask.flatten().nonzero()[:, 0]
        self.count = len(self.index)
        self.is_full, self.share = self.count == mask.numel(), self.count / mask.numel()

    @cached_property
    def lengths(self) -> list[int]:
        return self.mask.sum(1).tolist()

    @cached_property
    def positions(self) -> Tensor:
        """Where each stands in its row."""
        return self.index[None] % self.mask.shape[1]

    def pack(self, x: Tensor) -> Tensor:
        """The first two axes of `x` may broadcast."""
        if x.shape[:2] != self.mask.shape:
            return x.expand(*self.mask.shape, *x.shape[2:])[self.index // self.mask.shape[1], self.positions]
        rows = x.reshape(1, -1, *x.shape[2:])
        return rows if self.is_full else rows.index_select(1, self.index)

    def unpack(self, x: Tensor, filler: int = 0) -> Tensor:
        rows = x.flatten(0, 1)
        if not self.is_full:
            rows = x.new_full((self.mask.numel(), *x.shape[2:]), filler).index_put_((self.index,), rows)
        return rows.reshape(*self.mask.shape, *x.shape[2:])

    def select(self, x: Tensor, superset: "Packing") -> Tensor:
        if superset.count == self.count:
            return x
        return x.index_select(1, torch.searchsorted(superset.index, self.index))


class Packings:
    """Those of one call. `tensors` has its masks and labels, and `sizes` its free dimensions."""

    def __init__(
        self, tensors: Mapping[Value, Tensor], sizes: Mapping[str, int], device: torch.device
    ) -> None:
        self._tensors, self._sizes, self._device = tensors, sizes, device
        self._known: dict[Positions, Packing] = {}
        self._counts: dict[Term, int] = {}
        #: What the attention layers of the call have in common.
        self.rows: dict[object, Any] = {}

    def __getitem__(self, positions: Positions) -> Packing:
        if positions not in self._known:
            grid = [evaluate(size, self._sizes) for size in positions.grid]
            mask = torch.zeros(grid, dtype=torch.bool, device=self._device)
            for term in positions.terms:
                mask |= self._mask(term, mask)
            self._known[positions] = Packing(mask)
        return self._known[positions]

    def least_share(self, positions: Positions) -> float:
        """A lower bound of a set's `share`. It only counts masks and labels, and so is quick."""
        batch, length = (evaluate(size, self._sizes) for size in positions.grid)
        share = 0.0
        for term in positions.terms:
            if isinstance(term, Placed):
                part = len(range(length)[term.start : term.stop : term.step]) / (length or 1)
                share = max(share, part * self.least_share(term.within) if term.within else part)
            elif not isinstance(term, Seen):
                if term not in self._counts:
                    self._counts[term] = int(self._given(term).count_nonzero())
                share = max(share, self._counts[term] / (batch * length or 1))
        return share

    def _given(self, term: Labelled | Masked) -> Tensor:
        if isinstance(term, Masked):
            return self._tensors[term.mask].to(self._device)
        return self._tensors[term.labels].to(self._device) != term.ignore_index

    def _mask(self, term: Term, like: Tensor) -> Tensor:
        if isinstance(term, Labelled | Masked):
            return self._given(term)
        if isinstance(term, Placed):
            mask = torch.zeros_like(like)
            mask[:, term.start : term.stop : term.step] = self[term.within].mask if term.within else True
            return mask
        queries = self[term.queries].mask
        seen = queries.flip(1).cumsum(1).flip(1) > 0 if term.causal else queries.any(1, keepdim=True)
        return seen if term.mask is None else seen & self._tensors[term.mask].to(like.device)


def drops_out(layer: object) -> bool:
    """Whether a module, or one inside it, draws dropout now."""
    parts = [layer] if isinstance(layer, nn.Module) else []
    for part in parts:  # Several times quicker than `modules()`.
        parts += [child for child in part._modules.values() if child is not None]
        rate = part.p if isinstance(part, nn.Dropout) else vars(part).get("dropout")
        if rate and part.training and isinstance(rate, float | int):
            return True
    return False


class DropoutAsUnpacked(TorchFunctionMode):
    """Dropout draws for all positions, so that a seed gives what it gives in the plain build.

    A layer may run on a `chunk` of the packed positions. Its chunks then share a list of what was `drawn`.
    """

    def __init__(
        self, packing: Packing, chunk: slice | None = None, drawn: list[Tensor] | None = None
    ) -> None:
        super().__init__()
        self.packing, self.chunk = packing, chunk or slice(0, packing.count)
        self.drawn, self.calls = [] if drawn is None else drawn, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.dropout or not (kwargs["training"] and 0 < kwargs["p"] < 1):
            return func(*args, **kwargs or {})
        x, rate = args[0], kwargs["p"]
        if x.shape[:2] != (1, self.chunk.stop - self.chunk.start):  # An expert's own tokens.
            return F.dropout(x, rate)
        if self.calls == len(self.drawn):
            noise = F.dropout(x.new_ones(*self.packing.mask.shape, *x.shape[2:]), rate)
            self.drawn.append(self.packing.pack(noise.bool()))
        self.calls += 1
        return x * self.drawn[self.calls - 1][:, self.chunk] * (1 / (1 - rate))
