"""`netdsl diff`"""

import argparse

from netdsl.tools.cli import programs
from netdsl.tools.cli.sizing import read_pair, show_report
from netdsl.tools.cli.terminal import show_diagnostics
from netdsl.tools.sizing.comparing import diff


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="FILE", help="the network before the change, or - for stdin")
    parser.add_argument(
        "second",
        nargs="?",
        metavar="OTHER",
        help="the network after it; by default FILE under other settings",
    )
    programs.add_settings_flag(parser, "--before", "set a param of the first network alone")
    programs.add_settings_flag(parser, "--after", "set a param of the second network alone")
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    paths = arguments.first, arguments.second or arguments.first
    templates = read_pair(paths, arguments, (arguments.before, arguments.after))
    if not (arguments.second or arguments.set or arguments.before or arguments.after):
        raise templates[0].refusal("there is nothing to compare: give a second file, or --set NAME=VALUE")
    before, after = (template.network() for template in templates)
    show_diagnostics(after.diagnostics)
    show_report(diff(before, after), arguments)
    return 0
