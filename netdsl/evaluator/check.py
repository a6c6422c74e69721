"""The checker's entry point."""

from netdsl.diagnostics.source import Source
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome, evaluate_program
from netdsl.gc_pause import gc_paused
from netdsl.syntax.parser import Program, parse


def check(source: Source | Program, options: Options, *, advise: bool = True) -> Outcome:
    """Checks a program. `advise=False` skips advice that takes further passes, and leaves fixes untried."""
    # Nearly everything made here stays alive, so collecting is wasted, and makes large checks superlinear.
    with gc_paused():
        program = parse(source) if isinstance(source, Source) else source
        outcome = evaluate_program(program, options)
        if advise and outcome.diagnostics:
            from netdsl.evaluator.verified_fixes import verify_fixes

            return outcome._replace(diagnostics=verify_fixes(program, options, outcome))
        return outcome
