from typing import NamedTuple

import pytest

from netdsl.tools.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    """Runs a command in this process."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    def write(text, name="model.net"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write
