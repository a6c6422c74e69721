"""The wheel, installed elsewhere. A package or data file that is not listed would vanish from it silently."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"netdsl": "netdsl", "ops": "netdsl/ops", "grammar": "netdsl/grammar"}


def test_an_installed_copy_is_whole_and_works(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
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
