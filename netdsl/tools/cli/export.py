"""`netdsl export`"""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec

from netdsl.codegen.sources import LibraryError
from netdsl.diagnostics.source import printable
from netdsl.extras import install_advice
from netdsl.network import Network
from netdsl.tools.cli import programs
from netdsl.tools.cli.terminal import complain, show
from netdsl.tools.usage import UsageError, called_with


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="a .onnx or .pt2 file to write (default: FILE.onnx)"
    )
    programs.add_weights_flags(parser, "a checkpoint (default: random weights)")
    parser.add_argument(
        "--external-data", action="store_true", help="put ONNX weights in OUT.data even if they are small"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print only problems")
    programs.add_given_flag(parser)
    programs.add_program_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.file == "-" and not arguments.output:
        raise UsageError("name the file to write with -o")
    output = arguments.output or programs.output_path(arguments.file, ".onnx")
    programs.check_weights_flags(arguments)
    network = programs.load_network(arguments.file, arguments)
    called_with(network, arguments.given)
    if not find_spec("torch"):
        extra = "onnx" if output.endswith(".onnx") else "torch"
        raise UsageError(f"exporting needs torch; {install_advice(extra)}")

    import torch

    from netdsl.runtime.exporting import ExportError, check_destination, export
    from netdsl.runtime.origin import network_of

    try:
        check_destination(output, external_data=arguments.external_data)
        # A checkpoint's config may set other sizes.
        if not (arguments.weights and network.graph.config):
            _check_memory(network, getattr(torch, network.graph.dtype).itemsize)
        torch.manual_seed(0)
        model = network.build(
            weights=arguments.weights,
            skip=arguments.skip,
            resize=arguments.resize,
            may_differ=arguments.may_differ,
            mapping=arguments.mapping,
        )
    except (ImportError, LibraryError, ValueError) as error:
        raise UsageError(error) from None
    try:
        with _hushed():
            written = export(model, output, given=arguments.given, external_data=arguments.external_data)
    except ExportError as error:
        complain(error)
        return 1
    if not arguments.quiet:
        variant = called_with(network_of(model), arguments.given)
        print(*map(printable, _summary(variant, written)), sep="\n", flush=True)
    if network.parameter_count and arguments.weights is None:
        show([("warning", "bold yellow"), (": the weights are random; --weights loads some", "")], sys.stderr)
    return 0


def _check_memory(network: Network, bytes_each: int) -> None:
    """The system would end a process that fills its memory, without a word."""
    if hasattr(os, "sysconf"):
        needed = network.parameter_count * bytes_each
        if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
            raise UsageError(
                f"the weights take {needed / 1e9:,.1f} GB, but there are {memory / 1e9:,.1f} GB of memory"
            )


@contextmanager
def _hushed() -> Iterator[None]:
    """torch's exporters log, warn and print about their own workings."""
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _summary(network: Network, written: list[str]) -> Iterator[str]:
    yield f"Wrote {' and '.join(written)}"
    for kind, specs in (("input", network.inputs), ("output", network.outputs)):
        for name, spec in specs.items():
            yield f"{kind} {name}: {spec.dtype}[{', '.join(map(str, spec.shape))}]"
    if network.requires:
        yield f"Requires: {', '.join(network.requires)}"
