"""`quantize` and `examples`, against the model in float32."""

import pickle

import pytest
import torch

import netdsl
from netdsl.runtime.engines import sessions

IMAGES = """
input: [B, 3, H, W]
relu(batch_norm(conv(16, 3, padding=1)))
resblock(16)
conv(16, 3, padding=1, groups=4)
global_avg_pool()
linear(10)
"""
MLP = "input: [B, 32]\nlinear(32, name='first')\n" + "gelu()\nlinear(128)\n" * 3 + "linear(10)"


def built(source):
    torch.manual_seed(0)
    return netdsl.loads(source).build().eval().requires_grad_(False)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("quantize", ["int8", "bfloat16"])
def test_convolutions_on_the_engine(quantize):
    model, examples = built(IMAGES), [torch.randn(4, 3, 12, 12), torch.randn(2, 3, 8, 10)]
    frozen, x = netdsl.freeze(model, quantize, examples), torch.randn(3, 3, 9, 14)
    measured = (sum(error(frozen(each), model(each)) ** 2 for each in examples) / 2) ** 0.5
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


def test_an_engine_that_is_wrong_at_the_least_size_is_checked_at_each(monkeypatch):
    model, runner = built("input: [B, 8]\nlinear(8)"), sessions.OnnxRuntime.runner

    def wrong_for_few_rows(self, shapes):
        run = runner(self, shapes)
        return run if shapes[0][0] > 2 else lambda arrays: run([-arrays[0]])

    monkeypatch.setattr(sessions.OnnxRuntime, "runner", wrong_for_few_rows)
    frozen = netdsl.freeze(model, "int8", engine="onnxruntime")
    for rows in (1, 2, 5):
        x = torch.randn(rows, 8)
        assert error(frozen(x), model(x)) < 0.02 and (frozen._runners[()]([x]) is None) == (rows < 3)


def sensitive():
    """The first layer cancels a large offset, and its rounded weights do not."""
    model, offset = built(MLP), torch.randn(32) * 300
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
