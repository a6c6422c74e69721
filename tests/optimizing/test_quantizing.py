"""`quantize` and `examples`, against the model in float32."""

import os
import pickle
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

import netdsl
from netdsl.runtime.engines import sessions
from netdsl.runtime.freezing.calibrating import InputStatistics, smoothing_gains
from netdsl.runtime.freezing.rounded import CalibratedLayer, rounding_inputs

IMAGES = """
input: [B, 3, H, W]
relu(batch_norm(conv(16, 3, padding=1)))
resblock(16)
conv(64, 3, padding=1)
conv(64, 3, padding=1, groups=4)
conv(64, 3, padding=1, groups=64)
global_avg_pool()
linear(10)
"""
MLP = "input: [B, 32]\nlinear(32, name='first')\n" + "gelu()\nlinear(128)\n" * 3 + "linear(10)"


def spread_error(found, expected):
    return ((found - expected).norm() / (expected - expected.mean()).norm()).item()


def built(source):
    torch.manual_seed(0)
    return netdsl.loads(source).build().eval().requires_grad_(False)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("quantize", ["int8", "bfloat16"])
def test_convolutions_on_the_engine(quantize):
    model, examples = built(IMAGES), [torch.randn(4, 3, 12, 12), torch.randn(2, 3, 8, 10)]
    frozen, x = netdsl.freeze(model, quantize, examples), torch.randn(3, 3, 9, 14)
    measured = (sum(spread_error(frozen(each), model(each)) ** 2 for each in examples) / 2) ** 0.5
    assert frozen.accuracy.error == pytest.approx(
        measured, rel=0.3
    ) and f"{frozen.accuracy.error:.2%}" in str(frozen)
    assert 1e-4 < error(frozen(x), model(x)) < 0.03 and frozen(x).dtype is torch.float32
    dtype = getattr(torch, quantize)
    assert sum(each.dtype is dtype and each.ndim == 4 for each in frozen.state_dict().values()) >= 3
    x[0, 0, 0, 0] = torch.nan
    assert frozen(x)[0].isnan().all() and error(frozen(x)[1:], model(x)[1:]) < 0.03
    if quantize == "int8":
        nodes = frozen._runners[()].session.any_size.compiled.get_runtime_model().get_ordered_ops()
        convolutions = [node for node in nodes if node.get_rt_info()["layerType"] == "Convolution"]
        assert sum(node.input(0).get_element_type().get_type_name() == "u8" for node in convolutions) >= 3
        loaded = pickle.loads(pickle.dumps(frozen))
        assert error(loaded(x[1:]), frozen(x[1:])) < 0.005 and loaded.accuracy == frozen.accuracy


def test_inputs_unlike_the_examples_are_not_clipped():
    model = built("input: [B, 16, 8, 8]\nrelu(conv(16, 3, bias=False))\nconv(16, 3, bias=False)")
    x = torch.rand(16, 16, 8, 8)
    frozen, spiked = netdsl.freeze(model, "int8", x), x.clone()
    spiked[0, 0, 4, 4] = 1e4
    mixed = x * torch.logspace(-6, 6, 16).view(-1, 1, 1, 1)
    assert frozen.engine == "openvino"
    for unlike in (x * 1.2, x * 255, x / 1000, spiked, mixed):
        found = frozen._runners[()]([unlike])
        assert max(map(error, found, model(unlike))) < 0.03
    assert not frozen(x * 0).any()
    assert error(frozen(x - 0.5), model(x - 0.5)) < 0.03


@pytest.mark.parametrize("between", ["relu()", "silu()", "max_pool(2)", ""])
def test_inner_values_beyond_those_of_the_examples_are_not_clipped(between):
    model = built(f"input: [B, 16, 8, 8]\nconv(16, 3, bias=False)\n{between}\nconv(16, 3, bias=False)")
    first = next(model.parameters())
    first.copy_(first.sign() / 12)
    # Every pixel is like those of the examples, but each patch is the one that a filter responds to most.
    seen, matched = torch.randn(16, 16, 8, 8).sign(), first.sign().repeat(1, 1, 3, 3)[..., :8, :8]
    frozen = netdsl.freeze(model, "int8", seen)
    for x in (matched, -matched):
        assert error(frozen._runners[()]([x]), model(x)) < 0.04


