"""After the program has run: settles open widths, expands composites, and completes each operation."""

from collections.abc import Callable

from netdsl import limits
from netdsl.checker.ambiguity import settle_widths
from netdsl.checker.composites import Composites
from netdsl.checker.explaining import shapes_label
from netdsl.checker.imports import Imports
from netdsl.checker.layers import as_refusal
from netdsl.checker.resolving import resolved
from netdsl.checker.statements import Interpreter
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.wording import listing
from netdsl.graph.costs import elements
from netdsl.graph.nodes import Operation, Step
from netdsl.graph.outline import template_of
from netdsl.shapes.dims import Dim, Poly, is_open, show_shape


class Finisher:
    def __init__(self, interpreter: Interpreter, imports: Imports) -> None:
        self.state, self.composites = interpreter.state, Composites(interpreter, imports)
        self.solved = interpreter.calls.layers.solved
        self._blamed: set[Dim] = set()
        #: Whether every layer is complete.
        self.is_whole = True

    def solve(self) -> None:
        settle_widths(self.state)
        # Expanding a composite adds its layers to the list.
        for step in self.solved:
            assert step.operation is not None
            if step.operation.operator.block:
                self._guarded(lambda step, operation, _: self.composites.expand(step, operation), step)

    def complete(self) -> None:
        for type in self.state.types:
            type.shape = resolved(self.state.solver, type.shape)
        for step in self.solved:
            self._guarded(self._complete, step)
        if not self.state.has_errors():
            self.composites.pass_settings_out()

    def _guarded(self, action: Callable[[Step, Operation, bool], None], step: Step) -> None:
        state, operation = self.state, step.operation
        assert operation is not None
        symbolic: list[Poly] = []
        vars(operation.args).update(resolved(state.solver, vars(operation.args), symbolic))
        operation.arguments = resolved(state.solver, operation.arguments)
        if any(map(is_open, symbolic)):
            self.is_whole = False
            return
        state.composite = self.composites.owners.get(step)
        try:
            self._check_arguments(step, operation)
            action(step, operation, bool(symbolic))
        except (limits.LimitExceeded, RecursionError):
            raise
        except Exception as error:
            self.is_whole = False
            if not isinstance(error, _Repeated):
                state.report(as_refusal(error, step).diagnostic, step.frame)
        state.composite = None

    def _check_arguments(self, step: Step, operation: Operation) -> None:
        for name, argument in operation.operator.by_name.items():
            if argument.symbolic and not argument.runtime:
                value = getattr(operation.args, name)
                if isinstance(value, Poly):
                    raise self._not_fixed(step, f"`{name}` would be {value}", value)
                if type(value) is int and value > getattr(argument, "high", value):
                    raise Refusal(
                        "E_CONSTRAINT",
                        f"`{name}` comes to {value:,}, but must be {argument.constraints}",
                        step.span,
                    )

    def _complete(self, step: Step, operation: Operation, is_symbolic: bool) -> None:
        operator, args = operation.operator, operation.args
        if operator.block:
            return
        weights, buffers = operator.weights(args), operator.buffers(args)
        for key, shape in (weights | buffers).items():
            for dim in shape:
                if isinstance(dim, Poly):
                    raise self._not_fixed(step, f"its `{key}` would be {show_shape(shape)}", dim)
            if elements(shape) > limits.WEIGHT_ELEMENTS:
                raise Refusal(
                    "E_LIMIT",
                    f"its `{key}` would be {show_shape(shape)}, more than torch can hold",
                    step.span,
                )
        if is_symbolic:
            free: list[Poly] = []
            resolved(self.state.solver, template_of(operator.torch(args)).constructor_values, free)
            if free:
                raise self._not_fixed(step, f"it would be built for the size {free[0]}", free[0])
        operation.weights, operation.buffers = weights, buffers

    def _not_fixed(self, step: Step, problem: str, dim: Poly) -> Exception:
        if dim in self._blamed:
            return _Repeated()
        self._blamed.add(dim)
        assert step.operation is not None
        names = listing(sorted(dim.symbols))
        message = f"a weight's shape cannot depend on a free dimension: {problem}"
        advice = (
            f"give {names} a fixed size (`--dim {min(dim.symbols)}=32` tries one), "
            "or first remove it with a layer such as `global_avg_pool()` or `pool_tokens()`"
        )
        return Refusal("E_CONSTRAINT", message, step.span, advice, label=shapes_label(self.state, step))


class _Repeated(Exception):
    """The cause of this failure has been reported at an earlier layer."""
