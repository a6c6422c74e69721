"""The command line. Each command is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import NoReturn

from netdsl.diagnostics.error import CheckError
from netdsl.tools.cli.terminal import complain, show_diagnostics, show_json
from netdsl.tools.usage import UsageError
from netdsl.version import VERSION

COMMANDS = {
    "check": "prove a program's shapes and print its layer table",
    "build": "write a program as a standalone torch file",
    "import": "write a torch module as a program",
    "copy": "copy a shipped network here to edit it, or list them",
    "ops": "list the operators, or show one's reference page",
    "explain": "explain an error or warning code",
    "profile": "report parameters, multiply-adds and memory by block",
    "plan": "list the layouts over many devices that fit their memory",
    "sweep": "report the costs of every combination of some params",
    "fit": "find the value of a param that gives a parameter count",
    "diff": "compare two programs, or one under two settings",
    "graph": "draw a program's network",
    "fmt": "format programs",
    "lsp": "run the language server",
    "export": "write a program as ONNX or as a torch.export archive",
}


def run() -> NoReturn:
    """The `netdsl` command."""
    # Collecting during the imports and again at exit would be a tenth of a short run, and would free nothing.
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # To measure the terminal, argparse imports three compression libraries. Only help needs its width.
    formatter = partial(argparse.HelpFormatter, width=None if {"-h", "--help"} & set(words) else 100)
    parser = argparse.ArgumentParser(
        prog="netdsl", description="A shape-checking compiler for neural networks.", formatter_class=formatter
    )
    parser.add_argument("--version", action="version", version=f"netdsl {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    # Only the command that runs is imported and set up.
    chosen = words[0] if words and words[0] in COMMANDS else None
    for name in [chosen] if chosen else COMMANDS:
        summary = COMMANDS[name]
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, formatter_class=formatter)
        if chosen:
            module = import_module(f"netdsl.tools.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except CheckError as error:
        if vars(arguments).get("format") == "json":
            from netdsl.network import failure_json

            show_json(failure_json(vars(arguments).get("file", error.diagnostics[0].file), error.diagnostics))
        show_diagnostics(error.diagnostics)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError) as error:
        complain(error)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
