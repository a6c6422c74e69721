"""Reads sines and cosines of positions, computed or stored, and finds what gives their frequencies."""

from collections.abc import Iterator
from math import inf, isclose, log
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from netdsl.importer.idioms.elements import Element, Index, Reader, Term
from netdsl.importer.idioms.layouts import VIEWS
from netdsl.importer.idioms.matching import depends_on_input
from netdsl.importer.rewriting import is_number, made_by
from netdsl.importer.trace import Value, is_float
from netdsl.shapes.dims import Poly, substitute, symbols_of

if TYPE_CHECKING:
    from ops.impl import rotary
else:
    from netdsl.ops.impl import rotary

STEPS = (*VIEWS, "concat", "neg", "+", "-", "*", "cast", "where")
THETA = 10000.0
_TABLES = ("cos", "sin", "tensor", "buffer", "full")


class Angles(NamedTuple):
    #: The position that the frequencies are multiplied by, and what the cosines and sines are.
    position: Term
    frequencies: torch.Tensor
    gain: float


def is_table(value: Value, depth: int = 12) -> bool:
    if value.op in _TABLES or not is_float(value):
        return True
    node = made_by(value, *STEPS)
    return bool(node and depth and all(is_table(source, depth - 1) for source in node.inputs))


def _at_pair(index: Index, pair: Term, number: int) -> Index:
    return tuple(substitute(at, dict.fromkeys(symbols_of(pair), number)) for at in index)


def angles_of(reader: Reader, cos_term: Term, sin_term: Term, pair: Term, pairs: int) -> Angles | None:
    cosines, sines = reader.scaled_element(cos_term), reader.scaled_element(sin_term)
    if not (cosines and sines) or cosines[1] != sines[1] or cosines[1] <= 0:
        return None
    (cos, gain), (sin, _) = cosines, sines
    if (cos.value.op, sin.value.op) != ("cos", "sin"):
        stored = [_stored_columns(element, pair, pairs) for element in (cos, sin)]
        if not (stored[0] and stored[1] and stored[0][0] == stored[1][0]):
            return None
        return _fitted(stored[0][0], stored[0][1] * gain, stored[1][1] * gain)
    angle, other = (reader.read(node.args[0], each.at) for each in (cos, sin) if (node := each.value.node))
    if not isinstance(angle, Poly) or len(angle.terms) != 1 or other != angle:
        return None
    ((atoms, factor),) = angle.terms.items()
    frequencies, position = torch.full((pairs,), factor, dtype=torch.float64, device="cpu"), []
    for atom in atoms:
        element = reader.elements.get(atom)
        if element is None or not is_float(element.value) or depends_on_input(element.value):
            position.append(atom)
            continue
        numbers = [reader.read(element.value, _at_pair(element.at, pair, each)) for each in range(pairs)]
        if not all(map(is_number, numbers)):
            return None
        frequencies *= frequencies.new_tensor(numbers)
    return Angles(Poly({tuple(position): 1}), frequencies, gain) if position else None


def _stored_columns(element: Element, pair: Term, pairs: int) -> tuple[Term, torch.Tensor] | None:
    """The position at which a stored table is read, and its `[positions, pairs]` numbers."""
    table = made_by(element.value, "tensor", "buffer")
    if table is None or table.data is None or table.data.is_meta:
        return None
    positions, columns = set(), []
    for number in range(pairs):
        at = _at_pair(element.at, pair, number)
        positions.add(tuple(each for each in at if not is_number(each)))
        columns.append(table.data[tuple(each if isinstance(each, int) else slice(None) for each in at)])
    if len(positions) != 1 or columns[0].ndim != 1 or len(columns[0]) < 2:
        return None
    return positions.pop()[0], torch.stack(columns, 1).to("cpu", torch.float64)


def _fitted(position: Term, cos: torch.Tensor, sin: torch.Tensor) -> Angles | None:
    frequencies, gain = torch.atan2(sin[1], cos[1]), round(cos[0, 0].item(), 7)
    angles = torch.arange(len(cos), dtype=torch.float64, device="cpu")[:, None] * frequencies
    # The table's angles were rounded to float32.
    slack = 2e-6 * (1 + angles)
    fits = ((angles.cos() * gain - cos).abs() <= slack) & ((angles.sin() * gain - sin).abs() <= slack)
    return Angles(position, frequencies, gain) if fits.all() else None


