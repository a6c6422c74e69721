"""Writes the pages that are made from the source: docs/operators/ and docs/diagnostics.md."""

import argparse
import sys
from pathlib import Path

from netdsl.diagnostics import codes
from netdsl.files import write_text
from netdsl.operators.registry import Registry
from netdsl.reports.document import Heading, Prose, markdown
from netdsl.reports.reference import index, operator_page

DOCS = Path(__file__).resolve().parent.parent / "docs"
_NOTICE = "<!-- Written by tools/generate_docs.py. Change the source, and run it again. -->\n\n"
_INTRODUCTION = """\
`netdsl ops` prints this list, and `netdsl ops NAME` a page. [Plugins](../plugins.md) add to it.

Every call also takes `name=`, `init=`, `trainable=` and `tie=`. In a signature, `width?` is inferred when it
is omitted. In a shape pattern, a name is the same size wherever it appears, `...` is the same run of axes,
`[*]` is a shape that the description gives, `mask?` is optional and `*xs` is any number of tensors."""


def pages() -> dict[str, str]:
    """The text of each page, by its path under docs/."""
    operators = [operator for operator in Registry().operators() if operator.is_built_in]
    contents = markdown([Heading("Operators", 1), Prose(_INTRODUCTION), *index(operators, links=True)])
    texts = {f"operators/{operator.name}.md": operator_page(operator) for operator in operators}
    texts |= {"operators/README.md": contents, "diagnostics.md": codes.page()}
    return {name: _NOTICE + text for name, text in texts.items()}


def changes(docs: Path) -> dict[Path, str | None]:
    """The new text of each page that is stale or missing, and None for one that is left over."""
    wanted: dict[Path, str | None] = dict.fromkeys(docs.glob("operators/*.md"))
    wanted |= {docs / name: text for name, text in pages().items()}
    return {
        path: text for path, text in wanted.items() if not path.exists() or path.read_text("utf-8") != text
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page would change")
    parser.add_argument("--docs", type=Path, default=DOCS, metavar="FOLDER", help="the folder of the docs")
    arguments = parser.parse_args()
    found = changes(arguments.docs)
    for path, text in found.items():
        state = "left over" if text is None else "stale" if path.exists() else "missing"
        print(f"{state}: {path.relative_to(arguments.docs).as_posix()}")
        if arguments.check:
            continue
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)
    if arguments.check and found:
        print("Run `python tools/generate_docs.py`.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
