"""`netdsl fit`"""

import argparse

from netdsl.tools.cli import programs
from netdsl.tools.cli.sizing import read_pair, read_template, show_report
from netdsl.tools.cli.terminal import show_diagnostics
from netdsl.tools.sizing.fitting import fit_template
from netdsl.tools.sizing.quantities import read_count
from netdsl.tools.usage import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument("--vary", required=True, metavar="PARAM", help="the param to find a value for")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--parameters", metavar="COUNT", help="the target, such as 124M")
    target.add_argument("--match", metavar="OTHER", help="a .net file whose parameter count is the target")
    programs.add_settings_flag(parser, "--match-set", "set a param of the matched file alone")
    parser.add_argument("--multiple", type=number, metavar="N", help="try only multiples of this")
    parser.add_argument("--range", type=_bounds, metavar="LOW..HIGH", help="try only values in this range")
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


def number(text: str) -> float:
    """argparse puts this name in its message about a bad value."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _bounds(text: str) -> tuple[float, float]:
    low, _, high = text.partition("..")
    try:
        return number(low), number(high)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a range like 64..4096") from None


def run(arguments: argparse.Namespace) -> int:
    if arguments.match is not None:
        other, template = read_pair((arguments.match, arguments.file), arguments, (arguments.match_set, []))
        target = other.network().parameter_count
    elif arguments.match_set:
        raise UsageError("--match-set needs --match")
    else:
        template, target = read_template(arguments.file, arguments), read_count(arguments.parameters)
    result = fit_template(template, arguments.vary, target, arguments.multiple, arguments.range)
    show_diagnostics(result.network.diagnostics)
    show_report(result, arguments)
    return 0 if result.reachable else 1
