"""Applies operators. A layer like an earlier one, in arguments and inputs, reuses that one's solution."""

from typing import Any

from netdsl import limits
from netdsl.checker.binding import Binding
from netdsl.checker.matching import LayerMatch
from netdsl.checker.state import NewRank, State
from netdsl.checker.tracing import Tracer
from netdsl.checker.values import POISON, Call, Instance, Silent
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.graph.nodes import Operation, Step, Tensor
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.shapes.dims import NotDivisible, Poly

_SOLVING_STEPS = 50


class Layers:
    def __init__(self, state: State) -> None:
        self.state = state
        #: The first step of each distinct operation that passed.
        self.solved: list[Step] = []
        self._reusable: dict[tuple[Any, ...], Operation] = {}

    def apply(
        self, tracer: Tracer, operator: Operator, call: Call, name: Any, instance: Instance | None
    ) -> Step:
        positional, keywords = call.positional, call.keywords
        port = operator.implicit_port
        if port and not (positional and type(positional[0]) is Tensor) and port not in keywords:
            positional = [tracer.implicit_input(call), *positional]
        tensors: list[Tensor] = []
        parts: list[Any] = [operator]
        for value in positional:
            parts.append(value if type(value) is int else self._key(value, tensors))
        for keyword, value in keywords.items():
            parts += (keyword, self._key(value, tensors))
        key = tuple(parts)
        step = tracer.add_step(call, name, [tracer.consume(tensor) for tensor in tensors], instance)
        self.state.count_layer()
        operation = step.operation = self._reusable.get(key)
        if operation is None:
            operation = self._solve(step, operator, call._replace(positional=positional), key)
        block = step.parent
        step.outputs = [Tensor(result, block, step) for result in operation.types]
        return step

    def _key(self, value: Any, tensors: list[Tensor]) -> Any:
        """What identifies a value. Its tensors are added to `tensors`, in the order of the layer's inputs."""
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            return self.state.refreshed(value) if value.type.is_open else value.type
        if kind is tuple or kind is list:
            self.state.charge(4 + len(value))
            return kind, *[self._key(item, tensors) for item in value]
        if kind is Poly:
            return self.state.solver.resolve(value)
        if kind is slice:
            return kind, *[self._key(bound, tensors) for bound in (value.start, value.stop, value.step)]
        if value is POISON:
            raise Silent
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

    def _solve(self, step: Step, operator: Operator, call: Call, key: tuple[Any, ...]) -> Operation:
        state = self.state
        state.charge(_SOLVING_STEPS)
        tensors: list[Tensor] = []
        positional = [self._with_ports(value, tensors) for value in call.positional]
        keywords = {keyword: self._with_ports(value, tensors) for keyword, value in call.keywords.items()}
        for tensor, local in zip(tensors, step.inputs, strict=True):
            local.type = tensor.type
        binding = Binding(state, operator, Call(call.node, positional, keywords), len(tensors))
        for error in binding.errors:
            state.report(error, step.frame)
        if binding.errors:
            raise Silent
        args = operator.record(**binding.values)
        operation = step.operation = Operation(operator, args, binding.given, binding.ports)
        match = LayerMatch(state, step, operation)
        try:
            match.solve()
        except (limits.LimitExceeded, NewRank, RecursionError):
            raise
        except Exception as error:
            if not isinstance(error, Silent):
                state.report(as_refusal(error, step).diagnostic, step.frame)
            match.recover()
            return operation
        if not any(tensor.type.vague for tensor in tensors):
            self.solved.append(step)
            if match.rules.is_reusable:
                self._reusable[key] = operation
        return operation


def as_refusal(error: Exception, step: Step) -> Refusal:
    """Whatever an operator's own code raised, as an error at the layer. A plugin may have any fault."""
    if isinstance(error, Refusal):
        return error
    assert step.operation is not None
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
