"""Where an ONNX file could part from torch: small numbers, the last window, and the choice of pixels."""

import itertools

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import netdsl


def as_a_file(source, tmp_path):
    model = netdsl.loads(source).build().eval().requires_grad_(False)
    netdsl.export(model, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    return model, lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.fixture(params=["file", "openvino"])
def pair(request, tmp_path):
    def make(source):
        if request.param == "file":
            return as_a_file(source, tmp_path)
        model = netdsl.loads(source).build().eval().requires_grad_(False)
        frozen = netdsl.freeze(model, engine="openvino")
        assert frozen.engine == "openvino"
        return model, frozen

    return make


def side_by_side(shape, expressions):
    """One export serves them all."""
    lines = [f"y{at} = flatten({expression})" for at, expression in enumerate(expressions)]
    return "\n".join(
        [f"input x: {shape}", *lines, f"concat({', '.join(f'y{at}' for at in range(len(lines)))})"]
    )


def test_a_small_constant_is_not_dropped(pair):
    expressions = ["x / (abs(x) + 1e-8)", "log(x * x + 1e-12)", "(x - 1e-9) * 1e9"]
    model, run = pair(side_by_side("[B, 3]", expressions))
    x = torch.tensor([[0, 1e-8, -3e-9], [1e-7, 0.5, 2]])
    assert_close(run(x), model(x), rtol=1e-4, atol=1e-5)


def test_only_a_factor_of_exactly_one_is_dropped(tmp_path):
    model, run = as_a_file("input x: [B, 3]\nsin(x * 1.0) + 1.000001 * x", tmp_path)
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node].count("Mul") == 1
    x = torch.tensor([[1e6, 2e6, 3e6]])
    assert_close(run(x), model(x), rtol=2e-7, atol=0)


def test_results_near_zero_keep_their_digits(pair):
    model, run = pair(side_by_side("[B, 1]", ["log1p(x)", "expm1(x)"]))
    small = torch.logspace(-12, -0.5, 60)
    x = torch.cat((small, -small))[:, None]
    assert_close(run(x), model(x), rtol=2e-5, atol=0)


