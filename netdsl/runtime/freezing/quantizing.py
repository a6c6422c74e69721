"""Replaces layers by ones of lower precision, except those that the results are most sensitive to."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netdsl.runtime.freezing.accuracy import Accuracy, accuracy_of, centred_parts
from netdsl.runtime.freezing.calibrating import InputStatistics, Layer, smoothing_gains
from netdsl.runtime.freezing.examples import Example, results_of
from netdsl.runtime.freezing.int8 import Int8Linear
from netdsl.runtime.freezing.rounded import BFloat16Layer, CalibratedLayer, rounding_inputs
from netdsl.runtime.hooks import is_customized, kind_of

#: Relative errors of the outputs. Above the first, some layers stay in float. Above the second, as many as
#: it takes.
_SMALL, _LARGE = 0.01, 0.1
#: The share of the multiply-adds that may stay in float, unless the error is large.
_BUDGET = 0.15
#: A layer stays in float if its share of the error left is this many times its share of the multiply-adds.
_SENSITIVE = 3
#: Sensitivity takes a backward pass, which holds all activations.
_ROWS = 4
#: So many entries of an output show its spread well.
_ENTRIES = 1024
#: Weights that lose this share of themselves are too faint for the scale of their rows.
_FAINT = 0.2


def quantize(
    model: nn.Module, dtype: str, examples: Sequence[Example], are_real: bool, calibrate: bool
) -> Accuracy | None:
    """Changes the model in place. With `calibrate`, int8 also holds for activations and convolutions."""
    places = _places(model, (nn.Linear, nn.Conv2d) if calibrate or dtype == "bfloat16" else (nn.Linear,))
    paths = {layer: path for path, layer in model.named_modules()}
    rounded: dict[Layer, nn.Module]
    if dtype == "bfloat16":
        rounded = {layer: BFloat16Layer(layer) for layer in places}
    elif calibrate:
        rounded = _calibrated(model, places, examples)
    else:
        rounded = {layer: Int8Linear(layer) for layer in places if isinstance(layer, nn.Linear)}

    def measured(kept: Collection[Layer]) -> Accuracy | None:
        for layer, replacement in rounded.items():
            for parent, name in places[layer]:
                setattr(parent, name, layer if layer in kept else replacement)
        in_float = tuple(paths[layer] for layer in rounded if layer in kept)
        return (
            accuracy_of(partial(results_of, rounding_inputs(model)), examples, in_float) if examples else None
        )

    if not are_real:
        # Random inputs cannot show whether faint weights meet large features, as those of a table may be.
        takes_floats = any(x.is_floating_point() for each in examples for x in each.inputs.values())
        return measured(
            {layer for layer, new in rounded.items() if takes_floats and _loses_a_column(layer, new)}
        )
    effects = _effects(model, rounded, examples)
    accuracy = measured(_most_sensitive(effects, _SMALL, _BUDGET, _SENSITIVE))
    if accuracy and accuracy.error > _LARGE:
        # Estimates are of the first order, so they are scaled to what was measured.
        estimate = math.sqrt(
            sum(e.squared for layer, e in effects.items() if paths[layer] not in accuracy.in_float)
        )
        kept = _most_sensitive(effects, _LARGE / 2 * estimate / accuracy.error, budget=1, ratio=0)
        if len(kept) < len(rounded):
            accuracy = measured(kept)
    return accuracy


def _loses_a_column(layer: Layer, rounded: Any) -> bool:
    exact = layer.weight.float()
    return bool(((rounded.weight - exact).norm(dim=0) > _FAINT * exact.norm(dim=0)).any())


def _places(model: nn.Module, kinds: tuple[type, ...]) -> dict[Any, list[tuple[nn.Module, str]]]:
    """The plain layers that generated code calls, each with its parents. Those in other code stay."""
    places: dict[Any, list[tuple[nn.Module, str]]] = {}
    for parent in model.modules():
        if type(parent).__module__ == type(model).__module__ or type(parent) is nn.ModuleList:
            children: dict[str, Any] = parent._modules
            for name, child in children.items():
                is_plain = child is not None and kind_of(child) in kinds and not is_customized(child)
                if (
                    is_plain
                    and getattr(child, "padding_mode", "zeros") == "zeros"
                    and child.weight.isfinite().all()
                ):
                    places.setdefault(child, []).append((parent, name))
    return places


@contextmanager
def _watching(layers: Iterable[Layer], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(lambda layer, x, out: hook(layer, x[0], out)))
        yield


def _calibrated(model: nn.Module, layers: Collection[Layer], examples: Sequence[Example]) -> dict[Layer, Any]:
    """A layer of which the examples show nothing usable is left out."""
    seen = {layer: InputStatistics(layer) for layer in layers}
    with _watching(layers, lambda layer, x, out: seen[layer].add(x) if x.numel() else None):
        for example in examples:
            results_of(model, example.inputs)
    gains = smoothing_gains([each for each in seen.values() if each.is_usable()])
    return {layer: CalibratedLayer(layer, seen[layer], each) for layer, each in gains.items()}


class _Effect(NamedTuple):
    #: What rounding a layer adds to the square of the outputs' relative error.
    squared: float
    multiply_adds: int


def _effects(
    model: nn.Module, rounded: dict[Layer, nn.Module], examples: Sequence[Example]
) -> dict[Layer, _Effect]:
    """Each layer's rounding error is added through a gate at zero. One backward pass then weighs them all."""
    gates: list[tuple[Layer, Tensor, int]] = []

    def add_gate(layer: Layer, x: Tensor, out: Tensor) -> Tensor:
        with torch.no_grad():
            error = rounding_inputs(rounded[layer])(x.detach()) - out
        gate = out.new_zeros(len(layer.weight), *[1] * (layer.weight.ndim - 2), requires_grad=True)
        gates.append((layer, gate, out.numel() * layer.weight[0].numel()))
        return torch.addcmul(out, gate, error)

    inputs, generator = _few_rows(model, examples[0]), torch.Generator().manual_seed(0)
    with _watching(rounded, add_gate), torch.enable_grad():
        outputs = results_of(model, inputs)
        projections = [
            (part * torch.randn(part.shape, generator=generator).to(part)).sum() / spread
            for name, out in outputs.items()
            if out.requires_grad
            for part, spread in _parts_with_spreads(
                out, (each.results[name] for each in examples if name in each.results)
            )
        ]
        if not projections or not gates:
            return {}
        slopes = torch.autograd.grad(projections, [gate for _, gate, _ in gates], materialize_grads=True)
    effects = dict.fromkeys(rounded, _Effect(0.0, 0))
    for (layer, _, cost), slope in zip(gates, slopes, strict=True):
        squared = slope.float().square().sum().nan_to_num().item()
        effects[layer] = _Effect(effects[layer].squared + squared, effects[layer].multiply_adds + cost)
    return effects


