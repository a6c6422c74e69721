"""Reads what the masks and biases of an attention kernel say, and says it with the kernel's own options."""

from contextlib import nullcontext
from functools import reduce
from math import inf
from typing import NamedTuple

from netdsl.importer.idioms.elements import Case, Element, Index, Reader, Term, constant
from netdsl.importer.idioms.matching import cast_like, chained, depends_on_input, given, on
from netdsl.importer.lifting.layout import reshaped, with_rank
from netdsl.importer.rewriting import Readers, is_number, made_by
from netdsl.importer.trace import Node, Value
from netdsl.shapes.dims import Shape, terms_of

#: A score that is lowered by this much gets no weight beside one that is not.
LOW = -1e4


class Visible(NamedTuple):
    """The keys from `nearest` to `farthest` positions before a query, where some bools are as in `truths`."""

    nearest: float = -inf
    farthest: float = inf
    truths: dict[Element, bool] = {}  # noqa: RUF012

    def __and__(self, other: "Visible") -> "Visible":
        truths = self.truths | other.truths
        return Visible(max(self.nearest, other.nearest), min(self.farthest, other.farthest), truths)


class _Reading(NamedTuple):
    visible: Visible
    #: What it adds to the scores of the visible keys, and whether it lowers the others by a finite number.
    bias: Value | None
    is_finite: bool


def scores_shape(kernel: Node) -> Shape:
    """With an axis for the heads, which a `score_bias` always has and a `mask` never."""
    q, k, _ = kernel.args
    leading = q.shape[:-2] if q.rank > 3 else (q.shape[0], 1)
    return (*leading, q.shape[-2], k.shape[-2])


def with_heads(value: Value) -> Value:
    return reshaped(value, (*value.shape[:-2], 1, *value.shape[-2:]))


def without_heads(value: Value) -> Value:
    return reshaped(value, value.shape[:-3] + value.shape[-2:])


def total(op: str, terms: list[Value], rank: int) -> Value | None:
    return with_rank(reduce(lambda left, right: left.then(op, right), terms), rank) if terms else None


class _Scores:
    def __init__(self, kernel: Node) -> None:
        self.shape = scores_shape(kernel)
        self.reader = Reader(kernel.outputs[0].trace)
        self.index: Index = self.reader.index(self.shape)
        self.distance: Term = self.index[-2] - self.index[-1]

    def _region(self, case: Case) -> Visible:
        return Visible(*case.bounds.get(self.distance, (-inf, inf)), case.truths)

    def reading(self, value: Value) -> _Reading | None:
        """Of a bool mask or a bias, if the kernel's options can say it."""
        shown, hidden, is_finite = [], [], False
        for case, term in self.reader.cases(value, self.index):
            level = (0 if term else -inf) if value.dtype == "bool" else _level(term)
            if level <= LOW:
                hidden.append(self._region(case))
                is_finite |= level > -inf
            else:
                shown.append((self._region(case), term))
        if len({term for _, term in shown}) != 1:
            return None
        regions, term = [region for region, _ in shown], shown[0][1]
        common = reduce(set.intersection, [set(region.truths.items()) for region in regions])
        visible = Visible(
            min(region.nearest for region in regions),
            max(region.farthest for region in regions),
            {element: truth for element, truth in regions[0].truths.items() if (element, truth) in common},
        )
        if not all(_are_apart(region, visible) for region in hidden) or not self._can_say(visible):
            return None
        if is_number(term):  # The softmax does not see it.
            return _Reading(visible, None, is_finite)
        element = self.reader.element(term)
        bias = self.reader.spread(element, self.index) if element and hidden else None
        return _Reading(visible, bias, is_finite) if bias and bias.dtype == value.dtype else None

    def _can_say(self, visible: Visible) -> bool:
        nearest, farthest, truths = visible
        if (nearest, farthest) != (-inf, inf) and self.shape[-1] != self.shape[-2]:
            return False
        masks = [self.reader.spread(element, self.index) for element in truths]
        if not all(mask and mask.shape[-3] == 1 and mask.shape[-1] == self.shape[-1] for mask in masks):
            return False
        return farthest >= 0 and nearest in (0, -farthest)

    def mask(self, element: Element, truth: bool) -> Value:
        """It is made where its bools are, so that all layers can share it."""
        trace, origin = element.value.trace, element.value.node
        with trace.at(origin) if origin else nullcontext():
            value = element.value if truth else element.value.then("~")
        mask = self.reader.spread(Element(value, element.at), self.index)
        assert mask
        return mask

    def _condition(self, visible: Visible) -> Value | None:
        parts = [self.mask(*each) for each in visible.truths.items()]
        if visible.nearest > -inf:
            band = self.reader.trace.add("full", self.shape[-2:], value=True).then(
                "tril", int(-visible.nearest)
            )
            parts.append(band if visible.farthest == inf else band.then("triu", int(-visible.farthest)))
        return total("&", parts, len(self.shape))

    def shortened(self, bias: Value) -> Value:
        """A `where` whose condition says in a few steps what it said in many."""
        where = made_by(bias, "where")
        if where is None or where.args[0].dtype != "bool" or (found := self.reading(where.args[0])) is None:
            return bias
        with bias.trace.at(where.args[0].node or where):
            keep = self._condition(found.visible)
        with bias.trace.at(where):
            sides = [
                0.0 if isinstance(side, Value) and constant(side) == 0 else side for side in where.args[1:]
            ]
            short = cast_like(keep.then("where", *sides), bias) if keep else bias
        return short if short.shape[-1] == self.shape[-1] else bias


