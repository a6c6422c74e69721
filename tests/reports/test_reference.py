import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import netdsl
from netdsl.operators.registry import Registry
from netdsl.reports.reference import operator_page
from netdsl.tools.cli import main
from tests.operators.guide import FILES, write

ROOT = Path(__file__).parents[2]
REGISTRY = Registry()


def generate(*flags):
    command = [sys.executable, ROOT / "tools" / "generate_docs.py", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def ops(capsys, *words):
    status = main(["ops", *map(str, words)])
    return status, *capsys.readouterr()


def test_the_generated_docs_are_current():
    result = generate("--check")
    assert result.returncode == 0, result.stdout + result.stderr


def test_stale_missing_and_left_over_pages_are_found_and_mended(tmp_path):
    generate("--docs", tmp_path)
    write(tmp_path, {"operators/relu.md": "old", "operators/gone.md": "old"})
    (tmp_path / "diagnostics.md").unlink()
    result = generate("--docs", tmp_path, "--check")
    problems = {"stale: operators/relu.md", "left over: operators/gone.md", "missing: diagnostics.md"}
    assert (result.returncode, set(result.stdout.splitlines()[:-1])) == (1, problems)
    assert set(generate("--docs", tmp_path).stdout.splitlines()) == problems
    links = re.findall(r"\]\((\w+\.md)\)", (tmp_path / "operators" / "README.md").read_text())
    assert {*links, "README.md"} == {path.name for path in (tmp_path / "operators").iterdir()}


def test_a_page_has_the_facts_of_the_declaration():
    page = operator_page(REGISTRY.find("swiglu"))
    assert "Category: sequence. Identity: `swiglu@1`." in page
    assert "x[B, ..., D] -> out[B, ..., D]" in page
    assert "| `x` | input | `[B, ..., D]` | the compute dtype |" in page
    assert "| `hidden` | int | required | from 1 to 2,147,483,647 |" in page
    assert "| `bias` | bool | `False` |" in page
    assert "`3 * D * hidden`" in page
    assert f"Parameters: {3 * 24 * 64:,}" in page
    assert page.startswith(operator_page(REGISTRY.find("swiglu"), examples=False) + "\n## Examples")


@pytest.mark.parametrize("operator", REGISTRY.operators(), ids=lambda operator: operator.name)
def test_a_page_reads_as_markdown_with_real_tables(operator):
    tokens = MarkdownIt().enable("table").parse(operator_page(operator))
    cells = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "td_open"]
    assert len(cells) == 4 * sum(map(len, operator.declared)) + 5 * len(operator.by_name)
    # A stray `*` or `<` outside a code span would change the text.
    kinds = {child.type for token in tokens for child in token.children or ()}
    assert kinds <= {"text", "code_inline", "softbreak"}
    fences = [token.content for token in tokens if token.type == "fence"][2:]
    assert len(fences) == 2 * len(operator.examples) > 0
    for program, table in zip(fences[::2], fences[1::2], strict=True):
        assert table == f"{netdsl.loads(program)}\n"


def test_the_list_has_every_operator_under_its_category(capsys):
    status, out, _ = ops(capsys)
    assert status == 0
    assert sorted(re.findall(r"^  (\w+)  ", out, re.MULTILINE)) == sorted(
        o.name for o in REGISTRY.operators()
    )
    assert re.search(r"^Dense\n  linear +An affine map", out, re.MULTILINE)


def test_a_page_is_plain_when_piped_and_coloured_on_a_terminal(capsys, monkeypatch):
    _, plain, _ = ops(capsys, "swiglu@1")
    assert re.search(r"hidden +int +required +from 1 to [\d,]+\s+Width of the gate", plain)
    assert not re.search(r"[`\x1b]| $", plain, re.MULTILINE)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, coloured, _ = ops(capsys, "swiglu")
    assert coloured != plain
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain


def test_a_narrow_terminal_gets_descriptions_under_their_rows(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    _, out, _ = ops(capsys, "linear")
    assert "\n      Add a learned bias.\n" in out
    assert max(map(len, out[out.index("Arguments") : out.index("Examples")].split("\n"))) <= 70


def test_json_has_the_same_facts(capsys):
    report = json.loads(ops(capsys, "attention", "--format", "json")[1])
    assert (report["identity"], report["category"]) == ("attention@1", "attention")
    mask = next(port for port in report["ports"] if port["name"] == "mask")
    assert (mask["direction"], mask["dtype"], mask["optional"]) == ("input", "bool", True)
    arguments = {argument["name"]: argument for argument in report["arguments"]}
    assert (arguments["heads"]["default"], arguments["heads"]["keyword_only"]) == ("required", False)
    assert (arguments["rope_theta"]["needs"], arguments["rope_theta"]["keyword_only"]) == ("rope=True", True)
    assert all("Parameters:" in example["table"] for example in report["examples"])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("swigl", "did you mean `swiglu`?"),
        ("nn.LayerNorm", "did you mean `layer_norm`?"),
        ("Conv2d", "did you mean `conv`?"),
        ("swiglu@7", "there is swiglu@1"),
        ("swiglu@x1", "there is swiglu@1"),
        ("tensor + tensor", "`netdsl ops` lists them"),
        ("", "`netdsl ops` lists them"),
        ("\x1b[2J", "`\\x1b[2J`"),
    ],
)
def test_an_unknown_name_gets_advice(capsys, name, advice):
    status, out, err = ops(capsys, name)
    assert (status, out) == (2, "")
    assert advice in err


def test_plugins_are_listed_and_broken_ones_named(capsys, tmp_path):
    write(tmp_path, {"halve.py": FILES["halve.py"], "wreck.py": "1 / 0"})
    flags = ["--plugin", tmp_path / "wreck.py", "--plugin", tmp_path / "halve.py"]
    status, out, err = ops(capsys, *flags)
    assert status == 0
    assert re.search(r"^Halve\n  halve +Keeps every second", out, re.MULTILINE)
    assert "wreck.py failed to load: ZeroDivisionError" in err
    assert "Requires: T % 2 == 0" in ops(capsys, "halve", *flags)[1]
    assert "wreck.py failed to load" in ops(capsys, "wreck", *flags)[2]
    assert "Requires: T % 2 == 0" in operator_page(Registry([tmp_path / "halve.py"]).find("halve"))
