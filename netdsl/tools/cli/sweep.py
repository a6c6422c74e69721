"""`netdsl sweep`"""

import argparse
import re
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from netdsl.evaluator.options import Typed
from netdsl.tools.cli import programs
from netdsl.tools.cli.sizing import read_template, show_report
from netdsl.tools.cli.terminal import show_diagnostics
from netdsl.tools.sizing.sweeping import Grid, Sweep, Variant
from netdsl.tools.sizing.variants import Template

_RANGE = r"(-?\d{1,20})\.\.(-?\d{1,20})(?::(\d{1,20}))?"
_TOKEN = r"""'[^']*'|"[^"]*"|."""
_LOG_SECONDS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    programs.add_format_flag(parser, "csv")
    programs.add_program_flags(parser)
    # Here these two take several values.
    parser.conflict_handler = "resolve"
    group = parser.add_argument_group("values", "a list such as 256,512,1024, or a range FIRST..LAST:STEP")
    programs.add_settings_flag(group, "--set", "the values of a param")
    programs.add_settings_flag(group, "--dim", "the sizes of a free dimension")


def run(arguments: argparse.Namespace) -> int:
    params, dims = arguments.set, arguments.dim
    arguments.set = arguments.dim = []
    template = read_template(arguments.file, arguments)
    values: dict[str, Iterable[Any]] = {}
    for name, text in params:
        values[name] = chain(values.get(name, ()), _values(template, name, text))
    for name, text in dims:
        sizes = (int(v) if re.fullmatch(r"\d{1,20}", v) else str(v) for v in _values(template, name, text))
        values[name] = chain(values.get(name, ()), sizes)
    variants = Sweep(_with_progress(Grid(template, values, dict(dims))))
    if arguments.format == "csv":
        sys.stdout.write(variants.to_csv())
    else:
        show_report(variants, arguments)
    if any(variant.costs for variant in variants):
        return 0
    show_diagnostics([variant.error for variant in variants[:1] if variant.error])
    return 1


def _values(template: Template, name: str, text: str) -> Iterator[Typed]:
    for item in filter(None, map(str.strip, _items(text))):
        if not (bounds := re.fullmatch(_RANGE, item)):
            yield Typed(item)
            continue
        first, last, step = map(int, bounds.groups("1"))
        if first > last or not step:
            raise template.refusal(f"the range {item} of `{name}` is empty")
        yield from map(Typed, range(first, last + 1, step))


def _items(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(_TOKEN, text, re.DOTALL):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def _with_progress(grid: Grid) -> Iterator[Variant]:
    """A bar on a terminal. Anywhere else, a line every few seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(grid, "Checking", len(grid), console=Console(stderr=True), transient=True)
        return
    logged = time.monotonic()
    for done, variant in enumerate(grid, 1):
        yield variant
        if time.monotonic() - logged >= _LOG_SECONDS:
            print(f"Checked {done:,} of {len(grid):,}", file=sys.stderr, flush=True)
            logged = time.monotonic()
