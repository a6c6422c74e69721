"""`netdsl fmt`"""

import argparse
import errno
import io
import os
import sys
from contextlib import nullcontext

from netdsl import limits
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import printable
from netdsl.files import write_text
from netdsl.formatter.program import formatted
from netdsl.syntax.reading import read_stream
from netdsl.tools.cli.finding import is_netlist, net_files
from netdsl.tools.cli.terminal import complain, show_diagnostics


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a .net file, a folder of them, or - for stdin to stdout"
    )
    parser.add_argument(
        "--check", action="store_true", help="change nothing, and fail if a file would change"
    )
    parser.add_argument("--diff", action="store_true", help="like --check, and show the changes")


def run(arguments: argparse.Namespace) -> int:
    statuses = []
    for path in net_files(arguments.paths):
        try:
            statuses.append(_format(path, arguments))
        except CheckError as error:
            show_diagnostics(error.diagnostics)
            statuses.append(1)
        except BrokenPipeError:
            raise
        except OSError as error:
            complain(error)
            statuses.append(2)
    return max(statuses, default=0)


def _format(path: str, arguments: argparse.Namespace) -> int:
    # pre-commit passes every changed `.net` file by name.
    if is_netlist(path):
        print(f"skipped {printable(path)}: it is not a netdsl program", file=sys.stderr)
        return 0
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
        data = stream.read(limits.FILE_BYTES + 1)
    source = read_stream(io.BytesIO(data), "<stdin>" if path == "-" else path)
    text, name = formatted(source), printable(source.name)
    is_changed = text != source.text
    if arguments.check or arguments.diff:
        if is_changed:
            print(_diff(source.text, text, name) if arguments.diff else f"would reformat {name}")
        return int(is_changed)
    if data.partition(b"\n")[0].endswith(b"\r"):
        text = text.replace("\n", "\r\n")
    if path == "-":
        sys.stdout.buffer.write(text.encode())
    elif is_changed:
        # Replacing a file needs only the right to write its folder.
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        write_text(path, text)
        print(f"reformatted {name}")
    return 0


def _diff(old: str, new: str, name: str) -> str:
    from difflib import unified_diff

    shown = []
    for line in unified_diff(list(io.StringIO(old)), list(io.StringIO(new)), name, name):
        shown.append("\t".join(map(printable, line.removesuffix("\n").split("\t"))))
        if not line.endswith("\n"):
            shown.append("\\ No newline at end of file")
    return "\n".join(shown)
