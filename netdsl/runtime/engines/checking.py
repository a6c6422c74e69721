"""Inputs to try a model on, and how far two results are apart."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from netdsl.network import Network
from netdsl.runtime.engines.loading import Unsupported
from netdsl.runtime.exporting.sizes import tracing_sizes
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.sampling import sample_sizes

Reference = Callable[[Sequence[Tensor]], Any]


def tensors_of(result: Any) -> list[Tensor]:
    return list(result.values()) if isinstance(result, Mapping) else [result]


def random_calls(network: Network, reference: Reference, seed: int = 0) -> list[tuple[list[Tensor], Any]]:
    """Inputs at two sizes, with the model's results. They leave torch's random state alone."""
    generator, calls = torch.Generator().manual_seed(seed), []
    least = sample_sizes(network.graph.free, network.graph.requirements, start=1)
    for sizes in (tracing_sizes(network.graph), least):
        if sizes is None:
            continue
        # Only the layers know how large an id may be.
        for ids in (50, 2, 1):
            blanks = example_inputs(network, sizes, "meta")
            inputs = [_random_like(blank, ids, sizes is least, generator) for blank in blanks]
            try:
                calls.append((inputs, reference(inputs)))
                break
            except (IndexError, RuntimeError, ValueError):
                continue
    if not calls:
        raise Unsupported("no random input suits it, so an engine could not be checked")
    return calls


def _random_like(blank: Tensor, ids: int, is_positive: bool, generator: torch.Generator) -> Tensor:
    x = torch.empty_like(blank, device="cpu")
    if x.is_floating_point():
        return (x.uniform_ if is_positive else x.normal_)(generator=generator)
    return (
        x.bernoulli_(0.8, generator=generator)
        if x.dtype is torch.bool
        else x.random_(ids, generator=generator)
    )


def telling(x: Tensor) -> Tensor:
    """Noise in place of a blank or broken input, on which a wrong program could pass for a right one."""
    if not x.is_floating_point() or (x.isfinite().all() and x.min() < x.max()):
        return x
    return _random_like(x, ids=0, is_positive=True, generator=torch.Generator().manual_seed(0))


def distance(found: Sequence[Tensor], expected: Sequence[Tensor], floor: float = 1e-3) -> float:
    """The worst output's error, relative to its norm. Among integers, the share that differ."""
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return math.inf
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        if not differs.any():
            continue
        if theirs.is_floating_point():
            # The floor is for an output that is zero but for rounding.
            norm = theirs.float().nan_to_num(0, 0, 0).norm() + floor * math.sqrt(theirs.numel())
            error = (ours.float() - theirs.float()).where(differs, 0).norm() / norm
        else:
            error = differs.sum() / differs.numel()
        worst = max(worst, error.nan_to_num(math.inf, math.inf).item())
    return worst
