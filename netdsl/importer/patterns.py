"""Spells a chain of reshapes and permutes as one call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import TypeAlias

from netdsl.importer.trace import Value
from netdsl.shapes.dims import Dim, Poly, Shape, product
from netdsl.shapes.solver import Solver

#: An operator, `reshape` or `permute`, and its arguments.
Step: TypeAlias = tuple[str, Shape]
_USUAL_NAMES = {2: "bc", 3: "btc", 4: "bntd", 5: "bkntd"}
_IMAGE_NAMES = {(3, 1): "bct", (4, 1): "bchw", (4, 3): "bhwc", (5, 1): "bcthw"}


@dataclass(eq=False)
class Factor:
    """A part of an axis, which einops' notation gives a name."""

    size: Dim
    name: str = ""


Axes: TypeAlias = list[list[Factor]]


class Pattern:
    """The factors of each axis of a tensor, before some steps and after them."""

    def __init__(self, x: Value) -> None:
        self.x, self.solver = x, x.trace.solver
        self.before: Axes = [[Factor(size)] if size != 1 else [] for size in x.shape]
        self.after: Axes = [list(axis) for axis in self.before]

    def take(self, step: Step) -> bool:
        """False for a reshape that cuts across factors, which changes nothing."""
        op, args = step
        if op == "permute":
            self.after = [self.after[axis] for axis in args if isinstance(axis, int)]
            return True
        pending, before, after = list(chain(*self.after))[::-1], [list(axis) for axis in self.before], []
        for size in args:
            after.append(list[Factor]())
            while size != 1:
                factor = pending.pop()
                if (rest := _divided(self.solver, size, factor.size)) is None:
                    if (inner := _divided(self.solver, factor.size, size)) is None:
                        return False
                    halves = [Factor(size), Factor(inner)]
                    before = [
                        [new for old in axis for new in (halves if old is factor else [old])]
                        for axis in before
                    ]
                    factor, rest = halves[0], 1
                    pending.append(halves[1])
                after[-1].append(factor)
                size = rest
        self.before, self.after = before, after
        return True

    @property
    def batch_axis(self) -> int | None:
        """The axis that now starts with the examples."""
        first = self.before[0][:1] if self.before else None
        return next((at for at, axis in enumerate(self.after) if first and axis[:1] == first), None)

    def applied(self) -> Value:
        x, old = self.x, self.x.shape
        new = tuple(self.solver.final(product(factor.size for factor in axis)) for axis in self.after)
        first = int(x.tensor.type.has_batch)
        keeps_batch = not first or (bool(new) and self.after[0] == self.before[0])
        is_in_order = list(chain(*self.before)) == list(chain(*self.after))
        if is_in_order and old == new:
            return x
        whole = [axis for axis in self.before if axis]
        if is_in_order and keeps_batch:
            if len(new) == first + 1 < len(old) and len(whole) > len(new):
                return x.then("flatten")
            if whole == [axis for axis in self.after if axis]:
                return _with_ones(x, new, first)
        if keeps_batch and len(whole) == len(old) == len(new) and all(axis in whole for axis in self.after):
            order = [whole.index(axis) for axis in self.after]
            moved = [at for at, axis in enumerate(order) if at != axis]
            return x.then("transpose", *moved) if len(moved) == 2 else x.then("permute", *order[first:])
        return self._rearranged()

    def _rearranged(self) -> Value:
        before, after, type = self.before, self.after, self.x.tensor.type
        if type.has_batch and not before[0] and after:
            # The batch stays one only if it has a name.
            batch = Factor(1)
            before, after = [[batch], *before[1:]], [[batch, *after[0]], *after[1:]]
        _name_factors(before, after, type.features)
        sizes: dict[str, Dim] = {}
        for axis in filter(None, before):
            left_out = next((factor for factor in axis if isinstance(factor.size, Poly)), axis[-1])
            sizes |= {factor.name: factor.size for factor in axis if factor is not left_out}
        return self.x.then("rearrange", f"{_side(before)} -> {_side(after)}".strip(), **sizes)


def _name_factors(before: Axes, after: Axes, features: int | None) -> None:
    """After the axes of the side that has more of them, if those have usual names."""
    tokens, heads = sorted((before, after), key=len)
    has_heads = len(tokens) == 3 and len(heads) == 4 and len(tokens[2]) == 2 and heads[3] == tokens[2][1:]
    # The rows and columns of an image may have the same pattern, but its features come first.
    has_heads &= features in (None, len(before) - 1) and all(len(axis) == 1 for axis in tokens[:2])
    if has_heads and tokens[2][:1] in heads:
        for factor, name in zip(chain(*tokens), ("b", "t", "heads", "d"), strict=True):
            factor.name = name
        return
    named = before
    if features is not None and len(before) < len(after) <= 4 and before[features] in after[1:]:
        named, features = after, after.index(before[features], 1)
    letters = _IMAGE_NAMES.get((len(named), features or 0)) or _USUAL_NAMES.get(len(named), "")
    spare = _spare_names()
    for at, axis in enumerate(named):
        letter = letters[at] if letters else next(spare) if at else "b"
        for number, factor in enumerate(axis, start=1):
            factor.name = letter if len(axis) == 1 else f"{letter}{number}"


def _spare_names() -> Iterator[str]:
    return chain("hwijklmn", (f"a{number}x" for number in count()))


def _side(axes: Axes) -> str:
    names = [" ".join(factor.name for factor in axis) or "1" for axis in axes]
    return " ".join(f"({name})" if " " in name else name for name in names)


def _divided(solver: Solver, dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is exact at all sizes that meet the requirements."""
    if isinstance(divisor, Poly):
        return solver.facts.divide(dividend, divisor)
    return solver.final(dividend // divisor) if solver.final(dividend % divisor) == 0 else None


def _with_ones(x: Value, shape: Sequence[Dim], first: int) -> Value:
    """Only axes of size 1 come and go."""
    old = x.shape
    for axis in range(first, max(len(old), len(shape))):
        if (*old[:axis], 1, *old[axis:]) == tuple(shape):
            return x.then("unsqueeze", axis)
        if (*shape[:axis], 1, *shape[axis:]) == old:
            return x.then("squeeze", axis)
    items: list[slice | int | None] = [slice(None)] * first
    pending = list(old[first:])[::-1]
    for size in (*shape[first:], None):
        while size != 1 and pending and pending[-1] == 1:
            items.append(pending.pop() - 1)  # type: ignore[arg-type]
        if size is not None:
            items.append(slice(None) if pending and pending[-1] == size and pending.pop() else None)
    return x.then("[]", tuple(items))


def without_batch(x: Value) -> Value:
    """The same tensor with no special axis, so that an operator may change them all, as torch's do."""
    if not x.tensor.type.has_batch:
        return x
    return x.then("rearrange", "... -> 1 ...").then("rearrange", "1 ... -> ...")


def laid_out(x: Value, steps: Sequence[Step]) -> Value:
    pattern = Pattern(x)
    for step in steps:
        if not pattern.take(step) and not (pattern := Pattern(pattern.applied())).take(step):
            pattern = Pattern(_reshaped(pattern.x, step[1]))
    return pattern.applied()


def _reshaped(x: Value, shape: Shape) -> Value:
    if not x.tensor.type.has_batch:
        return x.then("reshape", *shape)
    if x.shape[0] == shape[0]:
        return x.then("reshape", *shape[1:])
    return (
        x.then("rearrange", "... -> 1 ...").then("reshape", *shape).then("rearrange", "a b ... -> (a b) ...")
    )
