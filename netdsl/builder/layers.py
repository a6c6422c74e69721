"""Applies operators. A layer like an earlier one, in arguments and inputs, reuses that one's solution."""

from typing import Any, NamedTuple, TypeAlias

from netdsl import limits
from netdsl.builder.arguments import Binding
from netdsl.builder.drafts import DraftOperation, DraftType, OpStep, Tensor
from netdsl.builder.failures import POISON, AlreadyReported
from netdsl.builder.inferred_values import resolved
from netdsl.builder.patterns import LayerMatch, Layout
from netdsl.builder.renaming import Solution, can_be_renamed, without_names
from netdsl.builder.requests import Request, SharedLayer
from netdsl.builder.scopes import Scopes
from netdsl.builder.state import NewRank, State
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.shapes.dims import NotDivisible, Poly

Key: TypeAlias = tuple[Any, ...]
SOLVING_STEPS = 50


class _Plan(NamedTuple):
    """What was worked out for a layer that passed, and holds for all that differ from it only in sizes."""

    binding: Binding
    layout: Layout
    has_symbols: bool
    #: For layers with open widths, by their keys `without_names`.
    solutions: dict[Key, Solution]


class Layers:
    def __init__(self, state: State) -> None:
        self.state = state
        #: The first step of each distinct operation that passed.
        self.solved: list[OpStep] = []
        self._reusable: dict[Key, DraftOperation] = {}
        self._plans: dict[Key, _Plan] = {}
        #: For layers that leave new widths open each time: the solution, and the open widths of the inputs.
        self._renamable: dict[Key, tuple[Solution, list[Poly]]] = {}

    def apply(
        self, scopes: Scopes, operator: Operator, request: Request, name: Any, instance: SharedLayer | None
    ) -> OpStep:
        (site, positional, keywords), state = request, self.state
        tensors: list[Tensor] = []
        parts: list[Any] = [operator]
        for value in positional:
            if type(value) is Tensor:
                tensors.append(value)
                parts.append(state.refreshed(value) if value.type.unknowns else value.type)
            else:
                parts.append(value if type(value) is int else self._key(value, tensors))
        if keywords:
            for keyword, value in keywords.items():
                parts += (keyword, value if type(value) is int else self._key(value, tensors))
        key, block = tuple(parts), scopes.current.block
        step = OpStep(site, block, scopes.consume_all(tensors), scopes.statement, state.reporter.frame)
        binding = None
        if known := self._reusable.get(key):
            step.operation = known
        elif self._renamable and (renamable := self._renamable.get(key)):
            state.budget.charge(SOLVING_STEPS)
            self._rename(step, *renamable)
        else:
            form = tuple([p.form if type(p) is DraftType else int if type(p) is int else p for p in key])
            plan = self._plans.get(form)
            state.budget.charge(SOLVING_STEPS + len(tensors))
            if not (plan and plan.solutions and self._find_solution(step, key, plan)):
                binding = self._bind(step, operator, request, tensors, plan)
        scopes.add(step, name, instance)
        if binding and not binding.errors:
            self._solve(step, binding, key, form, plan)
        state.budget.count_layers(1)
        for result in step.operation.types:
            step.outputs.append(Tensor(result, block, step))
        return step

    def _key(self, value: Any, tensors: list[Tensor]) -> Any:
        """What identifies a value. Its tensors are added to `tensors`, in the order of the layer's inputs."""
        kind = type(value)
        if kind is bool or kind is str:
            return kind, value
        if kind is Tensor:
            tensors.append(value)
            return self.state.refreshed(value) if value.type.unknowns else value.type
        if kind is tuple or kind is list:
            self.state.budget.charge(4 + len(value))
            return kind, *[self._key(item, tensors) for item in value]
        if kind is Poly:
            return self.state.solver.resolve(value)
        if kind is slice:
            return kind, *[self._key(bound, tensors) for bound in (value.start, value.stop, value.step)]
        if value is POISON:
            raise AlreadyReported
        if kind is float and not value:
            return kind, repr(value)  # 0.0 equals -0.0, but gives results of another sign.
        # The type keeps 1, 1.0 and True apart. No operator takes a dict, so any new key will do for one.
        return kind, object() if kind is dict else value

    def _find_solution(self, step: OpStep, key: Key, plan: _Plan) -> bool:
        """Gives the step an earlier layer's solution, if one differs only in the names of open widths."""
        nameless, widths = without_names(key)
        if (solution := plan.solutions.get(nameless)) is None:
            return False
        self._rename(step, solution, widths)
        if solution.origins:
            self._renamable[key] = solution, widths
        else:
            self._reusable[key] = step.operation
        return True

    def _rename(self, step: OpStep, solution: Solution, widths: list[Poly]) -> None:
        step.operation = operation = solution.renamed(self.state, step, widths.copy())
        if operation.is_new:
            operation.is_new = False
            self.solved.append(step)

    def _bind(
        self, step: OpStep, operator: Operator, request: Request, tensors: list[Tensor], plan: _Plan | None
    ) -> Binding:
        """Gives the step an operation of its own."""
        state = self.state
        ports: list[Port] = []
        for slot, tensor in enumerate(tensors):
            type = step.inputs[slot].type = tensor.type
            ports.append(tuple.__new__(Port, (type.shape, type.dtype, type.features, slot, type.has_batch)))
        binding = Binding(state, operator, request, ports, plan and plan.binding)
        for error in binding.errors:
            state.reporter.report(error, step.frame)
        step.operation = DraftOperation(
            operator, operator.record(**binding.values), binding.given, binding.ports
        )
        return binding

    def _solve(self, step: OpStep, binding: Binding, key: Key, form: Key, plan: _Plan | None) -> None:
        operation = step.operation
        match = LayerMatch(self.state, step, operation, binding.inputs, binding.values, plan and plan.layout)
        try:
            match.solve()
        except (limits.LimitExceeded, NewRank, RecursionError):
            raise
        except Exception as error:
            if not isinstance(error, AlreadyReported):
                self.state.reporter.report(as_refusal(error, step), step.frame)
            match.recover()
            return
        if match.has_unknown_input:
            return
        self.solved.append(step)
        # A composite's expansion may bring requirements, and the other kind looks at more than types.
        if operation.operator.block or (match.rules.depends_on_state and not match.rules.is_reusable):
            self.state.side_effects += 1
        if plan is None:
            symbols: list[Poly] = []
            resolved(self.state.solver, [part for part in key if type(part) is not DraftType], symbols)
            plan = _Plan(binding, match.layout, bool(symbols), {})
            if len(binding.numbers) == form.count(int):
                self._plans[form] = plan
        if match.rules.is_reusable:
            self._reusable[key] = operation
        if plan.has_symbols:
            return
        if not (match.has_open_input or match.rules.unknowns):
            operation.is_closed, operation.is_fixed = True, match.has_fixed_types
        elif can_be_renamed(match, key):
            nameless, widths = without_names(key)
            plan.solutions[nameless] = Solution(match, widths)


def as_refusal(error: Exception, step: OpStep) -> Refusal:
    """Whatever an operator's own code raised, as an error at the layer. A plugin may have any fault."""
    if isinstance(error, Refusal):
        return error
    operator = step.operation.operator
    if isinstance(error, NotDivisible):
        if error.divisor.unknowns:
            message = f"`{operator.name}` needs a width that is still open here"
            return Refusal("E_AMBIGUOUS", message, step.span)
        message = f"`{operator.name}` needs a fixed number in place of {error.divisor}"
        return Refusal("E_CONSTRAINT", message, step.span)
    file = type(operator).__module__.rpartition(".")[2]
    message = f"the declaration of {operator.identity} in {file}.py is broken"
    return Refusal("E_OPERATOR", f"{message}: {type(error).__name__}: {error}", step.span)
