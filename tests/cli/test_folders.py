"""Which files `check` and `fmt` take from a folder, and the pre-commit hooks that rely on it."""

import subprocess
from pathlib import Path

import pytest
import yaml

from netdsl.tools.cli import main

HOOKS = {
    h["id"]: h for h in yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
}
BROKEN = "input: [B, 4]\nlinear( 8\n"
NETLISTS = {
    "kicad": b'(export (version "E")\n  (design (source "a.kicad_sch")))\n',
    "old kicad": b"# EESchema Netlist Version 1.1\n(\n ( /1 $noname R1 1k\n )\n)\n",
    "ltspice": "* C:\\amp.asc\r\nC1 a b 1µ\r\n.end\r\n".encode("utf-16"),
    "spice": b"An amplifier\nR1 a b 1k\n.END\n",
    "pajek": b'*Vertices 2\n1 "a"\n2 "b"\n',
}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    Path("models/out").mkdir(parents=True)
    Path("models/m.net").write_text("input: [B, 4]\nlinear(8)\n")


def run_hook(name, args, changed):
    hook = HOOKS[name]
    files = changed if hook.get("pass_filenames", True) else []
    return main([*hook["entry"].split()[1:], *(args or hook.get("args", [])), *files])


@pytest.mark.parametrize("args", [[], ["--strict"], ["--strict", "models"], ["--dim", "B=2"]])
def test_the_check_hook_takes_args(args):
    assert run_hook("netdsl-check", args, ["models/m.net"]) == 0
    Path("models/unchanged.net").write_text(BROKEN)
    assert run_hook("netdsl-check", args, ["models/m.net"]) == 1


@pytest.mark.parametrize("command", ["check", "fmt"])
def test_what_git_ignores_is_passed_over_unless_it_is_named_or_tracked(command):
    Path(".gitignore").write_text("out/\ndraft*\n")
    for path in ("models/out/a.net", "models/draft é.net"):
        Path(path).write_text(BROKEN)
    statuses = [main([command, path]) for path in (".", "models", "models/out", "models/draft é.net")]
    assert statuses == [0, 0, 1, 1]
    subprocess.run(["git", "add", "--force", "models/out/a.net"], check=True)
    assert main([command, "."]) == 1


def test_a_folder_is_checked_without_git(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["check", "."]) == 0


@pytest.mark.parametrize("kind", NETLISTS)
def test_the_netlists_of_other_tools_neither_fail_nor_change(kind):
    Path("board.net").write_bytes(NETLISTS[kind])
    assert [run_hook(name, [], ["board.net"]) for name in HOOKS] == [0, 0]
    assert main(["fmt", "."]) == 0
    assert Path("board.net").read_bytes() == NETLISTS[kind]
    assert main(["check", "board.net"]) == 1


@pytest.mark.parametrize("text", ["inptu x [B, 4]", "(\n" + BROKEN, "* a note\n" + BROKEN])
def test_a_broken_program_is_not_taken_for_a_netlist(text):
    Path("m.net").write_text(text)
    assert main(["check", "."]) == 1