def test_an_inner_value_that_the_examples_never_made_negative():
    model = built("input: [B, 16, 8, 8]\nconv(16, 3)\nconv(16, 3, bias=False)")
    weight, bias = list(model.parameters())[:2]
    weight.abs_().neg_(), bias.fill_(10)
    x = torch.rand(8, 16, 8, 8)
    frozen = netdsl.freeze(model, "int8", x)
    assert frozen._runners[()]([x]) is not None and error(frozen(x * 4), model(x * 4)) < 0.03


def calibrated(layer, x):
    seen = InputStatistics(layer.requires_grad_(False))
    seen.add(x)
    return CalibratedLayer(layer, seen, smoothing_gains([seen])[layer])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(600, 32), (1500, 600)),
        (lambda: nn.Conv2d(16, 12, (3, 2), stride=(2, 1), padding=(1, 0), groups=2), (32, 16, 9, 9)),
        (lambda: nn.Conv2d(8, 16, 3, dilation=2, padding="same", bias=False), (8, 8, 12, 12)),
    ],
)
def test_weights_are_rounded_to_suit_correlated_inputs(make, shape):
    torch.manual_seed(0)
    layer = make()
    seen, new = (torch.randn(shape[0], *[1] * (len(shape) - 1)) + 0.1 * torch.randn(shape) for _ in range(2))
    rounded, exact = calibrated(layer, seen), layer(new)
    assert error(rounding_inputs(rounded)(new), exact) < 0.02
    steps = layer.weight.abs().amax(tuple(range(1, len(shape))), keepdim=True) / rounded.levels.abs().max()
    layer.weight.copy_((layer.weight / steps).round() * steps)
    assert error(rounded(new), exact) < 0.6 * error(layer(new), exact)


def test_weights_lose_a_bit_on_a_processor_without_vnni(monkeypatch):
    layer, x = nn.Linear(32, 8), torch.randn(64, 32)
    stored = calibrated(layer, x)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx512_core")
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"architecture": "x86_64", "avx512_vnni": True}
    )
    for each in map(rounding_inputs, (stored, calibrated(layer, x))):
        assert each.levels.abs().max() == 63 and error(each(x), layer(x)) < 0.03


def test_an_offset_of_the_results_hides_no_error():
    model = built("input: [B, 32]\nsin(linear(32) * 3000) + 100")
    with pytest.raises(ValueError, match="on the examples"):
        netdsl.freeze(model, "int8", torch.randn(8, 32), engine="torch")


def test_an_engine_that_is_wrong_at_the_least_size_is_checked_at_each(monkeypatch):
    model, runner = built("input: [B, 8]\nlinear(8)"), sessions.OnnxRuntime.runner

    def wrong_for_few_rows(self, shapes):
        run = runner(self, shapes)
        return run if shapes[0][0] > 2 else lambda arrays: run([-arrays[0]])

    monkeypatch.setattr(sessions.OnnxRuntime, "runner", wrong_for_few_rows)
    monkeypatch.setattr(sessions.OnnxRuntime, "compiled_for", lambda self, _, shapes: self.runner(shapes))
    frozen = netdsl.freeze(model, "int8", engine="onnxruntime")
    for rows in (1, 2, 5):
        x = torch.randn(rows, 8)
        assert error(frozen(x), model(x)) < 0.02 and (frozen._runners[()]([x]) is None) == (rows < 3)


def sensitive(source=MLP):
    """The first layer cancels a large offset, and its rounded weights do not."""
    model, offset = built(source), torch.randn(32) * 300
    model.first.bias -= model.first.weight @ offset
    model.first.weight.mul_(5)
    model.first.bias.mul_(5)
    return model, offset + torch.randn(64, 32)


