"""How far the results of a quantised model are from the exact ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from netdsl.runtime.engines.checking import distance
from netdsl.runtime.freezing.examples import Example

#: A model with a greater error is refused.
_FAR_OFF = 0.2
#: Fewer entries may lie close together by chance.
_FEW = 8
#: An output that varies by less is taken to be constant but for rounding.
_NOISE = 1e-7
#: Masks write -1e4 or more into a result. Such entries are this many times as large as all others.
_HUGE, _GAP = 5000, 20


class Accuracy(NamedTuple):
    """What quantising cost, on the examples or else on random inputs."""

    #: The worst output's error, relative to its standard deviation.
    error: float
    #: How often the largest entry along the last axis of the first output is still the same one.
    top_class_kept: float
    #: The paths of the layers that were too sensitive.
    in_float: tuple[str, ...]


def accuracy_of(
    run: Callable[[Mapping[str, Tensor]], dict[str, Tensor]],
    examples: Sequence[Example],
    in_float: tuple[str, ...],
) -> Accuracy:
    found, expected = [run(each.inputs) for each in examples], [each.results for each in examples]
    error = max(_error(_pooled(found, name), _pooled(expected, name)) for name in set().union(*expected))
    agree = _top_classes(found) == _top_classes(expected)
    return Accuracy(error, agree.float().mean().item(), in_float)


def _pooled(results: Sequence[Mapping[str, Tensor]], name: str) -> Tensor:
    """The entries of an output, over the calls that give it."""
    return torch.cat([each[name].flatten() for each in results if name in each])


def _top_classes(results: Sequence[Mapping[str, Tensor]]) -> Tensor:
    return torch.cat([next(iter(each.values())).float().argmax(-1).flatten() for each in results])


def _error(found: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return distance([found], [expected])
    return distance(centred_parts(found, expected), centred_parts(expected, expected), floor=_NOISE)


def centred_parts(result: Tensor, exact: Tensor) -> list[Tensor]:
    """A large offset or a masked entry would hide the error in what tells the other entries apart."""
    size = exact.abs()
    is_huge = size > _HUGE
    if is_huge.any() and not is_huge.all() and size[is_huge].min() > _GAP * size[~is_huge].max():
        return [result[part].float() - _offset(exact[part]) for part in (is_huge, ~is_huge)]
    return [result.float() - _offset(exact)]


def _offset(result: Tensor) -> float:
    finite = result[result.isfinite()]
    return finite.double().mean().item() if len(finite) >= _FEW else 0


def require_close(accuracy: Accuracy, dtype: str, are_real: bool) -> None:
    if accuracy.error > _FAR_OFF:
        inputs, advice = ("the examples", "") if are_real else ("random inputs", "pass examples=, ")
        milder = 'try quantize="bfloat16", ' if dtype == "int8" else ""
        raise ValueError(
            f"{dtype} changes this model's results by {accuracy.error:.0%} on {inputs}, and more than "
            f"{_FAR_OFF:.0%} is refused; {advice}{milder}or leave quantize out".replace("; or ", "; ")
        )
