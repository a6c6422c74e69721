"""The flags that every command which reads a program shares, and reading it."""

import argparse
import os
import sys
from collections.abc import Callable

from netdsl.api import check_source, given_config
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Source
from netdsl.evaluator.declarations import shape_option
from netdsl.evaluator.options import Options, Typed
from netdsl.network import Network
from netdsl.operators.pattern import FLOATS
from netdsl.operators.registry import Registry
from netdsl.syntax.reading import SHIPPED, read_file, read_stream
from netdsl.tools.cli.terminal import show_diagnostics
from netdsl.tools.usage import UsageError


def add_repeatable(
    parser: "argparse._ActionsContainer",
    flag: str,
    metavar: str,
    help: str,
    type: Callable[[str], object] = str,
) -> None:
    parser.add_argument(flag, action="append", default=[], type=type, metavar=metavar, help=help)


def add_settings_flag(parser: "argparse._ActionsContainer", flag: str, help: str) -> None:
    add_repeatable(parser, flag, "NAME=VALUE", help, _setting)


def add_program_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("program")
    for kind, example in (("input", "B,16 or 'ids: int64[B, T]'"), ("output", "B,10")):
        add_repeatable(
            group, f"--{kind}-shape", "SHAPE", f"declare or replace an {kind}, such as {example}", shape
        )
    add_settings_flag(group, "--set", "set a param")
    group.add_argument(
        "--config",
        metavar="SOURCE",
        help="set params from a config.json, its folder or its Hugging Face repository",
    )
    add_repeatable(group, "--dim", "NAME=SIZE", "fix a free dimension", _dimension)
    group.add_argument("--dtype", choices=FLOATS, help="the compute dtype")
    add_plugin_flag(group)


def add_plugin_flag(parser: "argparse._ActionsContainer") -> None:
    add_repeatable(parser, "--plugin", "FILE.py", "load operators from a Python file", _plugin)


def add_weights_flags(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--weights", metavar="SOURCE", help=help)
    add_repeatable(parser, "--skip", "GLOB", "a layer or weight that is not to be loaded")
    add_repeatable(
        parser, "--resize", "GLOB", "a layer or weight that is to be adapted to the network's shape"
    )
    differing = "a setting or layer that need not be as the checkpoint's config or program has it"
    add_repeatable(parser, "--may-differ", "NAME", differing)
    parser.add_argument(
        "--mapping", metavar="NAME", help="the `weights` declaration to use, or `own` for none"
    )


def check_weights_flags(arguments: argparse.Namespace) -> None:
    for name in ("skip", "resize", "may_differ", "mapping"):
        if getattr(arguments, name) and arguments.weights is None:
            raise UsageError(f"--{name.replace('_', '-')} is about a checkpoint, so it needs --weights")


def add_format_flag(parser: argparse.ArgumentParser, *more: str) -> None:
    parser.add_argument(
        "--format", choices=("text", "json", *more), default="text", help="the form of the report"
    )


def shape(text: str) -> str:
    try:
        shape_option("input", text)
    except Refusal:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like B,16 or 'ids: int64[B, T]'") from None
    return text


def _setting(text: str) -> tuple[str, Typed]:
    name, sign, value = text.partition("=")
    if not sign or not name.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), Typed(value)


def _dimension(text: str) -> tuple[str, int]:
    name, size = _setting(text)
    if not size.strip().isdecimal() or len(size) > 20 or int(size) < 1:
        raise argparse.ArgumentTypeError(f"the size in {text!r} is not a positive int")
    return name, int(size)


def _plugin(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path!r}")
    return path


def options_from(arguments: argparse.Namespace) -> Options:
    registry, shapes = Registry(arguments.plugin), (arguments.input_shape, arguments.output_shape)
    options = Options(registry, *shapes, dict(arguments.set), dict(arguments.dim), arguments.dtype)
    return options._replace(config=given_config(arguments.config))


def read_source(path: str) -> Source:
    return read_stream(sys.stdin.buffer, "<stdin>") if path == "-" else read_file(path)


def output_path(file: str, ending: str) -> str:
    """Beside the program, or here for a shipped one."""
    return file.removeprefix(SHIPPED).removesuffix(".net") + ending


def add_given_flag(parser: argparse.ArgumentParser) -> None:
    add_repeatable(parser, "--given", "INPUT", "an optional input that is passed")


def load_network(path: str, arguments: argparse.Namespace) -> Network:
    """Checks one program and shows its warnings. `main` reports the `CheckError` of one that fails."""
    network = check_source(read_source(path), options_from(arguments))
    show_diagnostics(network.diagnostics)
    return network