def test_a_logarithm_of_a_tail_stays_finite(pair):
    model, run = pair(side_by_side("[B, 1]", ["logsigmoid(x)", "log(sigmoid(x))", "log(softplus(x))"]))
    x = torch.linspace(-60, 30, 181)[:, None]
    assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "expressions",
    [
        ["interpolate(x, (14, 3))", 'interpolate(x, (21, 6), mode="nearest-exact")', "upsample(x, 1.25)"],
        ['upsample(x, 1.25, mode="bilinear")', "upsample(x, 5)", "interpolate(x, (2 * H, 2 * W))"],
        [
            'upsample(x, 1.5, mode="bilinear", antialias=True)',
            'interpolate(x, (3, 4), mode="bilinear", antialias=True, align_corners=True)',
        ],
    ],
)
def test_resizing_takes_the_same_pixels_at_every_size(pair, expressions):
    model, run = pair(side_by_side("[B, 2, H, W]", expressions))
    for size in itertools.product(range(1, 50), (3, 26)):
        x = torch.randn(1, 2, *size)
        assert_close(run(x), model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("pair", ["file"], indirect=True)
def test_bicubic_antialiasing_by_a_fraction(pair):
    model, run = pair('input x: [B, 2, H, W]\nupsample(0.5, mode="bicubic", antialias=True)')
    for size in (4, 4), (7, 9), (33, 20):
        x = torch.randn(2, 2, *size)
        assert_close(run(x), model(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("corners", [False, True])
def test_a_reflected_point_between_two_pixels(corners, tmp_path):
    source = f"""input x: [B, 2, H, W]
steps = (cast(arange(65)) - 32) / 8
grid = stack(steps[:, None] + zeros([B, 65, 65]), steps + zeros([B, 65, 65]), dim=-1)
grid_sample(x, grid, mode="nearest", padding_mode="reflection", align_corners={corners})"""
    model, run = as_a_file(source, tmp_path)
    for size in itertools.product((1, 2, 5, 8), (1, 4, 6)):
        x = torch.randn(2, 2, *size)
        assert torch.equal(run(x), model(x))


def test_the_last_window_of_ceil_mode(pair):
    windows = ["3, stride=2", "3, stride=2, padding=1", "2, stride=2", "4, stride=3"]
    pools = [f"{kind}_pool(x, {window}, ceil_mode=True)" for kind in ("max", "avg") for window in windows]
    model, run = pair(side_by_side("[B, 2, H, W]", pools))
    for size in itertools.product(range(2, 12), (2, 3, 8)):
        x = torch.randn(1, 2, *size) - 2
        assert_close(run(x), model(x))


def test_atan2_on_the_axes_and_at_infinity(tmp_path):
    _, run = as_a_file("input x: [B, 2]\natan2(x[:, 0], x[:, 1])", tmp_path)
    values = torch.tensor([0, -0.0, 1, -1, 2.5, -1e-30, torch.inf, -torch.inf, torch.nan])
    x = torch.cartesian_prod(values, values)
    assert_close(run(x), torch.atan2(*x.T), equal_nan=True)


@pytest.mark.parametrize("settings", ["", ", norm='ortho'", ", dim=1, n=10"])
def test_the_phase_of_the_first_and_the_last_bin(settings, tmp_path):
    model, run = as_a_file(f"input x: [B, 6, T]\nre, im = rfft(x{settings})\natan2(im, re)", tmp_path)
    for length in (1, 2, 7, 14, 16):
        x = torch.randn(length, 6, length, generator=torch.Generator().manual_seed(0))
        assert_close(run(x), model(x), atol=1e-3, rtol=0)


def test_what_only_looks_like_a_shortcut_is_computed_in_full(pair):
    expressions = [
        "index_add(x * 10, 1, arange(16), x)",
        "reshape(reshape(x, 4, 8, 8) @ reshape(x + 1, 4, 8, 8), 1, 16, 16)",
        "clamp(clamp(x, 0, 1), 2, 3)",
        "relu(clamp(x, -2, -1))",
        "minimum(maximum(x, 0), 1)",
        "minimum(maximum(x, -1), 5)",
        "concat(odd[:, :, 2:5], odd[:, :, 0:2] * 2, dim=2)",
    ]
    source = side_by_side("[1, 16, 16]", expressions).replace("\n", "\nodd = exp(x[:, :, :5])\n", 1)
    model, run = pair(source)
    x = torch.randn(1, 16, 16)
    assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)


def test_tails_keep_their_digits_through_sums_and_products(pair):
    expressions = [
        "sigmoid(x) / sum(sigmoid(x), 1, keepdim=True)",
        "log(sigmoid(x - 1) * sigmoid(x + 10) + 1e-30)",
        "log(mean(sigmoid(x - 2), 1, keepdim=True))",
        "softplus(x)",
        "log(softplus(x, 2.0))",
    ]
    model, run = pair(side_by_side("[B, 3]", expressions))
    x = torch.linspace(-25, -3, 50)[:, None] + torch.tensor([0, 1, -2])
    assert_close(run(x), model(x), rtol=1e-4, atol=0)


def test_a_gate_on_features_keeps_the_plain_sigmoid(tmp_path):
    as_a_file("input x: [B, 8]\nlinear(8)\nsilu()\nrms_norm()", tmp_path)
    assert "Where" not in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}


def test_numbers_in_float64_are_not_rounded(tmp_path):
    expressions = ["x * 0.1", "x * 1e40", "0.3 - x", "clamp(x, 0.1, 0.7)", "masked_fill(x, x > 0.1, 0.3)"]
    model, run = as_a_file("dtype: float64\n" + side_by_side("[B, 3]", expressions), tmp_path)
    x = torch.tensor([[0, 0.1, 30]], dtype=torch.float64)
    assert_close(run(x), model(x), rtol=1e-15, atol=0)


def test_bases_and_fillers_in_float64_are_not_rounded(tmp_path):
    expressions = ["log2(x)", "log10(x)", "0.3 ** x", "x * full([B, 3], 0.1)", "where(x > 1, 0.1, 0.3)"]
    model, run = as_a_file("dtype: float64\n" + side_by_side("[B, 3]", expressions), tmp_path)
    x = torch.tensor([[0.05, 0.1, 3]], dtype=torch.float64)
    assert_close(run(x), model(x), rtol=1e-15, atol=0)


def test_a_number_that_a_replaced_layer_puts_on_a_device(tmp_path):
    class Halving(torch.nn.Module):
        def forward(self, x):
            return x * torch.scalar_tensor(0.5, dtype=x.dtype, device=x.device)

    model, x = netdsl.loads("input x: [B, 3]\nlinear(3, name='layer')").build(), torch.randn(2, 3)
    model.layer = Halving()
    netdsl.export(model, tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(found), x / 2)


@pytest.mark.filterwarnings("ignore:.*W_FLOAT16")
def test_factors_that_float16_cannot_hold(tmp_path):
    model, run = as_a_file("dtype: float16\n" + side_by_side("[B, 2]", ["x / 100000", "x * 1e-8"]), tmp_path)
    x = torch.tensor([[30000, -20000]]).half()
    assert_close(run(x), model(x))
