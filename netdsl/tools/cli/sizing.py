"""What `profile`, `plan`, `sweep`, `fit` and `diff` share."""

import argparse
import os
from typing import Any, Protocol

from netdsl.analysis.costs import OPTIMIZER_STATES
from netdsl.diagnostics.render import Styled
from netdsl.evaluator.options import Typed
from netdsl.tools.cli import programs
from netdsl.tools.cli.terminal import show, show_json
from netdsl.tools.sizing.variants import Template, sharing_settings


class Report(Protocol):
    def styled(self) -> Styled: ...

    def to_json(self) -> Any: ...


def add_training_flags(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    training = parser.add_argument_group("training")
    training.add_argument("--optimize", action="store_true", help="as built with optimize=True")
    training.add_argument(
        "--optimizer", choices=list(OPTIMIZER_STATES), default="adam", help="(default adam)"
    )
    training.add_argument(
        "--optimizer-dtype", metavar="DTYPE", help="of its state (default: the weights' dtype)"
    )
    programs.add_repeatable(training, "--freeze", "GLOB", "layers or weights that are not trained")
    return training


def read_template(path: str, arguments: argparse.Namespace) -> Template:
    return Template.of(programs.read_source(path), programs.options_from(arguments))


def show_report(report: Report, arguments: argparse.Namespace) -> None:
    if arguments.format == "json":
        show_json(report.to_json())
    else:
        show(report.styled())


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
        # With both --config and --set, it is the config's model that the settings change.
        config = subject.options.config if subject.options.params else None
        as_written = subject.options._replace(params={}, config=config)
        baseline = subject if any(own) else subject._replace(options=as_written)
    return baseline.setting(dict(own[0])), subject.setting(dict(own[1]))
