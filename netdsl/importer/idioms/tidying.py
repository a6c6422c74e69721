"""Removes steps that do nothing. Most rules stay within one module's call, so that like calls stay alike."""

from math import isfinite, sqrt

import numpy as np

from netdsl.importer.idioms import moves
from netdsl.importer.idioms.elements import constant
from netdsl.importer.idioms.layouts import MOVES, again
from netdsl.importer.idioms.matching import between, depends_on_input, on, options
from netdsl.importer.idioms.pointwise import COMPARISONS, FUNCTIONS
from netdsl.importer.rewriting import Readers, Rewrite, either_order, is_number, made_by, rewrite
from netdsl.importer.trace import Node, Trace, Value, is_float, substituted

_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "**": 1}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_BINARY = ("+", "-", "*", "/", "**", "&", "|", *COMPARISONS)
#: Two calls of these with the same arguments give the same result.
_PURE = {*FUNCTIONS, *MOVES, "expand", "[]", "arange", "concat", "mean", "sum", "cos", "sin", "full", "tril"}


def tidy(trace: Trace) -> None:
    while rewrite(trace, *_RULES, _repeated()):
        pass


def _without_effect(node: Node, readers: Readers) -> Value | None:
    x = _passed_on(node)
    result = node.outputs[0]
    return x if isinstance(x, Value) and (x.shape, x.dtype) == (result.shape, result.dtype) else None


def _passed_on(node: Node) -> object:
    """The operand that is the result, if their shapes and dtypes agree."""
    if node.op in _NEUTRAL:
        orders = either_order(node)[: 2 if node.op in "+*" else 1]
        return next((x for x, number in orders if is_number(number) and number == _NEUTRAL[node.op]), None)
    match node.op:
        case "&" | "|" if node.outputs[0].dtype == "bool":
            return next((x for x, other in either_order(node) if other is (node.op == "&")), None)
        case "cast" | "expand" | "reshape" | "identity":
            does_nothing = True
        case "concat":
            does_nothing = len(node.args) == 1
        case "permute":
            does_nothing = node.args[1:] == sorted(node.args[1:])
        case "[]":
            does_nothing = all(isinstance(item, slice) and (item.step or 1) > 0 for item in node.args[1])
        case "pad":
            does_nothing = all(amount == 0 for amount in node.args[1:])
        case "dropout":
            does_nothing = options(node)["p"] == 0
        case _:
            does_nothing = False
    return node.args[0] if does_nothing else None


def _is_literal(value: Value) -> bool:
    """Whether it is made from numbers in the code, in a few steps."""
    frontier = [value]
    for _ in range(6):
        if not all(each.op in (*FUNCTIONS, *MOVES, "expand", "tensor", "full") for each in frontier):
            return False
        frontier = [source for each in frontier if each.node for source in each.node.inputs]
    return not frontier


def _before_rounding(number: float) -> float:
    """The root of an int, or else the shortest decimal, that is this number in float32."""
    root = sqrt(round(number**2)) if 1 < number < 1000 else 0.0
    return root if np.float32(root) == np.float32(number) else float(str(np.float32(number)))


@on(*_BINARY, "where", "maximum", "minimum")
def _number_for_tensor(node: Node, readers: Readers) -> Value | None:
    """`x / sqrt(tensor(64.0))` is `x / 8.0`."""
    result = node.outputs[0]
    for at, operand in enumerate(node.args):
        others = [each for each in node.inputs if each is not operand]
        if not isinstance(operand, Value) or not any(each.shape == result.shape for each in others):
            continue
        if (node.op, at) == ("where", 0) or not _is_literal(operand):
            continue
        assert operand.node
        tables = [each.data for each in between(operand.node) if each.data is not None]
        if any(table.numel() > 1 for table in tables) or (number := constant(operand)) is None:
            continue
        if operand.dtype == "bool":
            if node.op in "&|" and number == (node.op == "&"):
                return others[0]
        elif node.op == "where" or isfinite(number):
            number = _before_rounding(number) if operand.dtype == "float32" else number
            number = float(number) if is_float(operand) else number
            args = substituted(node.args, {operand: number if isfinite(number) else str(number)})
            if (found := result.trace.add(node.op, *args)).dtype == result.dtype:
                return found
    return None


@on("embedding")
def _constant_ids(node: Node, readers: Readers) -> Value | None:
    """BERT takes its token types from a table of zeros, and RoBERTa gathers them from one."""
    ids = node.args[0]
    table = ids.node.args[0] if ids.op == "gather" else ids
    if ids.op == "full" or depends_on_input(table) or (number := constant(table)) is None:
        return None
    with ids.trace.at(ids.node):
        full = ids.trace.add("full", ids.shape, value=int(number))
    return again(node, {ids: full})


@on(*_BINARY)
def _needless_expand(node: Node, readers: Readers) -> Value | None:
    for wide, other in either_order(node):
        expand = made_by(wide, "expand")
        fills_result = isinstance(other, Value) and other is not wide and other.shape == node.outputs[0].shape
        if expand and expand.call is node.call and fills_result:
            return again(node, {wide: expand.args[0]})
    return None


@on("~")
def _opposite(node: Node, readers: Readers) -> Value | None:
    inner = made_by(node.args[0], "~", *_OPPOSITES)
    if inner is None or inner.call is not node.call:
        return None
    if inner.op == "~":
        return inner.inputs[0]
    if inner.op in ("==", "!=") or not is_float(inner.inputs[0]):  # NaN is neither below nor above.
        return node.outputs[0].trace.add(_OPPOSITES[inner.op], *inner.args)
    return None


def _repeated() -> Rewrite:
    """For one pass: gives the earlier result of what a call computes again."""
    seen: dict[tuple[object, ...], Value] = {}

    def earlier(node: Node, readers: Readers) -> Value | None:
        if node.op not in _PURE:
            return None
        key = node.call, node.op, tuple(node.inputs), repr((node.args, node.keywords))
        first = seen.setdefault(key, node.outputs[0])
        return None if first is node.outputs[0] else first

    return earlier


_RULES = (
    _without_effect,
    _number_for_tensor,
    _constant_ids,
    _needless_expand,
    moves.shorter_moves,
    moves.needless_unit_axes,
    moves.swap_later,
    _opposite,
    moves.needless_folding,
    moves.pointwise_between_reshapes,
)
