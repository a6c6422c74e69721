"""Finds the pairs of tensors that torch's `weight_norm` stores in place of a weight."""

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from netdsl.checkpoints.key_routes import Shape
from netdsl.ir.key_rules import Rule

_PARAMETRIZED = re.compile(r"((?:.*\.)?)parametrizations\.([^.]+)\.original0")


class NormPair(NamedTuple):
    """The keys of the two tensors. The weight is `gain * direction / norm(direction)`."""

    gain: str
    direction: str


def norm_pairs(shapes: Mapping[str, Shape]) -> Iterator[tuple[str, NormPair]]:
    """Each with the key of the weight that it stands for."""
    for key, gain in shapes.items():
        if key.endswith("_g"):
            weight, other = key.removesuffix("_g"), key.removesuffix("g") + "v"
        elif match := _PARAMETRIZED.fullmatch(key):
            weight, other = match[1] + match[2], key.removesuffix("0") + "1"
        else:
            continue
        if other in shapes and weight not in shapes and _is_norm_of(gain, shapes[other]):
            yield weight, NormPair(key, other)


def respelling_rules(gain: str, shapes: Mapping[str, Shape]) -> tuple[Rule, ...]:
    """From the old spelling to the new, if the network has a layer with `weight_norm` for this pair."""
    path, dot, name = gain.removesuffix("_g").rpartition(".")
    stem = f"{path}{dot}parametrizations.{name}.original"
    if not gain.endswith("_g") or f"{stem}0" not in shapes:
        return ()
    return Rule(f"^{gain}", (f"{stem}0",)), Rule(f"^{gain[:-1]}v", (f"{stem}1",))


def _is_norm_of(gain: Shape, direction: Shape) -> bool:
    """The norm is over all axes, or over all but one."""
    if len(gain) != len(direction):
        return not gain
    return not gain or any(ours == theirs == prod(gain) for ours, theirs in zip(gain, direction, strict=True))
