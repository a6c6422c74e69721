"""`netdsl lsp`"""

import argparse
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec

from netdsl.extras import install_advice
from netdsl.tools.cli import programs
from netdsl.tools.usage import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="talk over stdin and stdout, as it always does")
    programs.add_plugin_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if find_spec("pygls") is None or find_spec("pygls.lsp.server") is None:
        raise UsageError(f"the language server needs pygls 2 or newer; {install_advice('lsp')}")
    from netdsl.tools.editor.server import serve

    # pygls closes its stream on exit, so it gets one of its own.
    # What a plugin prints must not get among the messages.
    with open(sys.stdout.fileno(), "wb", closefd=False) as protocol, redirect_stdout(sys.stderr):
        return 0 if serve(arguments.plugin, sys.stdin.buffer, protocol) else 1
