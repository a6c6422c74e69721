"""`netdsl profile`"""

import argparse

from netdsl.analysis.costs import OPTIMIZER_STATES
from netdsl.tools.cli import programs
from netdsl.tools.cli.sizing import command, show_report
from netdsl.tools.sizing.profiling import AUTOCAST_DTYPES, DEPTH, profile


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument(
        "--depth", type=int, default=DEPTH, metavar="N", help=f"levels of blocks to list (default {DEPTH})"
    )
    parser.add_argument("--expand", action="store_true", help="list each run of a loop on its own")
    programs.add_given_flag(parser)
    training = parser.add_argument_group("training")
    training.add_argument("--optimize", action="store_true", help="as built with optimize=True")
    training.add_argument(
        "--autocast", choices=AUTOCAST_DTYPES, help="mixed precision, with products in this dtype"
    )
    training.add_argument(
        "--optimizer", choices=list(OPTIMIZER_STATES), default="adam", help="(default adam)"
    )
    training.add_argument(
        "--optimizer-dtype", metavar="DTYPE", help="of its state (default: the weights' dtype)"
    )
    training.add_argument(
        "--freeze", action="append", default=[], metavar="GLOB", help="layers or weights that are not trained"
    )
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


@command
def run(arguments: argparse.Namespace) -> int:
    network = programs.load_network(arguments.file, arguments)
    names = ("depth", "expand", "given", "optimize", "autocast", "optimizer", "optimizer_dtype", "freeze")
    show_report(profile(network, **{name: getattr(arguments, name) for name in names}), arguments)
    return 0
