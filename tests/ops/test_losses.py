"""The losses against torch's, and what they refuse."""

import pytest
import torch
import torch.nn.functional as F

import netdsl
from netdsl.diagnostics.diagnostic import apply_edits
from tests.support import assert_same, build, codes, diagnostics

REDUCTIONS = ("mean", "sum", "none")
#: The logits' declaration and sizes, the layer that says where their features are, and that axis.
LAYOUTS = [
    ("[B, 5]", (3, 5), "x", 1),
    ("[B, T, 5]", (3, 4, 5), "x", 2),
    ("[B, 5, T]", (3, 5, 4), "feature_axis(x, 1)", 1),
    ("[B, 5, H, W]", (3, 5, 4, 2), "x", 1),
    ("[B, H, 5, W]", (3, 4, 5, 2), "feature_axis(x, 2)", 2),
    ("[B, H, W, 5]", (3, 4, 2, 5), "feature_axis(x, -1)", 3),
]
CTC = "input x: [B, T, 5]\ninput y: int64[B, S]\ninput steps: int64[B]\ninput counts: int32[B]\n"


def randn(*sizes):
    return torch.randn(*sizes, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(sizes)))


def labels_for(x, axis):
    labels = randn(*x.shape).argmax(axis)
    labels.view(-1)[0] = -7
    return labels


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("declared", "sizes", "logits", "axis"), LAYOUTS)
def test_the_classes_are_on_the_feature_axis(declared, sizes, logits, axis, reduction):
    x, weight = randn(*sizes), randn(5).abs()
    head = f"input x: {declared}\ninput y: int32{declared.replace(', 5', '')}\n"
    options = {"ignore_index": -7, "reduction": reduction}
    written = f'ignore_index=-7, reduction="{reduction}", weight=tensor({weight.tolist()})'
    assert_same(
        build(f"{head}cross_entropy({logits}, y, label_smoothing=0.2, {written})"),
        lambda x, y: F.cross_entropy(x.movedim(axis, 1), y.long(), weight, label_smoothing=0.2, **options),
        x,
        labels_for(x, axis).int(),
    )
    assert_same(
        build(f"{head}nll_loss({logits}, y, {written})"),
        lambda x, y: F.nll_loss(x.movedim(axis, 1).contiguous(), y.long(), weight, **options),
        x,
        labels_for(x, axis).int(),
    )
    assert_same(
        build(
            f'input x: {declared}\ninput y: {declared}\ncross_entropy({logits}, y, reduction="{reduction}")'
        ),
        lambda x, y: F.cross_entropy(x.movedim(axis, 1), y.movedim(axis, 1), reduction=reduction),
        x,
        x.flip(0).softmax(axis),
    )


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {"reduction": reduction})
            for name in ("mse_loss", "l1_loss", "binary_cross_entropy_with_logits", "kl_div")
            for reduction in REDUCTIONS
        ),
        ("kl_div", {"reduction": "batchmean", "log_target": True}),
    ],
)
def test_elementwise_losses(name, options):
    written = ", ".join(f"{key}={value!r}" for key, value in options.items())
    model = build(f"input x: [B, T, 5]\ninput y: [B, T, 5]\n{name}(x, y, {written})")
    x = randn(3, 4, 5)
    assert_same(model, lambda x, y: getattr(F, name)(x, y, **options), x, x.flip(0).softmax(-1))


def test_the_weights_of_a_binary_loss_broadcast_and_may_need_a_gradient():
    model = build(
        "input x: [B, 3]\ninput y: [B, 3]\ninput w: [B, 1]\n"
        "binary_cross_entropy_with_logits(x, y, weight=w, pos_weight=tensor([1.0, 2.0, 4.0]))"
    )
    positive = torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64)
    assert_same(
        model,
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, w.detach(), pos_weight=positive),
        *(randn(4, 3), randn(4, 3).flip(0).sigmoid(), randn(4, 1).abs()),
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("scores", ["log_softmax(x)", "log_softmax(transpose(feature_axis(x, 2), 1, 2), 1)"])
def test_ctc_has_the_batch_first(scores, reduction):
    model = build(
        f'{CTC}ctc_loss({scores}, y, steps, counts, 4, reduction="{reduction}", zero_infinity=True)'
    )
    assert_same(
        model,
        lambda x, *rest: F.ctc_loss(x.log_softmax(-1).transpose(0, 1), *rest, 4, reduction, True),
        randn(3, 6, 5),
        torch.tensor([[0, 1, 1], [2, 3, 0], [1, 1, 1]]),
        torch.tensor([6, 4, 3]),
        torch.tensor([3, 2, 3], dtype=torch.int32),
    )


