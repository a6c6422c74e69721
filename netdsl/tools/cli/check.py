"""`netdsl check`"""

import argparse
import sys
import time
from typing import TYPE_CHECKING

from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source, printable
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.network import Network, failure_json
from netdsl.reports.table import table
from netdsl.syntax import tree
from netdsl.syntax.parser import parse
from netdsl.tools.cli import programs
from netdsl.tools.cli.finding import net_files
from netdsl.tools.cli.terminal import complain, describe, show, show_diagnostics, show_json
from netdsl.tools.usage import UsageError
from netdsl.tools.watching import file_version

if TYPE_CHECKING:
    from netdsl.checkpoints.summary import Summary

_POLL_SECONDS = 0.1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        default=["."],
        metavar="PATH",
        help="a .net file, a folder of them (default: .), or - for stdin",
    )
    parser.add_argument("--expand", action="store_true", help="unfold repeated layers")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only problems")
    parser.add_argument("--strict", action="store_true", help="fail on warnings")
    parser.add_argument("--watch", action="store_true", help="check again whenever a file is saved")
    programs.add_weights_flags(
        parser, "check that a safetensors file, a folder of shards or a Hugging Face repository fits"
    )
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    programs.check_weights_flags(arguments)
    if not arguments.watch:
        return _check_all(arguments, programs.options_from(arguments))
    if "-" in arguments.paths:
        raise UsageError("--watch needs files, not stdin")
    seen: dict[str, object] = {}
    while True:
        named = [*net_files(arguments.paths), *arguments.plugin, *filter(None, [arguments.weights])]
        if {path: file_version(path) for path in (*named, *seen)} != seen:
            seen = _check_watched(arguments, named)
        time.sleep(_POLL_SECONDS)


def _check_watched(arguments: argparse.Namespace, paths: list[str]) -> dict[str, object]:
    """Returns the version that each file had before it was read, so that a save during the check counts."""
    versions, options = {path: file_version(path) for path in paths}, programs.options_from(arguments)

    def read(path: str, name: str) -> Source:
        versions.setdefault(path, file_version(path))
        return options.read(path, name)

    if sys.stdout.isatty():
        print("\x1b[2J\x1b[H", end="")
    _check_all(arguments, options._replace(read=read))
    show([("Watching for changes. Press Ctrl-C to stop.", "dim")], sys.stderr)
    return versions


def _check_all(arguments: argparse.Namespace, options: Options) -> int:
    files = net_files(arguments.paths)
    statuses = []
    for index, path in enumerate(files):
        if len(files) > 1 and arguments.format == "text" and not arguments.quiet:
            gap = "\n" if index else ""
            show([(gap + printable(path), "bold underline")])
        statuses.append(_check(path, arguments, options))
    return max(statuses, default=0)


def _check(path: str, arguments: argparse.Namespace, options: Options) -> int:
    is_json = arguments.format == "json"
    try:
        program = parse(programs.read_source(path))
        # A folder may hold files of blocks for others to import. They need no input.
        if path not in arguments.paths and not program.errors and tree.is_library(program.body):
            if is_json:
                show_json(failure_json(path, ()) | {"ok": True})
            elif not arguments.quiet:
                print("No network: the file only defines blocks and values.")
            return 0
        network = Network(check(program, options), options)
        weights = None
        if arguments.weights is not None:
            network, weights = _check_weights(network, arguments)
    except OSError as error:
        if is_json:
            show_json(failure_json(path, ()) | {"error": describe(error)})
        complain(error)
        return 2
    except CheckError as error:
        if is_json:
            show_json(failure_json(path, error.diagnostics))
        else:
            show_diagnostics(error.diagnostics)
        return 1
    fails = bool(arguments.strict and network.diagnostics)
    if is_json:
        show_json(
            network.to_json(expand=arguments.expand)
            | {"ok": not fails}
            | ({"weights": weights.to_json()} if weights else {})
        )
    else:
        if not arguments.quiet:
            show(table(network.graph, arguments.expand))
            if weights:
                for line in (str(weights), *weights.changes()):
                    show([(printable(line), "")])
        show_diagnostics(network.diagnostics)
    return int(fails)


def _check_weights(network: Network, arguments: argparse.Namespace) -> "tuple[Network, Summary]":
    from netdsl.checkpoints.choosing import Choices, find_fit
    from netdsl.checkpoints.sources import Location
    from netdsl.checkpoints.summary import summary

    choices = Choices.of(arguments.skip, arguments.may_differ, arguments.mapping, arguments.resize)
    contents = Location(arguments.weights).contents(choices.wants_config)
    try:
        sized = network.for_checkpoint(contents, choices)
        sized.diagnostics = network.diagnostics
        return sized, summary(find_fit(sized.graph, sized.options, contents, choices), contents.name)
    except CheckError as error:
        raise CheckError([*network.diagnostics, *error.diagnostics]) from None
