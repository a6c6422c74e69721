"""`netdsl explain`"""

import argparse

from netdsl.diagnostics.codes import explanations
from netdsl.diagnostics.wording import listing, nearest
from netdsl.tools.cli.terminal import show_markdown
from netdsl.tools.usage import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "code", nargs="?", metavar="CODE", help="such as E_CONSTRAINT; without it, all are explained"
    )


def run(arguments: argparse.Namespace) -> int:
    sections = explanations()
    if arguments.code is None:
        show_markdown("\n\n".join(sections.values()))
    elif section := sections.get(arguments.code.upper()):
        show_markdown(section)
    else:
        match = nearest(arguments.code, sections)
        advice = f"did you mean {match}?" if match else f"the codes are {listing(sections, most=20)}"
        raise UsageError(f"there is no code {arguments.code}; {advice}")
    return 0
