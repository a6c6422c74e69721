"""Reads one element of a tensor at a symbolic index, which tells what a mask or a table is at every size.

An element is a number, or a polynomial in the index and in elements that cannot be read any further. Where it
depends on a comparison of positions or on an unknown bool, the reading splits into cases.
"""

from collections.abc import Collection
from itertools import groupby
from math import inf
from typing import Any, NamedTuple, TypeAlias

import torch

from netdsl import limits
from netdsl.importer.idioms.layouts import factored, matching_runs, start_and_step
from netdsl.importer.idioms.matching import options
from netdsl.importer.idioms.pointwise import ARITHMETIC, COMPARISONS, FUNCTIONS
from netdsl.importer.lifting.layout import permuted, reshaped
from netdsl.importer.rewriting import is_number
from netdsl.importer.trace import Node, Trace, Value, is_float
from netdsl.shapes.dims import (
    Dim,
    Poly,
    Shape,
    divide_exactly,
    floors,
    from_terms,
    substitute,
    symbol,
    symbols_of,
    terms_of,
)

#: A bool, an int, a float or a `Poly`, whose factors may be floats here.
Term: TypeAlias = Any
Index: TypeAlias = tuple[Term, ...]
_MOST_CASES, _DEEPEST = 64, 48


class Element(NamedTuple):
    value: Value
    at: Index


class Case(NamedTuple):
    #: The lowest and highest values of formulas of the index, and the unknown bools that were met.
    bounds: dict[Poly, tuple[float, float]]
    truths: dict[Element, bool]


class _Split(Exception):
    """The element differs between the cases that are its arguments."""


class _Unreadable(Exception):
    pass


