"""The engine's graph is rewritten to do less work, with the results of the plain build."""

import pytest
import torch

import netdsl
from netdsl.runtime.engines import pointwise, sessions, winograd
from tests.optimizing.test_engines import on_the_engine, pair

RESIDUAL = """
input: [B, 128, H, W]
output sum
output features
output narrow
h = relu(batch_norm(conv(128, 3, padding=1)))
features = prelu(conv(h, 128, 3, padding=1, bias=False) * 0.5)
sum = silu(features + h) * global_avg_pool(h)[:, :, None, None]
conv(sum, 136, 3)
gelu(conv(128, 3, padding=(2, 0)))
conv(128, 3, dilation=2, padding=2)
conv(128, 3, groups=2, padding=1)
narrow = conv(128, 3, stride=2)
"""
PIXELS = """
input: [B, 3, H, W]
h = permute(conv(16, 1), 2, 3, 1)
normed = layer_norm(h)
permute(h + feed_forward(normed, 32) * 0.5 + normed, 3, 1, 2)
deconv(8, 4, stride=2, padding=1)
deconv(5, 3, stride=3)
deconv(4, 6, stride=2, padding=(0, 3), bias=False)
deconv(3, 2, stride=2, output_padding=1)
"""
MASKED_EXPERTS = """
input x: [B, T, 128]
input keep: bool[B, T]
h = x + attention(x, 4, mask=keep)
h = h + moe(layer_norm(h), 6, 768, 2)
linear(h[:, 0], 3)
"""
LINEARS = """
input x: [B, T, 256]
output raw
output active
output scaled
output narrow
raw = linear(x, 257)
active = gelu(linear(raw, 256))
h = linear(silu(linear(active + x, 300, bias=False)), 256)
scaled = relu(h) * h
narrow = tanh(linear(h, 3))
"""


@pytest.mark.parametrize(("size", "count"), [((3, 7), 4), ((1, 7), 0)])
def test_linear_layers_of_a_few_rows_run_as_convolutions(size, count, monkeypatch):
    kinds = []

    def rewrite(graph):
        pointwise.use_convolutions(graph)
        kinds.extend(op.get_type_name() for op in graph.get_ordered_ops())

    monkeypatch.setattr(sessions, "use_winograd", rewrite)
    (model, frozen), x = pair(LINEARS, "openvino"), torch.randn(*size, 256)
    torch.testing.assert_close(on_the_engine(frozen, x), model(x), atol=1e-5, rtol=1e-4)
    assert (kinds.count("Convolution"), kinds.count("MatMul")) == (count, 5 - count)
    assert all(frozen._runners[()].fixed.values())


@pytest.fixture
def rewritten(monkeypatch):
    """The convolutions that Winograd's method took."""
    taken, convolve = [], winograd._convolve
    monkeypatch.setattr(winograd, "_convolve", lambda *given: taken.append(given) or convolve(*given))
    return taken


def test_winograd_gives_the_convolution_at_any_size_and_padding(rewritten):
    torch.manual_seed(0)
    model = netdsl.loads(RESIDUAL).build().eval().requires_grad_(False)
    frozen = netdsl.freeze(model, engine="openvino")
    for shape in (1, 128, 32, 32), (3, 128, 23, 26):
        x = torch.randn(shape)
        torch.testing.assert_close(on_the_engine(frozen, x), model(x), atol=1e-5, rtol=1e-5)
    assert len(rewritten) == 2 * 4 and all(frozen._runners[()].fixed.values())

    x[1, 2, 3, 4] = torch.nan
    torch.testing.assert_close(frozen(x), model(x), atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("top_k", [1, 2])
def test_experts_run_on_openvino_and_the_first_of_equal_scores_wins(top_k):
    model, frozen = pair(f"input: [B, T, 128]\nmoe(6, 768, top_k={top_k})")
    assert frozen.engine == "openvino"
    for shape in (1, 1, 128), (2, 5, 128), (3, 40, 128):
        for x in torch.randn(shape), torch.zeros(shape):
            torch.testing.assert_close(on_the_engine(frozen, x), model(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_pixels_as_rows_and_transposed_convolutions_to_few_channels(engine):
    model, frozen = pair(PIXELS, engine)
    for shape in (2, 3, 4, 5), (1, 3, 1, 1), (3, 3, 2, 7):
        x = torch.randn(shape)
        torch.testing.assert_close(on_the_engine(frozen, x), model(x), atol=1e-5, rtol=1e-4)
    assert all(frozen._runners[()].fixed.values())


def test_a_graph_that_openvino_cannot_fuse_still_runs_on_it():
    model, frozen = pair(MASKED_EXPERTS)
    assert frozen.engine == "openvino"
    for batch, length in (1, 1), (2, 5), (3, 4):
        x, keep = torch.randn(batch, length, 128), torch.rand(batch, length) < 0.6
        torch.testing.assert_close(on_the_engine(frozen, x, keep), model(x, keep), atol=1e-5, rtol=1e-4)
