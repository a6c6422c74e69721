"""Once all layers are in: settles open widths, expands composites, and completes each operation."""

from collections.abc import Callable

from netdsl import limits
from netdsl.analysis.counts import elements
from netdsl.builder.composites import Composites
from netdsl.builder.conflicts import shapes_label
from netdsl.builder.drafts import DraftOperation, OpStep
from netdsl.builder.inferred_values import resolved
from netdsl.builder.layers import Layers, as_refusal
from netdsl.builder.open_widths import settle_widths
from netdsl.builder.renaming import RenamedOperation
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.wording import listing
from netdsl.operators.templates import template_of
from netdsl.shapes.dims import Dim, Poly, is_open, show_shape


class Completion:
    def __init__(self, state: State, layers: Layers, composites: Composites) -> None:
        self.state, self.solved, self.composites = state, layers.solved, composites
        self._blamed: set[Dim] = set()

    def solve(self, expand: Callable[[OpStep], None]) -> None:
        settle_widths(self.state)
        # Expanding a composite adds its layers to the list.
        for step in self.solved:
            if step.operation.operator.block:
                self._guarded(expand, step)

    def complete(self) -> None:
        completed: dict[tuple[object, ...], DraftOperation] = {}
        for step in self.solved:
            operation = step.operation
            if isinstance(operation, RenamedOperation):
                key = operation.solution, *map(self.state.solver.resolve, operation.widths)
                operation.merged_into = completed.get(key)
                if not operation.merged_into and self._guarded(self._complete, step):
                    completed[key] = operation
            else:
                self._guarded(self._complete, step)

    def _guarded(self, action: Callable[[OpStep], None], step: OpStep) -> bool:
        """Runs the action once the operation's widths are put in. Tells whether it did so without error."""
        state, operation = self.state, step.operation
        if not operation.is_fixed and not self._put_in_widths(operation):
            state.reporter.incomplete = True
            return False
        state.reporter.composite = self.composites.owners.get(step)
        try:
            self._check_arguments(step)
            action(step)
        except (limits.LimitExceeded, RecursionError):
            raise
        except Exception as error:
            state.reporter.incomplete = True
            if not isinstance(error, _Repeated):
                state.reporter.report(as_refusal(error, step), step.frame)
            state.reporter.composite = None
            return False
        state.reporter.composite = None
        return True

    def _put_in_widths(self, operation: DraftOperation) -> bool:
        """False if one is still open."""
        solver, symbolic = self.state.solver, list[Poly]()
        if not operation.is_closed or solver.facts.has_periods:
            vars(operation.args).update(resolved(solver, vars(operation.args), symbolic))
            operation.arguments = resolved(solver, operation.arguments)
            if any(map(is_open, symbolic)):
                return False
        for name in operation.arguments.keys() - operation.given.keys():
            # A size may be inferred to be a free dimension, which the call could not have given.
            if not operation.operator.by_name[name].accepts(operation.arguments[name]):
                del operation.arguments[name]
        return True

    def _check_arguments(self, step: OpStep) -> None:
        values = vars(step.operation.args)
        for argument in step.operation.operator.widths:
            value = values[argument.name]
            if type(value) is Poly:
                raise self._not_fixed(step, f"`{argument.name}` would be {value}", value)
            if type(value) is int and value > argument.high:
                message = f"`{argument.name}` comes to {value:,}, but must be {argument.constraints}"
                raise Refusal("E_CONSTRAINT", message, step.span)

    def _complete(self, step: OpStep) -> None:
        operation = step.operation
        operator, args = operation.operator, operation.args
        if operator.block:
            return
        weights, buffers = operator.weights(args), operator.buffers(args)
        for key, shape in (weights | buffers if buffers else weights).items():
            if Poly in map(type, shape):
                dim = next(dim for dim in shape if isinstance(dim, Poly))
                raise self._not_fixed(step, f"its `{key or 'weight'}` would be {show_shape(shape)}", dim)
            if elements(shape) > limits.WEIGHT_ELEMENTS:
                message = f"its `{key or 'weight'}` would be {show_shape(shape)}, more than torch can hold"
                raise Refusal("E_LIMIT", message, step.span)
        # A built-in operator is never built for its batch size.
        if not (operation.is_fixed and operator.is_built_in):
            free: list[Poly] = []
            resolved(self.state.solver, template_of(operator.torch(args)).constructor_values, free)
            if free:
                raise self._not_fixed(step, f"it would be built for the size {free[0]}", free[0])
        operation.weights, operation.buffers = weights, buffers

    def _not_fixed(self, step: OpStep, problem: str, dim: Poly) -> Exception:
        if dim in self._blamed:
            return _Repeated()
        self._blamed.add(dim)
        names = listing(sorted(dim.symbols))
        message = f"a weight's shape cannot depend on a free dimension: {problem}"
        advice = (
            f"give {names} a fixed size (`--dim {min(dim.symbols)}=32` tries one), "
            "or first remove it with a layer such as `global_avg_pool()` or `pool_tokens()`"
        )
        return Refusal("E_CONSTRAINT", message, step.span, advice, label=shapes_label(self.state, step))


class _Repeated(Exception):
    """The cause of this failure has been reported at an earlier layer."""
