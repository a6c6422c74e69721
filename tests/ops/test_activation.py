import math

import pytest
import torch

import netdsl
from tests.support import assert_same, build, codes


def relu6(x):
    return x.clamp(0, 6)


FORMULAS = {
    "relu()": lambda x: x * (x > 0),
    "relu6()": relu6,
    "silu()": lambda x: x / (1 + (-x).exp()),
    "quick_gelu()": lambda x: x / (1 + (-1.702 * x).exp()),
    "mish()": lambda x: x * x.exp().log1p().tanh(),
    "hardswish()": lambda x: x * relu6(x + 3) / 6,
    "hardsigmoid()": lambda x: relu6(x + 3) / 6,
    "sigmoid()": lambda x: 1 / (1 + (-x).exp()),
    "tanh()": lambda x: x.sinh() / x.cosh(),
    "exp()": lambda x: math.e**x,
    "log(abs())": lambda x: x.square().log() / 2,
    "gelu()": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    'gelu("tanh")': lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "elu(0.5)": lambda x: torch.where(x > 0, x, 0.5 * x.expm1()),
    "leaky_relu()": lambda x: torch.where(x > 0, x, 0.01 * x),
    "leaky_relu(0.2)": lambda x: torch.where(x > 0, x, 0.2 * x),
    "softplus(2, threshold=1)": lambda x: torch.where(2 * x > 1, x, (2 * x).exp().log1p() / 2),
    "softmax()": lambda x: x.exp() / x.exp().sum(2, keepdim=True),
    "softmax(1)": lambda x: x.exp() / x.exp().sum(1, keepdim=True),
    "log_softmax(-2)": lambda x: x - x.logsumexp(1, keepdim=True),
    "scale(-3)": lambda x: -3 * x,
    "clamp(-1, 2)": lambda x: torch.where(x < -1, -1, torch.where(x > 2, 2, x)),
    "clamp(max=0)": lambda x: x * (x < 0),
    "identity()": lambda x: x,
    "x * detach(x)": lambda x: x * x.detach(),
    'cast("float32")': lambda x: x.float(),
}


def sample(*shape):
    return 4 * torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layer", FORMULAS)
def test_matches_its_formula(layer):
    assert_same(build(f"input: [B, T, 7]\n{layer}"), FORMULAS[layer], sample(2, 5, 7))


@pytest.mark.parametrize(
    ("channels", "view"), [("", (1,)), ("5", (5, 1, 1)), ("7", (7,))], ids=["one", "axis 1", "last axis"]
)
def test_learned_activations_find_their_channels(channels, view):
    x = sample(2, 5, 3, 7)
    prelu = build(f"input: [B, 5, H, 7]\nprelu({channels})")
    assert_same(prelu, lambda x: torch.where(x > 0, x, prelu.n0.weight.view(view) * x), x)
    snake = build(f"input: [B, 5, H, 7]\nsnake({channels})")
    alpha = snake.n0.alpha.view(view)
    assert_same(snake, lambda x: x + (alpha * x).sin() ** 2 / (alpha + 1e-9), x)


def test_snake_prefers_axis_1_and_uses_its_options():
    model = netdsl.loads("input: [B, 3, 3]\nsnake(dim=3, alpha=2, eps=0.5)", dtype="float64").build()
    with torch.no_grad():
        model.n0.alpha[0] += 1
    alpha = torch.tensor([[3.0], [2.0], [2.0]])
    assert_same(model, lambda x: x + (alpha * x).sin() ** 2 / (alpha + 0.5), sample(2, 3, 3))


@pytest.mark.parametrize(
    ("source", "parameters"),
    [
        ("input: [B, T, 3]\nlinear()\nsnake(5)", 3 * 5 + 5 + 5),
        ("input: [B, 3, L]\nconv1d(kernel_size=1)\nprelu(5)", 3 * 5 + 5 + 5),
        ("input: [B, 3]\noutput: [B, 5]\nlinear()\ngelu()\nsoftmax()\ncast()", 3 * 5 + 5),
    ],
)
def test_widths_are_inferred_backwards(source, parameters):
    assert netdsl.loads(source).parameter_count == parameters


def test_learned_scale_starts_at_its_value():
    model = netdsl.loads("input: [B, 3]\nlearned_scale(init_value=0.5)", dtype="float64").build()
    assert_same(model, lambda x: x / 2, sample(2, 3))


def test_clamp_keeps_integers():
    model = build("input: int64[B, 3]\nclamp(0, 5)")
    torch.testing.assert_close(model(torch.tensor([[-1, 3, 9]])), torch.tensor([[0, 3, 5]]))


def test_cast_follows_the_models_dtype():
    model = netdsl.loads("input: int64[B, 3]\ncast()").build()
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(model(ids), ids.float())
    torch.testing.assert_close(model.half()(ids), ids.half())
    assert not model.state_dict()


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("input: [B, 3]\nsoftmax(0)", "E_ARGUMENT"),
        ("input: [B, 3]\nsoftmax(2)", "E_ARGUMENT"),
        ("input: [B, 3]\nclamp()", "E_ARGUMENT"),
        ("input: [B, 3]\nclamp(2, 1)", "E_ARGUMENT"),
        ("input: int64[B, 3]\nclamp(0.5)", "E_ARGUMENT"),
        ("input: float16[B, 3]\nclamp(max=1e9)", "E_ARGUMENT"),
        ("input: [B, 3]\nelu(1e300)", "E_ARGUMENT"),
        ("input: int64[B, 3]\nsigmoid()", "E_DTYPE"),
        ("input: [B, 3, 5]\nsnake(4)", "E_CONSTRAINT"),
        ("input: [B]\nprelu(4)", "E_CONSTRAINT"),
    ],
)
def test_refusals(source, code):
    assert codes(source) == [code]


def test_a_learned_scale_keeps_a_scalar_a_scalar():
    model, x = build("input: [B, 4]\nlearned_scale(mean(x), name='gain')"), torch.randn(2, 4).double()
    torch.testing.assert_close(model(x), x.mean() * model.gain.weight[0])