@pytest.mark.parametrize("quantize", ["int8", "bfloat16"])
def test_a_sensitive_layer_stays_in_float(quantize):
    model, x = sensitive()
    frozen = netdsl.freeze(model, quantize, x, engine="torch")
    assert frozen.accuracy.in_float[0] == "first" and "kept in float: first" in str(frozen)
    assert len(frozen.accuracy.in_float) < 3 and error(frozen(x), model(x)) < 0.02


def test_a_result_that_is_far_off_is_refused():
    model = built("input: [B, 32]\nsin(linear(32) * 3000)")
    with pytest.raises(ValueError, match=r"by \d+% on the examples.*bfloat16"):
        netdsl.freeze(model, "int8", torch.randn(8, 32), engine="torch")
    with pytest.raises(ValueError, match=r"random inputs.*examples="):
        netdsl.freeze(model, "int8", engine="torch")


def test_the_forms_of_examples():
    model = built("input x: [B, 8]\ninput y: [B, 8]\nlinear(x, 8) + y")
    x, y, state = torch.randn(5, 8), torch.randn(5, 8), torch.get_rng_state()
    forms = [(x, y), [x, y], {"y": y, "x": x}, [(x, y)], iter([{"x": x, "y": y}])]
    errors = {netdsl.freeze(model, "int8", form, engine="torch").accuracy.error for form in forms}
    assert len(errors) == 1 and 0 < errors.pop() < 0.01 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        (torch.randn(3, 8, 8), r"shape \[B, 3, H, W\]"),
        ([torch.randn(1, 3, 4, 4), torch.randn(1, 4, 4, 4)], r"examples\[1\]"),
        ([(torch.randn(1, 3, 4, 4), torch.tensor([1]))], "too many"),
        (torch.randn(1, 3, 4, 4).numpy(), "not a tensor"),
        (torch.full((1, 3, 4, 4), torch.nan), "NaN"),
        ([], "empty"),
        (3, "not a tensor"),
    ],
)
def test_wrong_examples_say_what_to_pass(examples, cause):
    with pytest.raises(ValueError, match=rf"{cause}.*pass a batch of real inputs \(x: .*\[B, 3, H, W\]\)"):
        netdsl.freeze(built(IMAGES), "int8", examples)


@pytest.mark.parametrize("examples", [None, [torch.randn(2, 32) for _ in range(8)]], ids=["random", "pairs"])
def test_the_offset_of_a_single_output_hides_no_error(examples):
    """bfloat16 has steps of 4 there."""
    model, x = built("input: [B, 32]\nlinear(32)\nlinear(1, name='head')"), torch.randn(200, 32)
    model.head.bias += 1000
    if examples is None:
        with pytest.raises(ValueError, match="on random inputs"):
            netdsl.freeze(model, "bfloat16", engine="torch")
    else:
        frozen = netdsl.freeze(model, "bfloat16", examples, engine="torch")
        assert frozen.accuracy.in_float == ("head",) and spread_error(frozen(x), model(x)) < 0.02


@pytest.mark.parametrize(
    "masking", ["where(keep, y, -1e9)", "y - 1e4 * (1 - cast(keep))", 'where(keep, y, "-inf")']
)
def test_masked_logits_hide_no_error(masking):
    head = "input keep: bool[B, 10]\ninput x: [B, 32]\nlinear(x, 32, name='first')\n"
    model, x = sensitive(f"{head}gelu()\nlinear(256)\ny = linear(10)\n{masking}")
    keep = torch.rand(64, 10) < 0.3
    frozen = netdsl.freeze(model, "int8", (keep, x), engine="torch")
    measured = spread_error(frozen(keep, x)[keep], model(keep, x)[keep])
    assert "first" in frozen.accuracy.in_float and frozen.accuracy.error == pytest.approx(measured, rel=0.3)


