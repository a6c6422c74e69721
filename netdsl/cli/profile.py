"""`netdsl profile`, and what `sweep`, `fit` and `diff` share with it."""

import argparse
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

from netdsl.cli import programs
from netdsl.cli.terminal import UsageError, show, show_json
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.render import Styled
from netdsl.network import failure_json
from netdsl.sizing.profiling import DEPTH, profile
from netdsl.sizing.variants import RequestError, Template

Command = Callable[[argparse.Namespace], int]


class Report(Protocol):
    def styled(self) -> Styled: ...

    def to_json(self) -> Any: ...


def command(run: Command) -> Command:
    """Makes a bad request a usage error. With `--format json`, a failed check is reported as `check` does."""

    @wraps(run)
    def guarded(arguments: argparse.Namespace) -> int:
        try:
            return run(arguments)
        except RequestError as error:
            raise UsageError(str(error)) from None
        except CheckError as error:
            if arguments.format != "json":
                raise
            show_json(failure_json(error.diagnostics[0].file, error.diagnostics))
            return 1

    return guarded


def add_settings_flag(parser: "argparse._ActionsContainer", flag: str, help: str) -> None:
    parser.add_argument(
        flag, action="append", default=[], type=programs._setting, metavar="NAME=VALUE", help=help
    )


def read_template(path: str, arguments: argparse.Namespace) -> Template:
    return Template.of(programs.read_source(path), programs.options_from(arguments))


def show_report(report: Report, arguments: argparse.Namespace) -> None:
    if arguments.format == "json":
        show_json(report.to_json())
    else:
        show(report.styled())


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument(
        "--depth", type=int, default=DEPTH, metavar="N", help=f"levels of blocks to list (default {DEPTH})"
    )
    parser.add_argument("--expand", action="store_true", help="list each run of a loop on its own")
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


@command
def run(arguments: argparse.Namespace) -> int:
    network = programs.load_network(arguments.file, arguments)
    show_report(profile(network, depth=arguments.depth, expand=arguments.expand), arguments)
    return 0
