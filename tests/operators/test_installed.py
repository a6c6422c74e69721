"""The guide's plugin as a package that pip installed, beside a broken one."""

import json
import os
import subprocess
import sys

import pytest

from tests.operators.guide import FILES, write

OTHERS = """
[project]
name = "netdsl-others"
version = "1.0"
[project.entry-points."netdsl.operators"]
wreck = "wreck"
halve = "halve:Halve"
mine = "mine"
cumprod = "wreck"
[tool.setuptools]
py-modules = ["wreck", "halve", "mine"]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("packages")
    write(root / "adapter", {name: FILES[name] for name in ("adapter.py", "pyproject.toml")})
    write(root / "others", {"pyproject.toml": OTHERS, "wreck.py": "1 / 0", "halve.py": FILES["halve.py"]})
    write(
        root / "others",
        {"mine.py": FILES["halve.py"].replace("halve@1", "flip@1").replace("halve(", "flip(")},
    )
    flags = [
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--disable-pip-version-check",
        "--no-cache-dir",
    ]
    command = [sys.executable, "-m", "pip", "install", *flags, "--target", "site", "./adapter", "./others"]
    subprocess.run(command, cwd=root, check=True, capture_output=True)
    return root / "site"


@pytest.fixture
def python(site, tmp_path):
    write(tmp_path, {"tuned.net": FILES["tuned.net"], "plain.net": "input: [B, 4]\nlinear(2)"})

    def run(*words, path=site):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
        }
        command = [sys.executable, *words]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_its_code_lands_in_a_file_that_stands_alone(python):
    built = python("-m", "netdsl", "build", "tuned.net")
    assert (built.returncode, built.stderr) == (0, "")
    script = """
import sys; sys.modules["netdsl"] = None
import torch, tuned
model = tuned.Model()
print(list(model(torch.zeros(2, 3, 16)).shape), sum(weight.numel() for weight in model.parameters()))
"""
    assert python("-c", script, path="").stdout == f"[2, 3, 64] {17 * 64 + 65 * 4 + 5 * 64}\n"


def test_it_conforms_and_an_entry_point_may_name_a_class(python):
    result = python("-c", "from netdsl.testing import *; check_operator('adapter'); check_operator('halve')")
    assert result.returncode == 0, result.stderr


def test_the_list_has_it_and_names_the_broken_one(python):
    result = python("-m", "netdsl", "ops", "--format", "json")
    report = json.loads(result.stdout)
    assert {"adapter", "halve", "linear"} <= {operator["name"] for operator in report["operators"]}
    other, failure = report["failures"]
    assert failure.startswith("the plugin wreck (wreck) failed to load: ZeroDivisionError")
    assert (result.returncode, result.stderr) == (0, f"warning: {other}\nwarning: {failure}\n")


def test_a_program_of_built_in_operators_imports_no_plugin(python):
    script = (
        "import sys, netdsl; netdsl.load('plain.net'); print({'adapter', 'halve', 'torch'} & {*sys.modules})"
    )
    assert python("-c", script).stdout == "set()\n"


def test_it_keeps_a_name_that_became_built_in(python):
    script = "import netdsl; print(netdsl.loads('input: [B, 4, 3]\\nsin()\\nflip()').outputs['out'].shape)"
    assert python("-c", script).stdout == "('B', 2, 3)\n"


def test_no_built_in_operator_stands_in_for_a_broken_namesake(python):
    result = python("-c", "import netdsl; netdsl.loads('input: [B, 4]\\ncumprod(1)')")
    assert "may be the operator of a plugin that is not loaded" in result.stderr


def test_a_working_copy_hides_the_installed_one(python, tmp_path):
    write(tmp_path, {"copy_of.py": FILES["halve.py"].replace("Keeps every", "Now keeps every")})
    assert "Now keeps every" in python("-m", "netdsl", "ops", "halve", "--plugin", "copy_of.py").stdout
