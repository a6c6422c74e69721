"""`Network.source` needs nothing else."""

import subprocess
import sys

import pytest

import netdsl

TEXT = "param width = 8  # kept\ninput x: [B, T, 4]\nlinear(width)\n"


def test_a_program_that_stands_alone_is_its_own_source():
    assert netdsl.loads(TEXT).source == TEXT


@pytest.mark.parametrize(
    "options",
    [
        {"params": {"width": 3}},
        {"dims": {"T": 5}},
        {"dtype": "float16"},
        {"input_shape": ("N", 7)},
        {"output_shape": ("B", "T", 8)},
    ],
)
def test_options_are_written_into_the_source(options):
    network = netdsl.loads(TEXT, **options)
    assert network.source != TEXT
    assert netdsl.loads(network.source).table() == network.table()


def test_imports_are_written_into_the_source(tmp_path):
    (tmp_path / "blocks.net").write_text("def attention(x):\n    linear(5)\n")
    (tmp_path / "main.net").write_text(
        'from "blocks.net" import attention as block\ninput: [B, T, 4]\nattention(2)\nblock()\n'
    )
    network = netdsl.load(tmp_path / "main.net")
    assert netdsl.loads(network.source).table() == network.table()


def test_a_check_does_not_import_the_printer():
    code = f"import netdsl, sys; netdsl.loads({TEXT!r}).table(); assert 'netdsl.printer' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
