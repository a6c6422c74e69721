"""Checks a program with optional inputs: one pass for each variant that the program tells apart."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from netdsl import limits
from netdsl.analysis.variants import common_inputs
from netdsl.builder.builder import with_builder
from netdsl.builder.joining import join_variants
from netdsl.builder.unused import report_dead_end, report_unused_input
from netdsl.builder.variants import Precedents, VariantBuilder
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.evaluator.options import Options
from netdsl.evaluator.passes import Pass, run_pass, steps_for, within_limits
from netdsl.ir.graph import Variant, describe_inputs
from netdsl.ir.walking import walk
from netdsl.syntax.parser import Program


class _Run(NamedTuple):
    builder: VariantBuilder
    result: Pass

    @property
    def given(self) -> dict[str, bool]:
        return self.builder.optional.given

    def has(self, code: str) -> bool:
        return any(found.code == code for found in self.builder.state.reporter.diagnostics)


@contextmanager
def all_variants(program: Program, options: Options) -> Iterator[Pass]:
    """The pass in which no input is given, with the graph, diagnostics and steps of all."""
    variants = _Variants(program, options._replace(read=cache(options.read)))
    yield _joined(variants, program, options)
    for builder in variants.builders:
        builder.discard()


def _joined(variants: "_Variants", program: Program, options: Options) -> Pass:
    runs = variants.explore()
    first, reporter = runs[0].result, runs[0].builder.state.reporter
    if not any(run.builder.state.reporter.incomplete and not run.has("E_AMBIGUOUS") for run in runs):
        with within_limits(first.interpreter, program):
            _report_unused(runs)
    reporter.diagnostics[:] = _diagnostics(runs)
    first.state.budget.steps_left -= sum(run.result.state.budget.steps_spent for run in runs[1:])
    graph = first.graph._replace(variants=tuple([Variant(run.given, run.result.graph) for run in runs]))
    if len(runs) == 1:
        graph = first.graph
    elif not reporter.has_errors():
        graph, errors = join_variants(graph.variants)
        reporter.diagnostics += errors
    if options.given is not None and not reporter.has_errors():
        plain = variants.run({name: name in options.given for name in graph.optional}, is_plain=True)
        return first._replace(graph=plain.result.graph._replace(parameter_count=graph.parameter_count))
    return first._replace(graph=graph)


class _Variants:
    def __init__(self, program: Program, options: Options) -> None:
        self._program, self._options, self._precedents = program, options, Precedents()
        self.builders: list[VariantBuilder] = []

    def run(self, given: Mapping[str, bool], is_plain: bool = False) -> _Run:
        run = with_builder(
            lambda builder: run_pass(self._program, self._options, builder),
            steps_for(self._program),
            partial(VariantBuilder, given=given, precedents=self._precedents, is_plain=is_plain),
        )
        if run.state.common_calls and (run.state.reporter.has_errors() or run.state.solver.facts.has_periods):
            # Only its own layers can explain an error, or have their sizes simplified by its requirements.
            self._precedents.calls.clear()
            return self.run(given, is_plain)
        self._precedents.graphs.append(run.graph)
        assert isinstance(run.interpreter.builder, VariantBuilder)
        self.builders.append(run.interpreter.builder)
        return _Run(run.interpreter.builder, run)

    def explore(self) -> list[_Run]:
        """Depth first, with each input absent before it is given."""
        runs: list[_Run] = []
        pending: list[dict[str, bool]] = [{}]
        while pending:
            given = pending.pop()
            runs.append(run := self.run(given))
            for name, span in run.builder.optional.forks.items():
                pending.append(given | {name: True})
                given = given | {name: False}
                if len(runs) + len(pending) > limits.VARIANTS:
                    message = f"the program tells apart more than {limits.VARIANTS} sets of optional inputs"
                    run.builder.state.reporter.diagnostics.append(Diagnostic("E_LIMIT", message, span))
                    break
            if run.has("E_LIMIT"):
                run.builder.state.reporter.incomplete = True
                return runs
        # A later variant may have decided a width that an earlier one left open.
        for at in reversed(range(len(runs) - 1)):
            if runs[at].has("E_AMBIGUOUS"):
                runs[at] = self.run(runs[at].given)
        return runs


def _report_unused(runs: list[_Run]) -> None:
    """Reports the inputs, layers and outputs that no variant has a use for."""
    first = runs[0]
    for name, tensor in first.builder.inputs.items():
        if not any(run.builder.inputs[name].used for run in runs):
            report_unused_input(first.builder.state, tensor)
    for name in first.result.declarations.outputs:
        if not any(name in run.builder.outputs for run in runs):
            for run in runs:
                run.result.declarations.report_unassigned(name)
    if not any(run.builder.dead_ends for run in runs):
        return
    used = set()
    for run in runs:
        dead = {(step.path, step.span) for step in run.builder.dead_ends}
        used |= {(call.path, call.span) for call in walk(run.result.graph.root)} - dead
    for run in runs:
        reporter = run.builder.state.reporter
        for step in run.builder.dead_ends:
            if (step.path, step.span) not in used:
                follows = "E_AMBIGUOUS", step.span
                reporter.diagnostics[:] = [d for d in reporter.diagnostics if (d.code, d.span) != follows]
                report_dead_end(run.builder.state, step, run.builder.root)


def _diagnostics(runs: list[_Run]) -> list[Diagnostic]:
    """Each once. One that only some variants have says which."""
    found: dict[object, tuple[Diagnostic, list[dict[str, bool]]]] = {}
    for run in runs:
        for each in run.builder.state.reporter.diagnostics:
            _, variants = found.setdefault((each.code, each.span, each.message, each.callers), (each, []))
            variants.append(run.given)
    noted = []
    for each, variants in found.values():
        if len(variants) < len(runs) and each.code not in ("E_UNUSED", "E_LIMIT") and variants[0]:
            when = describe_inputs(common_inputs(variants) or variants[0])
            each = each._replace(notes=(*each.notes, f"when {when}"))
        noted.append(each)
    return noted
