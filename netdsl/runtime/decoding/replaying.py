"""Decoding on a CUDA GPU, where launching a step's kernels from Python takes longer than running them.

The cache is fixed for some steps: its tensors keep their size and place, and the position is a tensor. Every
step then launches the same kernels, so one is captured as a CUDA graph, and the others replay it.
"""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from netdsl.runtime.decoding import plain
from netdsl.runtime.hooks import is_bare

if TYPE_CHECKING:
    from netdsl.runtime.decoding.cache import FastCache

# torch allows one capture at a time, and no random draws on the GPU during it.
CAPTURE_LOCK = threading.Lock()
# A capture takes as long as a few steps. With more room, attention reads more empty places.
FEWEST_REPLAYS, MOST_REPLAYS = 8, 512

#: Their kernels depend on the data, or on the number of keys.
_IRREGULAR = (
    plain.experts.MixtureOfExperts,
    plain.latent_attention.LatentAttention,
    plain.position_bias.Alibi,
    plain.position_bias.BucketBias,
)
#: Each thread's latest graph for each stream. It is never replayed again, so the next one takes its memory.
_latest = threading.local()


def can_replay(model: nn.Module) -> bool:
    """A replay runs no Python, so the model must hold no hook, nor a layer whose code is unknown."""
    first = next(model.parameters(), None)
    if first is None or not has_graphs(first.device):
        return False
    known = (type(model).__module__, "torch.nn.", "netdsl.")
    return all(weight.device == first.device for weight in model.parameters()) and all(
        is_bare(layer)
        and type(layer).__module__.startswith(known)
        and not plain.extends(type(layer), *_IRREGULAR)
        for layer in model.modules()
    )


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


@cache
def side_stream(device: torch.device) -> Any:
    """Each stream gets a workspace from cuBLAS, so all captures use one."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def captured(run: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], None], Tensor]:
    """The result of one real run, a function that repeats its kernels, and the tensor that those fill."""
    with CAPTURE_LOCK, torch.cuda.device(device):
        main, side, graph = torch.cuda.current_stream(), side_stream(device), torch.cuda.CUDAGraph()
        graphs = vars(_latest).setdefault("graphs", {})
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                expected = run()
                # `torch.cuda.graph` would wait for the whole device, and empty the allocator's cache.
                pool = graphs[main].pool() if main in graphs else None
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    result = run()
                finally:
                    graph.capture_end()
        finally:
            main.wait_stream(side)
        graphs[main] = graph
    return expected, graph.replay, result


class Replayer:
    """Stands in for `step` in one call of `generate`, which takes at most `steps` steps."""

    def __init__(self, step: Callable[..., Tensor], steps: int) -> None:
        self.step, self.steps, self.left, self.has_failed = step, steps, 0, False

    def __call__(self, ids: Tensor, cache: "FastCache") -> Tensor:
        """The result lasts until the next call."""
        self.steps -= 1
        if not self.left:
            cache.release()
            can_fix = not self.has_failed and cache.can_fix()
            room = int(min(self.steps + 1, MOST_REPLAYS, plain.cache.room_left(cache))) if can_fix else 0
            if room <= FEWEST_REPLAYS or not self.capture(ids, cache, room):
                return self.step(ids, cache)
        else:
            assert cache.position is not None
            self.ids.copy_(ids)
            cache.position.fill_(cache.length)
            self.replay()
        self.left, cache.length = self.left - 1, cache.length + 1
        return self.result

    def capture(self, ids: Tensor, cache: "FastCache", room: int) -> bool:
        """Whether the first replay gave what the step does. Both write the same place of the cache."""
        self.ids, length = ids.clone(), cache.length
        cache.fix(room, ids.device)

        def run() -> Tensor:
            try:
                return self.step(self.ids, cache)
            finally:
                cache.length, cache.count = length, 0

        try:
            expected, self.replay, self.result = captured(run, ids.device)
            self.replay()
            error = torch.where(self.result == expected, 0, self.result - expected).abs().max()
            if not error <= 0.05 * expected.nan_to_num(0, 0, 0).abs().max():
                raise RuntimeError("its replay gave other logits")
        except RuntimeError as problem:
            warnings.warn(f"decoding goes on without a CUDA graph: {problem}", stacklevel=2)
            cache.release()
            self.has_failed = True
            return False
        self.left = room
        return True
