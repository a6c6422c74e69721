"""`netdsl profile`"""

import argparse

from netdsl.tools.cli import programs
from netdsl.tools.cli.sizing import add_training_flags, show_report
from netdsl.tools.sizing.profiling import AUTOCAST_DTYPES, DEPTH, profile


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument(
        "--depth", type=int, default=DEPTH, metavar="N", help=f"levels of blocks to list (default {DEPTH})"
    )
    parser.add_argument("--expand", action="store_true", help="list each run of a loop on its own")
    programs.add_given_flag(parser)
    training = add_training_flags(parser)
    training.add_argument(
        "--autocast", choices=AUTOCAST_DTYPES, help="mixed precision, with products in this dtype"
    )
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    network = programs.load_network(arguments.file, arguments)
    names = ("depth", "expand", "given", "optimize", "autocast", "optimizer", "optimizer_dtype", "freeze")
    show_report(profile(network, **{name: getattr(arguments, name) for name in names}), arguments)
    return 0