def _shortest(number: float, most_digits: int = 8) -> Iterator[float]:
    """It with ever more digits, as far as that rounds little away."""
    rounded = dict.fromkeys(float(f"{number:.{digits}g}") for digits in range(1, most_digits + 1))
    return (each for each in rounded if isclose(each, number, rel_tol=1e-4))


def _scalings(factor: float) -> Iterator[tuple[Any, dict[str, Any]]]:
    yield rotary.LinearScaling(factor), {"rope_scaling": "linear"}
    for length in (8192, 4096, *(1 << power for power in range(3, 21))):
        yield rotary.Llama3Scaling(factor, length), {"rope_scaling": "llama3", "rope_original_length": length}
        yarn = {"rope_scaling": "yarn", "rope_original_length": length}
        yield rotary.YarnScaling(factor, length), yarn
        yield rotary.YarnScaling(factor, length, truncate=False), yarn | {"rope_truncate": False}


def _geometric(theta: float, pairs: int) -> torch.Tensor:
    return torch.pow(theta, torch.arange(pairs, dtype=torch.float64, device="cpu") / -pairs)


def _agree(ours: torch.Tensor, frequencies: torch.Tensor) -> bool:
    """To within the rounding of float32."""
    return torch.allclose(ours, frequencies, rtol=2e-6, atol=0)


def _bases(frequencies: torch.Tensor) -> list[float]:
    """A scaling leaves the ratio of two pairs that it slows alike: the first two, or the last two."""
    pairs = len(frequencies)
    spans = [(0, pairs - 1), (0, 1), (pairs - 2, pairs - 1)] if pairs > 1 else []
    ratios = [(frequencies[fast] / frequencies[slow]) ** (pairs / (slow - fast)) for fast, slow in spans]
    return [ratio.item() for ratio in ratios if 1 < ratio < inf]


def base_of(angles: Angles) -> float | None:
    """The base of frequencies that are its powers, with no scaling and no gain."""
    pairs = len(angles.frequencies)
    thetas = [each for base in _bases(angles.frequencies) for each in _shortest(base)] or [THETA]
    fitting = (theta for theta in thetas if _agree(_geometric(theta, pairs), angles.frequencies))
    return next(fitting, None) if angles.gain == 1 else None


def rope_options(angles: Angles) -> dict[str, Any] | None:
    """The arguments with which `rope` has these frequencies."""
    _, frequencies, gain = angles
    pairs, bases = len(frequencies), _bases(frequencies)
    if not bool((frequencies > 0).all()):
        return None
    if theta := base_of(angles):
        return {"theta": theta}
    for theta in [each for base in bases for each in _shortest(base)] or [THETA]:
        plain = _geometric(theta, pairs)
        for factor in _shortest((plain[-1] / frequencies[-1]).item(), 4):
            for scaling, keywords in _scalings(factor) if 1e-3 <= factor <= 1e6 else ():
                is_yarn = keywords["rope_scaling"] == "yarn"
                if (gain == 1 or is_yarn) and _agree(scaling(plain, pairs, theta), frequencies):
                    is_default = not is_yarn or isclose(gain, 0.1 * log(max(factor, 1)) + 1, rel_tol=1e-6)
                    own_gain = {} if is_default else {"rope_attention_factor": float(gain)}
                    return {"theta": theta, "rope_scale": factor, **keywords, **own_gain}
    # Any others, such as those that `model.bfloat16()` has rounded, take a factor for each pair.
    theta = max(float(f"{bases[0]:.2g}"), 2.0) if bases else THETA
    factors = tuple(float(f"{each:.8g}") for each in (_geometric(theta, pairs) / frequencies).tolist())
    keywords = {"rope_scaling": "longrope", "rope_short_factor": factors, "rope_long_factor": factors}
    return {"theta": theta, **keywords, **({} if gain == 1 else {"rope_attention_factor": float(gain)})}
