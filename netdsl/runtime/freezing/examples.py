"""Reads the `examples` of `freeze`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netdsl.runtime.engines.checking import random_calls
from netdsl.runtime.engines.loading import Unsupported
from netdsl.runtime.origin import network_of

Examples = Tensor | Mapping[str, Tensor] | Iterable[Any]
#: So many entries of an output show its spread.
_ENOUGH = 32
ONLY_RESULT = ""


class Example(NamedTuple):
    #: By the names that `forward` has for them.
    inputs: dict[str, Tensor]
    results: dict[str, Tensor]


def results_of(model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A model that draws random numbers draws the same each time, and leaves the caller's alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        result = model.forward(**inputs)
    return dict(result) if isinstance(result, Mapping) else {ONLY_RESULT: result}


def read_examples(model: nn.Module, examples: Examples) -> list[Example]:
    """The arguments of one call, or an iterable of such."""
    if isinstance(examples, Tensor | Mapping) or not isinstance(examples, Iterable):
        return [_example(model, examples, "examples")]
    calls, network = list(examples), network_of(model)
    if not calls:
        raise ValueError(f"examples is empty; {_advice(model)}")
    as_batches = {f"examples[{at}]": call for at, call in enumerate(calls)}
    readings = [as_batches]
    if 1 < len(calls) <= len(network.inputs) and all(isinstance(x, Tensor | None) for x in calls):
        is_one_call = isinstance(examples, tuple) or len(network.inputs) - len(network.optional) > 1
        readings.insert(0 if is_one_call else 1, {"examples": calls})
    errors = []
    for reading in readings:
        try:
            return [_example(model, call, place) for place, call in reading.items()]
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _example(model: nn.Module, call: Any, place: str) -> Example:
    bind = signature(model.forward).bind
    try:
        arguments = call if isinstance(call, list | tuple) else [call]
        bound = bind(**call) if isinstance(call, Mapping) else bind(*arguments)
        inputs = {name: x for name, x in bound.arguments.items() if x is not None}
        for name, x in inputs.items():
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} is not a tensor but {type(x).__name__}")
            if not x.numel() or not x.isfinite().all():
                raise ValueError(f"{name} {'holds NaN or an infinity' if x.numel() else 'is empty'}")
        # The caller's may require gradients, or be inference tensors.
        inputs = {name: x.detach().clone() for name, x in inputs.items()}
        return Example(inputs, results_of(model, inputs))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{place} does not suit the model: {error}; {_advice(model)}") from error


def _advice(model: nn.Module) -> str:
    network = network_of(model)
    required = [
        f"{name}: {spec.dtype}[{', '.join(map(str, spec.shape))}]"
        for name, spec in network.inputs.items()
        if name not in network.optional
    ]
    return f"pass a batch of real inputs ({', '.join(required)}), or a list of such batches"


def random_examples(model: nn.Module) -> list[Example]:
    """There are none for a model that takes no random input."""
    names, weight = signature(model.forward).parameters, next(model.parameters(), torch.empty(0))

    def example(tensors: Iterable[Tensor]) -> Example:
        moved = [x.to(weight if x.is_floating_point() else weight.device) for x in tensors]
        inputs = dict(zip(names, moved, strict=False))
        return Example(inputs, results_of(model, inputs))

    examples: list[Example] = []
    with suppress(Unsupported):
        for seed in range(_ENOUGH):
            examples += [each for _, each in random_calls(network_of(model).variant(), example, seed)]
            if sum(min(x.numel() for x in each.results.values()) for each in examples) >= _ENOUGH:
                break
    return examples
