"""`netdsl plan`"""

import argparse

from netdsl.analysis.layouts import PRECISIONS
from netdsl.tools.cli import programs
from netdsl.tools.cli.sizing import add_training_flags, read_template, show_report
from netdsl.tools.cli.terminal import show_diagnostics
from netdsl.tools.planning.searching import DEVICES_PER_NODE, plan


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument("--devices", type=int, required=True, metavar="N", help="how many there are in all")
    parser.add_argument("--memory", required=True, metavar="SIZE", help="of one device, such as 80GiB")
    parser.add_argument(
        "--devices-per-node", type=int, default=DEVICES_PER_NODE, metavar="N", help="(default %(default)s)"
    )
    parser.add_argument("--tensor", type=int, metavar="N", help="try only this tensor-parallel size")
    parser.add_argument("--serve", action="store_true", help="plan inference, with the KV cache")
    programs.add_given_flag(parser)
    training = add_training_flags(parser)
    training.add_argument("--precision", choices=PRECISIONS, help="mixed precision: compute in this dtype")
    training.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    names = ("devices", "memory", "devices_per_node", "tensor", "serve", "precision", "lora")
    training_names = ("optimize", "optimizer", "optimizer_dtype", "freeze")
    keywords = {name: getattr(arguments, name) for name in (*names, *training_names)}
    result = plan(read_template(arguments.file, arguments), given=arguments.given or None, **keywords)
    show_diagnostics(result.network.diagnostics)
    show_report(result, arguments)
    return 0 if result.layouts else 1
