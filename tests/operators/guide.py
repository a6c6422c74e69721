"""The files that docs/plugins.md shows, so that the tests run that very code."""

import re
from pathlib import Path

GUIDE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
FILES = dict(re.findall(r"```(?:python|net)\n# (\w+\.\w+)\n(.*?)```", GUIDE, re.DOTALL))
FILES["pyproject.toml"] = re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
