"""The program inside a saved model is held against the network that loads it."""

import pytest
import torch

import netdsl
from tests.checkpoints.test_configs import refusal

PROGRAM = """
param heads = 2
param rate = 0.1
input x: [B, T, 8]
x = x + attention(layer_norm(x, name="norm"), heads, causal=True, name="attn")
h = dropout(tanh(linear(x, 6, name="up")), rate)
x = x + 2 * linear(h, 8, name="down")
sigmoid(linear(x, 3, name="head"))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def saved(source, path):
    model = netdsl.loads(source).build().eval()
    netdsl.save(model, path)
    return model


@pytest.mark.parametrize(
    ("old", "new", "words", "name"),
    [
        ("heads = 2", "heads = 4", "--set heads=2", "heads"),
        ("causal=True", "causal=False", "`causal=True`", "causal"),
        ('name="norm"', 'eps=0.5, name="norm"', "`eps=1e-05`", "norm"),
        ("tanh", "relu", "`down` follows `relu(", "wiring"),
        ("2 * linear", "3 * linear", "`head` follows `3 * linear", "wiring"),
        ("x + 2 *", "2 *", "`head` follows", "wiring"),
        ("sigmoid", "tanh", "the output follows `tanh(", "wiring"),
    ],
)
def test_another_function_is_refused_unless_it_may_differ(old, new, words, name, path):
    original, x = saved(PROGRAM, path), torch.randn(2, 5, 8)
    net = netdsl.loads(PROGRAM.replace(old, new))
    assert words in refusal(net, path)
    assert not torch.allclose(net.build(weights=path, may_differ=[name]).eval()(x), original(x))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rate = 0.1", "rate = 0.5"),
        ("[B, T, 8]", "[B, 5, 8]"),
        ("causal=True", "causal=True, head_dim=4, kv_heads=2, scale=0.5, dropout=0.2"),
        ('dropout(tanh(linear(x, 6, name="up")), rate)', 'identity(tanh(linear(x, 6, name="up")))'),
        ("2 * linear", "2.0 * linear"),
        ('name="head"))', 'name="last"))\nweights: {"head": "last"}'),
    ],
)
def test_the_same_function_loads_however_it_is_written(old, new, path):
    original, x = saved(PROGRAM, path), torch.randn(2, 5, 8)
    torch.testing.assert_close(
        netdsl.loads(PROGRAM.replace(old, new)).build(weights=path).eval()(x), original(x)
    )


@pytest.mark.parametrize(
    ("ending", "skip"),
    [
        ('softmax(linear(relu(x), 7, name="head"))', ["head"]),
        ('linear(gelu(linear(x, 8, name="neck")), 7, name="head")', ["neck", "head"]),
        ("mean(x, 1)", ["head"]),
        ('log(sigmoid(linear(x, 3, name="head")))', []),
    ],
)
def test_a_new_head_is_free(ending, skip, path):
    original = saved(PROGRAM, path)
    net = netdsl.loads(PROGRAM.replace('sigmoid(linear(x, 3, name="head"))', ending))
    assert torch.equal(net.build(weights=path, skip=skip).up.weight, original.up.weight)


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_an_inserted_layer_does_not_take_the_weights_of_the_next(activation, as_file, path):
    original = saved("input: [B, 8]\nlinear(8)\ntanh()\nlinear(8)", path)
    weights = path if as_file else original.state_dict()
    source = f"input: [B, 8]\nlinear(8)\n{activation}()\nlinear(8)\ntanh()\nlinear(8)\n"
    assert "may belong to `n4`" in refusal(netdsl.loads(source), weights, skip=["n4"])
    model = netdsl.loads(source + 'weights: {"n2": "n4"}').build(weights=weights, skip=["n2"])
    assert torch.equal(model.n4.weight, original.n2.weight)


def test_a_setting_that_was_changed_before_saving_counts(path):
    model = netdsl.loads(PROGRAM).build()
    model.norm.eps = 0.5
    netdsl.save(model, path)
    assert "`eps=0.5`" in refusal(netdsl.loads(PROGRAM), path)
    netdsl.loads(PROGRAM.replace('name="norm"', 'eps=0.5, name="norm"')).build(weights=path)