def test_ctc_takes_an_empty_batch():
    none = torch.zeros(0, dtype=torch.int64)
    model = build(f'{CTC}ctc_loss(x, y, steps, counts, reduction="sum")')
    assert model(randn(0, 6, 5), none.view(0, 2), none, none.int()) == 0


@pytest.mark.parametrize("name", ["cross_entropy", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits"])
def test_autocast_gives_torchs_float32_loss(name):
    model = build(f'input x: [B, 5]\ninput y: [B, 3]\n{name}(linear(x, 3, name="fc"), y)', "float32")
    x, y = randn(4, 5).float(), randn(4, 3).float().softmax(-1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(model, lambda x, y: getattr(F, name)(model.fc(x), y), x, y)
        assert model(x, y).dtype == torch.float32


def test_a_contrastive_loss_takes_labels_without_a_batch():
    model = build(
        'input a: [B, 5]\ninput b: [B, 5]\ns = einsum(a, b, "i d, j d -> i j")\ncross_entropy(s, arange(B))'
    )
    assert_same(model, lambda a, b: F.cross_entropy(a @ b.T, torch.arange(3)), randn(3, 5), randn(3, 5).cos())


def test_onnx_keeps_smoothing_soft_targets_and_separate_losses(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = build(
        "input x: [B, T, 3]\ninput y: int64[B, T]\ninput z: [B, T, 3]\n"
        "image, pixels = unsqueeze(transpose(gru(x, 3), 1, 2), 2), unsqueeze(y, 1)\n"
        'apart = cross_entropy(x, y, label_smoothing=0.3, reduction="none")\n'
        'apart + cross_entropy(x, z) + cross_entropy(image, pixels, reduction="sum")',
        "float32",
    )
    (path,) = netdsl.export(model, tmp_path / "loss.onnx")
    session = runtime.InferenceSession(path)
    for size in (1, 3):
        x = randn(size, size, 3).float()
        inputs = {"x": x, "y": x.argmax(-1), "z": x.cos().softmax(-1)}
        inputs["y"][1:, 0] = -100
        (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        torch.testing.assert_close(torch.from_numpy(found), model(**inputs))


def test_a_target_decides_an_omitted_width():
    assert netdsl.loads("input x: [B, 5]\ninput y: [B, 3]\nmse_loss(linear(x), y)").parameter_count == 18


@pytest.mark.parametrize(
    ("target", "call", "code", "fixed"),
    [
        ("[B]", "mse_loss(linear(x, 1), y)", "E_CONSTRAINT", "mse_loss(squeeze(linear(x, 1), 1), y)"),
        ("[B, 1]", "l1_loss(mean(x, 1), y)", "E_CONSTRAINT", "l1_loss(mean(x, 1), squeeze(y, 1))"),
        ("int64[B, 1]", "cross_entropy(x, y)", "E_CONSTRAINT", "cross_entropy(x, squeeze(y, 1))"),
        ("[B]", "cross_entropy(x, y)", "E_DTYPE", 'cross_entropy(x, cast(y, "int64"))'),
        ("int64[B, 5]", "mse_loss(x, y)", "E_DTYPE", "mse_loss(x, cast(y))"),
        ("[B, 1]", "mse_loss(x, y)", "E_CONSTRAINT", None),
        ("[B]", "nll_loss(x, y)", "E_DTYPE", None),
        ("bool[B]", "cross_entropy(x, y)", "E_DTYPE", None),
        ("int64[B, 5]", "cross_entropy(x, y)", "E_CONSTRAINT", None),
        ("int64[B]", "cross_entropy(mean(x, 1), y)", "E_CONSTRAINT", None),
        ("int64[B]", "cross_entropy(x, y, weight=tensor([1.0, 2.0]))", "E_CONSTRAINT", None),
        ("[B, 5]", "cross_entropy(x, y, ignore_index=0)", "E_ARGUMENT", None),
        ("[B, 5]", "binary_cross_entropy_with_logits(x, y, weight=mean(y, 1))", "E_CONSTRAINT", None),
    ],
)
def test_wrong_targets_are_refused(target, call, code, fixed):
    source = f"input x: [B, 5]\ninput y: {target}\n{call}"
    (error,) = diagnostics(source)
    assert (error.code, error.line) == (code, 3)
    if fixed:
        mended = apply_edits(source, error.fixes[0].edits)
        assert mended.endswith(fixed) and not codes(mended)
