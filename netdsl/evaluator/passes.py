"""One pass over a program, from its syntax tree to its graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from netdsl import limits
from netdsl.builder.builder import Builder
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.source import Span
from netdsl.evaluator.composites import CompositeBlocks
from netdsl.evaluator.declarations import Declarations
from netdsl.evaluator.imports import Imports
from netdsl.evaluator.options import Options
from netdsl.evaluator.params import Params
from netdsl.evaluator.statements import Interpreter, TopLevel
from netdsl.ir.graph import Graph
from netdsl.syntax.parser import Program


class Pass(NamedTuple):
    interpreter: Interpreter
    declarations: Declarations
    imports: Imports
    graph: Graph
    #: False if it stopped early, and the graph has only the inputs.
    is_finished: bool

    @property
    def state(self) -> State:
        return self.interpreter.state


def steps_for(program: Program) -> int:
    return limits.STEPS + limits.STEPS_PER_CHARACTER * len(program.source.text)


@contextmanager
def within_limits(interpreter: Interpreter, program: Program) -> Iterator[None]:
    """Reports a limit that is exceeded inside, and goes on after it."""
    try:
        yield
    except (limits.LimitExceeded, RecursionError) as error:
        reporter = interpreter.state.reporter
        message = "expressions or values nest too deeply" if isinstance(error, RecursionError) else str(error)
        span = reporter.composite.span if reporter.composite else interpreter.span
        reporter.diagnostics.append(Diagnostic("E_LIMIT", message, span or Span(program.source, 0, 0)))


def run_pass(program: Program, options: Options, builder: Builder) -> Pass:
    interpreter = Interpreter(builder, options)
    params, imports = Params(interpreter, program, options.params), Imports(interpreter, program.source)
    declarations = Declarations(interpreter, program, params)
    builder.state.reporter.diagnostics += program.errors
    finished = None
    with within_limits(interpreter, program):
        finished = _build(declarations, imports)
    graph = finished or builder.abandon(program.source)
    graph = graph._replace(params=params.values, imports=imports.sources)
    return Pass(interpreter, declarations, imports, graph, finished is not None)


def _build(declarations: Declarations, imports: Imports) -> Graph | None:
    program, interpreter, params = declarations.program, declarations.interpreter, declarations.params
    builder, options, reporter = interpreter.builder, interpreter.options, interpreter.state.reporter
    declarations.set_dtype()
    body = declarations.body()
    if missing := declarations.missing_input(body):
        reporter.fail(missing)
        return None
    interpreter.run_file(body, TopLevel(declarations.declare, params.define, partial(imports.run, params)))
    params.check_overrides()
    declarations.check_dimensions()
    declarations.add_outputs()
    free = [name for name in interpreter.dimension_names if name not in options.dims]
    graph = builder.finish(program.source, free, CompositeBlocks(options))
    if reporter.incomplete and not reporter.has_errors():
        message = "this program uses a value that belongs to the network of an imported file"
        reporter.diagnostics.append(Diagnostic("E_IMPORT", message, Span(program.source, 0, 0)))
    if params.values and imports.sources:
        from netdsl.evaluator.unpassed_params import warn_of_unpassed_params

        warn_of_unpassed_params(reporter, params, imports)
    return graph
