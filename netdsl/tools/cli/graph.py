"""`netdsl graph`"""

import argparse
import os
import sys

from netdsl.diagnostics.wording import listing
from netdsl.files import replacing
from netdsl.tools.cli import programs
from netdsl.tools.pictures.drawing import draw
from netdsl.tools.pictures.mermaid import MOST_ARROWS, MOST_CHARACTERS, mermaid
from netdsl.tools.pictures.picture import Picture, boxes_in
from netdsl.tools.usage import UsageError, called_with

_FORMATS = {".mmd": "mermaid", ".dot": "dot", ".gv": "dot", ".svg": "svg", ".png": "png", ".pdf": "pdf"}
#: Graphviz would take minutes over more, for a picture that nobody can read.
_MOST_BOXES = 2_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .net file, or - for stdin")
    parser.add_argument(
        "-o",
        "--output",
        default="-",
        metavar="OUT",
        help=f"a {listing(_FORMATS, 'or')} file (default: stdout)",
    )
    parser.add_argument(
        "--format", choices=dict.fromkeys(_FORMATS.values()), help="by default that of OUT, or else mermaid"
    )
    parser.add_argument("--expand", action="store_true", help="draw every layer and every shape")
    parser.add_argument("--depth", type=_depth, metavar="N", help="open only N levels of blocks")
    parser.add_argument("--horizontal", action="store_true", help="draw from left to right")
    programs.add_given_flag(parser)
    programs.add_program_flags(parser)


def _depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an int of at least 0")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    format = _format(arguments)
    network = programs.load_network(arguments.file, arguments)
    graph = called_with(network, arguments.given).graph
    data = _encoded(draw(graph, expand=arguments.expand, depth=arguments.depth), format, arguments.horizontal)
    if arguments.output == "-":
        sys.stdout.buffer.write(data)
    else:
        with replacing(arguments.output) as temporary, open(temporary, "wb") as file:
            file.write(data)
    return 0


def _format(arguments: argparse.Namespace) -> str:
    output, format = arguments.output, arguments.format
    if output == "-":
        if format in ("png", "pdf") and sys.stdout.isatty():
            raise UsageError(f"a terminal cannot show a {format.upper()}; name a file with -o")
        return str(format or "mermaid")
    extension = os.path.splitext(output)[1].lower()
    if extension == ".net" or os.path.realpath(output) == os.path.realpath(arguments.file):
        raise UsageError(f"{output} is a program; choose another path with -o")
    if not format and extension not in _FORMATS:
        raise UsageError(
            f"cannot tell the format of {output}: end it in {listing(_FORMATS, 'or')}, or pass --format"
        )
    return str(format or _FORMATS[extension])


def _mermaid(picture: Picture, horizontal: bool) -> str:
    text = mermaid(picture, horizontal=horizontal)
    # JavaScript counts UTF-16 units.
    characters, arrows = len(text.encode("utf-16-le")) // 2, len(picture.arrows)
    if characters > MOST_CHARACTERS or arrows > MOST_ARROWS:
        raise UsageError(
            f"the picture has {arrows:,} arrows in {characters:,} characters, and Mermaid draws at most "
            f"{MOST_ARROWS:,} in {MOST_CHARACTERS:,}; fold it (--depth N, without --expand), "
            "or write a .svg or .dot file with -o"
        )
    return text


def _encoded(picture: Picture, format: str, horizontal: bool) -> bytes:
    if format == "mermaid":
        return _mermaid(picture, horizontal).encode()
    from netdsl.tools.pictures.dot import dot
    from netdsl.tools.pictures.graphviz import GraphvizError, render

    source = dot(picture, horizontal=horizontal)
    if format == "dot":
        return source.encode()
    if (boxes := len(list(boxes_in(picture.items)))) > _MOST_BOXES:
        advice = "close blocks with --depth, or write a .dot file and run Graphviz yourself"
        raise UsageError(
            f"the picture has {boxes:,} boxes, and at most {_MOST_BOXES:,} are laid out; {advice}"
        )
    try:
        return render(source, format)
    except GraphvizError as error:
        raise UsageError(error) from None
