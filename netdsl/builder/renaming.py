"""A layer that differs from an earlier one only in the names of its open widths takes that one's solution.

Each iteration of a loop leaves new widths open, so without this every layer in it would be solved anew.
"""

from collections.abc import Sequence
from typing import Any

from netdsl.builder.blame import Origin
from netdsl.builder.drafts import DraftOperation, DraftType, OpStep
from netdsl.builder.inferred_values import with_dims
from netdsl.builder.patterns import LayerMatch
from netdsl.builder.state import State
from netdsl.shapes.dims import Dim, Poly, is_open, substitute, symbol
from netdsl.shapes.solver import is_simple_equation


def without_names(key: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Poly]]:
    """A layer's key with the open widths of its tensors numbered from -1 down, and those widths.

    A formula of open widths stays as it is.
    """
    parts: list[Any] = []
    widths: list[Poly] = []
    numbers: dict[str, int] = {}
    for part in key:
        if type(part) is not DraftType or not part.unknowns:
            parts.append(part)
            continue
        parts.append(part.form)
        for dim in part.shape:
            if isinstance(dim, int):
                parts.append(dim)
            elif dim.unknowns and (name := dim.lone_symbol):
                if name not in numbers:
                    widths.append(dim)
                    numbers[name] = -len(widths)
                parts.append(numbers[name])
            else:
                parts.append(dim.key)
    return tuple(parts), widths


def can_be_renamed(match: LayerMatch, key: tuple[Any, ...]) -> bool:
    """Whether renaming its solution does all that solving would, with no chance of an error on the way."""
    rules, types = match.rules, [part for part in key if type(part) is DraftType]
    open_dims = [dim for type in types for dim in type.shape if isinstance(dim, Poly) and dim.unknowns]
    return (
        not rules.depends_on_state
        and not match.operator.block
        and len(types) == len(match.inputs)
        and all(dim.lone_symbol for dim in open_dims)
        and len(rules.open_conditions) <= 1
        and all(is_simple_equation(*condition) for condition in rules.open_conditions)
    )


class Solution:
    """A solved layer, as it was before anything later decided its widths."""

    def __init__(self, match: LayerMatch, widths: list[Poly]) -> None:
        rules, self.operation = match.rules, match.operation
        self.values, self.arguments = dict(vars(match.a)), dict(match.operation.arguments)
        self.origins = [match.state.solver.origins[name] for name in rules.unknowns]
        self.names = [*(name for width in widths for name in width.unknowns), *rules.unknowns]
        self._latest: RenamedOperation | None = None
        #: For each open width that is one symbol: its place among `names`.
        places: dict[Dim, int] = {symbol(name): at for at, name in enumerate(self.names)}
        self.equations = [
            (left, places.get(left), right, places.get(right)) for left, _, right in rules.open_conditions
        ]
        #: Each result's type, and its open axes with their places. A formula has none.
        self.results = [
            (type, [(axis, places.get(dim)) for axis, dim in enumerate(type.shape) if is_open(dim)])
            for type in match.declared_types
        ]

    def renamed(self, state: State, step: OpStep, widths: list[Poly]) -> "RenamedOperation":
        """`widths` are those of the inputs. It gains the layer's own."""
        solver = state.solver
        for _, what, argument in self.origins:
            widths.append(solver.unknown(tuple.__new__(Origin, (step, what, argument))))
        for left, first, right, second in self.equations:
            # It holds at once, so no more than its span is ever asked for.
            left = left if first is None else widths[first]
            right = right if second is None else widths[second]
            solver.require(left, "==", right, step)
        if self.origins:
            return RenamedOperation(self, widths, self._result_types(state, widths))
        # The equation has often left just the widths that the last iteration had.
        resolved = list(map(solver.resolve, widths))
        if not (self._latest and self._latest.widths == resolved):
            self._latest = RenamedOperation(self, resolved, self._result_types(state, resolved))
        return self._latest

    def _result_types(self, state: State, widths: Sequence[Dim]) -> list[DraftType]:
        types = []
        for type, open_axes in self.results:
            if open_axes:
                shape = list(type.shape)
                for axis, at in open_axes:
                    dim = substitute(shape[axis], self.renaming(widths)) if at is None else widths[at]
                    shape[axis] = state.solver.resolve(dim)
                type = state.type(tuple(shape), type.dtype, type.features, type.has_batch, type.rank_choice)
            types.append(type)
        return types

    def renaming(self, widths: Sequence[Dim]) -> dict[str, Dim]:
        return dict(zip(self.names, widths, strict=True))


class RenamedOperation(DraftOperation):
    """Its values are renamed only if they are read. Most such operations turn out equal, and are merged."""

    __slots__ = ("is_new", "solution", "widths")

    def __init__(self, solution: Solution, widths: Sequence[Dim], types: list[DraftType]) -> None:
        self.solution, self.widths, self.types = solution, widths, types
        self.operator, self.merged_into, self.is_new = solution.operation.operator, None, True

    def __getattr__(self, name: str) -> Any:
        renaming = self.solution.renaming(self.widths)

        def rename(dim: Poly) -> Dim:
            return substitute(dim, renaming)

        solution, types, merged_into = self.solution, self.types, self.merged_into
        first, args = solution.operation, self.operator.record(**with_dims(solution.values, rename))
        super().__init__(self.operator, args, first.given, first.ports)
        self.arguments, self.results = with_dims(solution.arguments, rename), first.results
        self.types, self.merged_into = types, merged_into
        return object.__getattribute__(self, name)
