"""Fills, noise, pools, norms and losses that have torch's names, against torch."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netdsl
from tests.support import assert_same, build, diagnostics

HEAD = "input x: [B, 4, H, W]\n"
#: Each with the same in torch.
CASES = {
    **{f"{name}(x)": f"F.{name}(x)" for name in ("selu", "softsign", "tanhshrink", "logsigmoid")},
    **{f"{name}(x / 9)": f"(x / 9).{name}()" for name in ("asin", "acos", "sinh", "cosh", "exp2")},
    **{
        f"{name}(1 / trunc(x) * sign(x + 1))": f"(1 / x.trunc() * (x + 1).sign()).{name}()"
        for name in ("isinf", "isfinite")
    },
    "isnan(log(x))": "x < 0",
    "celu(x, 0.5) + log10(abs(x)) + round(x) * round(1.2)": "F.celu(x, 0.5) + x.abs().log10() + x.round()",
    "nan_to_num(log(detach(x)), 2, neginf=-3)": "x.detach().log().nan_to_num(2, neginf=-3)",
    "atan2(x, x[:, :1] + 1)": "torch.atan2(x, x[:, :1] + 1)",
    "cumprod(x, 2)": "x.cumprod(2)",
    "cumprod(x > 0, 3)": "(x > 0).cumprod(3)",
    "softmax(x, 0, over_batch=True) + l2_norm(x, 0, over_batch=True)": "x.softmax(0) + F.normalize(x, dim=0)",
    "x * full((H, 1), 0.3) + ones(W) + zeros()": "x * 0.3 + 1",
    "cast(x > 0, 'int64') * full(W, value=H)": "(x > 0) * 9",
    "(x > 0) & full((), True) | zeros(B, 1, 1, W, dtype='bool')": "x > 0",
    "expand(x[:, :1, :1], B, 3, H, -1)": "x[:, :1, :1].expand(2, 3, 9, -1)",
    "mean(x) * flatten(expand(cast(arange(3)), B, 2, -1))": "x.mean() * torch.arange(3).repeat(2, 2)",
    "max_pool(x, 3, stride=2, padding=1, dilation=(2, 3))": "F.max_pool2d(x, 3, 2, 1, (2, 3))",
    "adaptive_max_pool(x, (4, W))": "F.adaptive_max_pool2d(x, (4, None))",
    "adaptive_max_pool(x[:, :, 0], 4)": "F.adaptive_max_pool1d(x[:, :, 0], 4)",
    "adaptive_avg_pool(x, (H // 2, 3))": "F.adaptive_avg_pool2d(x, (4, 3))",
    "upsample(x, (1.5, 0.5), mode='bilinear')": "F.interpolate(x, None, (1.5, 0.5), 'bilinear')",
    "interpolate(x, 4, mode='bicubic', antialias=True)": (
        "F.interpolate(x, 4, mode='bicubic', antialias=True)"
    ),
    "local_response_norm(x, 3, 0.5, 0.6, 2)": "F.local_response_norm(x, 3, 0.5, 0.6, 2)",
    "local_response_norm(x[:, :, 0], 2, 0.5)": "F.local_response_norm(x[:, :, 0], 2, 0.5)",
    "layer_norm(x[..., :5, :6], axes=3, affine=False)": "F.layer_norm(x[..., :5, :6], (4, 5, 6))",
    "smooth_l1_loss(x, -x, beta=0.5)": "F.smooth_l1_loss(x, -x, beta=0.5)",
    "huber_loss(x, -x, delta=2, reduction='none')": "F.huber_loss(x, -x, 'none', 2)",
    "binary_cross_entropy(sigmoid(x), sigmoid(-x), weight=x)": (
        "F.binary_cross_entropy(x.sigmoid(), (-x).sigmoid(), x.detach())"
    ),
}


def image():
    torch.manual_seed(0)
    return torch.randn(2, 4, 9, 11, dtype=torch.float64)


@pytest.mark.parametrize("expression", CASES)
def test_values_and_gradients(expression):
    assert_same(
        build(HEAD + expression),
        lambda x: eval(CASES[expression], {"x": x, "F": F, "torch": torch}),
        image(),
        equal_nan=True,
    )


@pytest.mark.parametrize(
    ("layer", "module"),
    [
        ("dropout(0.5, channels=True)", lambda: nn.Dropout2d(0.5)),
        ("layer_norm(axes=3)", lambda: nn.LayerNorm((4, 9, 11))),
        ("batch_norm(momentum=None)", lambda: nn.BatchNorm2d(4, momentum=None)),
    ],
)
def test_modules_train_as_torchs(layer, module):
    ours, theirs = build(f"input: [B, 4, 9, 11]\n{layer}").train(), module().double()
    theirs.load_state_dict(ours.n0.state_dict() if ours.state_dict() else {})
    for scale in (1, 2, 5):
        assert_same(ours, theirs, image() * scale)
    assert_same(ours.eval(), theirs.eval(), image())


@pytest.mark.parametrize("noise", ["rand(2, 4, 9, 11)", "randn(B, 4, H, W)", "rand_like(x)", "randn_like(x)"])
def test_noise_is_drawn_in_every_call(noise):
    model, x = build(f"{HEAD}x + {noise}", dims={"B": 2, "H": 9, "W": 11}), image()
    draw = torch.randn_like if "randn" in noise else torch.rand_like
    for each in (model, netdsl.freeze(model)):
        torch.manual_seed(0)
        expected = x + draw(x)
        torch.manual_seed(0)
        torch.testing.assert_close(each(x), expected)
        assert not torch.equal(each(x), each(x))


@pytest.mark.parametrize("factor", [0.25, 1.5, 1 / 3, 0.4, 2.0])
def test_a_factor_rounds_as_in_torch(factor):
    net = netdsl.loads(f"input: [B, 1, L]\nupsample({factor})")
    for size in range(4, 400):
        expected = F.interpolate(torch.empty(1, 1, size), scale_factor=factor).shape[-1]
        assert eval(str(net.outputs["out"].shape[-1]), {"L": size}) == expected


def test_a_factor_that_floats_round_irregularly_needs_a_fixed_size():
    expected = F.interpolate(torch.empty(1, 1, 90), scale_factor=0.7).shape[-1]
    assert netdsl.loads("input: [B, 1, 90]\nupsample(0.7)").outputs["out"].shape[-1] == expected == 62
    assert "does not hold exactly" in diagnostics("input: [B, 1, L]\nupsample(0.7)")[0].message


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"), [(3, 2, 1, 2), (2, 4, 0, 3), (3, 7, 1, 2)]
)
def test_the_sizes_of_a_dilated_pool(kernel, stride, padding, dilation, ceil_mode):
    layer = f"max_pool({kernel}, {stride=}, {padding=}, {dilation=}, {ceil_mode=})"
    net = netdsl.loads(f"input: [B, 1, L]\n{layer}")
    for size in range(5, 30):
        expected = F.max_pool1d(torch.zeros(1, 1, size), kernel, stride, padding, dilation, ceil_mode)
        assert eval(str(net.outputs["out"].shape[-1]), {"L": size}) == expected.shape[-1]


def test_a_buffer_of_a_given_shape_is_filled_by_a_checkpoint(tmp_path):
    source = (
        'input: [B, 3]\nx[:, buffer(shape=2, dtype="int64", name="at")] * buffer(shape=(1, 2), name="by")'
    )
    model = netdsl.loads(source).build(weights={"at": torch.tensor([2, 0]), "by": torch.tensor([[2.0, 3.0]])})
    netdsl.save(model, path := tmp_path / "model.safetensors")
    for each in (model, netdsl.restore(path), pickle.loads(pickle.dumps(model))):
        assert each(torch.tensor([[1.0, 2.0, 3.0]])).tolist() == [[6, 3]]
    for options in ({}, {"weights": path, "skip": ["at"]}):
        with pytest.raises(ValueError, match="the buffer `at` has no values"):
            netdsl.loads(source).build(**options)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("expand(x, B, 8, H, W)", "only a size of 1 stretches"),
        ("expand(x, 4, H, W)", "rank 3"),
        ("x + expand(tensor(1.0), -1)", "only an axis that exists"),
        ("x + full((), 1e40)", "outside the range"),
        ("x + buffer(name='b')", "either a `value` or a `shape`"),
        ("x + buffer(shape=W, name='b')", "W"),
        ("layer_norm(x, axes=4)", "is the batch"),
        ("layer_norm(x, axes=2)", "H"),
        ("dropout(x[..., 0, 0], channels=True)", "rank 3, 4 or 5"),
        ("interpolate(x[..., 0], 4, mode='linear', antialias=True)", "2 spatial axes"),
        ("upsample(x[..., :1], 0.5)", "at least 1"),
        ("upsample(x, -0.5)", "above 0"),
    ],
)
def test_mistakes(expression, message):
    first = diagnostics(HEAD + expression)[0]
    assert first.severity == "error" and message in first.message