def _few_rows(model: nn.Module, example: Example) -> dict[str, Tensor]:
    """All of them if a program fixes its batch, or its first axis is none, as with the nodes of a graph."""
    few = {name: x[:_ROWS] if x.ndim else x for name, x in example.inputs.items()}
    try:
        results_of(model, few)
    except (IndexError, RuntimeError, ValueError):
        return example.inputs
    return few


def _parts_with_spreads(out: Tensor, others: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """The norm that each part's error is relative to. A few rows would not show it."""
    pooled = out.flatten()
    for other in others:
        if len(pooled) < _ENTRIES:
            pooled = torch.cat((pooled, other.flatten()))
    for part in centred_parts(pooled, pooled.detach()):
        finite = part.nan_to_num(0, 0, 0)
        if spread := finite.detach().norm() * math.sqrt(out.numel() / pooled.numel()):
            yield finite, spread


def _most_sensitive(effects: dict[Layer, _Effect], goal: float, budget: float, ratio: float) -> set[Layer]:
    """Those that remove the most error for their cost, until the rest are estimated to be within `goal`."""
    left = sum(effect.squared for effect in effects.values())
    whole, kept = sum(effect.multiply_adds for effect in effects.values()), set[Layer]()
    for layer in sorted(
        effects, key=lambda layer: -effects[layer].squared / (effects[layer].multiply_adds + 1)
    ):
        squared, share = effects[layer].squared, effects[layer].multiply_adds / max(whole, 1)
        if left > goal**2 and share <= budget + 1e-9 and squared > ratio * share * left:
            kept.add(layer)
            left, budget = left - squared, budget - share
    return kept
