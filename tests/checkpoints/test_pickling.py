import copy
import gc
import inspect
import linecache
import pickle
import pickletools
import subprocess
import sys
import weakref
from pathlib import Path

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


OPEN_RELEASED = """
import io, pickle, sys, torch
for path in sys.argv[2:]:
    cases = torch.load(path, weights_only=False) if path.endswith(".pt") else pickle.load(open(path, "rb"))
    import netdsl
    assert list(cases) == ["plain", "tied", "generate", "optimize"]
    for name, case in cases.items():
        netdsl.save(case["model"], sys.argv[1])
        for model in (case["model"], pickle.loads(pickle.dumps(case["model"])), netdsl.restore(sys.argv[1])):
            torch.testing.assert_close(model(case["input"]), case["output"])
            assert name == "plain" or model.head.weight is model.wte.weight
            assert name != "generate" or torch.equal(model.generate(case["input"], 6), case["tokens"])
"""


@pytest.mark.parametrize("ending", ["pkl", "pt"])
def test_the_pickles_of_earlier_releases_open_whole(tmp_path, ending):
    paths = [Path(__file__).with_name("pickles") / f"{commit}.{ending}" for commit in ("6063dfc", "e045ea0")]
    command = [sys.executable, "-c", OPEN_RELEASED, tmp_path / "model.safetensors", *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_pickle_names_one_function_of_netdsl(net):
    data = pickle.dumps((net, net.build(generate=True, optimize=True)), protocol=2)
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("netdsl.")} == {"netdsl.pickling revive"}


def test_a_network_is_pickled_with_its_imports_and_params(net):
    again = pickle.loads(pickle.dumps(net))
    assert (str(again), again.params, again.to_python()) == (str(net), net.params, net.to_python())


def test_a_search_keeps_the_code_of_living_models_only(net):
    part, twin = net.build().h[0], copy.deepcopy(net.build(generate=True))
    classes, names = [], []
    for width in range(1, 31):
        model = netdsl.loads(f"input: [B, T, 3]\nfeed_forward({width})").build()
        classes.append(weakref.ref(type(copy.deepcopy(model))))
        names.append(type(model).__module__)
    gc.collect()
    assert not any(alive() for alive in classes[:20])
    assert not any(name in sys.modules or f"{name}.py" in linecache.cache for name in names[:20])
    for kept in (part, twin):
        assert inspect.getsource(type(kept)).startswith("class ")
        assert type(pickle.loads(pickle.dumps(kept))) is type(kept)