def _level(term: Term) -> float:
    """The number that is added in a term, unless the rest could make up for it, as in `(1 - mask) * -1e4`."""
    factors = dict(terms_of(term))
    number = factors.pop((), 0)
    return number if all(abs(factor) <= 1 for factor in factors.values()) else 0


def _are_apart(first: Visible, second: Visible) -> bool:
    both = first & second
    return both.nearest > both.farthest or any(
        both.truths[each] != truth for each, truth in first.truths.items()
    )


@on("scaled_dot_product")
def plain_masks(node: Node, readers: Readers) -> Value | None:
    keywords = dict(node.keywords)
    mask, bias = keywords.pop("mask", None), keywords.pop("score_bias", None)
    if not (mask or bias) or "window_size" in keywords:
        return None
    scores, mask = _Scores(node), mask and with_heads(mask)
    readings = [(term, scores.reading(term)) for term in [*([mask] if mask else []), *chained(bias, "+")]]
    # With a finite fill, a query that sees no key attends to all of them, where ours gives zeros.
    may_be_blind = any(
        bool(found.visible.truths) if found else term is mask or depends_on_input(term)
        for term, found in readings
    )
    visible = Visible(0 if keywords.pop("causal", False) else -inf)
    masks: list[Value] = []
    biases: list[Value] = []
    has_changed = False
    for term, found in readings:
        if found is None or (found.is_finite and may_be_blind) or _are_apart(visible, found.visible):
            kept = scores.shortened(term)
            (masks if term is mask else biases).append(kept)
            has_changed |= kept is not term
            continue
        visible, has_changed = visible & found.visible, True
        biases += [found.bias] if found.bias else []
    if not has_changed or visible.nearest not in (0, -visible.farthest):
        return None
    masks += [scores.mask(*each) for each in visible.truths.items()]
    rank = len(scores.shape)
    mask = total("&", masks, rank)
    keywords |= given(
        causal=visible.nearest == 0 or None,
        window_size=None if visible.farthest == inf else int(visible.farthest) + 1,
        mask=mask and without_heads(mask),
        score_bias=total("+", biases, rank),
    )
    return node.outputs[0].trace.add(node.op, *node.args, **keywords)
