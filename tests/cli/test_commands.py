"""`check`, `build` and `explain` as a shell sees them."""

import io
import json
import os
import pty
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from netdsl.diagnostics.codes import explanations
from netdsl.tools.cli import main

ROOT = Path(__file__).parents[2]
GOOD = "input x: [B, 16]\noutput: [B, 10]\nlinear(32)\nswiglu(96)\nlinear()\n"
TABLE = """\
Network: [B, 16] -> [B, 10]  dtype=float32
index  name  operation  input shapes  output shapes
0      n0    linear     x=[B, 16]     out=[B, 32]
1      n1    swiglu     x=[B, 32]     out=[B, 32]
2      n2    linear     x=[B, 32]     out=[B, 10]

Parameters: 10,090
"""
COMMAND = [sys.executable, "-m", "netdsl"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("good.net").write_text(GOOD)
    Path("bad.net").write_text("input: [B, 16]\nx + linear(3)\n")
    Path("warns.net").write_text("input: [B, 3, 9, 9]\nconv(4, 2, stride=2)\n")

    def run(*words):
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_check_prints_the_table(run):
    assert run("check", "good.net") == (0, TABLE, "")
    assert run("check", "--quiet", "good.net") == (0, "", "")


def test_stdin_and_shape_flags(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"linear(32)\nswiglu(96)\nlinear()")))
    assert run("check", "-", "--input-shape", "B,16", "--output-shape", "[B, 10]") == (0, TABLE, "")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["bad.net"], 1, "bad.net:2:1"),
        (["missing.net"], 2, "missing.net: No such file"),
        (["warns.net"], 0, "W_DROPPED"),
        (["warns.net", "--strict"], 1, "W_DROPPED"),
        (["good.net", "--set", "width=3"], 1, "no param `width`"),
        (["good.net", "--set", "width"], 2, "NAME=VALUE"),
        (["good.net", "--dim", "B=x"], 2, "positive int"),
        (["good.net", "--input-shape", "B;"], 2, "not a shape"),
        (["good.net", "missing.net", "bad.net"], 2, "E_CONSTRAINT"),
    ],
)
def test_exit_status(run, words, status, message):
    found, _, errors = run("check", *words)
    assert found == status
    assert message in errors


def test_set_reads_a_value_by_the_type_of_its_default(run):
    Path("p.net").write_text(
        "param act = 'relu'\nparam b = True\nparam w = [1]\ninput: [B, 2]\n"
        "feed_forward(w[1], activation=act, bias=b)"
    )
    assert run("check", "p.net", "--set", "act=silu", "--set", "b=false", "--set", "w=3,5")[1].endswith(
        "Parameters: 20\n"
    )


def test_json_has_one_line_for_each_file_of_a_folder(run):
    Path("blocks.net").write_text("def block(x):\n    relu()\n")
    status, out, _ = run("check", ".", "--format", "json")
    reports = {Path(report["file"]).name: report for report in map(json.loads, out.splitlines())}
    assert status == 1
    assert {name: report["ok"] for name, report in reports.items()} == {
        "bad.net": False,
        "blocks.net": True,
        "good.net": True,
        "warns.net": True,
    }
    assert reports["good.net"]["outputs"] == {"out": {"shape": ["B", 10], "dtype": "float32"}}
    assert [layer["parameters"] for layer in reports["good.net"]["layers"]] == [544, 9216, 330]
    (error,) = reports["bad.net"]["diagnostics"]
    assert (error["code"], error["severity"], error["line"], error["column"]) == (
        "E_CONSTRAINT",
        "error",
        2,
        1,
    )
    assert error["fixes"][0]["edits"][0]["text"] == "16"


def test_repeats_are_folded_unless_expanded(run):
    gpt2 = str(ROOT / "examples/gpt2.net")
    folded, expanded = run("check", gpt2)[1], run("check", gpt2, "--expand")[1]
    assert (folded.count(" attention "), expanded.count(" attention ")) == (1, 12)
    assert "layer x12" in folded
    assert folded.endswith("Parameters: 124,439,808\nRequires: T <= 1024\n")


def test_build_writes_a_file_that_runs(run):
    assert run("build", "good.net", "--class-name", "Net") == (0, TABLE, "")
    assert runpy.run_path("good.py")["Net"]()(torch.ones(3, 16)).shape == (3, 10)
    assert run("build", "good.net", "--class-name", "Net", "-o", "-")[1] == Path("good.py").read_text()


@pytest.mark.parametrize(
    "words", [["bad.net"], ["good.net", "--class-name", "a b"], ["good.net", "-o", "no/such.py"]]
)
def test_a_failed_build_writes_nothing(run, words):
    before = sorted(os.listdir())
    assert run("build", *words)[0] in (1, 2)
    assert sorted(os.listdir()) == before


def test_build_overwrites_only_its_own_unedited_file(run):
    output = Path("good.py")
    assert run("build", "good.net")[0] == run("build", "good.net", "--dim", "B=2")[0] == 0
    output.write_bytes(output.read_bytes().replace(b"\n", b"\r\n"))
    assert run("build", "good.net")[0] == 0
    for text, reason in [(output.read_text() + "# mine\n", "edited"), ("print(1)\n", "not generated")]:
        output.write_text(text)
        status, _, errors = run("build", "good.net")
        assert (status, output.read_text()) == (2, text)
        assert reason in errors
    assert run("build", "good.net", "--force")[0] == 0
    assert run("build", "good.net", "-o", "good.net", "--force")[0] == 2
    assert Path("good.net").read_text() == GOOD


def test_explain(run):
    assert run("explain", "w_axis") == (0, explanations()["W_AXIS"] + "\n", "")
    status, _, errors = run("explain", "E_CONSTRAIN")
    assert status == 2
    assert "E_CONSTRAINT" in errors


def test_check_imports_nothing_heavy():
    script = "import sys, netdsl.tools.cli as cli; cli.main(['check', '-q', 'examples']); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    ).stdout.split()
    assert "netdsl.ops.attention" in modules
    assert not {"torch", "numpy", "rich", "importlib.metadata", "netdsl.codegen"} & set(modules)


def test_a_cache_that_cannot_be_used_is_no_matter(run, tmp_path):
    def check(cache):
        environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        result = subprocess.run(
            [*COMMAND, "check", "good.net"], env=environment, capture_output=True, text=True
        )
        assert (result.stdout, result.stderr) == (TABLE, "")

    check(tmp_path / "good.net")
    check(tmp_path / "cache")
    (stored,) = (tmp_path / "cache/netdsl").iterdir()
    stored.write_bytes(stored.read_bytes()[:500])
    check(tmp_path / "cache")


@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour(run, no_color, is_coloured):
    ours, theirs = pty.openpty()
    subprocess.run(
        [*COMMAND, "check", "good.net"],
        stdout=theirs,
        env=os.environ | {"NO_COLOR": no_color, "TERM": "xterm"},
    )
    shown = os.read(ours, 10_000).decode()
    os.close(ours), os.close(theirs)
    assert "10,090" in shown
    assert ("\x1b[" in shown) == is_coloured


def test_watch_checks_again_when_an_import_is_saved(run):
    Path("size.net").write_text("n = 1\n")
    Path("main.net").write_text('from "size.net" import n\ninput: [B, 1]\nlinear(n)\n')
    command = [*COMMAND, "check", "main.net", "--watch", "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["parameters"] == 2
            Path("next").write_text("n = 10\n")
            Path("next").replace("size.net")
            assert json.loads(watcher.stdout.readline())["parameters"] == 20
        finally:
            watcher.send_signal(signal.SIGTERM)