class Reader:
    def __init__(self, trace: Trace, unread: Collection[Value] = ()) -> None:
        self.trace, self._unread = trace, unread
        #: The sizes that the variables of an index stay below, and the elements that other symbols stand for.
        self.sizes: dict[str, Dim] = {}
        self.elements: dict[str, Element] = {}
        self._names: dict[Element, str] = {}
        self._case = Case({}, {})
        self._known: dict[Element, Term] = {}
        self._depth = 0

    def variable(self, size: Dim) -> Term:
        """Any position on an axis of this size."""
        if size == 1:
            return 0
        name = f"#{len(self.sizes):03}"
        self.sizes[name] = size
        return symbol(name)

    def index(self, shape: Shape) -> Index:
        return tuple(map(self.variable, shape))

    def cases(self, value: Value, index: Index) -> list[tuple[Case, Term]]:
        """What the element is in each case. The index broadcasts. With too many cases, there are none."""
        outer = self._case, self._known
        pending = [self._case]
        found: list[tuple[Case, Term]] = []
        while pending and len(found) <= _MOST_CASES:
            self._case, self._known = pending.pop(), {}
            try:
                found.append((self._case, self._operand(value, index)))
            except _Split as split:
                pending += split.args
        self._case, self._known = outer
        return [] if pending else found

    def read(self, value: Value, index: Index) -> Term:
        """The element if it is the same in all cases, and else None."""
        terms = {term for _, term in self.cases(value, index)}
        return terms.pop() if len(terms) == 1 else None

    def element(self, term: Term) -> Element | None:
        """The element that a term is, with nothing done to it."""
        found = self.scaled_element(term)
        return found[0] if found and found[1] == 1 else None

    def scaled_element(self, term: Term) -> tuple[Element, float] | None:
        """The element that a term is a multiple of, and the factor."""
        if not isinstance(term, Poly) or len(term.terms) != 1:
            return None
        ((atoms, factor),) = term.terms.items()
        element = self.elements.get(atoms[0]) if len(atoms) == 1 else None
        return (element, factor) if element else None

    def spread(self, element: Element, index: Index) -> Value | None:
        """The element's tensor with an axis for each entry of the index, if it has only whole ones."""
        value, at = element
        own = [each for each, size in zip(at, value.shape, strict=True) if size != 1]
        sizes = [size for size in value.shape if size != 1]
        if len(set(own)) < len(own) or not all(isinstance(each, Poly) and each in index for each in own):
            return None
        if [self.sizes[each.lone_symbol] for each in own] != sizes:
            return None
        order = [own.index(each) for each in index if each in own]
        if order != sorted(order):
            value = permuted(reshaped(value, tuple(sizes)), order)
        return reshaped(value, tuple(sizes[own.index(each)] if each in own else 1 for each in index))

    def _operand(self, item: Any, index: Index) -> Term:
        if not isinstance(item, Value):
            return float(item) if isinstance(item, str) else item
        own = index[len(index) - item.rank :]
        element = Element(
            item, tuple(0 if size == 1 else at for at, size in zip(own, item.shape, strict=True))
        )
        if element not in self._known:
            self._known[element] = self._read(element)
        return self._known[element]

    def _read(self, element: Element) -> Term:
        value, index = element
        self._depth += 1
        try:
            if value.node and value not in self._unread and self._depth < _DEEPEST:
                return self._result(value.node, index)
        except (_Unreadable, limits.LimitExceeded):
            pass
        finally:
            self._depth -= 1
        if value.dtype != "bool":
            name = self._names.setdefault(element, f"${len(self._names)}")
            self.elements[name] = element
            return symbol(name)
        bounds, truths = self._case
        if element not in truths:
            raise _Split(*(Case(bounds, truths | {element: truth}) for truth in (False, True)))
        return truths[element]

    def _result(self, node: Node, index: Index) -> Term:
        match node.op:
            case "tensor" | "buffer" if node.data is not None and not node.data.is_meta:
                # A saved buffer that holds one number throughout is waiting for a checkpoint's values.
                if node.op == "tensor" or node.data.min() != node.data.max():
                    return self._stored(node.data, index)
            case "full":
                return self._operand(node.keywords["value"], index)
            case "arange":
                start, _, step = (0, *node.args, 1) if len(node.args) == 1 else (*node.args, 1)[:3]
                return start + step * index[0]
            case "expand" | "identity":
                return self._operand(node.args[0], index)
            case "permute":
                x, *order = node.args
                return self._operand(x, tuple(index[order.index(axis)] for axis in range(x.rank)))
            case "reshape":
                return self._operand(node.args[0], self._before_reshape(node, index))
            case "[]":
                return self._operand(node.args[0], self._before_indexing(node, index))
            case "repeat":
                x, axis = node.args[0], node.keywords["dim"]
                _, at = self._divided(index[axis], x.shape[axis])
                return self._operand(x, _with(index, axis, at))
            case "gather":
                x, axis, places = node.args
                return self._operand(x, _with(index, axis, self._position(self._operand(places, index))))
            case "concat":
                return self._joined(node, index)
            case "tril" | "triu":
                ahead = index[-1] - index[-2] - options(node)["diagonal"]
                is_kept = self._holds(-ahead if node.op == "tril" else ahead)
                return self._operand(node.args[0], index) if is_kept else 0
            case "cumsum":
                return self._running_total(node.args[0], options(node)["dim"], index)
            case "@" if node.args[0].shape[-1] == 1 and min(side.rank for side in node.args) >= 2:
                return self._arithmetic("*", *(self._operand(side, index) for side in node.args))
            case "einsum":
                return self._outer_product(node, index)
            case "where":
                cond, first, second = (options(node)[name] for name in ("cond", "a", "b"))
                return self._operand(first if self._number(cond, index) > 0 else second, index)
            case "masked_fill":
                given = options(node)
                return self._operand(given["value" if self._number(given["cond"], index) else "x"], index)
            case "//" | "%" if (
                isinstance(node.args[1], int) and node.args[1] > 0 and not is_float(node.args[0])
            ):
                return self._divided(self._operand(node.args[0], index), node.args[1])[node.op == "%"]
            case op if op in FUNCTIONS:
                return self._pointwise(node, [self._operand(item, index) for item in _operands(node)])
        raise _Unreadable

    def _number(self, item: Any, index: Index) -> float:
        if not is_number(term := self._operand(item, index)):
            raise _Unreadable
        return term

    def _pointwise(self, node: Node, terms: list[Term]) -> Term:
        op, result, first = node.op, node.outputs[0], terms[0]
        is_known = not any(isinstance(term, Poly) for term in terms)
        if op in COMPARISONS and not is_known:
            difference = first - terms[1]
            # The difference's sign is all that matters, and each question may split the case.
            if op in ("==", "!="):
                return (self._holds(difference) and self._holds(-difference)) == (op == "==")
            return self._holds(
                {">=": difference, ">": difference - 1, "<=": -difference, "<": -difference - 1}[op]
            )
        if op == "cast" and not is_known:
            if result.dtype == "bool":
                return not (self._holds(first) and self._holds(-first))
            if result.dtype in ("int64", "int32"):
                return self._whole(first) if is_float(node.args[0]) else first
            if result.dtype in (result.trace.dtype, "float32", "float64"):
                return first
        if op == "abs" and not is_known:
            return first if self._holds(first) else -first
        if result.dtype == "bool" and op in ("&", "|", "~", "+", "*"):
            return not first if op == "~" else all(terms) if op in ("&", "*") else any(terms)
        if op in ARITHMETIC and op != "**":
            return self._arithmetic(op, *terms)
        if not is_known:
            raise _Unreadable
        numbers = [torch.tensor(term, dtype=torch.float64 if type(term) is float else None) for term in terms]
        rest = node.args[len(terms) :]
        return FUNCTIONS[op](*numbers, *rest, **node.keywords).item()

    def _arithmetic(self, op: str, *terms: Term) -> Term:
        if op == "/":
            if isinstance(terms[1], Poly) or terms[1] == 0:
                raise _Unreadable
            op, terms = "*", (terms[0], 1 / terms[1])
        if any(isinstance(term, Poly) for term in terms) and (inf in terms or -inf in terms):
            if op != "+":
                raise _Unreadable
            return next(filter(is_number, terms))
        return ARITHMETIC[op](*terms)

    def _whole(self, term: Poly) -> Term:
        """A formula of the index alone, with ints for its factors."""
        if not term.symbols.isdisjoint(self.elements) or any(factor % 1 for factor in term.terms.values()):
            raise _Unreadable
        return from_terms({atoms: int(factor) for atoms, factor in term.terms.items()})

    def _holds(self, term: Term) -> bool:
        """Whether a formula of the index is at least 0 in this case."""
        if not isinstance(term, Poly):
            return bool(term >= 0)
        term = self._whole(term)
        if self._always_holds(term) or self._always_holds(-term - 1):
            return self._always_holds(term)
        if next(iter(term.terms.values())) < 0:
            return not self._holds(-term - 1)
        least = -term.terms.get((), 0)
        formula = term + least
        bounds, truths = self._case
        low, high = bounds.get(formula, (-inf, inf))
        if low < least <= high:
            raise _Split(
                *(Case(bounds | {formula: part}, truths) for part in ((low, least - 1), (least, high)))
            )
        return bool(low >= least)

    def _always_holds(self, term: Term) -> bool:
        """Puts each variable at the end of its range where the term is lowest."""
        for name in sorted(symbols_of(term) & self.sizes.keys()):
            slope: Term = substitute(term, {name: 1}) - substitute(term, {name: 0})
            if any(name in floor.numerator.symbols for floor in floors(term)):
                return False
            if any(atoms.count(name) > 1 for atoms in terms_of(term)):
                return False
            low, high = self._case.bounds.get(symbol(name), (-inf, inf))
            if self._is_never_negative(slope):
                term = substitute(term, {name: int(max(low, 0))})
            elif self._is_never_negative(-slope):
                term = substitute(term, {name: self.sizes[name] - 1 if high == inf else int(high)})
            else:
                return False
        return self._is_never_negative(term)

    def _is_never_negative(self, size: Term) -> bool:
        if not isinstance(size, Poly):
            return bool(size >= 0)
        return all(name[0] not in "#$" for name in size.symbols) and self.trace.solver.proves(size)

    def _before_reshape(self, node: Node, index: Index) -> Index:
        before, after = factored(node.args[0]), factored(node.outputs[0])
        found: list[Term] = []
        for old, new in matching_runs(before, after):
            flat: Term = 0
            for at, size in zip(index[new], after[new], strict=True):
                flat = flat * size + at
            inner: list[Term] = []
            for size in before[old][:0:-1]:
                flat, rest = self._divided(flat, size)
                inner.insert(0, rest)
            found += [flat, *inner][: len(before[old])]
        return tuple(found)

    def _divided(self, flat: Term, size: Dim) -> tuple[Term, Term]:
        if size == 1 or (isinstance(flat, int) and isinstance(size, int)):
            return flat // size, flat % size
        shares = (
            divide_exactly(from_terms({atoms: factor}), size) for atoms, factor in terms_of(flat).items()
        )
        whole: Term = sum(share for share in shares if share is not None)
        rest = flat - whole * size
        if self._always_holds(rest) and self._always_holds(size - 1 - rest):
            return whole, rest
        if isinstance(size, int):
            return flat // size, flat % size
        raise _Unreadable

    def _before_indexing(self, node: Node, index: Index) -> Index:
        x, items = node.args
        places = [axis for axis, item in enumerate(items) if isinstance(item, Value)]
        kept, picked = list(index), Index()
        if places:
            # As in torch, the axes of the indices stand in their place if they are side by side, else first.
            items_left = [item for item in items if isinstance(item, Value | slice)]
            marks = "".join("i" if isinstance(item, Value) else " " for item in items_left)
            if len(items_left) < len(items) and " " in marks:
                raise _Unreadable
            first = 0 if " " in marks.strip() else marks.index("i")
            end = first + max(items[axis].rank for axis in places)
            kept, picked = [*index[:first], *index[end:]], index[first:end]
        found = []
        for item, size in zip(items, x.shape, strict=True):
            if isinstance(item, Value):
                at = self._operand(item, picked)
            else:
                start, step = start_and_step(item, size)
                at = start + step * kept.pop(0) if isinstance(item, slice) else start
            found.append(self._position(at))
        return tuple(found)

    def _position(self, at: Term) -> Term:
        """A negative one would count from the end."""
        if not (self.element(at) or self._always_holds(at)):
            raise _Unreadable
        return at

    def _joined(self, node: Node, index: Index) -> Term:
        axis = node.keywords["axis"]
        *earlier, part = node.args
        at = index[axis]
        for each in earlier:
            if not self._holds(at - each.shape[axis]):
                part = each
                break
            at -= each.shape[axis]
        return self._operand(part, _with(index, axis, at))

    def _running_total(self, x: Value, axis: int, index: Index) -> Term:
        step = self.read(x, _with(index, axis, self.variable(x.shape[axis])))
        if not is_number(step):
            raise _Unreadable
        return (index[axis] + 1) * step

    def _outer_product(self, node: Node, index: Index) -> Term:
        operands, (*names, result) = node.inputs, einsum_axes(node)
        if len(operands) != 2 or any(name not in result for own in names for name in own):
            raise _Unreadable
        places = [tuple(index[result.index(name)] for name in own) for own in names]
        return self._arithmetic("*", *map(self._operand, operands, places))

    def _stored(self, data: torch.Tensor, index: Index) -> Term:
        """A table is readable if it holds one number, or counts, or has a few bands along its diagonal."""
        table = data[tuple(slice(None) if isinstance(at, Poly) else at for at in index)]
        free = [at for at in index if isinstance(at, Poly)]
        if not free or bool(table.min() == table.max()):
            return table.flatten()[0].item()
        if len(free) == 1 and not table.is_floating_point() and table.tolist() == list(range(len(table))):
            return free[0]
        if len(free) == 2 and torch.equal(table[1:, 1:], table[:-1, :-1]):
            diagonals = table[0].flip(0).tolist() + table[1:, 0].tolist()
            bands = [(number, len(list(run))) for number, run in groupby(diagonals)]
            end = 1 - table.shape[1]
            for number, width in bands if len(bands) <= 3 else ():
                end += width
                if end == len(table) or not self._holds(free[0] - free[1] - end):
                    return number
        raise _Unreadable


def _with(index: Index, axis: int, at: Term) -> Index:
    return (*index[:axis], at, *index[axis + 1 :])


def _operands(node: Node) -> list[Any]:
    return node.inputs if node.op.isidentifier() and node.op not in ("maximum", "minimum") else node.args


def einsum_axes(node: Node) -> list[str]:
    """The letters of each operand, and then those of the result."""
    equation: str = node.args[-1]
    return equation.replace("->", ",").split(",")


def constant(value: Value) -> float | None:
    """The number that fills a tensor, if one does."""
    reader = Reader(value.trace)
    term = reader.read(value, reader.index(value.shape))
    return term if is_number(term) else None
