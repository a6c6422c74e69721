"""`netdsl graph`, read back through Graphviz and an XML parser."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import netdsl
from netdsl.tools.cli import main

ROOT = Path(__file__).parents[2]
GPT2 = str(ROOT / "examples" / "gpt2.net")
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
ODD_TEXTS = [
    '"]; a -> b [x="',
    "</td><b>&amp;</b>",
    r"\N \G \\ \l",
    "`a` *b* _c_ $$d$$ #35; %%e",
    "é ü fa:fa-x",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def svg_texts(path):
    return [element.text or "" for element in ElementTree.parse(path).findall(".//{*}text")]


def write_odd(text):
    program = f"input end: [B, 4]\ndef graph(x, note):\n    linear(2, name='subgraph')\ngraph({text!r})"
    Path("odd<&>.net").write_text(program, encoding="utf-8")
    return "odd<&>.net"


@needs_graphviz
def test_mermaid_is_the_default_and_has_the_same_arrows_as_dot(capsys):
    assert main(["graph", GPT2]) == 0
    chart = capsys.readouterr().out
    assert chart.startswith("flowchart TB\n")
    assert all(fact in chart for fact in ("layer x12", '|"[B, T, 768]"|', "attn · 2.36M", "tied to wte"))
    assert main(["graph", GPT2, "-o", "m.dot", "--horizontal"]) == 0
    laid_out = json.loads(subprocess.run(["dot", "-Tjson", "m.dot"], capture_output=True, check=True).stdout)
    names = [item["name"] for item in laid_out["objects"]]
    arrows = {(names[edge["tail"]], names[edge["head"]]) for edge in laid_out["edges"]}
    assert arrows == set(re.findall(r"(n\d+) --[->](?:\|.*\|)? (n\d+)", chart))
    assert len(arrows) == 14


@pytest.mark.parametrize(
    ("name", "start"), [("m.png", b"\x89PNG"), ("m.PDF", b"%PDF"), ("m.mmd", b"flowchart")]
)
@needs_graphviz
def test_the_extension_chooses_the_format(name, start):
    assert main(["graph", GPT2, "-o", name]) == 0
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.net")), ids=lambda path: path.stem)
@pytest.mark.parametrize("flags", [[], ["--horizontal"]])
@needs_graphviz
def test_graphviz_lays_out_every_example_without_complaint(path, flags):
    assert main(["graph", str(path), "-o", "m.dot", *flags]) == 0
    result = subprocess.run(["dot", "-Tplain", "m.dot"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "image", sorted((ROOT / "docs" / "images").glob("*.svg")), ids=lambda path: path.stem
)
@needs_graphviz
def test_the_pictures_in_the_docs_are_current(image):
    assert main(["graph", str(ROOT / "examples" / f"{image.stem}.net"), "-o", "new.svg"]) == 0
    advice = f"run netdsl graph examples/{image.stem}.net -o docs/images/{image.name}"
    assert sorted(svg_texts(image)) == sorted(svg_texts("new.svg")), advice


@pytest.mark.parametrize("text", ODD_TEXTS)
@needs_graphviz
def test_users_text_stays_text_in_svg(text):
    assert main(["graph", write_odd(text), "-o", "m.svg"]) == 0
    assert {f"note={text}", "end", "odd<&>.net · 10 parameters"} <= set(svg_texts("m.svg"))


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_users_text_stays_text_in_mermaid(text, capsys):
    assert main(["graph", write_odd(text)]) == 0
    [label] = re.findall(r'^    subgraph c0\["(.*)"\]$', capsys.readouterr().out, re.MULTILINE)
    assert not re.search(r'["<>&`*_$%\\:;#]', re.sub(r"#\d+;", "", label))
    assert f"note={text}" in re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label)


@needs_graphviz
def test_control_characters_are_spelt_out(capsys):
    program = write_odd("a\x1b[2J\nb")
    assert main(["graph", program]) == main(["graph", program, "-o", "m.svg"]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert r"note=a\x1b[2J\nb" in svg_texts("m.svg")


@needs_graphviz
def test_the_program_flags_apply(capsys):
    assert main(["graph", GPT2, "--set", "layers=3", "--dim", "T=7", "--format", "svg"]) == 0
    out = capsys.readouterr().out
    assert "[B, 7, 768]" in out
    assert "\N{MULTIPLICATION SIGN}3<" in out


def test_without_graphviz_the_message_says_how_to_get_it(folder, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(folder))
    Path("m.svg").write_text("old")
    assert main(["graph", GPT2, "-o", "m.svg"]) == 2
    assert "apt install graphviz" in capsys.readouterr().err
    assert Path("m.svg").read_text() == "old"
    assert main(["graph", GPT2, "-o", "m.dot"]) == 0


def test_a_failure_of_graphviz_is_passed_on(folder, monkeypatch, capsys):
    Path("dot").write_text("#!/bin/sh\necho no such format >&2\nexit 1\n")
    Path("dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    assert main(["graph", GPT2, "-o", "m.png"]) == 2
    assert "Graphviz failed: no such format" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["m.net", "-o", "m.jpg"], 2, "cannot tell the format of m.jpg"),
        (["m.net", "-o", "m.net", "--format", "dot"], 2, "m.net is a program"),
        (["m.net", "-o", "no/m.dot"], 2, "no/m.dot: No such file"),
        (["gone.net"], 2, "gone.net: No such file"),
        (["m.net", "--output-shape", "B,3", "-o", "m.svg"], 1, "E_CONSTRAINT"),
        (["m.net", "--expand", "-o", "m.svg"], 2, "2,502 boxes"),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(folder, capsys, words, status, message):
    program = "input: [B, 4]\nfor _ in range(2500):\n    relu()"
    Path("m.net").write_text(program)
    assert main(["graph", *words]) == status
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"m.net": program}


def test_a_png_is_not_written_to_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["graph", GPT2, "--format", "png"]) == 2
    assert capsys.readouterr().out == ""


def test_mermaid_imports_nothing_heavy():
    script = f"import sys; from netdsl.tools.cli import main; main(['graph', {GPT2!r}]); "
    script += "print(*sys.modules, file=sys.stderr)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.split()
    assert "netdsl.tools.pictures.mermaid" in modules
    assert not {"torch", "rich", "netdsl.tools.pictures.graphviz"} & set(modules)


@pytest.mark.parametrize(
    "body",
    ["for i in range(501):\n    linear(4)", f"for i in range(450):\n    linear(4, name='{'n' * 60}')"],
    ids=["arrows", "characters"],
)
def test_what_mermaid_would_not_draw_is_refused_with_advice_that_works(body, capsys):
    Path("m.net").write_text(f"input: [B, 4]\n{body}")
    assert main(["graph", "m.net", "--expand", "-o", "m.mmd"]) == 2
    assert "without --expand" in capsys.readouterr().err
    assert not Path("m.mmd").exists()
    assert main(["graph", "m.net", "-o", "m.mmd"]) == 0
    assert main(["graph", "m.net", "--expand", "-o", "m.dot"]) == 0


def test_a_notebook_shows_the_picture_with_or_without_graphviz(monkeypatch):
    drawing = netdsl.draw(netdsl.loads('input: [B, 4]\nlinear(3, name="only")'))
    if shutil.which("dot"):
        assert ">only" in drawing._repr_mimebundle_()["image/svg+xml"]
    monkeypatch.setenv("PATH", "")
    assert drawing._repr_mimebundle_()["text/vnd.mermaid"].count("only") == 1
