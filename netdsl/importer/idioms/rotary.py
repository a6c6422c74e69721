"""Rotary positions, whichever way the pairs are taken apart and put together again."""

from collections.abc import Iterator
from math import isclose, log
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from netdsl.importer.idioms.elements import Element, Index, Reader, Term
from netdsl.importer.idioms.layouts import VIEWS, View, start_and_step, swapped
from netdsl.importer.idioms.matching import bottlenecks, cast_like, given, is_number, made_by, on
from netdsl.importer.rewriting import Readers
from netdsl.importer.trace import Node, Value, is_float
from netdsl.shapes.dims import Poly, substitute, terms_of

if TYPE_CHECKING:
    from ops.impl import rotary
else:
    from netdsl.ops.impl import rotary

_STEPS = (*VIEWS, "concat", "neg", "+", "-", "*", "cast")
_TABLES = ("cos", "sin", "tensor", "buffer")


class _Angles(NamedTuple):
    #: The position that the frequencies are multiplied by, and what the cosines and sines are.
    position: Term
    frequencies: torch.Tensor
    gain: float


def _is_table(value: Value, depth: int = 12) -> bool:
    if value.op in _TABLES or not is_float(value):
        return True
    node = made_by(value, *_STEPS)
    return bool(node and depth and all(_is_table(source, depth - 1) for source in node.inputs))


@on("+", "concat", "reshape")
def rope_by_hand(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    width = result.shape[-1] if result.rank in (3, 4) else None
    if not isinstance(width, int) or width % 2 or _is_table(result) or not _ends_a_rotation(node):
        return None
    for x in bottlenecks(node, lambda step: step.op in _STEPS, _is_table):
        if x.shape != result.shape:
            continue
        for is_interleaved in (False, True):
            if found := _rotated(x, result, is_interleaved):
                return cast_like(found, result)
    return None


def _ends_a_rotation(node: Node) -> bool:
    """A quick test: it is a sum of products with tables, or joins such sums."""
    node = made_by(node.args[0], "concat") or node if node.op == "reshape" else node
    if node.op == "concat":
        node = made_by(View.of(node.args[0]).source, "+", "-") or node
    products = [made_by(side, "*") for side in node.args] if node.op in ("+", "-") else [None]
    return all(each and any(map(_is_table, each.inputs)) for each in products)


def _rotated(x: Value, result: Value, is_interleaved: bool) -> Value | None:
    reader = Reader(x.trace, unread=[x])
    leading = reader.index(x.shape[:-1])
    pairs: Any = x.shape[-1] // 2
    pair = reader.variable(pairs)
    places = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + pairs)
    inputs = [reader.read(x, (*leading, place)) for place in places]
    rows = [_coefficients(reader.read(result, (*leading, place)), inputs) for place in places]
    if not (rows[0] and rows[1]):
        return None
    # The matrix of a rotation is [[cos, -sin], [sin, cos]].
    views = [
        _angles(reader, cos, sin, pair, pairs) for cos, sin in ((rows[0][0], -rows[0][1]), rows[1][::-1])
    ]
    first, second = views
    if not (
        first and second and first[::2] == second[::2] and torch.equal(first.frequencies, second.frequencies)
    ):
        return None
    keywords, place = (
        _frequency_options(first.frequencies, first.gain),
        _token_axis(reader, first.position, leading),
    )
    if keywords is None or place is None:
        return None
    axis, position_ids = place
    keywords |= given(rope_interleaved=is_interleaved or None, position_ids=position_ids)
    heads = swapped(x, axis, -2)
    return swapped(heads.then("rope", **keywords), axis, -2)


def _coefficients(term: Term, inputs: list[Term]) -> tuple[Term, Term] | None:
    """The factors of two elements in a term that is linear in them."""
    if not isinstance(term, Poly):
        return None
    (first,), (second,) = (each.symbols for each in inputs)
    factors = substitute(term, {first: 1, second: 0}), substitute(term, {first: 0, second: 1})
    rest = term - factors[0] * inputs[0] - factors[1] * inputs[1]
    return factors if rest == 0 else None


def _scaled_element(reader: Reader, term: Term) -> tuple[Element, float] | None:
    factors = list(terms_of(term).values())
    if not isinstance(term, Poly) or len(factors) != 1 or len(*term.terms) != 1:
        return None
    element = reader.elements.get(next(iter(term.symbols)))
    return (element, factors[0]) if element else None


def _at_pair(index: Index, pair: Term, number: int) -> Index:
    return tuple(substitute(at, dict.fromkeys(getattr(pair, "symbols", ()), number)) for at in index)


def _angles(reader: Reader, cos_term: Term, sin_term: Term, pair: Term, pairs: int) -> _Angles | None:
    cosines, sines = _scaled_element(reader, cos_term), _scaled_element(reader, sin_term)
    if not (cosines and sines) or cosines[1] != sines[1] or cosines[1] <= 0:
        return None
    (cos, gain), (sin, _) = cosines, sines
    if (cos.value.op, sin.value.op) != ("cos", "sin"):
        stored = [_stored_columns(element, pair, pairs) for element in (cos, sin)]
        if not (stored[0] and stored[1] and stored[0][0] == stored[1][0]):
            return None
        return _fitted(stored[0][0], stored[0][1] * gain, stored[1][1] * gain)
    positions, frequencies = set(), []
    for number in range(pairs):
        # Often the two are of one tensor, and one reading does for both.
        operands = {
            Element(each.value.node.args[0], _at_pair(each.at, pair, number))
            for each in (cos, sin)
            if each.value.node
        }
        angle, *others = (reader.read(*operand) for operand in operands)
        if not isinstance(angle, Poly) or len(angle.terms) != 1 or any(other != angle for other in others):
            return None
        ((atoms, frequency),) = angle.terms.items()
        positions.add(Poly({atoms: 1}))
        frequencies.append(frequency)
    table = torch.tensor(frequencies, dtype=torch.float64, device="cpu")
    return _Angles(positions.pop(), table, gain) if len(positions) == 1 else None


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


