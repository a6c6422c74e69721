"""The checker's entry point."""

import gc

from netdsl.checker.options import Options
from netdsl.checker.passing import Analysis, analyze
from netdsl.diagnostics.source import Source
from netdsl.syntax.parser import Program, parse


def check(source: Source | Program, options: Options, *, advise: bool = True) -> Analysis:
    """Checks a program. `advise=False` skips advice that takes further passes, and leaves fixes untried."""
    # Nearly everything made here stays alive, so collecting is wasted, and makes large checks superlinear.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        program = parse(source) if isinstance(source, Source) else source
        analysis = analyze(program, options)
        if advise and analysis.diagnostics:
            from netdsl.checker.advising import advised

            return analysis._replace(diagnostics=advised(program, options, analysis))
        return analysis
    finally:
        if was_collecting:
            gc.enable()
