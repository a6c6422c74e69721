"""Removes steps that do nothing. Most rules stay within one module's call, so that like calls stay alike."""

from math import isfinite

from netdsl.importer.idioms.elements import constant
from netdsl.importer.idioms.layouts import MOVES, View, again, moved, moves_to, swapped
from netdsl.importer.idioms.matching import (
    between,
    bottlenecks,
    depends_on_input,
    either_order,
    is_number,
    is_private,
    made_by,
    on,
    options,
)
from netdsl.importer.idioms.pointwise import ARITHMETIC, COMPARISONS, FUNCTIONS
from netdsl.importer.lifting.layout import permuted, reshaped
from netdsl.importer.rewriting import Readers, Rewrite, rewrite
from netdsl.importer.trace import Node, Trace, Value, is_float, substituted, upstream

_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "**": 1}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_BINARY = ("+", "-", "*", "/", "**", "&", "|", *COMPARISONS)
_BLOCKS = ("feed_forward", "swiglu", "geglu", "reglu", "moe")
_ON_ROWS = (*_BLOCKS, "linear", "layer_norm", "rms_norm", "dropout", "relu", "gelu", "silu", "sigmoid")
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
            number = float(number) if is_float(operand) else number
            args = substituted(node.args, {operand: number if isfinite(number) else str(number)})
            if (found := result.trace.add(node.op, *args)).dtype == result.dtype:
                return found
    return None


@on("embedding")
def _constant_ids(node: Node, readers: Readers) -> Value | None:
    """BERT takes its token types from a table of zeros."""
    ids = node.args[0]
    if ids.node is None or ids.op == "full" or depends_on_input(ids) or (number := constant(ids)) is None:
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


@on(*MOVES)
def _shorter_moves(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    steps = [node]
    while (earlier := made_by(steps[0].args[0], *MOVES)) and earlier.call is node.call:
        steps.insert(0, earlier)
    for start in range(len(steps)):
        view = View(steps[start].args[0], steps[start:])
        layout = view.layout
        moves = layout and moves_to(layout, view.source)
        if all(step.op == "reshape" for step in view.steps):
            moves = [("reshape", result.shape)]
        # A step that something else reads stays, so it cannot be saved.
        shared = [at for at, step in enumerate(view.steps[:-1]) if len(readers[step.outputs[0]]) > 1]
        saved = len(view.steps) - (shared[-1] + 1 if shared else 0)
        if moves is not None and (len(moves) < saved or (len(moves) == 1 and len(view.steps) > 1)):
            return moved(view.source, moves)
    return None


@on("[]")
def _slice_first(node: Node, readers: Readers) -> Value | None:
    """`x.permute(2, 0, 1)[0]` is `x[:, :, 0]`, in which the batch stays in front."""
    x, items = node.args
    permute = made_by(x, "permute")
    if not permute or permute.call is not node.call or len(node.inputs) > 1 or isinstance(items[0], slice):
        return None
    source, *order = permute.args
    kept = [axis for axis, item in zip(order, items, strict=True) if isinstance(item, slice)]
    sliced = source.then("[]", tuple(items[order.index(axis)] for axis in range(x.rank)))
    return permuted(sliced, [sorted(kept).index(axis) for axis in kept])


def _batch_first(value: Value) -> Value | None:
    """The tensor whose first two axes this one swaps."""
    permute = made_by(value, "permute")
    return permute.inputs[0] if permute and permute.args[1:] == [1, 0, *range(2, value.rank)] else None


@on(*_ON_ROWS, *ARITHMETIC, "permute", "embedding", "[]", "mean", "sum", "amax")
def _swap_later(node: Node, readers: Readers) -> Value | None:
    """torch's Transformer has the sequence first. Put off step by step, its swaps meet and cancel."""
    result = node.outputs[0]
    sources = {value: source for value in node.inputs if (source := _batch_first(value))}
    if not sources or len(sources) < len(set(node.inputs)) or len({value.rank for value in sources}) > 1:
        return None
    x = sources[node.inputs[0]]
    if _batch_first(result):
        return x
    if x.rank != 3 - (node.op == "embedding"):
        return None
    if node.op in ("mean", "sum", "amax") and node.keywords == {"dim": (0,), "keepdim": False}:
        return again(node, sources, dim=(1,))
    if node.op == "[]" and len(node.inputs) == 1 and not isinstance(node.args[1][0], slice):
        first, second, last = node.args[1]
        return x.then("[]", (second, first, last))
    if not (_is_on_rows(node) or node.op in (*ARITHMETIC, "embedding")):
        return None
    found = again(node, sources)
    # Where the swap stays, it belongs to a module that has both this step and its readers.
    lineages = [reader.call.lineage if reader else [x.trace.root] for reader in readers[result]]
    shared = [call for call in node.call.lineage if all(call in lineage for lineage in lineages)]
    with x.trace.at(node, shared[-1]):
        return swapped(found, 0, 1)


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


def _is_on_rows(node: Node) -> bool:
    """Whether it works on each vector along the last axis alone."""
    return node.op in _ON_ROWS and len(node.inputs) == 1 and not node.keywords.keys() & {"axes", "channels"}


def _keeps_rows_apart(node: Node) -> bool:
    are_rows = all(each.rank == 2 or _is_the_same_for_all_rows(each) for each in node.inputs)
    return _is_on_rows(node) or (node.op in ARITHMETIC and are_rows)


def _is_the_same_for_all_rows(value: Value) -> bool:
    return value.op == "weight" and value.rank <= 1


@on("reshape")
def _needless_folding(node: Node, readers: Readers) -> Value | None:
    """Some code folds the leading axes into one, for steps that take any number of them."""
    result, folded = node.outputs[0], node.args[0]
    for start in bottlenecks(node, _keeps_rows_apart, _is_the_same_for_all_rows) if folded.rank == 2 else ():
        fold = made_by(start, "reshape")
        if fold is None or start is folded or fold.call is not node.call or start.shape[0] != folded.shape[0]:
            continue
        x = fold.args[0]
        if x.shape[-1:] != start.shape[1:] or result.shape[: x.rank - 1] != x.shape[:-1] or x.rank < 3:
            continue
        if not is_private(node, readers, start):
            return None
        unfolded = {start: x}
        for step in upstream(folded, known={fold: None}):
            if step.inputs:
                with x.trace.at(step):
                    unfolded[step.outputs[0]] = again(step, unfolded)
        return reshaped(unfolded[folded], result.shape)
    return None


@on("reshape")
def _pointwise_between_reshapes(node: Node, readers: Readers) -> Value | None:
    """`(x[:, None] == 0)[:, 0]` is `x == 0`."""
    inner = made_by(node.args[0], *COMPARISONS, *ARITHMETIC, "~", "cast")
    if inner is None or len(inner.inputs) > 1 or inner.call is not node.call:
        return None
    (x,) = inner.inputs
    reshape = made_by(x, "reshape")
    if reshape and reshape.call is node.call and len(readers[node.args[0]]) == 1:
        return again(inner, {x: reshaped(reshape.args[0], node.outputs[0].shape)})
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
    _shorter_moves,
    _slice_first,
    _swap_later,
    _opposite,
    _needless_folding,
    _pointwise_between_reshapes,
)
