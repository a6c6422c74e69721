import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from transformers.models.resnet.modeling_resnet import ResNetBasicLayer, ResNetBottleNeckLayer

import netdsl
from tests.support import assert_same, build, codes


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def test_patch_embed_projects_patches_row_by_row():
    model = build("input: [B, 3, H, W]\npatch_embed(5, (2, 3))")

    def oracle(x):
        patches = rearrange(x, "b c (h p) (w q) -> b (h w) (c p q)", p=2, q=3)
        return F.linear(patches, model.n0.weight.flatten(1), model.n0.bias)

    assert_same(model, oracle, sample(2, 3, 4, 9))
    with pytest.raises(ValueError, match="W % 3 == 0"):
        model(sample(2, 3, 4, 10))


@pytest.mark.parametrize(
    ("kind", "stock"), [("basic", ResNetBasicLayer), ("bottleneck", ResNetBottleNeckLayer)]
)
@pytest.mark.parametrize(("channels", "stride"), [(8, 1), (12, 1), (8, 2)])
def test_resblock_agrees_with_transformers(kind, stock, channels, stride):
    model = build(f'input: [B, 8, H, W]\nresblock({channels}, stride={stride}, kind="{kind}")')
    theirs = stock(8, channels, stride).double()
    names = {"shortcut.convolution": "shortcut", "shortcut.normalization": "shortcut_norm"}
    for index in range(3):
        names[f"layer.{index}.convolution"] = f"conv{index + 1}"
        names[f"layer.{index}.normalization"] = f"norm{index + 1}"
    for name, module in theirs.named_modules():
        if name in names:
            module.load_state_dict(model.n0.get_submodule(names[name]).state_dict())
    assert len(model.state_dict()) == len(theirs.state_dict())
    for training in (True, False):
        assert_same(model.train(training), theirs.train(training), sample(2, 8, 5, 6))


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        *[
            (name, getattr(F, name))
            for name in ("gelu", "silu", "leaky_relu", "elu", "mish", "hardswish", "relu6")
        ],
        ("tanh", torch.tanh),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    ],
)
def test_resblock_without_norms_has_biases_and_any_activation(name, activation):
    model = build(f'input: [B, 3, H, W]\nresblock(3, norm="none", activation="{name}")')
    block = model.n0
    assert list(block.state_dict()) == ["conv1.weight", "conv1.bias", "conv2.weight", "conv2.bias"]
    assert_same(model, lambda x: activation(x + block.conv2(activation(block.conv1(x)))), sample(2, 3, 4, 5))


def test_resblock_takes_group_norms():
    model = build('input: [B, 6, H, W]\nresblock(6, norm="group_norm", groups=3)')
    block = model.n0

    def unit(x, conv, norm):
        return F.group_norm(F.conv2d(x, conv.weight, padding=1), 3, norm.weight, norm.bias)

    def oracle(x):
        return (x + unit(unit(x, block.conv1, block.norm1).relu(), block.conv2, block.norm2)).relu()

    assert_same(model, oracle, sample(2, 6, 4, 5))


@pytest.mark.parametrize(("channels", "shortcut"), [(4, 0), (6, 4 * 6 + 2 * 6)])
def test_an_inferred_width_decides_whether_resblock_projects(channels, shortcut):
    net = netdsl.loads(f"input: [B, 4, H, W]\noutput: [B, {channels}, H, W]\nresblock()")
    assert net.parameter_count == 9 * channels * (4 + channels) + 4 * channels + shortcut


def test_spatial_attention_follows_sagan():
    source = "input: [B, 6, H, W]\nspatial_attention(3)"
    model, x = build(source), sample(2, 6, 3, 4)
    layer = model.n0

    def oracle(x):
        q, k, v = (conv(x).flatten(2) for conv in (layer.query, layer.key, layer.value))
        shares = torch.einsum("bci,bcj->bij", q, k).softmax(-1)
        return x + layer.gamma * torch.einsum("bij,bcj->bci", shares, v).view(x.shape)

    assert_same(model, oracle, x)
    assert_same(netdsl.loads(source, dtype="float64").build(), lambda x: x, x)


@pytest.mark.parametrize(
    ("sizes", "arguments", "hidden", "activation", "gate"),
    [
        ((4, 5), "3", 2, F.relu, torch.sigmoid),
        ((5,), "", 1, F.relu, torch.sigmoid),
        ((2, 3, 4), 'hidden=5, activation="silu", gate="hardsigmoid"', 5, F.silu, F.hardsigmoid),
    ],
)
def test_squeeze_excite_gates_each_channel(sizes, arguments, hidden, activation, gate):
    model = build(f"input: [B, 6, {', '.join('DHW'[: len(sizes)])}]\nsqueeze_excite({arguments})")
    layer = model.n0

    def oracle(x):
        scales = gate(layer.up(activation(layer.down(x.flatten(2).mean(2)))))
        return torch.einsum("bc...,bc->bc...", x, scales)

    assert layer.down.weight.shape == (hidden, 6)
    assert_same(model, oracle, sample(2, 6, *sizes))


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        ("patch_embed(8, 4)", "E_CONSTRAINT"),
        ('resblock(12, norm="group_norm")', "E_CONSTRAINT"),
        ('resblock(16, kind="bottleneck", norm="group_norm")', "E_CONSTRAINT"),
        ('resblock(3, kind="bottleneck")', "E_CONSTRAINT"),
        ("spatial_attention()", "E_CONSTRAINT"),
        ("resblock(8, groups=2)", "E_ARGUMENT"),
        ("resblock(8, bottleneck_ratio=2)", "E_ARGUMENT"),
        ("squeeze_excite(2, hidden=4)", "E_ARGUMENT"),
    ],
)
def test_mistakes_are_refused(layer, code):
    assert codes(f"input: [B, 6, 8, 10]\n{layer}") == [code]
