"""`netdsl copy`"""

import argparse
import os

from netdsl.diagnostics.source import printable
from netdsl.diagnostics.wording import nearest
from netdsl.files import write_text
from netdsl.syntax import tree
from netdsl.syntax.parser import parse
from netdsl.syntax.reading import SHIPPED, located, read_file
from netdsl.tools.usage import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="such as llama (default: list the names)")
    parser.add_argument(
        "-o", "--output", default="", metavar="OUT", help="a .net file or a folder (default: NAME.net)"
    )
    parser.add_argument("--force", action="store_true", help="overwrite files that differ")


def run(arguments: argparse.Namespace) -> int:
    names = sorted(
        file.removesuffix(".net") for file in os.listdir(located(SHIPPED)) if file.endswith(".net")
    )
    if arguments.name is None:
        print(*names, sep="\n")
        return 0
    name = arguments.name.removeprefix(SHIPPED).removesuffix(".net")
    if name not in names:
        advice = f"did you mean {match}?" if (match := nearest(name, names)) else "`netdsl copy` lists them"
        raise UsageError(f"no shipped network is called {name!r}; {advice}")
    output = arguments.output
    if not output.endswith(".net") or os.path.isdir(output):
        output = os.path.join(output, f"{name}.net")
    (_, text), *imported = _texts(f"{name}.net").items()
    files = {os.path.join(os.path.dirname(output), file): text for file, text in imported}
    if os.path.basename(output) in dict(imported):
        raise UsageError(f"{name}.net imports {os.path.basename(output)}; choose another name with -o")
    files = {path: text for path, text in {output: text, **files}.items() if not _holds(path, text)}
    if not arguments.force and (taken := list(filter(os.path.lexists, files))):
        raise UsageError(f"{taken[0]} exists and differs; choose another place with -o, or use --force")
    os.makedirs(os.path.dirname(output) or ".", exist_ok=True)
    for path, text in files.items():
        write_text(path, text)
        print(f"Wrote {printable(path)}")
    if not files:
        print(f"{printable(output)} is there already")
    return 0


def _texts(file: str) -> dict[str, str]:
    """A shipped file and then all that it imports, changed so that the copies import each other."""
    source = read_file(SHIPPED + file)
    texts = {file: source.text.replace(f'"{SHIPPED}', '"')}
    for node in parse(source).body:
        if type(node) is tree.Import:
            texts |= _texts(str(node.file.value).removeprefix(SHIPPED))
    return texts


def _holds(path: str, text: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(text) + 1) == text
