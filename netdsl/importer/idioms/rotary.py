"""Rotary positions, whichever way the pairs are taken apart and put together again."""

from typing import Any

import torch

from netdsl.importer.idioms.angles import STEPS, angles_of, is_table, rope_options
from netdsl.importer.idioms.elements import Index, Reader, Term
from netdsl.importer.idioms.layouts import VIEWS, View, start_and_step, swapped, unreshaped
from netdsl.importer.idioms.matching import bottlenecks, cast_like, given, on
from netdsl.importer.lifting.layout import reshaped
from netdsl.importer.rewriting import Readers, made_by
from netdsl.importer.trace import Node, Value, is_float
from netdsl.shapes.dims import Poly, substitute


@on("+", "concat", "where")
def rope_by_hand(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    if result.rank < 3 or not is_float(result) or not _ends_a_rotation(node) or is_table(result):
        return None
    shape = result.shape
    if node.op == "concat" and shape[-1] == 2 and result.rank > 3:  # The pairs have an axis of their own.
        shape = (*shape[:-2], 2 * shape[-2])
    if len(shape) > 4 or not isinstance(shape[-1], int) or shape[-1] % 2:
        return None
    for x in bottlenecks(node, lambda step: step.op in STEPS, is_table):
        for is_interleaved in (False, True) if x.shape in (shape, result.shape) else ():
            if found := _rotated(reshaped(x, shape), reshaped(result, shape), is_interleaved):
                return reshaped(cast_like(found, result), result.shape)
    return None


def _ends_a_rotation(node: Node) -> bool:
    """A quick test: it is a sum of products with tables, or joins such sums."""
    if node.op != "+":
        part = View.through(node.inputs[:2][-1], *VIEWS)
        node = made_by(part.source, "+", "-") or node
    products = [made_by(side, "*") for side in node.args] if node.op in ("+", "-") else [None]
    return all(each and any(map(is_table, each.inputs)) for each in products)


def _rotated(x: Value, result: Value, is_interleaved: bool) -> Value | None:
    reader = Reader(x.trace, unread=[unreshaped(x)])
    leading = reader.index(x.shape[:-1])
    pairs: Any = x.shape[-1] // 2
    pair = reader.variable(pairs)
    places = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + pairs)
    inputs = [reader.read(x, (*leading, place)) for place in places]
    rows = [_coefficients(reader.read(result, (*leading, place)), inputs) for place in places]
    if not (rows[0] and rows[1]):
        return None
    # The matrix of a rotation is [[cos, -sin], [sin, cos]].
    first = angles_of(reader, rows[0][0], -rows[0][1], pair, pairs)
    second = angles_of(reader, rows[1][1], rows[1][0], pair, pairs)
    if not (first and second) or (first.position, first.gain) != (second.position, second.gain):
        return None
    keywords, place = rope_options(first), _token_axis(reader, first.position, leading)
    if keywords is None or place is None or not torch.equal(first.frequencies, second.frequencies):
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
    after = View.through(node.args[0], "permute")
    rope = made_by(after.source, "rope")
    if rope is None or "rope_dim" in rope.keywords:
        return None
    before = View.through(rope.args[0], "permute")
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
