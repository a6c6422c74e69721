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


@pytest.mark.parametrize(
    ("layer", "stock", "shape", "dim"),
    [
        ("linear(4", nn.Linear(3, 4), "B, 5, 3", 0),
        ("linear(1, bias=False", nn.Linear(3, 1, bias=False), "B, 3", 0),
        ("conv1d(4, 3, groups=2, weight_norm_dim=2", nn.Conv1d(6, 4, 3, groups=2), "B, 6, 7", 2),
        (
            "conv(4, 3, padding=1, padding_mode='reflect'",
            nn.Conv2d(3, 4, 3, 1, 1, padding_mode="reflect"),
            "B, 3, 5, 6",
            0,
        ),
        ("deconv1d(4, 4, stride=2, padding=1", nn.ConvTranspose1d(3, 4, 4, 2, 1), "B, 3, 5", 0),
    ],
)
def test_weight_norm_agrees_with_torch(layer, stock, shape, dim):
    source = f"input: [{shape}]\n{layer}, weight_norm=True)\n2 * relu()"
    model, stock = build(source), nn.utils.parametrizations.weight_norm(stock.double(), dim=dim)
    stock.load_state_dict(model.n0.state_dict())
    x = torch.randn(eval(shape, {"B": 2}), dtype=torch.float64)
    for each in (
        model,
        pickle.loads(pickle.dumps(model)),
        netdsl.freeze(model),
        torch.fx.symbolic_trace(model),
    ):
        torch.testing.assert_close(each(x), 2 * stock(x).relu())
    for each in (model.n0, stock):
        each(x).square().sum().backward()
    torch.testing.assert_close(
        *({k: w.grad for k, w in each.named_parameters()} for each in (model.n0, stock))
    )

    # As in torch, the weight starts as that of the plain layer.
    model.reset_parameters()
    weight = model.n0.parametrizations.weight
    torch.testing.assert_close(weight(), weight.original1)
    bound = stock.weight[0].numel() ** -0.5
    assert all(w.abs().max() <= bound for key, w in model.named_parameters() if "original0" not in key)


@pytest.mark.parametrize(
    "layer",
    [
        "linear(4, weight_norm=True, equalized=True)",
        "conv1d(4, 1, weight_norm=True, spectral_norm=True)",
        "conv1d(4, 1, weight_norm=True, weight_norm_dim=3)",
        "conv1d(4, 1, weight_norm_dim=1)",
    ],
)
def test_weight_norm_refusals(layer):
    with pytest.raises(netdsl.CheckError, match="weight_norm"):
        netdsl.loads(f"input: [B, 3, 5]\n{layer}")
