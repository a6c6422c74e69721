"""Runs the `net`, `python` and `console` blocks of the manual. docs/contributing.md has the conventions."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import netdsl
from netdsl.diagnostics.source import Source
from netdsl.syntax import tree
from netdsl.syntax.parser import parse
from netdsl.tools.cli import main
from tests.support import codes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]


def run_net(text, plugins):
    expected = re.findall(r"^# error: (\w+)$", text, re.MULTILINE)
    program = parse(Source(text))
    if expected or program.errors or not tree.is_library(program.body):
        assert codes(text, plugins=plugins) == expected, text


def matches(expected, shown):
    """Each piece between two `...` is taken at its first place, so a mismatch causes no backtracking."""
    first, *others = map(re.escape, expected.split("..."))
    pieces = [f"(?>.*?{piece})" for piece in others[:-1]] + [f".*{piece}" for piece in others[-1:]]
    return re.fullmatch(first + "".join(pieces), shown, re.DOTALL)


def test_dots_stand_for_anything():
    assert matches("a...b...b", "a b b b")
    assert not matches("a...b...b", "a b")
    assert not matches("a", "a b")
    assert not matches("a..." * 40 + "b", "a" * 400)


def run_console(text, capsys):
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        words = shlex.split(command, comments=True)
        assert words[0] == "netdsl", command
        capsys.readouterr()
        main(words[1:])
        shown = "".join(capsys.readouterr())
        assert matches(expected.strip(), shown.strip()), f"{command}\n{shown}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_blocks_run_and_the_links_lead_somewhere(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    Path("examples").symlink_to(ROOT / "examples")
    text, variables, plugins = (
        page.read_text(encoding="utf-8"),
        {"__name__": "__main__", "netdsl": netdsl},
        [],
    )
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if saved := re.match(r"# ([\w.]+\.(net|py))\n", block):
            Path(saved[1]).write_text(block, encoding="utf-8")
            plugins += [saved[1]] * ("netdsl.operators" in block)
        if language == "net":
            run_net(block, plugins)
        elif language == "console":
            run_console(block, capsys)
        elif language == "python":
            code = compile(block, str(page), "exec")
            if not saved and not block.startswith(("# slow", "# needs a download")):
                exec(code, variables)
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=re.MULTILINE | re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target
