import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.convnextv2.modeling_convnextv2 import ConvNextV2GRN

import netdsl
from tests.support import assert_same, build, codes


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def program(shape, layer):
    return f"input: [B, {', '.join(map(str, shape[1:]))}]\n{layer}"


def standardize(x, axes, eps):
    return (x - x.mean(axes, keepdim=True)) / (x.var(axes, correction=0, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize(
    ("layer", "stock", "shape"),
    [
        ("layer_norm(eps=0.1)", nn.LayerNorm(5, 0.1), (2, 3, 5)),
        ("layer_norm(bias=False)", nn.LayerNorm(5, bias=False), (2, 5)),
        ("layer_norm(eps=0.1, affine=False)", nn.LayerNorm(5, 0.1, False), (2, 3, 5)),
        ("rms_norm(eps=0.1)", nn.RMSNorm(5, 0.1), (2, 3, 5)),
        ("rms_norm(affine=False)", nn.RMSNorm(5, 1e-6, False), (2, 3, 5)),
        ("batch_norm(eps=0.1, momentum=0.5)", nn.BatchNorm1d(5, 0.1, 0.5), (3, 5)),
        ("batch_norm(affine=False)", nn.BatchNorm1d(5, affine=False), (3, 5, 2)),
        ("batch_norm(track_running_stats=False)", nn.BatchNorm2d(5, track_running_stats=False), (2, 5, 3, 4)),
        ("batch_norm()", nn.BatchNorm3d(5), (2, 5, 2, 3, 4)),
        ("group_norm(2, eps=0.1)", nn.GroupNorm(2, 6, 0.1), (2, 6, 3, 4)),
        ("group_norm(2, affine=False)", nn.GroupNorm(2, 6, affine=False), (2, 6)),
        ("instance_norm(eps=0.1)", nn.InstanceNorm2d(5, 0.1), (2, 5, 3, 4)),
        ("instance_norm(affine=True)", nn.InstanceNorm1d(5, affine=True), (2, 5, 3)),
    ],
)
def test_norms_agree_with_torch_in_training_and_evaluation(layer, stock, shape):
    model = build(program(shape, layer))
    stock.double().load_state_dict({key[3:]: value for key, value in model.state_dict().items()})
    for training in (True, False):
        assert_same(model.train(training), stock.train(training), sample(*shape))


@pytest.mark.parametrize(("axis", "shape"), [(-1, (2, 3, 5)), (2, (2, 3, 5, 4)), (1, (2, 5, 2, 1, 2, 3))])
def test_batch_norm_works_on_any_axis(axis, shape):
    source = program(shape, f"batch_norm(axis={axis}, momentum=0.5)")
    model, stock = build(source), nn.BatchNorm1d(5, momentum=0.5).double()
    stock.load_state_dict(model.n0.state_dict())

    def oracle(x):
        moved = x.movedim(axis, 1)
        return stock(moved.flatten(2)).view(moved.shape).movedim(1, axis)

    for training in (True, False):
        stock.train(training)
        assert_same(model.train(training), oracle, sample(*shape))
    assert codes(source) == []


def test_zero_centered_rms_norm_adds_one_to_its_weight():
    source = "input: [B, 5]\nrms_norm(zero_centered=True, eps=0.1)"
    model = build(source)
    assert_same(
        model, lambda x: x / (x.square().mean(-1, True) + 0.1).sqrt() * (1 + model.n0.weight), sample(2, 5)
    )
    assert not netdsl.loads(source).build().n0.weight.any()


@pytest.mark.parametrize("dim", [1, -1])
def test_l2_norm_gives_unit_vectors(dim):
    model = build(f"input: [B, 3, 5]\nl2_norm({dim}, eps=2.0)")
    assert_same(model, lambda x: F.normalize(x, dim=dim, eps=2.0), sample(2, 3, 5))


@pytest.mark.parametrize("layer", ["layer_norm()", "rms_norm()", "l2_norm()", "reshape(2, 2, 2)\ngrn()"])
def test_large_values_do_not_overflow_float16(layer):
    model = netdsl.loads(f"input: [B, 8]\n{layer}").build()
    x = torch.tensor([[6e4, -5e4] * 4])
    wanted = model(x)
    torch.testing.assert_close(model.half()(x.half()), wanted.half(), rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "axes", "view"),
    [
        ((2, 3, 4, 5), (2, 3), (2, 3, 1, 1)),
        ((2, 3, 2, 4, 5), (2, 3, 4), (2, 3, 1, 1, 1)),
        ((2, 5, 3), 2, (2, 1, 3)),
    ],
)
def test_adaptive_norm_applies_each_examples_scale_and_shift(shape, axes, view):
    model = build(program(shape, "input params: [B, 6]\nadaptive_norm(x, params, eps=0.1)"))

    def oracle(x, params):
        return standardize(x, axes, 0.1) * (1 + params[:, :3].view(view)) + params[:, 3:].view(view)

    assert_same(model, oracle, sample(*shape), sample(2, 6))


def test_adaptive_norm_decides_the_width_of_its_params():
    net = netdsl.loads("input x: [B, 3, H, W]\ninput z: [B, 5]\nadaptive_norm(x, linear(z))")
    assert net.parameter_count == 5 * 6 + 6


ADALN = "input x: [B, T, 5]\ninput c: [B, 3]\n"


def test_adaln_zero_modulates_and_gates():
    model = build(ADALN + "output h\noutput gate\nh, gate = adaln_zero(x, c, eps=0.1)")

    def oracle(x, c):
        shift, scale, gate = model.n0.proj(F.silu(c))[:, None].chunk(3, dim=-1)
        return standardize(x, -1, 0.1) * (1 + scale) + shift, gate.expand(2, 4, 5)

    assert_same(model, oracle, sample(2, 4, 5), sample(2, 3))


def test_adaln_zero_starts_as_a_plain_norm():
    net = netdsl.loads(ADALN + "adaln_zero(x, c, gate=False)", dtype="float64")
    assert net.parameter_count == 10 * 3 + 10
    assert_same(net.build(), lambda x, c: standardize(x, -1, 1e-6), sample(2, 4, 5), sample(2, 3))


def test_dy_tanh_follows_its_formula():
    model = build("input: [B, T, 5]\ndy_tanh()")
    layer = model.n0
    assert_same(model, lambda x: (layer.alpha * x).tanh() * layer.weight + layer.bias, sample(2, 3, 5))


@pytest.mark.parametrize("affine", [True, False])
def test_dy_tanh_starts_at_its_alpha(affine):
    model = netdsl.loads(f"input: [B, 5]\ndy_tanh(init_alpha=0.5, affine={affine})", dtype="float64").build()
    assert_same(model, lambda x: (x / 2).tanh(), sample(2, 5))


def test_grn_agrees_with_convnext_v2():
    model, theirs = build("input: [B, 5, H, W]\ngrn()"), ConvNextV2GRN(5).double()
    theirs.load_state_dict({key: value.view(1, 1, 1, 5) for key, value in model.n0.state_dict().items()})
    assert_same(model, lambda x: theirs(x.movedim(1, -1)).movedim(-1, 1), sample(2, 5, 3, 4))


@pytest.mark.parametrize(
    "layer", ["batch_norm(num_features=6)", "group_norm(2, num_channels=6)", "dy_tanh(6)"]
)
def test_a_stated_width_is_inferred_backwards(layer):
    model = build(f"input: [B, 5]\nlinear()\n{layer}\nlinear(2)")
    assert model.n0.weight.shape == (6, 5)


@pytest.mark.parametrize(
    ("shape", "layer", "code"),
    [
        ("B, 3, 8, 8", "layer_norm()", "E_CONSTRAINT"),
        ("B, 3, 8, 8", "rms_norm()", "E_CONSTRAINT"),
        ("B, T", "layer_norm()", "E_CONSTRAINT"),
        ("B, 6, 4", "group_norm(4)", "E_CONSTRAINT"),
        ("B, 6, 4", "batch_norm(num_features=4)", "E_CONSTRAINT"),
        ("B, 6, 1, 1", "instance_norm()", "E_CONSTRAINT"),
        ("B, 6", "instance_norm()", "E_CONSTRAINT"),
        ("1, 6", "batch_norm(track_running_stats=False)", "E_CONSTRAINT"),
        ("B, 6", "batch_norm(momentum=0.5, track_running_stats=False)", "E_ARGUMENT"),
        ("B, 6", "batch_norm(axis=0)", "E_ARGUMENT"),
        ("B, 6", "rms_norm(affine=False, zero_centered=True)", "E_ARGUMENT"),
        ("B, 6", "layer_norm(eps=-1.0)", "E_ARGUMENT"),
        ("B, 6, 4", "linear(5)\nbatch_norm()", "W_AXIS"),
    ],
)
def test_mistakes_are_reported(shape, layer, code):
    assert codes(f"input: [{shape}]\n{layer}") == [code]
