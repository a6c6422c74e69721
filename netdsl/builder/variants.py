"""Builds one variant of a network with optional inputs, so that it fits those that were built before it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from netdsl.builder.blame import Blame
from netdsl.builder.builder import NO_OPTIONS, Builder, CompositeRunner, LayerOptions
from netdsl.builder.drafts import BlockStep, DraftBlock, DraftType, Step, Tensor
from netdsl.builder.optional_inputs import OptionalInputs
from netdsl.builder.requests import Request, SharedLayer
from netdsl.builder.scopes import Scope, Scopes
from netdsl.builder.state import State
from netdsl.builder.to_ir import Converter
from netdsl.builder.unused import dead_ends
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Source, Span
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import OpCall
from netdsl.ir.walking import walk
from netdsl.operators.arguments import INFERRED
from netdsl.operators.declaration import Operator
from netdsl.operators.stepping import mentions
from netdsl.shapes.dims import Dim, Poly, is_open, symbol


class _CommonCall(NamedTuple):
    """A block call that has changed nothing but its own block, and so need not run in another variant."""

    block: DraftBlock
    #: Of its one result, with all widths put in.
    type: DraftType
    #: The inputs of the network that it reads without being passed them.
    captured: list[str]
    steps: int
    layers: int


class Precedents:
    """What the variants of one network have in common."""

    def __init__(self) -> None:
        #: The automatic names in each block, by its prefix. They go by the first site for each span.
        self.numbers: defaultdict[str, dict[Site, str]] = defaultdict(dict)
        self.sites: dict[Span, Site] = {}
        self.graphs: list[Graph] = []
        #: By the answers so far and the path. Variants run alike for as long as they get the same answers.
        self.calls: dict[Hashable, _CommonCall] = {}
        self.converter: Converter | None = None

    def site(self, site: Site) -> Site:
        return self.sites.setdefault(site.span, site)


class VariantBuilder(Builder):
    """With `is_plain`, all is decided in advance, and the graph has the given inputs as ordinary ones."""

    def __init__(
        self, state: State, given: Mapping[str, bool], precedents: Precedents, is_plain: bool = False
    ) -> None:
        super().__init__(state)
        self.precedents, self.is_plain = precedents, is_plain
        self.optional = state.optional = OptionalInputs(given)
        self.scopes = _VariantScopes(self)
        self.root = self.scopes.current.block
        #: The layers that reach no output here. Another variant may use them.
        self.dead_ends: list[Step] = []
        self._new_calls: dict[Hashable, _CommonCall] = {}
        if precedents.converter:
            self.converter.take_over(precedents.converter)

    def share(self, preset: Request) -> SharedLayer:
        return super().share(preset._replace(site=self.precedents.site(preset.site)))

    def fill(
        self, step: BlockStep, arguments: dict[str, Any], run: Callable[[], Any], definition: Hashable
    ) -> Any:
        if self.is_plain or step.shared or self.scopes.current.is_shared or not self.state.is_decided:
            return run()
        key, budget = (step.path, *self.optional.answers.items()), self.state.budget
        passed = [value for value in arguments.values() if type(value) is Tensor]
        if common := self.precedents.calls.get(key):
            return self._take_over(step, common, passed)
        effects, steps, layers = self.state.effects, budget.steps_spent, budget.layers
        result = super().fill(step, arguments, run, definition)
        captured = step.inputs[len(passed) :]
        if (
            self.is_self_contained(step, result, effects)
            and not result.type.extremes
            and all(tensor in self.state.declared_at for tensor in captured)
        ):
            names = [str(tensor.name) for tensor in captured]
            spent = budget.steps_spent - steps, budget.layers - layers
            self._new_calls[key] = _CommonCall(step.block, self.state.up_to_date(result.type), names, *spent)
        return result

    def _take_over(self, step: BlockStep, common: _CommonCall, passed: list[Tensor]) -> Tensor:
        step.block, old = common.block, common.type
        self.scopes.pass_in(step, passed + [self.inputs[name] for name in common.captured], step.block)
        type = self.state.type(old.shape, old.dtype, old.features, old.has_batch)
        step.outputs.append(Tensor(type, step.parent, step, step.block.results[0]))
        self.state.budget.count_layers(common.layers)
        self.state.budget.charge(common.steps)
        self.state.common_calls += 1
        return step.outputs[0]

    def call_operator(
        self,
        operator: Operator,
        request: Request,
        options: LayerOptions = NO_OPTIONS,
        instance: SharedLayer | None = None,
    ) -> list[Tensor]:
        (site, positional, keywords), optional = request, self.optional
        for value in positional:
            if type(value) is not Tensor or value.original in optional.names:
                optional.require(value, site.span)
        for port in operator.declared.inputs if keywords else ():
            if (value := keywords.get(port.name)) is None:
                continue
            if not (port.optional and optional.name_of(value)):
                optional.require(value, site.span)
            elif not self._can_wait(operator, port.name, request) and not optional.ask(value, site.span):
                keywords = {key: other for key, other in keywords.items() if key != port.name}
        if keywords is not request.keywords:
            request = Request(site, positional, keywords)
        return super().call_operator(operator, request, options, instance)

    def _can_wait(self, operator: Operator, port: str, request: Request) -> bool:
        """Whether the layer is the same with and without an input, which brings no size of its own."""
        if self.is_plain or port not in operator.omittable:
            return False
        sizes: set[Dim] = {1}
        for value in (*request.positional, *request.keywords.values()):
            name = self.optional.name_of(value)
            if type(value) is Tensor and (name is None or self.optional.answers.get(name)):
                sizes.update(value.shape)
        return sizes.issuperset(request.keywords[port].shape)

    def report_unused(self) -> None:
        self.dead_ends = dead_ends(self.root.body)

    def finish(self, source: Source, free: Iterable[str], run_composite: CompositeRunner) -> Graph:
        self._adopt_widths()
        absent = {name for name in self.optional.names.values() if not self.optional.given.get(name)}
        present = {name: tensor for name, tensor in self.inputs.items() if name not in absent}
        shapes = [tensor.shape for tensor in present.values()]
        missing = [name for name in free if not mentions(shapes, symbol(name))]
        if self.is_plain:
            self.inputs = present
        graph = super().finish(source, free, run_composite)
        if not self.is_plain:
            self._refuse_missing_sizes(graph, missing)
            self._pass_calls_on()
            return graph._replace(optional=tuple(self.optional.names.values()))
        kept = [found for found in graph.requirements if set(found.symbols).isdisjoint(missing)]
        return graph._replace(free=tuple(n for n in free if n not in missing), requirements=tuple(kept))

    def _pass_calls_on(self) -> None:
        """After an error, a call may have run otherwise. Requirements such as `T % 2 == 0` simplify sizes."""
        reporter, precedents = self.state.reporter, self.precedents
        if reporter.has_errors() or reporter.incomplete:
            precedents.calls.clear()
        elif not (self.state.solver.facts.has_periods or self.has_inner_settings):
            precedents.calls |= self._new_calls
            precedents.converter = self.converter

    def _adopt_widths(self) -> None:
        """A width that is open here is what it is in the other variants."""
        solver = self.state.solver
        if len(solver.values) == len(solver.origins):
            return
        earlier = [call for graph in self.precedents.graphs for call in walk(graph.root)]
        steps = {step.path: step for step in self.layers.solved}
        for call in earlier:
            step = steps.get(call.path)
            if not (step and isinstance(call, OpCall) and call.operation.operator is step.operation.operator):
                continue
            for name, argument in step.operation.operator.by_name.items():
                own, other = getattr(step.operation.args, name), getattr(call.operation.args, name)
                is_width = argument.default is INFERRED and isinstance(own, Poly) and type(other) is int
                if is_width and is_open(solver.resolve(own)):
                    message = f"`{name}` cannot be {{0}} here and {{1}} with other inputs"
                    blame = Blame(step.span, step.frame, message, own, other, step.inputs, step)
                    if conflict := solver.require(own, "==", other, blame):
                        solver.conflicts.append(conflict)

    def _refuse_missing_sizes(self, graph: Graph, missing: list[str]) -> None:
        """Only inputs that may be absent have these free dimensions."""
        for name in missing:
            size = symbol(name)
            owners = [key for key, value in graph.inputs.items() if mentions(value.shape, size)]
            for call in walk(graph.root) if owners else ():
                if isinstance(call, OpCall) and mentions(
                    [call.operation.arguments, call.operation.result_types], size
                ):
                    message = f"{name} is a size of the optional input `{owners[0]}`, which may be None here"
                    advice = f"test `{owners[0]} is None` first, and use {name} only where it is given"
                    self.state.reporter.report(Refusal("E_ARGUMENT", message, call.span, advice), None)
                    break


class _VariantScopes(Scopes):
    def __init__(self, builder: VariantBuilder) -> None:
        super().__init__(builder.state, builder.root.name)
        self._optional, self._numbers = builder.optional, builder.precedents.numbers
        self._is_plain, self._site = builder.is_plain, builder.precedents.site
        self.current.numbers = self._numbers[""]

    def add(self, step: Step, name: Any, instance: SharedLayer | None) -> None:
        step.site = self._site(step.site)
        super().add(step, name, instance)

    def enter(self, step: BlockStep, name: str, values: dict[str, Any]) -> dict[str, Any]:
        # In a plain graph an absent input is nowhere, so no block has a parameter for it.
        absent = {
            k: v for k, v in values.items() if self._is_plain and v is not self._optional.ask(v, step.span)
        }
        inside = super().enter(step, name, {k: v for k, v in values.items() if k not in absent})
        self.current.numbers = self._numbers[step.block.prefix]
        return inside | absent

    def may_copy(self, step: BlockStep) -> bool:
        """Not if another variant has numbered the layers inside."""
        return super().may_copy(step) and f"{step.path}." not in self._numbers

    def note_copy(self, original: BlockStep, copy: BlockStep) -> None:
        super().note_copy(original, copy)
        self._numbers[copy.block.prefix] = dict(self._numbers[original.block.prefix])

    def local(self, tensor: Tensor, scope: Scope) -> Tensor:
        """An optional input is never the result of a block, so it reaches a layer only through parameters."""
        if self._optional.name_of(tensor) and self._of_block[tensor.block].finished:
            tensor = tensor.original
        return super().local(tensor, scope)
