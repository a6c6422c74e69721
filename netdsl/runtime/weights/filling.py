"""Moves a checkpoint's values into a model's tensors."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netdsl.checkpoints.errors import disagreement, overflow
from netdsl.checkpoints.fit import Fit, Transfer
from netdsl.runtime.weights.adapting import adapt, space_for
from netdsl.runtime.weights.reading import Checkpoint

_MOST_READERS = 4


class Window(NamedTuple):
    """A view of a weight, laid out like the stretch of a stored tensor that fills it."""

    view: Tensor
    axis: int
    start: int

    def overlap(self, first_row: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The parts of the view and of a run of stored rows that belong together."""
        if self.axis:
            columns = rows.narrow(self.axis, self.start, self.view.shape[self.axis])
            return self.view[first_row : first_row + len(rows)], columns
        ours, theirs = self.view[max(0, first_row - self.start) :], rows[max(0, self.start - first_row) :]
        return ours[: len(theirs)], theirs[: len(ours)]


@torch.no_grad()
def fill(model: nn.Module, checkpoint: Checkpoint, fit: Fit) -> None:
    weights = model.state_dict(keep_vars=True)
    stored = {key: space_for(weights[key], resizing.old) for key, resizing in fit.resized.items()}
    targets = {key: stored.get(fit.owner(key), weight) for key, weight in weights.items()}
    fill_tensors(targets, checkpoint, fit, fit.transfers)
    for key, old in stored.items():
        layer = model.get_submodule(key.rpartition(".")[0])
        adapt(weights[key], old, fit.resized[key], is_transposed=getattr(layer, "transposed", False) is True)


def fill_tensors(
    tensors: dict[str, Tensor], checkpoint: Checkpoint, fit: Fit, chosen: list[Transfer]
) -> None:
    # Most of a read is the system mapping fresh pages, which threads do side by side.
    readers = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS))
    try:
        _transfer(tensors, checkpoint, fit, chosen, readers)
    finally:
        readers.shutdown(cancel_futures=True)


def is_plain(transfer: Transfer, shape: tuple[int, ...], fit: Fit) -> bool:
    """Whether the stored tensor, of this shape, has the weight's elements in the weight's order."""
    is_cut = transfer.route.split or transfer.region.cuts or fit.owner(transfer.key) in fit.resized
    return transfer.route.axes(len(shape)) == tuple(range(len(shape))) and not (is_cut or transfer.added)


def _transfer(
    tensors: dict[str, Tensor], checkpoint: Checkpoint, fit: Fit, chosen: list[Transfer], readers: Executor
) -> None:
    copies, reads = set(fit.copies), list[Future[None]]()

    def submit(*call: Any) -> None:
        reads.append(readers.submit(*call))

    def finish_reads() -> None:
        while reads:
            reads.pop().result()

    for source, group in groupby(chosen, key=lambda transfer: transfer.source):
        transfers = list(group)
        checkpoint.prepare(source, fit)
        first, shape = transfers[0], checkpoint.stored[source].shape
        if first.added:
            checkpoint.keep_original(source)
        is_whole = is_plain(first, shape, fit) and first not in copies
        if is_whole and checkpoint.read_whole(source, tensors[first.key], submit):
            continue
        if not copies.isdisjoint(transfers):
            finish_reads()
        # A weight in another memory format, such as channels-last, may have no view of the part's shape.
        regions = {each: tensors[each.key][each.region.subscript] for each in transfers}
        parts = {each: region.reshape(each.shape) for each, region in regions.items()}
        windows = [(each, window) for each in transfers for window in _windows(each, parts[each], shape)]
        for first_row, rows in checkpoint.chunks(source):
            for transfer, window in windows:
                ours, theirs = window.overlap(first_row, rows)
                if transfer.added:
                    theirs = theirs.double() + transfer.added
                take(ours, theirs, transfer, fit, checkpoint.name, is_copy=transfer in copies)
        for transfer, part in parts.items():
            if part.data_ptr() != (region := regions[transfer]).data_ptr():
                region.copy_(part.view(region.shape))
    finish_reads()


def take(ours: Tensor, theirs: Tensor, transfer: Transfer, fit: Fit, name: str, *, is_copy: bool) -> None:
    """A second copy of a tied weight is only compared."""
    if not is_copy:
        _copy(ours, theirs)
        if ours.dtype == torch.float16 and _has_overflowed(ours, theirs):
            raise overflow(fit, transfer, name)
    elif not torch.allclose(ours, theirs.to(ours), rtol=0, atol=0, equal_nan=True):
        raise disagreement(fit, transfer, name)


def _copy(ours: Tensor, theirs: Tensor) -> None:
    if ours.ndim == 2 and ours.stride(0) == 1 and ours.stride(1) > 1:
        # torch transposes in cache-sized blocks only into a contiguous tensor, which is worth a second copy.
        ours, theirs = ours.t(), theirs.contiguous().t().contiguous()
    ours.copy_(theirs)


def _has_overflowed(ours: Tensor, theirs: Tensor) -> bool:
    return bool(ours.isinf().any()) and not theirs.double().isinf().any()


def _windows(transfer: Transfer, part: Tensor, stored_shape: tuple[int, ...]) -> Iterator[Window]:
    axes = transfer.route.axes(len(stored_shape))
    view = part.permute([axes.index(axis) for axis in range(len(axes))]) if axes else part.view(1)
    if split := transfer.route.split:
        axis = axes[split.axis]
        for number, share in enumerate(view.chunk(split.groups, axis)):
            yield Window(share, axis, number * stored_shape[axis] // split.groups + transfer.start)
    else:
        yield Window(view, 0, 0)
