"""`extern` blocks, from the check to a restored model."""

import copy
import pickle

import pytest
import torch
from torch import nn

import netdsl
from netdsl.printer.program import print_net
from tests.support import assert_same, codes

SOURCE = """
extern eye(x: [B, 3, H, W]) -> [B, 5]
extern mix(features: [..., D], ids: int64[B]) -> [..., 2 * D], bool[B]
input image: [B, 3, H, W]
input ids: int64[B]
def look(x):
    eye()
wide, odd = mix(look(image) + eye(image[:, :, ::2]), ids)
linear(wide * cast(odd, "float32")[:, None], 2, name="head")
"""


class Mix(nn.Module):
    def forward(self, features, ids):
        return torch.cat([features, -features], -1), ids % 2 == 1


def supplied():
    eye = nn.Sequential(nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return {"eye": eye, "mix": Mix()}


def inputs():
    return torch.randn(3, 3, 4, 6), torch.tensor([1, 2, 3])


def test_the_model_calls_the_modules_and_leaves_them_as_they_were():
    network, modules = netdsl.loads(SOURCE), supplied()
    assert "Parameters: 22 + unknown (extern eye, mix)" in network.table()
    assert "`eye` does not declare its parameters" in str(netdsl.profile(network))
    eye, before = modules["eye"], copy.deepcopy(modules["eye"].state_dict())
    model = network.build(modules=modules)
    model.reset_parameters()
    torch.testing.assert_close(eye.state_dict(), before)
    assert model.eye is eye
    assert eye[1].training
    assert repr(model) == network.table()

    def by_hand(image, ids):
        wide, odd = Mix()(eye(image) + eye(image[:, :, ::2]), ids)
        return model.head(wide * odd[:, None])

    assert_same(model.eval(), by_hand, *inputs())
    x = inputs()
    for other in (pickle.loads(pickle.dumps(model)), netdsl.freeze(model)):
        torch.testing.assert_close(other(*x), by_hand(*x))
    assert netdsl.loads(print_net(network.graph)).table() == network.table()


def test_the_generated_model_takes_them_as_arguments():
    names, module = {"__name__": "generated"}, nn.Linear(2, 2)
    source = "dtype: float64\nextern f(x: [B, 2]) -> float32[B, 2]\ninput: [B, 2]\nf(linear(2))"
    exec(compile(netdsl.loads(source).to_python(), "generated.py", "exec"), names)
    model = names["Model"](f=module)
    assert (model.f, module.weight.dtype, model.n0.weight.dtype) == (module, torch.float32, torch.float64)


def test_their_weights_are_saved_and_restored(tmp_path):
    network, path, x = netdsl.loads(SOURCE), tmp_path / "model.safetensors", inputs()
    model = network.build(modules=supplied())
    model(*x)
    netdsl.save(model.eval(), path)
    torch.testing.assert_close(netdsl.restore(path, modules=supplied())(*x), model(*x))
    for weights in (path, model.state_dict()):
        torch.testing.assert_close(network.build(weights=weights, modules=supplied()).eval()(*x), model(*x))
    with pytest.raises(ValueError, match="modules="):
        netdsl.restore(path)
    other = supplied()
    other["eye"][1] = nn.Identity()
    with pytest.raises(netdsl.CheckpointError, match=r"eye\.1\.bias"):
        netdsl.restore(path, modules=other)


@pytest.mark.parametrize(
    ("module", "problem"),
    [
        (nn.Linear(4, 3), r"gives float32\[2, 3\d, 3\]"),
        (nn.Linear(5, 4), "raises"),
        (nn.LSTM(4, 4), "a tuple"),
    ],
)
def test_a_module_that_breaks_the_declaration_is_refused(module, problem):
    network = netdsl.loads("extern f(x: [B, T, 4]) -> [B, T, 4]\ninput: [B, T, 4]\nf()")
    with pytest.raises(netdsl.CheckError, match=problem):
        network.build(modules={"f": module})


def test_widths_are_inferred_through_it():
    network = netdsl.loads("extern f(x: [B, D]) -> [B, 2 * D]\ninput: [B, 3]\noutput: [B, 10]\nlinear()\nf()")
    assert network.graph.weights()["n0.weight"] == (5, 3)


def test_generation_is_refused():
    network = netdsl.loads("extern f(x: [B, T, 4]) -> [B, T, 4]\ninput: int64[B, T]\nembedding(4, 4)\nf()")
    with pytest.raises(netdsl.CheckError, match="causal"):
        network.build(modules={"f": nn.Identity()}, generate=True)


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("extern f(x: [B, 5]) -> [B]\nf()", "E_CONSTRAINT"),
        ("extern f(x: [B]) -> [B]\nf()", "E_CONSTRAINT"),
        ("extern f(x: int64[B, 4]) -> [B]\nf()", "E_DTYPE"),
        ("extern f(x: [B, 4]) -> [B, K]\nf()", "E_NAME"),
        ("extern f(x: [_, 4]) -> [B]\nf()", "E_NAME"),
        ("extern f(x: [B, 4]) -> [B, _]\nf()", "E_ARGUMENT"),
        ("extern f(x: [B, D]) -> [B, D - 4]\nf()", "E_CONSTRAINT"),
        ("extern f(x) -> [2]\nf()", "E_ARGUMENT"),
        ("extern f() -> [2]\nf()", "E_ARGUMENT"),
        ("extern f(x: [B, 4]) -> 3\nf()", "E_SYNTAX"),
        ("extern f(x: [B, 4])\nf()", "E_SYNTAX"),
        ("extern train(x: [B, 4]) -> [B]\ntrain()", "E_NAME"),
        ("extern f(x: [B, 4]) -> [B]\nextern f(x: [B, 4]) -> [B]\nf()", "E_NAME"),
        ("extern f(x: [B, 4]) -> [B, 4]\nf(name='g')", "E_ARGUMENT"),
        ("extern f(x: [B, 4]) -> [B, 4]\nlinear(4, name='f')\nf()", "E_NAME"),
        ("if True:\n    extern f(x: [B, 4]) -> [B]\nf()", "E_SYNTAX"),
    ],
)
def test_mistakes(lines, code):
    assert codes(f"input: [B, 4]\n{lines}") == [code]


def test_it_may_run_in_some_variants_only():
    source = "extern f(x: [B, 2]) -> [B, 2]\nextern g(x: [B, 2]) -> [B, 2]\n"
    source += "input x: [B, 2]\ninput y: [B, 2] = None\n"
    network = netdsl.loads(source + "out = f(x) if y is None else f(x) + g(y)")
    model, x = network.build(modules={"f": nn.Tanh(), "g": nn.ReLU()}), torch.randn(3, 2)
    torch.testing.assert_close((model(x), model(x, x)), (x.tanh(), x.tanh() + x.relu()))
