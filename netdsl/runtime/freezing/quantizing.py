"""Replaces layers by ones of lower precision, except those that the results are most sensitive to."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netdsl.runtime.engines.checking import distance
from netdsl.runtime.freezing.calibrating import InputStatistics, Layer, smoothing_gains
from netdsl.runtime.freezing.examples import Example, results_of
from netdsl.runtime.freezing.int8 import Int8Linear
from netdsl.runtime.freezing.rounded import BFloat16Layer, CalibratedLayer, rounding_inputs
from netdsl.runtime.hooks import is_customized, kind_of

#: Relative errors of the outputs. Above the first, some layers stay in float. Above the second, as many as
#: it takes. A result above the third is refused.
_SMALL, _LARGE, _FAR_OFF = 0.01, 0.1, 0.2
#: The share of the multiply-adds that may stay in float, unless the error is large.
_BUDGET = 0.15
#: A layer stays in float if its share of the error left is this many times its share of the multiply-adds.
_SENSITIVE = 3
#: Sensitivity takes a backward pass, which holds all activations.
_ROWS = 4
#: Fewer entries may lie close together by chance.
_FEW = 8


class Accuracy(NamedTuple):
    """What quantising cost, on the examples or else on random inputs."""

    #: The worst output's error, relative to its standard deviation.
    error: float
    #: How often the largest entry along the last axis of the first output is still the same one.
    top_class_kept: float
    #: The paths of the layers that were too sensitive.
    in_float: tuple[str, ...]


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
        return accuracy_of(rounding_inputs(model), examples, in_float) if examples else None

    effects = _effects(model, rounded, examples[0]) if are_real else {}
    accuracy = measured(_most_sensitive(effects, _SMALL, _BUDGET, _SENSITIVE))
    if accuracy and accuracy.error > _LARGE and are_real:
        # Estimates are of the first order, so they are scaled to what was measured.
        estimate = math.sqrt(
            sum(e.squared for layer, e in effects.items() if paths[layer] not in accuracy.in_float)
        )
        kept = _most_sensitive(effects, _LARGE / 2 * estimate / accuracy.error, budget=1, ratio=0)
        if len(kept) < len(rounded):
            accuracy = measured(kept)
    return accuracy


def require_close(accuracy: Accuracy, dtype: str, are_real: bool) -> None:
    if accuracy.error > _FAR_OFF:
        inputs, advice = ("the examples", "") if are_real else ("random inputs", "pass examples=, ")
        milder = 'try quantize="bfloat16", ' if dtype == "int8" else ""
        raise ValueError(
            f"{dtype} changes this model's results by {accuracy.error:.0%} on {inputs}, and more than "
            f"{_FAR_OFF:.0%} is refused; {advice}{milder}or leave quantize out".replace("; or ", "; ")
        )


def accuracy_of(model: nn.Module, examples: Sequence[Example], in_float: tuple[str, ...]) -> Accuracy:
    found = [results_of(model, example.inputs) for example in examples]
    pairs = [(ours, example.results) for ours, example in zip(found, examples, strict=True)]
    error = math.sqrt(sum(_error(*pair) ** 2 for pair in pairs) / len(pairs))
    firsts = [(ours[0].float(), theirs[0].float()) for ours, theirs in pairs]
    agree = torch.cat([(ours.argmax(-1) == theirs.argmax(-1)).flatten() for ours, theirs in firsts])
    return Accuracy(error, agree.float().mean().item(), in_float)


def _error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    def centred(results: Sequence[Tensor]) -> list[Tensor]:
        return [
            x - _offset(exact) if x.is_floating_point() else x
            for x, exact in zip(results, expected, strict=True)
        ]

    return distance(centred(found), centred(expected))


def _offset(result: Tensor) -> float:
    """What all its entries share. A large one would hide the error in what tells them apart."""
    finite = result[result.isfinite()]
    return finite.float().mean().item() if len(finite) >= _FEW else 0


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


def _effects(model: nn.Module, rounded: dict[Layer, nn.Module], example: Example) -> dict[Layer, _Effect]:
    """Each layer's rounding error is added through a gate at zero. One backward pass then weighs them all."""
    gates: list[tuple[Layer, Tensor, int]] = []

    def add_gate(layer: Layer, x: Tensor, out: Tensor) -> Tensor:
        with torch.no_grad():
            error = rounding_inputs(rounded[layer])(x.detach()) - out
        gate = out.new_zeros(len(layer.weight), *[1] * (layer.weight.ndim - 2), requires_grad=True)
        gates.append((layer, gate, out.numel() * layer.weight[0].numel()))
        return torch.addcmul(out, gate, error)

    with _watching(rounded, add_gate), torch.enable_grad():
        outputs = None
        # A program may fix its batch.
        with suppress(ValueError):
            outputs = results_of(
                model, {name: x[:_ROWS] if x.ndim else x for name, x in example.inputs.items()}
            )
        generator = torch.Generator().manual_seed(0)
        projections = [
            (out * torch.randn(out.shape, generator=generator).to(out)).sum()
            / (out.detach() - _offset(out)).norm()
            for out in outputs or results_of(model, example.inputs)
            if out.requires_grad
        ]
        if not projections:
            return {}
        slopes = torch.autograd.grad(projections, [gate for _, gate, _ in gates], materialize_grads=True)
    effects = dict.fromkeys(rounded, _Effect(0.0, 0))
    for (layer, _, cost), slope in zip(gates, slopes, strict=True):
        squared = slope.float().square().sum().nan_to_num().item()
        effects[layer] = _Effect(effects[layer].squared + squared, effects[layer].multiply_adds + cost)
    return effects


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
