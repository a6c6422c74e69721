"""One pass over a program, from its syntax tree to its graph and diagnostics."""

import re
from functools import partial
from typing import NamedTuple

from netdsl import limits
from netdsl.builder.builder import Builder, with_builder
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.source import Span
from netdsl.evaluator.composites import CompositeBlocks
from netdsl.evaluator.declarations import Declarations
from netdsl.evaluator.imports import Imports
from netdsl.evaluator.options import Options
from netdsl.evaluator.params import Params
from netdsl.evaluator.statements import Interpreter, TopLevel
from netdsl.ir.graph import Graph
from netdsl.shapes.domain import Domain
from netdsl.syntax.parser import Program


class Outcome(NamedTuple):
    #: After an error this is only as much as could be worked out, which is enough for an editor.
    graph: Graph
    diagnostics: list[Diagnostic]
    #: The sizes that each free dimension may take, joint requirements aside.
    domains: dict[str, Domain]
    #: How much evaluation it took.
    steps: int

    @property
    def ok(self) -> bool:
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)


def evaluate_program(program: Program, options: Options) -> Outcome:
    steps = limits.STEPS + limits.STEPS_PER_CHARACTER * len(program.source.text)
    return with_builder(partial(_run, program, options), steps)


def _run(program: Program, options: Options, builder: Builder) -> Outcome:
    state, source = builder.state, program.source
    reporter, interpreter = state.reporter, Interpreter(builder, options)
    params, imports = Params(interpreter, program, options.params), Imports(interpreter, source)
    reporter.diagnostics += program.errors
    graph = None
    try:
        graph = _build(program, interpreter, params, imports)
    except (limits.LimitExceeded, RecursionError) as error:
        message = "expressions or values nest too deeply" if isinstance(error, RecursionError) else str(error)
        span = reporter.composite.span if reporter.composite else interpreter.span
        reporter.diagnostics.append(Diagnostic("E_LIMIT", message, span or Span(source, 0, 0)))
    graph = (graph or builder.abandon(source))._replace(params=params.values, imports=imports.sources)
    order = {source: 0}
    # With `--dim T=1`, a single token is a size that is being tried, and no fault of the program.
    hidden = "W_SINGLE" if 1 in options.dims.values() else None
    diagnostics = sorted(
        (found for found in reporter.diagnostics if found.code != hidden and is_shown(found)),
        key=lambda found: (order.setdefault(found.span.source, len(order)), found.span.start),
    )
    return Outcome(graph, diagnostics, state.solver.facts.domains, state.budget.steps_spent)


def _build(program: Program, interpreter: Interpreter, params: Params, imports: Imports) -> Graph | None:
    builder, options, reporter = interpreter.builder, interpreter.options, interpreter.state.reporter
    declarations = Declarations(interpreter, program, params)
    declarations.set_dtype()
    body = declarations.body()
    if missing := declarations.missing_input(body):
        reporter.fail(missing)
        return None
    interpreter.run_file(body, TopLevel(declarations.declare, params.define, imports.run))
    params.check_overrides()
    declarations.check_dimensions()
    declarations.add_outputs()
    free = [name for name in interpreter.dimension_names if name not in options.dims]
    graph = builder.finish(program.source, free, CompositeBlocks(options))
    if reporter.incomplete and not reporter.has_errors():
        message = "this program uses a value that belongs to the network of an imported file"
        reporter.diagnostics.append(Diagnostic("E_IMPORT", message, Span(program.source, 0, 0)))
    if declarations.mappings:
        from netdsl.evaluator.key_mappings import read_mappings

        graph = graph._replace(params=params.values)
        return graph._replace(mappings=read_mappings(builder.state, options, declarations.mappings, graph))
    return graph


def is_shown(diagnostic: Diagnostic) -> bool:
    """`# allow: W_AXIS` on any line of a call silences that warning."""
    if diagnostic.severity == "error":
        return True
    source, start, end = diagnostic.span
    lines = map(source.line_text, range(source.position(start)[0], source.position(end)[0] + 1))
    return not any(re.search(rf"#.*\ballow:[\w\s,]*\b{diagnostic.code}\b", line) for line in lines)
