"""Keeps calls that are unlike the examples from an engine, whose convolutions would clip their inputs."""

import math
from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netdsl.runtime.engines.runner import Runner, Settings
from netdsl.runtime.freezing.examples import Example
from netdsl.runtime.freezing.rounded import HEADROOM, CalibratedLayer, rounding_inputs

#: An input whose peak is below this share of the examples' would keep too few of its 8 bits.
_FAINTEST = 1 / 8
#: A call's texture is read from one row in so many. A patch is so many pixels of a row.
_ROW_STEP, _PATCH = 8, 16


def note_ranges(model: nn.Module, examples: Sequence[Example]) -> None:
    """The least and the greatest value of each input, and its texture, become part of the model's state."""
    ranges = []
    for name in signature(model.forward).parameters:
        given = [each.inputs[name] for each in examples if name in each.inputs]
        ends = [float(end) for x in given for end in x.aminmax()]
        textures = [_texture(x.numpy(force=True).astype(np.float32), step=1) for x in given]
        peaks = [max((each[at] for each in textures if each[at] >= 0), default=math.nan) for at in range(3)]
        ranges.append((min(ends, default=math.nan), max(ends, default=math.nan), *peaks))
    model.register_buffer("_calibrated_ranges", torch.tensor(ranges))


def runner_for(model: nn.Module, given: Sequence[str], settings: Settings) -> Runner:
    layers = [layer for layer in model.modules() if isinstance(layer, CalibratedLayer)]
    kind = _RangedRunner if any(layer.geometry for layer in layers) else Runner
    return kind(rounding_inputs(model) if layers else model, given, settings)


class _RangedRunner(Runner):
    def __init__(self, model: nn.Module, given: Sequence[str], settings: Settings) -> None:
        super().__init__(model, given, settings)
        ranges = model.get_buffer("_calibrated_ranges").tolist()
        by_name = dict(zip(signature(model.forward).parameters, ranges, strict=True))
        self.ranges = [by_name[name] for name in self.parameters]

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        is_covered = all(_is_covered(x, *ends) for x, ends in zip(inputs, self.ranges, strict=True))
        return super().__call__(inputs) if is_covered else None


def _is_covered(x: Any, low: float, high: float, *texture: float) -> bool:
    """The runner itself hands on what is no valid input."""
    if type(x) is not Tensor or not (x.is_cpu and x.numel() and x.dtype in (torch.float32, torch.uint8)):
        return True
    # In numpy, as torch's threads would go on spinning while the engine needs the cores.
    array = x.numpy(force=True).astype(np.float32, copy=False)
    least, most = float(array.min()), float(array.max())
    is_inside = HEADROOM * min(low, 0) <= least and most <= HEADROOM * max(high, 0)
    if not is_inside or max(most, -least) < _FAINTEST * max(high, -low):
        return False
    peaks = zip(_texture(array, _ROW_STEP), texture, strict=True)
    return not any(peak > HEADROOM * seen for peak, seen in peaks)


def _texture(x: Any, step: int) -> list[float]:
    """An image's sharpest edge across and down, and its strongest patch. NaN for what it does not have.

    Filters respond to these, so they can push inner values out of range while every pixel is within it.
    """
    if x.ndim != 4:
        return [math.nan] * 3
    rows, below = x[:, :, ::step], x[:, :, 1::step]
    count = x.shape[3] // _PATCH
    patches = rows[..., : count * _PATCH].reshape(*rows.shape[:3], count, _PATCH).mean(-1)
    parts = np.diff(rows), below - rows[:, :, : below.shape[2]], patches
    return [float(abs(part).max()) if part.size else math.nan for part in parts]
