"""The highlighting itself is tested with VS Code's tokenizer, by `npm test` in editors/vscode."""

import json
import re
from pathlib import Path

import pytest
import yaml

from netdsl.evaluator.builtins import BUILTINS
from netdsl.formatter.tokens import keywords
from netdsl.tools.cli import main
from netdsl.tools.editor.vocabulary import DECLARATIONS

ROOT = Path(__file__).parents[2]


def words_of(rule):
    rules = json.loads((ROOT / "grammar/netdsl.tmLanguage.json").read_text())["repository"]
    patterns = (re.sub(r"\\.", " ", pattern["match"]) for pattern in rules[rule]["patterns"])
    return {word for pattern in patterns for word in re.findall(r"[A-Za-z_]{2,}", pattern)}


def test_the_highlighting_knows_the_words_of_the_language():
    assert words_of("keyword") == keywords() | {"True", "False", "None"}
    assert words_of("call") == set(BUILTINS)
    assert words_of("declaration") == set(DECLARATIONS)


def test_a_workspace_cannot_set_what_the_extension_runs():
    manifest = json.loads((ROOT / "editors/vscode/package.json").read_text())
    settings = manifest["contributes"]["configuration"]["properties"].values()
    assert {setting["scope"] for setting in settings} == {"machine"}


@pytest.mark.parametrize(("hook", "before"), [("netdsl-check", 1), ("netdsl-fmt", 0)])
def test_the_pre_commit_hooks_run_on_a_file_of_blocks(tmp_path, monkeypatch, hook, before):
    hooks = {entry["id"]: entry for entry in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())}
    files = ["blocks.net"] * hooks[hook].get("pass_filenames", True)
    _, *words = [*hooks[hook]["entry"].split(), *hooks[hook].get("args", []), *files]
    monkeypatch.chdir(tmp_path)
    Path("model.net").write_text('from "blocks.net" import f\ninput x: [B, 4]\noutput: [B, 8]\nf()\n')
    Path("blocks.net").write_text("def f(x): linear(9)\n")
    assert main(words) == before
    assert (Path("blocks.net").read_text() == "def f(x):\n    linear(9)\n") == (hook == "netdsl-fmt")
    Path("blocks.net").write_text("def f(x):\n    linear(8)\n")
    assert main(words) == 0
