"""`netdsl ops`"""

import argparse
import shutil
import sys

from netdsl.diagnostics.source import printable, shorten
from netdsl.diagnostics.wording import listing, nearest
from netdsl.evaluator.other_libraries import operator_for
from netdsl.operators.registry import Registry
from netdsl.reports.document import Part, Prose, styled
from netdsl.reports.reference import index, operator_json, page
from netdsl.tools.cli import programs
from netdsl.tools.cli.terminal import show, show_json
from netdsl.tools.usage import UsageError

_WIDEST = 120


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="an operator, such as swiglu or swiglu@1")
    programs.add_format_flag(parser)
    programs.add_plugin_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    registry = Registry(arguments.plugin)
    is_json = arguments.format == "json"
    if arguments.name is None:
        operators = registry.operators()
        for failure in registry.failures:
            show([("warning", "bold yellow"), (f": {printable(failure)}", "")], sys.stderr)
        if is_json:
            show_json(
                {"operators": [operator_json(o, None) for o in operators], "failures": registry.failures}
            )
        else:
            _show([*index(operators, links=False), Prose("Run `netdsl ops NAME` for an operator's page.")])
        return 0
    operator = registry.find(arguments.name)
    if operator is None or operator.notation:
        raise _unknown(arguments.name, registry)
    if is_json:
        show_json(operator_json(operator, registry))
    else:
        _show(page(operator, registry))
    return 0


def _show(parts: list[Part]) -> None:
    show(styled(parts, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)))


def _unknown(written: str, registry: Registry) -> UsageError:
    name = written.partition("@")[0].rpartition(".")[2]
    known = [operator.name for operator in registry.operators()]
    if "@" in written and (versions := registry.versions(name)):
        advice = f"there is {listing(operator.identity for operator in versions.values())}"
    elif match := operator_for(name, known) or nearest(name, known):
        advice = f"did you mean `{match}`?"
    else:
        advice = "`netdsl ops` lists them"
    notes = [f"note: {failure}" for failure in registry.failures]
    return UsageError("\n".join([f"there is no operator `{printable(shorten(written))}`; {advice}", *notes]))
