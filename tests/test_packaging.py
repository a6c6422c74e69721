"""The wheel, installed elsewhere. A package or data file that is not listed would vanish from it silently."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"netdsl": "netdsl", "ops": "netdsl/ops", "grammar": "netdsl/grammar"}


def test_an_installed_copy_is_whole_and_works(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "examples", source / "examples")
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    wanted = [
        Path(home, p.relative_to(source / f))
        for f, home in FOLDERS.items()
        for p in (source / f).rglob("*.*")
    ]
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", target, source], check=True)
    assert [path for path in wanted if not (target / path).exists()] == []

    script = (
        "import netdsl; print(netdsl.__file__, netdsl.loads('input: [B, 4, H, W]; resblock(4)').to_python())"
    )
    environment = os.environ | {"PYTHONPATH": str(target)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(target))
    assert "class Model(" in output
    command = [sys.executable, "-m", "netdsl", "check", "netdsl:qwen3.net"]
    assert "596,049,920" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


@pytest.mark.parametrize("call", ["netdsl.loads('input: [B, 4]; relu()').build()", "netdsl.restore('m')"])
def test_without_torch_the_error_says_what_to_install(call):
    script = f"import sys, netdsl; sys.modules['torch'] = None; {call}"
    error = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stderr
    assert 'pip install ".[torch]"' in error.splitlines()[-1]


def test_the_extra_all_has_every_extra_for_users():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (included,) = extras["all"]
    assert set(included.removeprefix("netdsl[")[:-1].split(",")) == extras.keys() - {"all", "dev"}
