"""One pass over a program, from its syntax tree to its graph and diagnostics."""

import re
from typing import NamedTuple

from netdsl import limits
from netdsl.checker.declarations import Declarations
from netdsl.checker.explaining import report_conflicts
from netdsl.checker.finishing import Finisher
from netdsl.checker.imports import Imports
from netdsl.checker.options import Options
from netdsl.checker.params import Params
from netdsl.checker.state import NewRank, State
from netdsl.checker.statements import Interpreter
from netdsl.checker.unused import report_unused
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.source import Span
from netdsl.graph.costs import count_parameters, elements
from netdsl.graph.graph import Graph
from netdsl.shapes.domain import Domain
from netdsl.syntax import tree
from netdsl.syntax.parser import Program


class Analysis(NamedTuple):
    #: After an error this is only as much as could be worked out: steps may lack their operation or outputs.
    graph: Graph
    diagnostics: list[Diagnostic]
    #: The sizes that each free dimension may take, joint requirements aside.
    domains: dict[str, Domain]
    #: How much evaluation it took.
    steps: int

    @property
    def ok(self) -> bool:
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)


def analyze(program: Program, options: Options) -> Analysis:
    ranks: dict[int, list[int]] = {}
    steps = limits.STEPS + limits.STEPS_PER_CHARACTER * len(program.source.text)
    while True:
        state = State(options, ranks, steps)
        try:
            return _Pass(state, program).run()
        except NewRank:
            steps -= 3 * state.steps_spent


class _Pass:
    def __init__(self, state: State, program: Program) -> None:
        self.state, self.program = state, program
        self.interpreter = interpreter = Interpreter(state)
        self.root = interpreter.calls.tracer.scope.block
        self.params = Params(interpreter, program, state.options.params)
        self.declarations = Declarations(interpreter, program, self.params)
        self.imports = Imports(interpreter, program.source)
        interpreter.methods |= {
            tree.Declaration: self.declarations.declare,
            tree.Param: self.params.define,
            tree.Import: self.imports.run,
        }
        self.graph = Graph(
            program.source,
            self.root,
            self.declarations.inputs,
            {},
            state.dtype,
            self.params.values,
            [],
            [],
            0,
            {},
            {},
            [],
            self.imports.sources,
        )

    def run(self) -> Analysis:
        state = self.state
        state.diagnostics += self.program.errors
        try:
            if self._evaluate():
                self._finish()
        except (limits.LimitExceeded, RecursionError) as error:
            message = (
                "expressions or values nest too deeply" if isinstance(error, RecursionError) else str(error)
            )
            span = state.composite.span if state.composite else self.interpreter.span
            state.diagnostics.append(Diagnostic("E_LIMIT", message, span or Span(self.program.source, 0, 0)))
        order = {self.program.source: 0}
        diagnostics = sorted(
            filter(_is_shown, state.diagnostics),
            key=lambda found: (order.setdefault(found.span.source, len(order)), found.span.start),
        )
        return Analysis(self.graph, diagnostics, state.solver.facts.domains, state.steps_spent)

    def _evaluate(self) -> bool:
        state, declarations = self.state, self.declarations
        declarations.set_dtype()
        body = declarations.body()
        if missing := declarations.missing_input(body):
            state.fail(missing)
            return False
        self.interpreter.run(body)
        self.params.check_overrides()
        declarations.check_dimensions()
        return True

    def _finish(self) -> None:
        state, calls, root = self.state, self.interpreter.calls, self.root
        calls.settings.tie_forward()
        outputs = self.declarations.results()
        root.parameters, root.results = list(self.graph.inputs.values()), list(outputs.values())
        report_conflicts(state)
        if not state.incomplete:
            report_unused(state, root)
        finisher = Finisher(self.interpreter, self.imports)
        finisher.solve()
        free = [name for name in self.interpreter.dimension_names if name not in state.options.dims]
        requirements = state.solver.requirements(free)
        report_conflicts(state)
        finisher.complete()
        calls.settings.apply(root, is_whole=not state.has_errors())
        self.graph = self.graph._replace(
            outputs=outputs, dtype=state.dtype, free=free, requirements=requirements
        )
        if not state.has_errors() and (state.incomplete or not finisher.is_whole):
            message = "this program uses a value that belongs to the network of an imported file"
            state.diagnostics.append(Diagnostic("E_IMPORT", message, Span(self.program.source, 0, 0)))
        if self.declarations.mappings:
            from netdsl.checker.mappings import read_mappings

            mappings = read_mappings(state, self.declarations.mappings, self.graph)
            self.graph = self.graph._replace(mappings=mappings)
        if state.has_errors():
            return
        calls.sharing.check_repeats()
        settings = calls.settings
        weights = self.graph.weights() if settings.ties else {}
        count = count_parameters(root, {}) - sum(elements(weights[key]) for key in settings.ties)
        frozen = [key for key, trainable in settings.trainable.items() if not trainable]
        self.graph = self.graph._replace(
            parameter_count=count, ties=settings.ties, inits=settings.inits, frozen=frozen
        )


def _is_shown(diagnostic: Diagnostic) -> bool:
    """`# allow: W_AXIS` on any line of a call silences that warning."""
    if diagnostic.severity == "error":
        return True
    source, start, end = diagnostic.span
    lines = map(source.line_text, range(source.position(start)[0], source.position(end)[0] + 1))
    return not any(re.search(rf"#.*\ballow:[\w\s,]*\b{diagnostic.code}\b", line) for line in lines)
