"""The reference for diagnostic codes. `netdsl explain` and docs/diagnostics.md both come from codes.md."""

import re
from importlib.resources import files

_INTRODUCTION = """\
# Diagnostics

`netdsl explain CODE` prints a section of this page. In each, the first example has the problem and the last
is mended.

A check reports every independent error, in source order. Each shows the shapes, where each conflicting
number came from, the block calls and loop iterations that led there, and a fix where one can be worked out.
In `--format json` and in the editor a fix carries its edits, once a further check has shown that they
remove the error. Warnings fail a check only with `--strict`.

"""


def _text() -> str:
    return files("netdsl.diagnostics").joinpath("codes.md").read_text(encoding="utf-8")


def explanations() -> dict[str, str]:
    """Each code's section, as Markdown."""
    sections = re.split(r"^(?=## )", _text(), flags=re.MULTILINE)[1:]
    return {section.split()[1]: section.strip() for section in sections}


def page() -> str:
    return _INTRODUCTION + _text()
