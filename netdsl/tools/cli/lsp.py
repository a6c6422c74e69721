"""`netdsl lsp`"""

import argparse
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec

from netdsl.tools.cli import programs
from netdsl.tools.cli.terminal import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="talk over stdin and stdout, as it always does")
    programs.add_plugin_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if find_spec("pygls") is None or find_spec("pygls.lsp.server") is None:
        raise UsageError('the language server needs pygls 2 or newer: pip install "netdsl[lsp]"')
    from netdsl.tools.editor.server import serve

    protocol = sys.stdout.buffer
    # What a plugin prints must not get among the messages.
    with redirect_stdout(sys.stderr):
        return 0 if serve(arguments.plugin, sys.stdin.buffer, protocol) else 1