def _fitted(position: Term, cos: torch.Tensor, sin: torch.Tensor) -> _Angles | None:
    frequencies, gain = torch.atan2(sin[1], cos[1]), round(cos[0, 0].item(), 7)
    angles = torch.arange(len(cos), dtype=torch.float64, device="cpu")[:, None] * frequencies
    # The table's angles were rounded to float32.
    slack = 1e-6 * (1 + angles)
    fits = ((angles.cos() * gain - cos).abs() <= slack) & ((angles.sin() * gain - sin).abs() <= slack)
    return _Angles(position, frequencies, gain) if fits.all() else None


def _token_axis(reader: Reader, position: Term, leading: Index) -> tuple[int, Value | None] | None:
    """The axis of the tokens, and their positions if those are not 0, 1, 2, ..."""
    if position in leading[1:]:
        return leading.index(position), None
    element = reader.element(position)
    if element is None or element.value.dtype not in ("int64", "int32"):
        return None
    for axis in range(1, len(leading)):
        if leading[axis] != 0 and leading[axis] in element.at:
            ids = reader.spread(element, (leading[0], leading[axis]))
            return (axis, ids) if ids else None
    return None


def _shortest(number: float) -> Iterator[float]:
    """It with ever more digits, as far as that rounds little away."""
    rounded = dict.fromkeys(float(f"{number:.{digits}g}") for digits in range(1, 9))
    return (each for each in rounded if isclose(each, number, rel_tol=1e-4))


def _scalings(factor: float) -> Iterator[tuple[Any, dict[str, Any]]]:
    yield rotary.LinearScaling(factor), {"rope_scaling": "linear"}
    for length in (8192, 4096, *(1 << power for power in range(3, 21))):
        yield rotary.Llama3Scaling(factor, length), {"rope_scaling": "llama3", "rope_original_length": length}
        yarn = {"rope_scaling": "yarn", "rope_original_length": length}
        yield rotary.YarnScaling(factor, length), yarn
        yield rotary.YarnScaling(factor, length, truncate=False), yarn | {"rope_truncate": False}


def _frequency_options(frequencies: torch.Tensor, gain: float) -> dict[str, Any] | None:
    """The arguments with which `rope` has these frequencies, to within the rounding of float32."""
    pairs = len(frequencies)
    if not bool((frequencies > 0).all()):
        return None
    # A scaling may slow the last pair, but the first two are slowed alike.
    ratios = [
        (frequencies[0] / frequencies[at]).item() ** (pairs / at) for at in {pairs - 1, 1} if 0 < at < pairs
    ]
    steps = torch.arange(pairs, dtype=torch.float64, device="cpu") / -pairs
    for theta in [each for ratio in ratios for each in _shortest(ratio) if each > 1] or [10000.0]:
        plain, base = theta**steps, {} if theta == 10000 else {"theta": theta}
        if gain == 1 and torch.allclose(plain, frequencies, rtol=2e-6, atol=0):
            return base
        for factor in _shortest((plain[-1] / frequencies[-1]).item()):
            for scaling, keywords in _scalings(factor) if 1e-3 <= factor <= 1e6 else ():
                is_yarn = keywords["rope_scaling"] == "yarn"
                if (gain == 1 or is_yarn) and torch.allclose(
                    scaling(plain, pairs, theta), frequencies, rtol=2e-6, atol=0
                ):
                    is_default = not is_yarn or isclose(gain, 0.1 * log(max(factor, 1)) + 1, rel_tol=1e-6)
                    own_gain = {} if is_default else {"rope_attention_factor": float(gain)}
                    return base | keywords | {"rope_scale": factor} | own_gain
    return None


def _features(value: Value) -> tuple[Value, Any] | None:
    """The tensor that this is a run of the features of, and where that starts."""
    if (index := made_by(value, "[]")) is None or len(index.inputs) > 1:
        return None
    x, items = index.args
    start, step = start_and_step(items[-1], x.shape[-1])
    is_whole = value.shape[:-1] == x.shape[:-1] and all(
        start_and_step(item, 1) == (0, 1) for item in items[:-1]
    )
    return (x, start) if is_whole and step == 1 else None


@on("concat")
def partial_rope(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    if len(node.args) != 2 or node.keywords["axis"] != result.rank - 1:
        return None
    after = View.of(node.args[0], lambda step: step.op == "permute")
    rope = made_by(after.source, "rope")
    if rope is None or "rope_dim" in rope.keywords:
        return None
    before = View.of(rope.args[0], lambda step: step.op == "permute")
    turned, rest = _features(before.source), _features(node.args[1])
    width = node.args[0].shape[-1]
    if not turned or turned[1] != 0 or rest != (turned[0], width) or turned[0].shape != result.shape:
        return None
    orders = [step.args[1:] for step in (*before.steps, *after.steps)]
    if orders not in ([], [[0, 2, 1, 3]] * 2) or len(before.steps) != len(after.steps):
        return None
    x = swapped(turned[0], 1, 2) if orders else turned[0]
    rotated = x.then("rope", **rope.keywords, rope_dim=width)
    return cast_like(swapped(rotated, 1, 2) if orders else rotated, result)
