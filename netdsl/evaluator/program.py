"""From a program's syntax tree to its graph and diagnostics."""

import re
from typing import NamedTuple

from netdsl.builder.builder import with_builder
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.evaluator.options import GivenConfig, Options
from netdsl.evaluator.passes import Pass, run_pass, steps_for, within_limits
from netdsl.ir.graph import Graph
from netdsl.shapes.domain import Domain
from netdsl.syntax import tree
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
    if options.config:
        return _configured(program, options, options.config)
    if any(node.is_optional for node in tree.declarations(program.body, "input")):
        from netdsl.evaluator.variants import all_variants

        with all_variants(program, options) as result:
            return _outcome(result)
    return with_builder(lambda builder: _outcome(run_pass(program, options, builder)), steps_for(program))


def _configured(program: Program, options: Options, config: GivenConfig) -> Outcome:
    from netdsl.evaluator.config_params import Configuring

    configuring = Configuring(program, config)
    params = {name: value for name, value in configuring.params.items() if name not in options.params}
    outcome = evaluate_program(program, options._replace(params={**params, **options.params}, config=None))
    note = f"with the params that {config.name} sets"
    found = [each._replace(notes=(*each.notes, note)) if params else each for each in outcome.diagnostics]
    errors = [] if program.errors else list(configuring.errors(outcome.graph.config))
    return outcome._replace(graph=outcome.graph._replace(configured=params), diagnostics=errors or found)


def _outcome(result: Pass) -> Outcome:
    program, options = result.declarations.program, result.interpreter.options
    state, graph, mappings = result.state, result.graph, result.declarations.mappings
    if (mappings or result.imports.network_calls) and result.is_finished:
        from netdsl.evaluator.key_mappings import carried_mappings, read_mappings

        with within_limits(result.interpreter, program):
            own = read_mappings(state, options, mappings, graph)
            carried = carried_mappings(state, result.imports.network_calls, own)
            graph = graph._replace(mappings=(*own, *carried))
    graph = graph._replace(config=result.declarations.config)
    order = {program.source: 0}
    # With `--dim T=1`, a single token is a size that is being tried, and no fault of the program.
    hidden = "W_SINGLE" if 1 in options.dims.values() else None
    diagnostics = sorted(
        (found for found in state.reporter.diagnostics if found.code != hidden and is_shown(found)),
        key=lambda found: (order.setdefault(found.span.source, len(order)), found.span.start),
    )
    return Outcome(graph, diagnostics, state.solver.facts.domains, state.budget.steps_spent)


def is_shown(diagnostic: Diagnostic) -> bool:
    """`# allow: W_AXIS` on any line of a call silences that warning."""
    if diagnostic.severity == "error":
        return True
    source, start, end = diagnostic.span
    lines = map(source.line_text, range(source.position(start)[0], source.position(end)[0] + 1))
    return not any(re.search(rf"#.*\ballow:[\w\s,]*\b{diagnostic.code}\b", line) for line in lines)
