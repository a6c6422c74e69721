"""The `Rules` that an operator's `solve` is given: they pass its conditions on to the solver."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from netdsl.builder.blame import Blame, Origin
from netdsl.builder.conflicts import explain, shapes_label
from netdsl.builder.drafts import DraftOperation, OpStep
from netdsl.builder.failures import AlreadyReported
from netdsl.builder.inferred_values import resolved
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Fix, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import count, listing
from netdsl.ir.advice import fix_for
from netdsl.operators.axes import example_axes, example_of
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import DTYPE_CLASSES
from netdsl.operators.rules import Advice
from netdsl.shapes.dims import Dim, Poly, is_open, show_shape
from netdsl.shapes.solver import Relation


class LayerRules:
    #: Whether the outcome holds for any layer with the same arguments and inputs.
    is_reusable = True
    #: The widths that it left open, and whether it did more with the checker's state than add conditions.
    unknowns: tuple[str, ...] = ()
    depends_on_state = False
    #: If the layer left its rank open: the number of that choice, and the rank in this pass.
    opened: tuple[int, int] | None = None

    def __init__(
        self,
        state: State,
        step: OpStep,
        operation: DraftOperation,
        would_pass: Callable[[str, int], bool] | None,
    ) -> None:
        self.state, self.step, self.operation = state, step, operation
        self.dtype, self.would_pass = state.dtype, would_pass
        self.open_conditions: list[tuple[Dim, Relation, Dim]] = []

    def equal(self, left: Dim, right: Dim, message: str, argument: str | None = None) -> None:
        if left != right:
            self._require(left, "==", right, message, argument)

    def at_least(self, value: Dim, bound: Dim, message: str, argument: str | None = None) -> None:
        if isinstance(value, Poly) or isinstance(bound, Poly) or value < bound:
            self._require(value, ">=", bound, message, argument)

    def multiple(self, value: Dim, divisor: Dim, message: str, argument: str | None = None) -> None:
        if isinstance(value, Poly) or isinstance(divisor, Poly) or divisor < 1 or value % divisor:
            self._require(value, "%", divisor, message, argument)

    def quotient(self, value: Dim, divisor: Dim, message: str, argument: str | None = None) -> Dim:
        self.multiple(value, divisor, message, argument)
        solver, self.depends_on_state = self.state.solver, True
        value, divisor = solver.resolve(value), solver.resolve(divisor)
        exact = value // divisor if isinstance(divisor, int) else solver.facts.divide(value, divisor)
        if exact is not None:
            return exact
        assert is_open(value) or is_open(divisor)
        quotient = self.unknown("the remaining size")
        blame = self._blame(value, divisor, message, argument)
        if conflict := solver.require(quotient * divisor, "==", value, blame):
            raise explain(self.state, conflict)
        return quotient

    def _blame(self, left: Dim, right: Dim, message: str, argument: str | None) -> Blame:
        step = self.step
        return Blame(
            step.span, step.frame, message, left, right, step.inputs, step, argument, self.would_pass
        )

    def _require(self, left: Dim, relation: Relation, right: Dim, message: str, argument: str | None) -> None:
        if is_open(left) or is_open(right):
            self.open_conditions.append((left, relation, right))
        if conflict := self.state.solver.require(
            left, relation, right, self._blame(left, right, message, argument)
        ):
            raise explain(self.state, conflict)

    def proves(self, value: Dim, bound: Dim) -> bool:
        self.depends_on_state = True
        return self.state.solver.proves(value - bound)

    def unknown(self, what: str, argument: str | None = None) -> Dim:
        self.is_reusable = False
        dim = self.state.solver.unknown(Origin(self.step, what, argument))
        self.unknowns += (*dim.unknowns,)
        return dim

    def prefer(self, dim: Dim, value: Dim) -> None:
        if is_open(dim):
            self.depends_on_state = True
            self.state.preferences.append(self._blame(dim, value, "the default {1} does not fit", None))

    def known(self, dim: Dim, what: str) -> int:
        if isinstance(dim, int):
            return dim
        self.depends_on_state = True
        return self.state.known(dim, self.step.span, what)

    def rank(self, port: Port, *ranks: int) -> None:
        self.fit_rank(port, ranks, "")

    def fit_rank(self, port: Port, ranks: Sequence[int], pattern: str) -> None:
        if port.rank in ranks:
            return
        for rank in ranks:
            self.offer_rank(port, rank)
        name, shape = self.operation.operator.name, show_shape(port.shape)
        wanted = pattern or f"a tensor of rank {listing(sorted(ranks), 'or')}"
        where = f" as `{self.operation.ports[port.slot]}`" if len(self.step.inputs) > 1 else ""
        self.refuse(f"`{name}` takes {wanted}{where}, not {shape}", advice=_rank_advice(port, ranks))

    def offer_rank(self, port: Port, rank: int) -> None:
        self.state.ask_rank(self.step.inputs[port.slot].type, rank)

    def open_rank(self, listed: int) -> int:
        self.is_reusable, self.depends_on_state = False, True
        self.opened = self.state.open_rank(listed)
        return self.opened[1]

    def axis(self, port: Port, argument: str, value: int | None = None, *, batch: bool = False) -> int:
        listed: int = getattr(self.operation.args, argument) if value is None else value
        if not -port.rank <= listed < port.rank:
            self.offer_rank(port, listed + 1 if listed > 0 else 1 - listed)
            axes = count(port.rank, "axis", "axes")
            message = f"there is no axis {listed} in {show_shape(port.shape)}, which has {axes}"
            self.refuse(message, code="E_ARGUMENT", argument=argument)
        if not batch and listed % port.rank not in example_axes(port):
            name = self.operation.operator.name
            message = f"axis {listed} of {show_shape(port.shape)} is the batch, which `{name}` leaves alone"
            self.refuse(message, code="E_ARGUMENT", argument=argument)
        return listed % port.rank

    def is_batch(self, size: Dim) -> bool:
        return any(x.type.has_batch and x.shape[0] == size for x in self.state.declared_at)

    def extremes(self, port: Port) -> tuple[Dim, ...] | None:
        if port.dtype not in DTYPE_CLASSES["index"]:
            return None
        self.depends_on_state = True  # Tensors of one shape differ in this.
        return self.step.inputs[port.slot].type.extremes

    def table(self, port: Port) -> object:
        step = self.step.inputs[port.slot].original.step
        return step.operation.args.out_table if self.extremes(port) and isinstance(step, OpStep) else None

    def index_within(self, port: Port, size: Dim, *, from_end: bool = False, but: int | None = None) -> None:
        for index in self.extremes(port) or ():
            if index != but:
                self.at_least(
                    index, -size if from_end else 0, "the index {0} is out of range: the least is {1}"
                )
                self.at_least(size, index + 1, f"the index {index} is out of range for {{0}} entries")

    def constant(self, port: Port) -> None:
        self.is_reusable, self.depends_on_state = False, True
        pending, seen = [self.step.inputs[port.slot]], set[OpStep]()
        while pending:
            step = pending.pop().original.step
            if step not in seen:
                self.state.budget.charge(5)
                if not isinstance(step, OpStep) or not self._is_constant(step.operation):
                    message = f"`{self.operation.ports[port.slot]}` must be computed from constants alone"
                    self.refuse(f"{message}, without inputs, weights, buffers or free dimensions")
                seen.add(step)
                pending += step.inputs

    def _is_constant(self, operation: DraftOperation) -> bool:
        operator, symbolic = operation.operator, list[Poly]()
        resolved(self.state.solver, vars(operation.args), symbolic)
        return not (symbolic or operator.has_weights or operator.declares("buffers"))

    def per_axis(self, argument: str, axes: int) -> tuple[Any, ...]:
        value = getattr(self.operation.args, argument)
        if not isinstance(value, tuple):
            return (value,) * axes
        if len(value) != axes:
            message = (
                f"`{argument}` has {count(len(value), 'item')}, but it is for {count(axes, 'axis', 'axes')}"
            )
            self.refuse(message, code="E_ARGUMENT", argument=argument)
        return value

    def infer(self, argument: str, value: object) -> None:
        self.operation.arguments[argument] = value

    def given(self, argument: str) -> bool:
        return argument in self.operation.given

    def _span(self, argument: str | None) -> Span:
        return self.step.site.argument(self.operation.given.get(argument or ""))

    def refuse(
        self,
        message: str,
        *,
        code: str = "E_CONSTRAINT",
        argument: str | None = None,
        advice: Advice | Fix | str | None = None,
    ) -> NoReturn:
        if code != "E_ARGUMENT" and any(tensor.type.is_unknown for tensor in self.step.inputs):
            raise AlreadyReported
        label = "" if code == "E_ARGUMENT" else shapes_label(self.state, self.step, code == "E_DTYPE")
        span = self._span(argument if code == "E_ARGUMENT" else None)
        raise Refusal(code, message, span, fix_for(self.step, advice), label=label)

    def warn(self, code: str, message: str, advice: Advice | str | None = None) -> None:
        self.is_reusable, self.depends_on_state = False, True
        warning = Refusal(code, message, self.step.span, fix_for(self.step, advice))
        self.state.reporter.report(warning, self.step.frame)


def _rank_advice(port: Port, ranks: Sequence[int]) -> Advice | str | None:
    def insert(layer: str, purpose: str) -> Advice:
        return Advice(f"{purpose} with `{layer}`", insert=layer, slot=port.slot)

    if port.rank - 1 in ranks and 1 in example_of(port):
        return insert(
            f"squeeze({port.shape.index(1, example_axes(port).start)})", "remove the axis of size 1"
        )
    if not port.has_batch and port.rank + 1 in ranks:
        return insert("unsqueeze(0)", "add an axis of size 1")
    if port.has_batch and port.rank > 2 and 2 in ranks:
        return insert("flatten()", "make it a vector")
    if port.rank + 1 in ranks:
        return insert("unsqueeze(1)", "add an axis of size 1")
    return "give it that rank with `reshape`"
