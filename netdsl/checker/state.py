"""What the parts of the checker share during one pass over a program."""

from typing import Any

from netdsl import limits
from netdsl.checker.blame import Blame
from netdsl.checker.options import Options
from netdsl.checker.values import POISON, Silent, describe
from netdsl.diagnostics.diagnostic import Diagnostic, Refusal
from netdsl.diagnostics.source import Span
from netdsl.graph.nodes import Frame, Step, Tensor, TensorType
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Dim, Poly, Shape
from netdsl.shapes.search import decide
from netdsl.shapes.solver import Solver
from netdsl.syntax import tree

_MOST_NOTES = 8


class NewRank(Exception):
    """A layer that left its rank open turned out to need another one, so the pass starts again."""


class State:
    def __init__(self, options: Options, ranks: dict[int, list[int]], steps: int) -> None:
        self.options = options
        self.dtype = FLOATS[0]
        self.solver = Solver()
        self.diagnostics: list[Diagnostic] = []
        self.steps_left = self._steps_given = steps
        self.layers = 0
        self.frame: Frame | None = None
        #: Whether part of the program did not run, so that nothing can be called unused or missing.
        self.incomplete = False
        #: Equations to fall back on for widths that stay open.
        self.preferences: list[Blame] = []
        #: How many of the unknowns have been settled or reported.
        self.settled_unknowns = 0
        #: Where each input is declared.
        self.declared_at: dict[Tensor, Span] = {}
        #: The composite layer being expanded. Errors inside it belong to it.
        self.composite: Step | None = None
        #: For each layer that leaves its rank open, the ranks tried in this and earlier passes.
        self._ranks = ranks
        self._rank_choices = 0
        self._types: dict[tuple[Any, ...], TensorType] = {}
        self._reported: set[object] = set()

    def charge(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise limits.LimitExceeded(
                f"the program takes too many steps to evaluate: the limit is {limits.STEPS:,}"
            )

    def count_layer(self) -> None:
        self.layers += 1
        self.steps_left += limits.STEPS_PER_LAYER
        if self.layers > limits.LAYERS:
            raise too_many_layers()

    @property
    def steps_spent(self) -> int:
        return self._steps_given + self.layers * limits.STEPS_PER_LAYER - self.steps_left

    def type(
        self,
        shape: Shape,
        dtype: str,
        features: int | None,
        rank_choice: int | None = None,
        vague: bool = False,
    ) -> TensorType:
        key = (shape, dtype, features, rank_choice, vague)
        if key not in self._types:
            self._types[key] = TensorType(*key)
        return self._types[key]

    @property
    def types(self) -> list[TensorType]:
        return list(self._types.values())

    def vague_type(self, last: "Dim | None" = None) -> TensorType:
        lost = self.solver.failed_dim()
        return self.type((lost, lost if last is None else last), self.dtype, None, vague=True)

    def refreshed(self, tensor: Tensor) -> TensorType:
        """The tensor's type, with the widths inferred since it was made."""
        old = tensor.type
        if old.is_open:
            shape = self.solver.resolve_shape(old.shape)
            tensor.type = self.type(shape, old.dtype, old.features, old.rank_choice, old.vague)
        return tensor.type

    def open_rank(self, listed: int) -> tuple[int, int]:
        """The number of a new choice of rank, and the rank that it takes in this pass."""
        self._rank_choices += 1
        tried = self._ranks.setdefault(self._rank_choices, [listed])
        return self._rank_choices, max(tried[-1], listed)

    def ask_rank(self, type: TensorType, rank: int) -> None:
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
            raise Silent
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

    def report(self, diagnostic: Diagnostic, frame: Frame | None) -> None:
        """Records a problem, unless it is an earlier one again, from another iteration or call."""
        if self.composite:
            texts = tuple(fix._replace(edits=()) for fix in diagnostic.fixes)
            assert self.composite.operation is not None
            message = f"inside `{self.composite.operation.operator.name}`: {diagnostic.message}"
            diagnostic = Diagnostic(diagnostic.code, message, self.composite.span, fixes=texts)
            frame = self.composite.frame
        frames = []
        while frame:
            frames.append(frame)
            frame = frame.outer
        place, callers = (diagnostic.code, diagnostic.span), tuple(f.span for f in frames if not f.loop)
        keys = {(*place, diagnostic.message), (*place, *callers)}
        if self._reported.isdisjoint(keys):
            notes = [_note(frame, diagnostic.span) for frame in frames[:_MOST_NOTES]]
            self.diagnostics.append(diagnostic._replace(notes=(*diagnostic.notes, *notes), callers=callers))
        self._reported |= keys
        if (
            len(self.diagnostics) >= limits.ERRORS
            and sum(d.code[0] == "E" for d in self.diagnostics) >= limits.ERRORS
        ):
            raise limits.LimitExceeded(f"checking stops after {limits.ERRORS} errors")

    def has_errors(self) -> bool:
        return any(diagnostic.severity == "error" for diagnostic in self.diagnostics)

    def spoil(self, value: Any) -> None:
        """Keeps the widths in a value that a failed call was given from being reported as open."""
        pending, seen = [value], set()
        while pending:
            item = pending.pop()
            if isinstance(item, Tensor | Poly):
                self.solver.poison(*(item.shape if isinstance(item, Tensor) else (item,)))
            elif isinstance(item, tuple | list | dict) and id(item) not in seen:
                self.charge(len(item))
                seen.add(id(item))
                pending += item.values() if isinstance(item, dict) else item

    def fail(self, error: Refusal | Silent) -> Any:
        """Reports a failed evaluation, and returns the value that stands for its result."""
        self.incomplete = True
        if isinstance(error, Refusal):
            self.report(error.diagnostic, self.frame)
        return POISON


def too_many_layers() -> limits.LimitExceeded:
    return limits.LimitExceeded(f"the network has more than {limits.LAYERS:,} layers")


def _note(frame: Frame, error: Span) -> str:
    where = f"line {frame.span.line}"
    if frame.span.source is not error.source:
        where = f"{frame.span.source.name}, {where}"
    if frame.loop is None:
        return f"in the call `{frame.span.brief}` at {where}"
    target = frame.loop.target
    is_named = not (isinstance(target, tree.Name) and target.name == "_")
    binding = f", where {target.span.brief} = {describe(frame.item)}" if is_named else ""
    return f"in iteration {frame.iteration + 1} of the loop at {where}{binding}"
