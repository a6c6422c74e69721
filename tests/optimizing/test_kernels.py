"""The kernels that `freeze` chooses between, each against torch's own layer."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import netdsl
from netdsl.freezing import conv_kernels, linear, onednn, packing, winograd
from netdsl.freezing.pointwise import NO_ACTIVATION, Activation

EXAMPLES = Path(__file__).parents[2] / "examples"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
WIDE_LLAMA = {"vocab": 300, "width": 256, "hidden": 320, "layers": 1, "heads": 4, "kv_heads": 2}
SHAPES = [(1, 5, 3, 3), (2, 5, 8, 12), (5, 5, 7, 13), (1, 5, 14, 14), (2, 5, 41, 30), (1, 5, 4, 90)]

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def every_rival_wins(monkeypatch):
    for module in (conv_kernels, linear):
        monkeypatch.setattr(
            module, "is_faster", lambda kind, contenders: bool([run() for run in contenders()])
        )
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("activation", [NO_ACTIVATION, Activation("relu"), Activation("tanh")])
@pytest.mark.parametrize(
    ("way", "options"),
    [
        (conv_kernels.direct, {"kernel_size": 3, "padding": 1, "stride": (2, 1)}),
        (conv_kernels.by_torch, {"kernel_size": 3, "stride": 2}),
        (conv_kernels.as_product, {"kernel_size": 1}),
        (conv_kernels.padded_first, {"kernel_size": (7, 5), "padding": (3, 2), "stride": 2}),
        (conv_kernels.by_winograd, {"kernel_size": 3, "padding": 1}),
        (conv_kernels.by_winograd, {"kernel_size": 3, "padding": (0, 1)}),
        (conv_kernels.by_winograd, {"kernel_size": 3}),
    ],
)
def test_each_way_is_a_convolution(way, options, activation, bias, monkeypatch):
    monkeypatch.setattr(winograd, "_PIECE_ELEMENTS", 36 * 64 * 20)
    conv, forms = nn.Conv2d(5, 6, bias=bias, **options), {}
    geometry = onednn.Geometry(conv.padding, conv.stride)
    finish = getattr(torch, activation.name, lambda x: x)
    for shape in SHAPES:
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        kernel = way(conv_kernels.Job(conv.weight, conv.bias, geometry, activation), x.shape, forms)
        residual = torch.randn(conv(x).shape)
        torch.testing.assert_close(kernel(x, None), finish(conv(x)), **CLOSE)
        torch.testing.assert_close(kernel(x, residual), finish(conv(x) + residual), **CLOSE)


def test_winograds_method_loses_few_digits():
    conv, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 64, 28, 28)
    job = conv_kernels.Job(conv.weight, conv.bias, onednn.Geometry((1, 1)))
    out = conv_kernels.by_winograd(job, x.shape, {})(x.contiguous(memory_format=torch.channels_last), None)
    exact = copy.deepcopy(conv).double()(x.double())
    assert (out - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.parametrize("bias", [True, False])
def test_a_packed_linear_layer_takes_any_rows_in_little_memory(bias):
    plain, other = nn.Linear(256, 288, bias=bias), nn.Linear(256, 7)
    layer = linear.PackedLinear.of(plain)
    for rows in [(), *((n,) for n in range(14)), (3, 11), (2, 3, 5), (600,)]:
        x = torch.randn(*rows, 512)[..., ::2]
        torch.testing.assert_close(layer(x), plain(x), **CLOSE)
        torch.testing.assert_close(list(layer.together(layer, other)(x)), [plain(x), other(x)], **CLOSE)
    assert 1 <= len(layer.packs[(layer,)]) <= 2
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.randn(2, 128))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_packed_language_model_gives_the_same_logits_and_tokens(batch):
    network = netdsl.load(EXAMPLES / "llama.net", params=WIDE_LLAMA)
    model, ids = network.build(generate=True).eval(), torch.randint(300, (batch, 5))
    frozen = netdsl.freeze(model)
    assert sum(isinstance(layer, linear.SideBySide) for layer in frozen.modules()) == 2
    for candidate in (frozen, pickle.loads(pickle.dumps(frozen))):
        torch.testing.assert_close(candidate(ids), model(ids), **CLOSE)
        assert torch.equal(candidate.generate(ids, 6), model.generate(ids, 6))
    other = network.build(generate=True).eval()
    frozen.load_state_dict(netdsl.freeze(other).state_dict())
    torch.testing.assert_close(frozen(ids), other(ids), **CLOSE)
    torch.testing.assert_close(frozen.double()(ids), other.double()(ids))


def test_the_faster_kernel_wins_unless_algorithms_must_be_deterministic(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(packing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(packing, "_verdicts", {})

    def taking(*seconds):
        return lambda: [lambda step=step: now.append(now.pop() + step) for step in seconds]

    assert packing.is_faster("a", taking(1, 2)) and not packing.is_faster("b", taking(2, 1))
    assert packing.is_faster("a", taking(2, 1))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not packing.is_faster("a", taking(1, 2))
