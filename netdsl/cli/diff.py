"""`netdsl diff`"""

import argparse
import os

from netdsl.checker.options import Typed
from netdsl.cli import programs
from netdsl.cli.profile import add_settings_flag, command, read_template, show_report
from netdsl.cli.terminal import show_diagnostics
from netdsl.sizing.comparing import diff
from netdsl.sizing.variants import Template, sharing_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="FILE", help="the network before the change, or - for stdin")
    parser.add_argument(
        "second",
        nargs="?",
        metavar="OTHER",
        help="the network after it; by default FILE under other settings",
    )
    add_settings_flag(parser, "--before", "set a param of the first network alone")
    add_settings_flag(parser, "--after", "set a param of the second network alone")
    programs.add_format_flag(parser)
    programs.add_program_flags(parser)


@command
def run(arguments: argparse.Namespace) -> int:
    paths = arguments.first, arguments.second or arguments.first
    templates = read_pair(paths, arguments, (arguments.before, arguments.after))
    if not (arguments.second or arguments.set or arguments.before or arguments.after):
        raise templates[0].refusal("there is nothing to compare: give a second file, or --set NAME=VALUE")
    before, after = (template.network() for template in templates)
    show_diagnostics(after.diagnostics)
    show_report(diff(before, after), arguments)
    return 0


def read_pair(
    paths: tuple[str, str], arguments: argparse.Namespace, own: tuple[list[tuple[str, Typed]], ...]
) -> tuple[Template, Template]:
    """A baseline and a subject, each with the shared flags and its `own` settings.

    One file with no own settings would only equal itself, so then the baseline is the file as written.
    """
    subject = read_template(paths[1], arguments)
    if os.path.realpath(paths[0]) != os.path.realpath(paths[1]):
        baseline, subject = sharing_settings(read_template(paths[0], arguments), subject)
    else:
        baseline = subject if any(own) else subject._replace(options=subject.options._replace(params={}))
    return baseline.setting(dict(own[0])), subject.setting(dict(own[1]))
