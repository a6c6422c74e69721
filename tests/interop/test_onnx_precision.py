"""Where an ONNX file could part from torch: small numbers, the last window, and the choice of pixels."""

import itertools

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import netdsl


@pytest.fixture(params=["file", "openvino"])
def pair(request, tmp_path):
    def make(source):
        model = netdsl.loads(source).build().eval().requires_grad_(False)
        if request.param == "openvino":
            frozen = netdsl.freeze(model, engine="openvino")
            assert frozen.engine == "openvino"
            return model, frozen
        netdsl.export(model, tmp_path / "m.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        return model, lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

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


def test_the_last_window_of_ceil_mode(pair):
    windows = ["3, stride=2", "3, stride=2, padding=1", "2, stride=2", "4, stride=3"]
    pools = [f"{kind}_pool(x, {window}, ceil_mode=True)" for kind in ("max", "avg") for window in windows]
    model, run = pair(side_by_side("[B, 2, H, W]", pools))
    for size in itertools.product(range(2, 12), (2, 3, 8)):
        x = torch.randn(1, 2, *size) - 2
        assert_close(run(x), model(x))
