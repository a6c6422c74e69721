"""Output: coloured through rich on a terminal, plain anywhere else."""

import os
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.render import Styled, plain, render
from netdsl.diagnostics.source import printable
from netdsl.tools.usage import UsageError


def is_coloured(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(pieces: Styled, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    if is_coloured(stream):
        from rich.console import Console
        from rich.segment import Segment, Segments
        from rich.style import Style

        segments = [Segment(text, Style.parse(style)) for text, style in pieces]
        Console(file=stream, soft_wrap=True).print(Segments([*segments, Segment.line()]))
    else:
        print(plain(pieces), file=stream, flush=True)


def show_markdown(text: str) -> None:
    if is_coloured(sys.stdout):
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(text))
    else:
        print(text)


def show_json(report: Any) -> None:
    import json

    print(json.dumps(report), flush=True)


def show_diagnostics(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        show(render(diagnostics), sys.stderr)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def complain(error: Exception) -> None:
    lines = describe(error).split("\n") if isinstance(error, UsageError) else [describe(error)]
    show([("error", "bold red"), (": " + "\n".join(map(printable, lines)), "")], sys.stderr)