def test_faint_weights_of_large_features_stay_in_float_without_examples():
    model, units = built(MLP), torch.logspace(-2, 4, 32)
    model.first.weight /= units
    frozen, x = netdsl.freeze(model, "int8", engine="torch"), torch.randn(64, 32) * units
    assert frozen.accuracy.in_float == ("first",) and error(frozen(x), model(x)) < 0.02


def test_examples_whose_first_axis_is_no_batch():
    model = built("input x: [N, 8]\ninput edges: int64[E]\nlinear(linear(x, 8)[edges], 4)")
    call = torch.randn(30, 8), torch.randint(10, 30, (50,))
    assert error(netdsl.freeze(model, "int8", call, engine="torch")(*call), model(*call)) < 0.02


def test_examples_that_autograd_knows_or_cannot_use():
    model, x = built("input: [B, 8]\nx * linear(8)"), torch.randn(16, 8)
    with torch.inference_mode():
        inferred = x.clone()
    forms = x, inferred, x.clone().requires_grad_()
    assert len({netdsl.freeze(model, "int8", form, engine="torch").accuracy for form in forms}) == 1
    bare = built("input: [B, 8]\nrelu()")
    assert netdsl.freeze(bare, "int8", forms[2], engine="torch").accuracy.error == 0


def test_a_list_means_batches_where_an_input_is_optional():
    model = built("input x: [B, 8]\ninput y: [B, 8] = None\nh = linear(x, 8)\nh if y is None else h + y")
    x, y = torch.randn(2, 16, 8)
    forms = [x, y], [(x,), (y,)], (x, y), {"x": x, "y": y}
    errors = [netdsl.freeze(model, "int8", form, engine="torch").accuracy.error for form in forms]
    assert errors[0] == errors[1] != errors[2] == errors[3]


def test_calibrating_while_the_default_dtype_is_float64():
    model, x = built(MLP), torch.randn(16, 32)
    torch.set_default_dtype(torch.float64)
    try:
        frozen = netdsl.freeze(model, "int8", x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert frozen.engine == "openvino" and error(frozen(x), model(x)) < 0.03


def test_the_accuracy_of_other_weights_is_unknown():
    frozen = netdsl.freeze(built(MLP), "int8", engine="torch")
    frozen.load_state_dict(netdsl.freeze(netdsl.loads(MLP).build(), "int8", engine="torch").state_dict())
    assert frozen.accuracy is None and "Error on" not in str(frozen)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs AVX2")
def test_8_bit_weights_under_a_cap_on_the_instructions():
    script = """
import torch, netdsl
model, x = netdsl.loads("input: [B, 1024]\\nlinear(1024)").build(), torch.randn(2, 1024)
frozen = netdsl.freeze(model, "int8")
assert frozen.engine == "openvino" and frozen(x).allclose(model(x), atol=0.03)
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True
    )


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_the_error_of_small_results_is_relative_too(scale):
    model, x = sensitive(f"{MLP}\nx = relu()\nx * {scale}")
    frozen = netdsl.freeze(model, "int8", x, engine="torch")
    assert "first" in frozen.accuracy.in_float
    assert frozen.accuracy.error == pytest.approx(spread_error(frozen(x), model(x)), rel=0.1)


@pytest.mark.parametrize("order", [1, -1])
def test_examples_that_give_different_outputs(order):
    head = "input x: [B, 16]\ninput y: int64[B] = None\noutput logits\noutput loss\nlogits = linear(x, 10)\n"
    model = built(head + "if y is not None:\n    loss = cross_entropy(logits, y)")
    x = torch.randn(8, 16)
    frozen = netdsl.freeze(model, "int8", [{"x": x, "y": torch.arange(8)}, {"x": x}][::order], engine="torch")
    assert frozen.accuracy.error == pytest.approx(spread_error(frozen(x), model(x)), rel=0.1)
