"""`netdsl import`"""

import argparse
import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from netdsl.checkpoints.sources import Location
from netdsl.diagnostics.source import printable
from netdsl.extras import install_advice
from netdsl.files import write_text
from netdsl.reports.table import table
from netdsl.tools.cli import programs
from netdsl.tools.cli.terminal import show, show_diagnostics, show_json
from netdsl.tools.usage import UsageError

if TYPE_CHECKING:
    from netdsl.importer.importing import Imported
    from netdsl.importer.origins import Origin


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="MODEL",
        help="mine.py:Net, 'mine.py:Net(64, classes=10)', package.module:factory, timm:NAME, "
        "torchvision:NAME, hf://owner/name or a model's folder",
    )
    shapes = "an argument of forward, such as B,3,H,W or 'ids: int64[B, T]'"
    programs.add_repeatable(parser, "--input-shape", "SHAPE", shapes, programs.shape)
    parser.add_argument(
        "-o", "--output", metavar="OUT.net", help="where to write (default: the model's name; - is stdout)"
    )
    parser.add_argument("--eval-only", action="store_true", help="leave out what it does only in training")
    parser.add_argument("--force", action="store_true", help="overwrite a file that exists")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only problems")
    programs.add_format_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.output and arguments.output != "-":
        _protect(arguments.output, None, arguments.force)
    try:
        from netdsl.importer.notes import told
        from netdsl.importer.origins import BadSource
    except ModuleNotFoundError as error:
        raise UsageError(f"importing needs {error.name}; {install_advice('torch')}") from None
    try:
        # What the module prints must not end up in the program or the JSON.
        with redirect_stdout(sys.stderr):
            name, imported = _imported(arguments.file, arguments.input_shape, arguments.eval_only)
    except BadSource as error:
        raise UsageError(error) from None
    network, output = imported.network, arguments.output or f"{name}.net"
    notes = list(map(told, imported.notes))
    show_diagnostics(network.diagnostics)
    for note in notes:
        show([("note", "bold"), (f": {printable(note)}", "")], sys.stderr)
    if not arguments.quiet and (arguments.format == "text" or output == "-"):
        show(table(network.graph), sys.stderr if output == "-" else None)
    if output == "-":
        sys.stdout.buffer.write(network.source.encode())
        return 0
    _protect(output, network.source, arguments.force)
    write_text(output, network.source)
    if arguments.format == "json":
        show_json(network.to_json() | {"file": output, "output": output, "notes": notes})
    elif not arguments.quiet:
        print(printable(f"Wrote {output}"))
    return 0


def _protect(output: str, text: str | None, force: bool) -> None:
    if output.endswith(".py") or os.path.isdir(output):
        raise UsageError(f"{output} is no place for a program; name a .net file with -o")
    if not os.path.isdir(os.path.dirname(output) or "."):
        raise UsageError(f"there is no folder {os.path.dirname(output)}")
    if os.path.isfile(output) and not force:
        with open(output, "rb") as file:
            if text is None or file.read() != text.encode():
                raise UsageError(
                    f"{output} exists; choose another path with -o, or overwrite it with --force"
                )


def _imported(source: str, shapes: list[str], eval_only: bool) -> "tuple[str, Imported]":
    from netdsl.importer.hugging_face import origin_of_config
    from netdsl.importer.origins import find_origin
    from netdsl.importer.verifying import has_too_many_weights

    if not source.startswith("hf://") and not os.path.isdir(source) and not source.endswith(".json"):
        origin = find_origin(source)
        return origin.name, _from_origin(origin, shapes, eval_only)
    location = Location(source)
    origin = origin_of_config(location)
    if has_too_many_weights(origin.module):
        # The full model is compared by its shapes alone, so its code is first tried on a small one.
        _from_origin(origin_of_config(location, is_reduced=True), shapes, eval_only)
    return origin.name, _from_origin(origin, shapes, eval_only)


def _from_origin(origin: "Origin", shapes: list[str], eval_only: bool) -> "Imported":
    from netdsl.importer.declared_inputs import declared_example, shapes_advice
    from netdsl.importer.failures import blaming
    from netdsl.importer.hugging_face import example_of
    from netdsl.importer.importing import import_module, unwrapped

    module = unwrapped(origin.module)
    if shapes:
        example, declared = declared_example(module, shapes)
        with blaming(module, origin.maker):
            return import_module(module, example, declared, eval_only=eval_only)
    if origin.inputs is None:
        raise UsageError(f"the model's inputs are not known; {shapes_advice(module)}")
    return import_module(module, example_of(origin), eval_only=eval_only)
