import copy
import pickle
import subprocess
import sys

import pytest
import torch

import netdsl
from netdsl.runtime.origin import network_of

LANGUAGE_MODEL = """
from "lib/blocks.net" import layer
param widths = (8, 8)
input ids: int64[B, T]
embedding(11, widths[0], name="wte")
for width in widths:
    layer(width, name="h")
linear(11, bias=False, tie="wte", name="head")
"""
BLOCKS = """
def layer(x, width):
    x = x + attention(rms_norm(x), 2, causal=True, rope=True)
    return x + feed_forward(x, 2 * width, activation="quick_gelu")
"""
OPEN_ELSEWHERE = """
import sys, torch
from netdsl.runtime.origin import network_of
for path in sys.argv[1:]:
    model, x, expected, table = torch.load(path, weights_only=False)
    assert torch.equal(model(x), expected), path
    assert table is None or str(network_of(model)) == table
    assert not hasattr(model, "head") or model.head.weight is model.wte.weight
"""


@pytest.fixture
def net(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/blocks.net").write_text(BLOCKS)
    (tmp_path / "model.net").write_text(LANGUAGE_MODEL)
    net = netdsl.load(tmp_path / "model.net", params={"widths": (12, 12, 12)})
    (tmp_path / "lib/blocks.net").unlink()
    return net


def test_whole_models_and_their_parts_open_in_another_process(net, tmp_path):
    cnn = netdsl.loads("conv(4, 3)\nbatch_norm()\nrelu()\nglobal_avg_pool()", input_shape="B,3,H,W")
    ids, image = torch.randint(11, (2, 5)), torch.randn(2, 3, 6, 7)
    cases = [
        (net.build().h[1], torch.randn(2, 5, 12), None),
        (net.build(), ids, str(net)),
        (net.build(generate=True), ids, str(net)),
        (net.build(generate=True, optimize=True), ids, str(net)),
        (cnn.build(), image, str(cnn)),
        (cnn.build(optimize=True), image, str(cnn)),
    ]
    paths = [tmp_path / f"{number}.pt" for number in range(len(cases))]
    for (model, x, table), path in zip(cases, paths, strict=True):
        torch.save((model.eval(), x, model(x).detach(), table), path)
    result = subprocess.run([sys.executable, "-c", OPEN_ELSEWHERE, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights_and_the_same_network(net, duplicate):
    model, ids = net.build(), torch.randint(11, (2, 5))
    twin = duplicate(duplicate(model))
    assert type(twin) is type(model)
    assert torch.equal(twin(ids), model(ids))
    assert twin.head.weight is twin.wte.weight
    assert twin.wte.weight.data_ptr() != model.wte.weight.data_ptr()
    assert network_of(twin).to_python() == net.to_python()
    assert network_of(twin).params == {"widths": (12, 12, 12)}


def test_the_network_is_found_through_wrappers_without_weights(net):
    model = net.build()
    assert network_of(model) is net
    assert network_of(torch.nn.DataParallel(model)) is net


def test_other_modules_have_no_network(net):
    for module in (torch.nn.Linear(2, 2), net.build().h[0], torch.nn.Sequential(net.build()), "model.net"):
        with pytest.raises(TypeError, match="not a model that netdsl built"):
            network_of(module)
