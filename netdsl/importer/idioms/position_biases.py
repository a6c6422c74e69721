"""The three biases by position that the language has: ALiBi, Swin's table and T5's buckets."""

from math import gcd, inf, isclose
from typing import TYPE_CHECKING, Any

import torch

from netdsl.importer.idioms.elements import Reader
from netdsl.importer.idioms.masks import scores_shape, total
from netdsl.importer.idioms.matching import bottlenecks, chained, depends_on_input, given, on
from netdsl.importer.idioms.pointwise import FUNCTIONS, computed
from netdsl.importer.lifting.layout import permuted, reshaped
from netdsl.importer.rewriting import Readers, made_by
from netdsl.importer.trace import Node, Stored, Value, sizes_in
from netdsl.shapes.dims import Poly, Shape, evaluate, symbols_of

if TYPE_CHECKING:
    from ops.impl import position_bias
else:
    from netdsl.ops.impl import position_bias

#: The buckets are compared up to this distance, and then at ever larger ones.
_FARTHEST = 1 << 13


def with_position_bias(kernel: Node) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The keywords and the weights for `attention`, with one of its own biases for a given one."""
    keywords, shape = dict(kernel.keywords), scores_shape(kernel)
    terms = chained(keywords.pop("score_bias", None), "+")
    for at, term in enumerate(terms):
        if depends_on_input(term):
            continue
        own: dict[str, Any]
        if _is_alibi(term, shape, keywords.get("causal", False)):
            own, weights = {"alibi": True}, {}
        elif found := _grid_table(term, shape):
            own = {"relative_position_bias": True, "spatial_shape": found[0]}
            weights = {"kernel.position_bias.weight": found[1]}
        else:
            continue
        rest = total("+", terms[:at] + terms[at + 1 :], len(shape))
        return keywords | given(score_bias=rest) | own, weights
    return kernel.keywords, {}


def _is_alibi(bias: Value, shape: Shape, is_causal: bool) -> bool:
    """Whether a bias differs from ALiBi's only by a number for each query."""
    heads = shape[-3]
    if not isinstance(heads, int) or shape[-1] != shape[-2]:
        return False
    reader = Reader(bias.trace)
    index = reader.index(shape)
    query, key = index[-2:]
    for head, slope in enumerate(position_bias.Alibi(heads).slopes):
        cases = reader.cases(bias, (*index[:-3], head, query, key))
        rests = set()
        for case, term in cases:
            nearest, farthest = case.bounds.get(query - key, (-inf, inf))
            if is_causal and farthest < 0:
                continue
            is_both_ways = nearest < 0 < farthest and not is_causal
            if is_both_ways or not (isinstance(term, Poly) and isinstance(key, Poly)):
                return False
            own: Any = slope if farthest > 0 else -slope
            found: Any = term.terms.get(tuple(key.symbols), 0)
            rest = term - found * (key - query)
            if not isclose(found, own, rel_tol=1e-5) or symbols_of(rest) & {*key.symbols, *reader.elements}:
                return False
            rests.add(rest)
        if len(rests) != 1:
            return False
    return True


def _grid_table(bias: Value, shape: Shape) -> tuple[tuple[int, int], Stored] | None:
    """The grid and the weight, if a stored table of indices picks a row for each offset on a grid."""
    reader, tokens = Reader(bias.trace), shape[-1]
    *_, head, query, key = index = reader.index(shape)
    element = reader.element(reader.read(bias, index))
    weight = made_by(element.value, "weight") if element else None
    if not (element and weight and isinstance(tokens, int)) or element.at[1:] != (head,):
        return None
    row = reader.element(element.at[0])
    table = made_by(row.value, "tensor", "buffer") if row else None
    if not (row and table) or table.data is None or table.data.is_meta or shape[-2] != tokens or tokens == 1:
        return None
    if any(isinstance(at, Poly) and at.symbols - query.symbols - key.symbols for at in row.at):
        return None
    cells = torch.arange(tokens, device="cpu")
    places: dict[str, Any] = {
        query.lone_symbol: cells[:, None].expand(-1, tokens),
        key.lone_symbol: cells.expand(tokens, -1),
    }
    rows = table.data.cpu()[tuple(evaluate(at, places) for at in row.at)]
    for height in range(1, tokens + 1):
        width = tokens // height
        table_shape = (2 * height - 1) * (2 * width - 1), shape[-3]
        if height * width == tokens and element.value.shape == table_shape:
            down, across = (at[:, None] - at for at in (cells // width, cells % width))
            offsets = (down + height - 1) * (2 * width - 1) + across + width - 1
            if rows.shape == offsets.shape and bool((rows == offsets).all()):
                return (height, width), weight.weights[""]
    return None


def _bucket_options(ahead: torch.Tensor, found: torch.Tensor, buckets: int) -> dict[str, Any] | None:
    is_bidirectional = bool(found[ahead == 1] != 0)
    exact = buckets // (4 if is_bidirectional else 2)
    behind = -ahead[(ahead < 0) & (found == found[ahead.argmin()])]
    if exact < 2 or int(behind.min()) <= exact:
        return None
    # The last bucket starts one step of the logarithmic scale short of the greatest distance.
    estimate = exact * (int(behind.min()) / exact) ** (exact / (exact - 1))
    distances = list(range(exact + 1, 2 * int(estimate)))
    # Of those that are about as near, the multiples of large powers of two come first.
    distances.sort(key=lambda each: (abs(each - estimate) // 16, -gcd(each, 1 << 30)))
    for distance in distances[:32]:
        with torch.device("meta"):
            ours = position_bias.BucketBias(1, buckets, distance, is_bidirectional)
        if torch.equal(ours.bucket(-ahead), found):
            return {"buckets": buckets, "max_distance": distance, "bidirectional": is_bidirectional}
    return None


@on("embedding")
def relative_bias(node: Node, readers: Readers) -> Value | None:
    ids, result = node.args[0], node.outputs[0]
    if ids.rank != 2 or ids.shape[0] != ids.shape[1] or not ids.node or "padding_idx" in node.keywords:
        return None
    reader = Reader(ids.trace)
    query, key = index = reader.index(ids.shape)
    steps = bottlenecks(ids.node, lambda step: step.op in FUNCTIONS and not any(sizes_in(step.args)))
    offsets = next(
        (each for each in steps if each.op == "-" and reader.read(each, index) == key - query), None
    )
    # The operator reads a tensor for its length: one that the module around the table reads anyway.
    tokens = (
        value
        for value, nodes in readers.items()
        if value.rank > 2 and value.shape[1] == ids.shape[0] and value.node and value.node.time < node.time
        if any(each and each.call.outer is node.call.outer for each in nodes) and depends_on_input(value)
    )
    if offsets is None or (x := next(tokens, None)) is None:
        return None
    far = 2 ** torch.arange(14, 31, device="cpu")
    ahead = torch.cat((-far, torch.arange(-_FARTHEST, _FARTHEST + 1, device="cpu"), far))
    buckets, heads = node.args[1:3]
    if (keywords := _bucket_options(ahead, computed(ids, {offsets: ahead}), buckets)) is None:
        return None
    bias = x.trace.add_layer("relative_bias", node.weights, x, heads, **keywords)
    with x.trace.at(node, node.call.outer):
        return reshaped(permuted(bias, (0, 2, 3, 1)), result.shape)
