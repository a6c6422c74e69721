"""Applies operators. A layer like an earlier one, in arguments and inputs, reuses that one's solution."""

from typing import Any

from netdsl import limits
from netdsl.builder.arguments import Binding
from netdsl.builder.drafts import DraftOperation, OpStep, Tensor
from netdsl.builder.failures import POISON, AlreadyReported
from netdsl.builder.patterns import LayerMatch
from netdsl.builder.requests import Request, SharedLayer
from netdsl.builder.scopes import Scopes
from netdsl.builder.state import NewRank, State
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.shapes.dims import NotDivisible, Poly

_SOLVING_STEPS = 50


class Layers:
    def __init__(self, state: State) -> None:
        self.state = state
        #: The first step of each distinct operation that passed.
        self.solved: list[OpStep] = []
        self._reusable: dict[tuple[Any, ...], DraftOperation] = {}

    def apply(
        self, scopes: Scopes, operator: Operator, request: Request, name: Any, instance: SharedLayer | None
    ) -> OpStep:
        tensors: list[Tensor] = []
        parts: list[Any] = [operator]
        for value in request.positional:
            parts.append(value if type(value) is int else self._key(value, tensors))
        for keyword, value in request.keywords.items():
            parts += (keyword, self._key(value, tensors))
        key, block = tuple(parts), scopes.current.block
        inputs = [scopes.consume(tensor) for tensor in tensors]
        step = OpStep(request.site, block, inputs, scopes.statement, self.state.reporter.frame)
        if known := self._reusable.get(key):
            step.operation = known
            scopes.add(step, name, instance)
        else:
            is_bound = self._bind(step, operator, request)
            scopes.add(step, name, instance)
            if is_bound:
                self._solve(step, key)
        self.state.budget.count_layer()
        step.outputs = [Tensor(result, block, step) for result in step.operation.types]
        return step

    def _key(self, value: Any, tensors: list[Tensor]) -> Any:
        """What identifies a value. Its tensors are added to `tensors`, in the order of the layer's inputs."""
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            return self.state.refreshed(value) if value.type.is_open else value.type
        if kind is tuple or kind is list:
            self.state.budget.charge(4 + len(value))
            return kind, *[self._key(item, tensors) for item in value]
        if kind is Poly:
            return self.state.solver.resolve(value)
        if kind is slice:
            return kind, *[self._key(bound, tensors) for bound in (value.start, value.stop, value.step)]
        if value is POISON:
            raise AlreadyReported
        # The type keeps 1, 1.0 and True apart. No operator takes a dict, so any new key will do for one.
        return kind, object() if kind is dict else value

    def _with_ports(self, value: Any, tensors: list[Tensor]) -> Any:
        if type(value) is Tensor:
            tensors.append(value)
            return Port(value.type.shape, value.type.dtype, value.type.features, len(tensors) - 1)
        if type(value) in (tuple, list):
            return type(value)([self._with_ports(item, tensors) for item in value])
        if isinstance(value, slice):
            return slice(*self._with_ports((value.start, value.stop, value.step), tensors))
        return self.state.solver.resolve(value) if isinstance(value, Poly) else value

    def _bind(self, step: OpStep, operator: Operator, request: Request) -> bool:
        """Gives the step an operation of its own, and tells whether its arguments are in order."""
        state = self.state
        state.budget.charge(_SOLVING_STEPS)
        tensors: list[Tensor] = []
        positional = [self._with_ports(value, tensors) for value in request.positional]
        keywords = {keyword: self._with_ports(value, tensors) for keyword, value in request.keywords.items()}
        for tensor, local in zip(tensors, step.inputs, strict=True):
            local.type = tensor.type
        binding = Binding(state, operator, Request(request.site, positional, keywords), len(tensors))
        for error in binding.errors:
            state.reporter.report(error, step.frame)
        step.operation = DraftOperation(
            operator, operator.record(**binding.values), binding.given, binding.ports
        )
        return not binding.errors

    def _solve(self, step: OpStep, key: tuple[Any, ...]) -> None:
        match = LayerMatch(self.state, step, step.operation)
        try:
            match.solve()
        except (limits.LimitExceeded, NewRank, RecursionError):
            raise
        except Exception as error:
            if not isinstance(error, AlreadyReported):
                self.state.reporter.report(as_refusal(error, step).diagnostic, step.frame)
            match.recover()
            return
        if not any(tensor.type.is_unknown for tensor in step.inputs):
            self.solved.append(step)
            if match.rules.is_reusable:
                self._reusable[key] = step.operation


def as_refusal(error: Exception, step: OpStep) -> Refusal:
    """Whatever an operator's own code raised, as an error at the layer. A plugin may have any fault."""
    if isinstance(error, Refusal):
        return error
    operator = step.operation.operator
    if isinstance(error, NotDivisible):
        if error.divisor.unknowns:
            return Refusal(
                "E_AMBIGUOUS", f"`{operator.name}` needs a width that is still open here", step.span
            )
        return Refusal(
            "E_CONSTRAINT", f"`{operator.name}` needs a fixed number in place of {error.divisor}", step.span
        )
    file = type(operator).__module__.rpartition(".")[2]
    message = f"the declaration of {operator.identity} in {file}.py is broken"
    return Refusal("E_OPERATOR", f"{message}: {type(error).__name__}: {error}", step.span)
