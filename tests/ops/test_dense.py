import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netdsl
from tests.support import assert_same, build, codes


def test_linear_is_an_affine_map_of_the_last_axis():
    model = build("input: [B, T, 5]\nlinear(7)")
    x = torch.randn(2, 3, 5).double()
    assert_same(model, lambda x: x @ model.n0.weight.T + model.n0.bias, x)


def test_linear_infers_both_widths():
    net = netdsl.loads("input: [B, 5]\noutput: [B, 3]\nlinear()\nlinear(in_features=7, bias=False)")
    assert net.parameter_count == 5 * 7 + 7 + 7 * 3


@pytest.mark.parametrize(
    "source", ["input: [B, 5]\nlinear(3, in_features=4)", "input: [B, 3, 8, 8]\nlinear(3)"]
)
def test_linear_refuses_a_wrong_width_or_an_image(source):
    assert codes(source) == ["E_CONSTRAINT"]


def test_equalized_weights_are_scaled_on_use():
    model = build("input: [B, 16]\nlinear(7, equalized=True)")
    x = torch.randn(2, 16).double()
    assert_same(model, lambda x: x @ model.n0.weight.T / 4 + model.n0.bias, x)


@pytest.mark.parametrize("spectral", [False, True])
def test_equalized_weights_start_as_unit_normals(spectral):
    torch.manual_seed(0)
    layer = netdsl.loads(f"input: [B, 64]\nlinear(64, equalized=True, spectral_norm={spectral})").build().n0
    assert layer.weight.std().item() == pytest.approx(1, abs=0.05)
    assert not layer.bias.any()


@pytest.mark.parametrize(
    ("layer", "stock", "shape"),
    [
        ("linear(7", nn.Linear(5, 7), (2, 5)),
        ("linear(7, equalized=True", nn.Linear(5, 7), (2, 5)),
        ("conv(7, 3, padding=1", nn.Conv2d(5, 7, 3, padding=1), (2, 5, 4, 6)),
        ("deconv1d(6, 3, stride=2, groups=2", nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), (2, 4, 5)),
    ],
)
def test_spectral_norm_agrees_with_torch(layer, stock, shape):
    ours = build(f"input: [B, {str(shape[1:])[1:-1].rstrip(',')}]\n{layer}, spectral_norm=True)").n0
    stock = copy.deepcopy(stock).double()
    stock.load_state_dict({"weight": ours.weight, "bias": ours.bias})
    nn.utils.parametrizations.spectral_norm(stock)
    state = stock.parametrizations.weight
    matrix = state[0]._reshape_weight_to_matrix(state.original.detach())
    state[0]._v.copy_(F.normalize(matrix.T @ ours.weight_u, dim=0))
    x = torch.randn(shape).double()
    for training in (True, True, False):
        assert_same(ours.train(training), stock.train(training), x)
        torch.testing.assert_close(ours.weight_u, state[0]._u)
    (ours(x).square().sum() + stock(x).square().sum()).backward()
    torch.testing.assert_close(ours.weight.grad, state.original.grad)


def test_spectral_norm_is_accurate_before_any_training():
    torch.manual_seed(0)
    model = netdsl.loads("input: [B, 5]\nlinear(7, bias=False, spectral_norm=True)").build().eval()
    assert torch.linalg.matrix_norm(model(torch.eye(5)), 2).item() == pytest.approx(1, abs=0.02)


def test_spectral_norm_allows_two_passes_before_one_backward():
    model = build("input: [B, 5]\nlinear(1, spectral_norm=True)").train()
    real, fake = torch.randn(2, 3, 5).double()
    (model(real) - model(fake)).sum().backward()
    assert model.n0.weight.grad.any()


def test_spectral_norm_survives_copying():
    model = build("input: [B, 3, 5]\nconv1d(4, 2, spectral_norm=True)\nlinear(2, spectral_norm=True)")
    x = torch.randn(2, 3, 5).double()
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(clone, model, x)
