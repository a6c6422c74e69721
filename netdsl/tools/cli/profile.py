"""`netdsl profile`"""

import argparse

from netdsl.tools.cli import programs
from netdsl.tools.cli.sizing import command, show_report
from netdsl.tools.sizing.profiling import DEPTH, profile


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument(
        "--depth", type=int, default=DEPTH, metavar="N", help=f"levels of blocks to list (default {DEPTH})"
    )
    parser.add_argument("--expand", action="store_true", help="list each run of a loop on its own")
    programs.add_given_flag(parser)
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


@command
def run(arguments: argparse.Namespace) -> int:
    network = programs.load_network(arguments.file, arguments)
    show_report(
        profile(network, depth=arguments.depth, expand=arguments.expand, given=arguments.given), arguments
    )
    return 0
