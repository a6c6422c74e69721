"""A long sequence is cut into blocks, which must give what one mask over the whole of it does."""

import pytest
import torch
import torch.nn.functional as F

import netdsl
from tests.ops.attention_oracles import randn
from tests.sizing.measuring import peak_activations, saved_activations
from tests.support import assert_same, build

X = "input x: [B, T, 12]\n"


def near(length, window):
    return (torch.arange(length)[:, None] - torch.arange(length)).abs() < window


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "length"), [(1, 33), (5, 64), (5, 101), (40, 119), (40, 161)])
def test_blocks_equal_torch_with_a_band_mask(window, length, causal):
    inputs = "input q: [B, 4, T, 3]\ninput k: [B, 2, T, 3]\ninput v: [B, 2, T, 5]\n"
    model = build(inputs + f"scaled_dot_product(q, k, v, window_size={window}, causal={causal})")
    band = near(length, window).tril() if causal else near(length, window)
    tensors = randn(2, 4, length, 3), randn(2, 2, length, 3), randn(2, 2, length, 5)
    assert_same(model, lambda *qkv: F.scaled_dot_product_attention(*qkv, band, enable_gqa=True), *tensors)


@pytest.mark.parametrize("keep", ["B, 99", "1, 99", "B, 99, 99"])
@pytest.mark.parametrize(
    "options",
    [
        "causal=True, alibi=True, kv_heads=1",
        "relative_position_bias=True, spatial_shape=(9, 11)",
        "logit_softcap=2.0, score_bias=relative_bias(x, 3)",
    ],
)
def test_masks_and_biases_follow_the_blocks(options, keep):
    source = "input x: [B, 99, 12]\ninput keep: bool[{}]\nattention(x, 3, mask=keep, {})"
    model, dense = (
        build(source.format(keep, f"window_size=4, {options}")),
        build(source.format("B, 99, 99", options)),
    )
    mask = randn(*eval(keep, {"B": 2})) > 0.5
    whole = (mask.view(len(mask), -1, 99) & near(99, 4)).expand(2, -1, -1)
    assert_same(lambda x: model(x, mask), lambda x: dense(x, whole), randn(2, 99, 12))


@pytest.mark.parametrize("options", ["causal=False", "causal=True", "causal=True, alibi=True"])
def test_memory_is_linear_in_the_length(options):
    model = build(
        f"{X}input keep: bool[B, T]\nattention(x, 2, window_size=8, mask=keep, {options})", "float32"
    )
    for measure in (peak_activations, saved_activations):
        short, long = (measure(model, [torch.randn(1, n, 12), torch.ones(1, n).bool()]) for n in (512, 2048))
        assert long < 4.2 * short


def test_traced_compiled_and_exported_models_take_any_length():
    model = build(X + "attention(3, causal=True, window_size=4, rope=True)", "float32")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    others = [torch.fx.symbolic_trace(model), compiled, netdsl.exported_program(model).module()]
    for x in (torch.randn(2, 5, 12), torch.randn(2, 90, 12)):
        torch.testing.assert_close([other(x) for other in others], [model(x)] * 3)
    assert model(torch.randn(0, 90, 12)).shape == (0, 90, 12)
