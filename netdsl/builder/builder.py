"""What a front end calls to make a network: inputs, layers, blocks and loops, and then `finish`."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from netdsl import limits
from netdsl.analysis.counts import count_parameters, elements
from netdsl.analysis.mistakes import find_mistakes
from netdsl.builder.budget import Budget
from netdsl.builder.completion import Completion
from netdsl.builder.composites import Composites
from netdsl.builder.conflicts import report_conflicts
from netdsl.builder.drafts import BlockStep, DraftBlock, DraftLoop, Frame, OpStep, Step, Tensor
from netdsl.builder.failures import POISON, AlreadyReported
from netdsl.builder.layers import SOLVING_STEPS, Layers
from netdsl.builder.repeated_calls import Copy, Original, arguments_key
from netdsl.builder.requests import Request, SharedLayer
from netdsl.builder.scopes import Scopes
from netdsl.builder.sharing import Sharing
from netdsl.builder.state import NewRank, State
from netdsl.builder.to_ir import Converter
from netdsl.builder.unused import report_unused
from netdsl.builder.weight_settings import WeightSettings
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Source, Span
from netdsl.ir.graph import Graph
from netdsl.operators import axes
from netdsl.operators.declaration import Operator
from netdsl.shapes.dims import Shape

if TYPE_CHECKING:
    from netdsl.operators.extern import Extern

Result = TypeVar("Result")
#: `name=`, `init=`, `trainable=` and `tie=`, which every call takes.
LayerOptions: TypeAlias = Mapping[str, Any]
#: Builds the block of a composite operator from its values by name, and gives the block's result.
CompositeRunner: TypeAlias = Callable[["Builder", Operator, dict[str, Any]], Any]

NO_OPTIONS: LayerOptions = MappingProxyType({})
_BLOCK_STEPS = 25


def with_builder(
    front_end: Callable[["Builder"], Result],
    steps: int = limits.STEPS,
    make: Callable[[State], "Builder"] | None = None,
) -> Result:
    """Runs a front end on a new builder, and again on another each time that a `reshape` changes its rank.

    Builders that come from `make` stay whole, and are the caller's to discard.
    """
    ranks: dict[int, list[int]] = {}
    while True:
        budget = Budget(steps)
        builder = (make or Builder)(State(budget, ranks))
        try:
            return front_end(builder)
        except NewRank:
            steps -= 3 * budget.steps_spent
        finally:
            if not make:
                builder.discard()


class Builder:
    """Mistakes go to `state.reporter`. A call with no usable result raises `AlreadyReported`."""

    def __init__(self, state: State, name: str = "Model", layers: Layers | None = None) -> None:
        self.state, self.scopes, self.layers = state, Scopes(state, name), layers or Layers(state)
        self.settings, self.sharing = WeightSettings(state), Sharing(state)
        self.root, self.converter = self.scopes.current.block, Converter(state.solver)
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.externs: dict[str, tuple[Extern, SharedLayer]] = {}
        #: Whether a composite has `init=`, `trainable=` or `tie=` inside.
        self.has_inner_settings = False

    def add_input(self, name: str, shape: Shape | None, dtype: str | None, span: Span) -> Tensor:
        """With no dtype it has the compute dtype. With no shape, its declaration has failed."""
        if shape is None:
            tensor = self.unknown_tensor()
        else:
            type = self.state.type(
                shape, dtype or self.state.dtype, axes.input_features(len(shape)), bool(shape)
            )
            tensor = Tensor(type, self.root)
        tensor.name, self.state.declared_at[tensor], self.inputs[name] = name, span, tensor
        return tensor

    def add_output(self, name: str, tensor: Tensor) -> Tensor:
        self.outputs[name] = self.scopes.consume(tensor)
        return self.outputs[name]

    def keep_unused(self, tensor: Tensor) -> None:
        """Lets a tensor reach no output. Layers that lead only to it keep their weights, but never run."""
        self.state.side_effects += 1
        link: Tensor | None = tensor
        while link:
            link.used, link = True, link.source

    def unknown_tensor(self) -> Tensor:
        """Stands for the result of something that failed, so that later layers can still be checked."""
        return Tensor(self.state.unknown_type(), self.scopes.current.block)

    def share(self, preset: Request) -> SharedLayer:
        scope = self.scopes.current
        return SharedLayer(preset, scope.block, scope.loop is not None)

    def add_extern(self, operator: "Extern", site: Site) -> SharedLayer:
        """Pass the result to `call_operator`. All its calls run one module, which the whole network holds."""
        layer = SharedLayer(Request(site, [], {"name": operator.name}), self.root, False)
        self.externs[operator.name] = operator, layer
        return layer

    def call_operator(
        self,
        operator: Operator,
        request: Request,
        options: LayerOptions = NO_OPTIONS,
        instance: SharedLayer | None = None,
    ) -> list[Tensor]:
        step = self.layers.apply(self.scopes, operator, request, options.get("name"), instance)
        if not step.outputs:
            raise AlreadyReported
        self._note_call(step, options, instance)
        return step.outputs

    def call_block(
        self,
        name: str,
        request: Request,
        body: Callable[[dict[str, Any]], Any],
        options: LayerOptions = NO_OPTIONS,
        instance: SharedLayer | None = None,
        definition: Hashable = None,
    ) -> Any:
        """`body` is given the request's keywords as the block sees them. Its result may hold any tensors.

        A front end that counts its `side_effects` passes the block's `definition`. Repeats are then copied.
        """
        scopes, reporter = self.scopes, self.state.reporter
        self.state.budget.charge(_BLOCK_STEPS)
        if scopes.current.depth >= limits.BLOCK_DEPTH:
            raise limits.LimitExceeded(
                f"blocks nest more than {limits.BLOCK_DEPTH} deep; does `{name}` call itself without end?"
            )
        step = BlockStep(request.site, scopes.current.block, [], scopes.statement, reporter.frame)
        scopes.add(step, options.get("name"), instance)
        result = self.fill(
            step, request.keywords, partial(self._run, step, name, request.keywords, body), definition
        )
        self._note_call(step, options, instance)
        return result

    def fill(
        self, step: BlockStep, arguments: dict[str, Any], run: Callable[[], Any], definition: Hashable
    ) -> Any:
        """Gives a step its block, by running it or by copying. Returns its result."""
        state, scopes, budget = self.state, self.scopes, self.state.budget
        if not (definition and scopes.may_copy(step) and state.is_decided):
            return run()
        effects, steps, layers = state.effects, budget.steps_spent, budget.layers
        key = step.site, definition, effects, arguments_key(state, arguments)
        if original := scopes.current.originals.get(key):
            passed = [value for value in arguments.values() if type(value) is Tensor]
            scopes.pass_in(step, passed + original.step.inputs[len(passed) :], original.step.block)
            budget.count_layers(original.layers)
            budget.charge(original.steps)
            return Copy(scopes, original, step).result
        solved = len(self.layers.solved)
        result = run()
        steps += SOLVING_STEPS * (len(self.layers.solved) - solved)  # A repeat would not solve them again.
        if self.is_self_contained(step, result, effects):
            scopes.current.originals[key] = Original(step, budget.steps_spent - steps, budget.layers - layers)
        return result

    def is_self_contained(self, step: BlockStep, result: Any, effects_before: Hashable) -> bool:
        """Whether a call that has just ended has done nothing but make its one result."""
        return (
            self.state.effects == effects_before
            and self.state.is_decided
            and step.outputs == [result]
            and result.original.block.prefix.startswith(step.block.prefix)
        )

    def _run(
        self, step: BlockStep, name: str, arguments: dict[str, Any], body: Callable[[dict[str, Any]], Any]
    ) -> Any:
        scopes, reporter = self.scopes, self.state.reporter
        values = scopes.enter(step, name, arguments)
        reporter.frame = Frame(step.frame, step.span)
        try:
            result = body(values)
        finally:
            reporter.frame = step.frame
            scopes.leave()
        if result is POISON:
            raise AlreadyReported
        return scopes.exported(result, set())

    def _note_call(self, step: Step, options: LayerOptions, instance: SharedLayer | None) -> None:
        scope = self.scopes.current
        if instance or scope.is_shared:
            self.sharing.note(step)
        if options and options.keys() != {"name"}:
            self.settings.note(step, instance.preset.site if instance else step.site, options, scope)
        if self.state.solver.conflicts:
            report_conflicts(self.state)

    @contextmanager
    def loop(self, span: Span, variable: Span | None = None) -> Iterator[Callable[[int, Any], None]]:
        """Around a loop. Call what it gives at the start of each iteration, with its number and its item."""
        scope, reporter, loop = self.scopes.current, self.state.reporter, DraftLoop([[]])
        body, outer_loop, frame = scope.body, scope.loop, reporter.frame
        originals, scope.originals = scope.originals, {}

        def begin_iteration(number: int, item: Any = None) -> None:
            if loop.iterations[-1]:
                loop.iterations.append([])
            scope.body, scope.loop = loop.iterations[-1], span
            reporter.frame = tuple.__new__(Frame, (frame, span, number, variable, item))

        try:
            yield begin_iteration
        finally:
            scope.body, scope.loop, reporter.frame, scope.originals = body, outer_loop, frame, originals
            if not loop.iterations[-1]:
                loop.iterations.pop()
            if loop.iterations:
                body.append(loop)

    def finish(self, source: Source, free: Iterable[str], run_composite: CompositeRunner) -> Graph:
        """Decides what is still open. The graph is whole only if no error has been reported by the end."""
        state, reporter, settings = self.state, self.state.reporter, self.settings
        self.root.parameters, self.root.results = list(self.inputs.values()), list(self.outputs.values())
        settings.tie_forward()
        report_conflicts(state)
        if not reporter.incomplete:
            self.report_unused()

        composites = Composites(state, self.layers)
        completion = Completion(state, self.layers, composites)

        def expand(step: OpStep) -> None:
            inner = Builder(state, step.operation.operator.name, self.layers)
            result = run_composite(inner, step.operation.operator, composites.begin(step, inner.root))
            composites.end(step, inner.scopes, inner.settings, result)
            self.has_inner_settings |= bool(inner.settings.given)

        completion.solve(expand)
        names = list(free)
        requirements = state.solver.requirements(names)
        report_conflicts(state)
        completion.complete()

        converter = self.converter
        graph = self._graph(source, self.root, converter)
        if not reporter.has_errors():
            composites.pass_settings_out(graph.root, settings, converter)
        settings.apply(graph.root, converter.calls, is_whole=not reporter.has_errors())
        externs = {name: operator for name, (operator, layer) in self.externs.items() if layer.shared}
        graph = graph._replace(free=tuple(names), requirements=tuple(requirements), externs=externs)
        if reporter.has_errors() or reporter.incomplete:
            return graph
        self.sharing.check_reuse(graph.root, converter.calls)
        if mistakes := list(find_mistakes(graph, converter.operations.values())):
            frames = {call: step.frame for step, call in converter.calls.items()}
            for call, warning in mistakes:
                reporter.report(warning, frames[call])
        ties = settings.ties
        weights = (settings.weights or graph.weights()) if ties else {}
        count = count_parameters(graph.root, {}) - sum(elements(weights[key]) for key in ties)
        frozen = tuple([key for key, trainable in settings.trainable.items() if not trainable])
        return graph._replace(parameter_count=count, ties=ties, inits=settings.inits, frozen=frozen)

    def report_unused(self) -> None:
        """A variant overrides this, as another variant may use what it does not."""
        report_unused(self.state, self.root)

    def abandon(self, source: Source) -> Graph:
        """The inputs alone, for a network that could not be finished."""
        root = DraftBlock(self.root.name, "", {})
        root.parameters, self.outputs = list(self.inputs.values()), {}
        return self._graph(source, root, Converter(self.state.solver))

    def discard(self) -> None:
        """Frees the draft at once, which is quicker than leaving it to the collector of cycles."""
        self.scopes.discard()
        vars(self.layers).clear()
        vars(self.state).clear()
        vars(self.converter).clear()

    def _graph(self, source: Source, draft: DraftBlock, converter: Converter) -> Graph:
        root = converter.block(draft)
        inputs = dict(zip(self.inputs, root.parameters, strict=True))
        return Graph(
            source, root, inputs, dict(zip(self.outputs, root.results, strict=True)), self.state.dtype
        )
