"""A layer that differs from an earlier one only in the names of its open widths takes that one's solution.

Each iteration of a loop leaves new widths open, so without this every layer in it would be solved anew.
"""

from typing import Any

from netdsl.builder.blame import Origin
from netdsl.builder.drafts import DraftOperation, DraftType, OpStep
from netdsl.builder.inferred_values import with_dims
from netdsl.builder.patterns import LayerMatch
from netdsl.builder.state import State
from netdsl.shapes.dims import Dim, Poly, substitute
from netdsl.shapes.solver import is_simple_equation


def without_names(key: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Poly]]:
    """A layer's key with the open widths of its tensors numbered from -1 down, and those widths.

    A formula of open widths stays as it is.
    """
    parts: list[Any] = []
    widths: dict[str, Poly] = {}
    numbers: dict[str, int] = {}
    for part in key:
        if type(part) is not DraftType or not part.unknowns:
            parts.append(part)
            continue
        parts.append(part.form)
        for dim in part.shape:
            if isinstance(dim, int):
                parts.append(dim)
            elif dim.unknowns and dim.lone_symbol:
                widths[dim.lone_symbol] = dim
                parts.append(numbers.setdefault(dim.lone_symbol, -len(widths)))
            else:
                parts.append(dim.key)
    return tuple(parts), list(widths.values())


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
        rules, self.operation, self.types = match.rules, match.operation, match.declared_types
        self.values, self.arguments = dict(vars(match.a)), dict(match.operation.arguments)
        self.origins = [match.state.solver.origins[name] for name in rules.unknowns]
        self.names = [*(name for width in widths for name in width.unknowns), *rules.unknowns]
        self.equations = rules.open_conditions

    def renamed(self, state: State, step: OpStep, widths: list[Poly]) -> "RenamedOperation":
        for _, what, argument in self.origins:
            widths.append(state.solver.unknown(tuple.__new__(Origin, (step, what, argument))))
        renaming = dict(zip(self.names, widths, strict=True))
        for left, _, right in self.equations:
            # It holds at once, so no more than its span is ever asked for.
            state.solver.require(substitute(left, renaming), "==", substitute(right, renaming), step)
        types = []
        for type in self.types:
            if type.unknowns:
                shape = tuple([substitute(dim, renaming) for dim in type.shape])
                type = state.up_to_date(
                    state.type(shape, type.dtype, type.features, type.has_batch, type.rank_choice)
                )
            types.append(type)
        return RenamedOperation(self, renaming, types)


class RenamedOperation(DraftOperation):
    """Its values are renamed only if they are read. Most such operations turn out equal, and are merged."""

    __slots__ = ("renaming", "solution")

    def __init__(self, solution: Solution, renaming: dict[str, Poly], types: list[DraftType]) -> None:
        self.solution, self.renaming, self.types = solution, renaming, types
        self.operator, self.merged_into = solution.operation.operator, None

    def __getattr__(self, name: str) -> Any:
        def rename(dim: Poly) -> Dim:
            return substitute(dim, self.renaming)

        solution, types, merged_into = self.solution, self.types, self.merged_into
        first, args = solution.operation, self.operator.record(**with_dims(solution.values, rename))
        super().__init__(self.operator, args, first.given, first.ports)
        self.arguments, self.results = with_dims(solution.arguments, rename), first.results
        self.types, self.merged_into = types, merged_into
        return object.__getattribute__(self, name)
