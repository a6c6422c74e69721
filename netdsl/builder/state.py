"""What is known so far about the widths and ranks of one network, with its diagnostics and its budget."""

from collections.abc import Hashable
from typing import Any

from netdsl import limits
from netdsl.builder.blame import Blame
from netdsl.builder.budget import Budget
from netdsl.builder.drafts import DraftType, Tensor
from netdsl.builder.failures import AlreadyReported
from netdsl.builder.optional_inputs import OptionalInputs
from netdsl.builder.reporter import Reporter
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Span
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Dim, Poly, Shape
from netdsl.shapes.search import decide
from netdsl.shapes.solver import Solver


class NewRank(Exception):
    """A layer that left its rank open turned out to need another one, so the pass starts again."""


class State:
    def __init__(self, budget: Budget, ranks: dict[int, list[int]]) -> None:
        self.budget, self.reporter, self.solver = budget, Reporter(), Solver()
        self.dtype = FLOATS[0]
        #: Equations to fall back on for widths that stay open.
        self.preferences: list[Blame] = []
        #: How many of the unknowns have been settled or reported.
        self.settled_unknowns = 0
        #: Where each input is declared.
        self.declared_at: dict[Tensor, Span] = {}
        #: None unless the program has optional inputs.
        self.optional: OptionalInputs | None = None
        #: Counts the changes that may outlast the block under way, or alter what a later call of one does.
        self.side_effects = 0
        #: How many block calls have been taken over from another variant, without running.
        self.common_calls = 0
        #: For each layer that leaves its rank open, the ranks tried in this and earlier passes.
        self._ranks = ranks
        self._rank_choices = 0
        self._types: dict[tuple[Any, ...], DraftType] = {}

    def type(
        self,
        shape: Shape,
        dtype: str,
        features: int | None,
        has_batch: bool = True,
        rank_choice: int | None = None,
        is_unknown: bool = False,
    ) -> DraftType:
        key = (shape, dtype, features, has_batch, rank_choice, is_unknown)
        found = self._types.get(key)
        if found is None:
            found = self._types[key] = DraftType(*key)
        return found

    def unknown_type(self, last: "Dim | None" = None) -> DraftType:
        """For the result of a layer that failed, of which at most the last axis is known."""
        lost = self.solver.failed_dim()
        return self.type((lost, lost if last is None else last), self.dtype, None, is_unknown=True)

    def up_to_date(self, old: DraftType) -> DraftType:
        """The type with the widths inferred since it was made."""
        if self.solver.values.keys().isdisjoint(old.unknowns):
            return old
        shape = self.solver.resolve_shape(old.shape)
        return self.type(shape, old.dtype, old.features, old.has_batch, old.rank_choice, old.is_unknown)

    def refreshed(self, tensor: Tensor) -> DraftType:
        if not self.solver.values.keys().isdisjoint(tensor.type.unknowns):
            tensor.type = self.up_to_date(tensor.type)
        return tensor.type

    @property
    def is_decided(self) -> bool:
        """Whether no width or rank so far can still change."""
        return len(self.solver.values) == len(self.solver.origins) and not self._rank_choices

    @property
    def effects(self) -> Hashable:
        """Changes whenever something happens that the rest of the program could notice."""
        reporter, answers = self.reporter, self.optional and len(self.optional.answers)
        return (
            self.side_effects,
            len(self.solver.assumed),
            len(reporter.diagnostics),
            reporter.incomplete,
            answers,
        )

    def open_rank(self, listed: int) -> tuple[int, int]:
        """The number of a new choice of rank, and the rank that it takes in this pass."""
        self._rank_choices += 1
        tried = self._ranks.setdefault(self._rank_choices, [listed])
        return self._rank_choices, max(tried[-1], listed)

    def ask_rank(self, type: DraftType, rank: int) -> None:
        """Starts again with this rank if the type's was left open; otherwise returns."""
        if type.rank_choice in self._ranks and rank <= limits.RANK:
            tried = self._ranks[type.rank_choice]
            if rank > tried[0] and rank not in tried:
                tried.append(rank)
                raise NewRank

    def decided(self, dim: Dim, span: Span, use: str) -> Dim:
        """A dimension with no open width in it, for something that cannot wait."""
        dim = decide(self.solver, dim)
        if self.solver.is_poisoned(dim):
            raise AlreadyReported
        if isinstance(dim, Poly) and dim.unknowns:
            origin = self.solver.origins[min(dim.unknowns, key=lambda name: int(name[1:]))]
            self.solver.poison(dim)
            message = f"{use} needs a width that is still open here"
            raise Refusal("E_AMBIGUOUS", message, span, "state the width", related=(origin.label,))
        return dim

    def known(self, dim: Dim, span: Span, use: str) -> int:
        dim = self.decided(dim, span, use)
        if isinstance(dim, Poly):
            free = min(dim.symbols)
            message = f"{use} needs a fixed number, but {dim} is only known when the network runs"
            raise Refusal("E_CONSTRAINT", message, span, f"give {free} a fixed size in the input's shape")
        return dim

    def poison(self, value: Any) -> None:
        """Keeps the widths in a value that a failed call was given from being reported as open."""
        pending, seen = [value], set()
        while pending:
            item = pending.pop()
            if isinstance(item, Tensor | Poly):
                self.solver.poison(*(item.shape if isinstance(item, Tensor) else (item,)))
            elif isinstance(item, tuple | list | dict) and id(item) not in seen:
                self.budget.charge(len(item))
                seen.add(id(item))
                pending += item.values() if isinstance(item, dict) else item
