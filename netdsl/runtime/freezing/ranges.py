"""Keeps calls that are unlike the examples from an engine, whose convolutions would clip their inputs."""

import math
from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from netdsl.runtime.engines.runner import Runner, Settings
from netdsl.runtime.freezing.examples import Example
from netdsl.runtime.freezing.rounded import HEADROOM, CalibratedLayer, rounding_inputs

#: An input whose peak is below this share of the examples' would keep too few of its 8 bits.
_FAINTEST = 1 / 8


def note_ranges(model: nn.Module, examples: Sequence[Example]) -> None:
    """The least and the greatest value of each input become part of the model's state."""
    ranges = []
    for name in signature(model.forward).parameters:
        given = [each.inputs[name] for each in examples if name in each.inputs]
        ends = [float(end) for x in given for end in x.aminmax()]
        ranges.append((min(ends, default=math.nan), max(ends, default=math.nan)))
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


def _is_covered(x: Any, low: float, high: float) -> bool:
    """The runner itself hands on what is no valid input."""
    if type(x) is not Tensor or not (
        x.is_cpu and x.numel() and (x.is_floating_point() or x.dtype is torch.uint8)
    ):
        return True
    least, most = map(float, x.detach().aminmax())
    is_inside = HEADROOM * min(low, 0) <= least and most <= HEADROOM * max(high, 0)
    return is_inside and max(most, -least) >= _FAINTEST * max(high, -low)
