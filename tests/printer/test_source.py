"""`Network.source` needs nothing else."""

import subprocess
import sys
from itertools import combinations

import pytest
import torch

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


OPTIONAL = """
from "blocks.net" import block
param width = 4
input x: [B, T, 4]
input keep: bool[B, T] = None
input extra: [B, S, 4] = None
input target: [B, T, 4] = None
output y
output loss
for _ in range(3):
    x = block(x, width, keep, name="layers")
if extra is not None:
    assert S <= 9
    x = x + cross_attention(x, extra, 2, name="cross")
x = linear(x, 4, name="head")
if target is None:
    y = x if keep is None else x * cast(keep)[..., None]
else:
    loss = mse_loss(x, target)
"""


def test_optional_inputs_are_printed_with_imports_and_options(tmp_path):
    block = "def block(x, width, keep):\n    x + feed_forward(attention(x, 2, mask=keep), width)\n"
    (tmp_path / "blocks.net").write_text(block)
    (tmp_path / "main.net").write_text(OPTIONAL)
    network = netdsl.load(tmp_path / "main.net", params={"width": 6})
    again = netdsl.loads(network.source)
    assert (again.table(), again.requires) == (network.table(), network.requires)
    first, second = network.build(), again.build()
    second.load_state_dict(first.state_dict())
    x = torch.randn(2, 3, 4)
    optional = {"keep": x[..., 0] < 9, "extra": torch.randn(2, 5, 4), "target": -x}
    for count in range(4):
        for given in map(dict, combinations(optional.items(), count)):
            torch.testing.assert_close(second(x, **given), first(x, **given))
