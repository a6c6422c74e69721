import pytest
import torch
from netdsl.ops.impl.delta_rule import delta_scan
from netdsl.ops.impl.state_space import selective_scan

import netdsl
from tests.support import assert_same, build, codes

LAYERS = [
    "mamba2(d_state=5, heads=3, head_dim=8, chunk_size=4)",
    "gated_delta_attention(3, chunk_size=4)",
    'gated_delta_attention(3, decay_kind="head", chunk_size=4)',
]
# transformers scans in float32 whatever the model's dtype.
TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def weights_of(model):
    return {key.removeprefix("n0."): value for key, value in model.state_dict().items()}


def joined_convolutions(weights):
    return torch.cat([weights.pop(f"{name}_conv1d.weight") for name in "qkv"])


def selective_recurrence(x, write, read, log_decay, state):
    readings = []
    for t in range(x.shape[1]):
        state = log_decay[:, t, :, :, None].exp() * state + write[:, t, :, :, None] * x[:, t, :, None]
        readings.append((read[:, t, :, :, None] * state).sum(-2))
    return torch.stack(readings, dim=1), state


def delta_recurrence(q, k, v, beta, log_decay, state):
    readings = []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = log_decay[:, t, :, :, None].exp() * state
        state = state + key * (beta[:, t] * (v[:, t] - (key * state).sum(-2)))[:, :, None]
        readings.append((q[:, t, :, :, None] * state).sum(-2))
    return torch.stack(readings, dim=1), state


@pytest.mark.parametrize("chunk_size", [1, 4, 7, 16])
@pytest.mark.parametrize("rate", [0, 1, 500], ids=["no decay", "mild decay", "steep decay"])
class TestScansMatchTheirRecurrence:
    def test_selective_scan(self, chunk_size, rate):
        torch.manual_seed(0)
        inputs = (randn(2, 14, 3, 4), *randn(2, 2, 14, 1, 5), -rate * randn(2, 14, 3, 1).abs())

        def chunked(*tensors):
            return selective_scan(*tensors[:-1], chunk_size, tensors[-1])

        assert_same(chunked, selective_recurrence, *inputs, randn(2, 3, 5, 4))

    @pytest.mark.parametrize("decays", [1, 4], ids=["by head", "by channel"])
    def test_delta_scan(self, chunk_size, rate, decays):
        torch.manual_seed(0)
        q, k, v = randn(3, 2, 14, 3, 4) / 2
        inputs = (q, k, v, randn(2, 14, 3, 1).sigmoid(), -rate * randn(2, 14, 3, decays).abs())

        def chunked(*tensors):
            return delta_scan(*tensors[:-1], chunk_size, tensors[-1])

        assert_same(chunked, delta_recurrence, *inputs, randn(2, 3, 4, 4))


@pytest.mark.parametrize("bias", [False, True])
def test_mamba2_matches_transformers(bias):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    layer = f"mamba2(d_state=5, d_conv=3, expand=3, heads=2, head_dim=9, chunk_size=4, bias={bias})"
    model = build(f"input: [B, T, 6]\n{layer}", dtype="float32")
    sizes = {"hidden_size": 6, "state_size": 5, "conv_kernel": 3, "expand": 3, "num_heads": 2, "head_dim": 9}
    oracle = Mamba2Mixer(Mamba2Config(**sizes, n_groups=1, chunk_size=8, use_bias=bias), layer_idx=0).eval()
    oracle.load_state_dict(weights_of(model))
    assert_same(model, oracle, torch.randn(2, 11, 6), **TOLERANCES)


def test_head_decay_matches_qwen3_next():
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    layer = 'gated_delta_attention(3, head_dim=5, decay_kind="head", chunk_size=4, eps=0.01)'
    model = build(f"input: [B, T, 7]\n{layer}", dtype="float32")
    sizes = {f"linear_num_{part}_heads": 3 for part in ("key", "value")}
    sizes |= {f"linear_{part}_head_dim": 5 for part in ("key", "value")}
    oracle = Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=7, rms_norm_eps=0.01, **sizes), layer_idx=0)
    weights = weights_of(model)

    def interleaved_by_head(names):
        return torch.cat([weights.pop(f"{name}_proj.weight").view(3, -1, 7) for name in names], 1).view(-1, 7)

    renamed = {
        "in_proj_qkvz.weight": interleaved_by_head("qkvg"),
        "in_proj_ba.weight": interleaved_by_head("ba"),
        "conv1d.weight": joined_convolutions(weights),
        "norm.weight": weights.pop("o_norm.weight"),
        "out_proj.weight": weights.pop("o_proj.weight"),
    }
    oracle.load_state_dict(weights | renamed)
    assert_same(model, oracle, torch.randn(2, 11, 7), **TOLERANCES)


def test_channel_decay_matches_kimi_linear():
    from transformers.models.kimi_linear.modeling_kimi_linear import (
        KimiLinearConfig,
        KimiLinearDeltaAttention,
    )

    model = build("input: [B, T, 7]\ngated_delta_attention(3, head_dim=5, chunk_size=4)", dtype="float32")
    config = KimiLinearConfig(rms_norm_eps=1e-6)
    config.hidden_size, config.linear_num_heads, config.linear_head_dim = 7, 3, 5
    oracle = KimiLinearDeltaAttention(config, layer_idx=0)
    weights = weights_of(model)
    weights["conv1d.weight"] = joined_convolutions(weights)
    weights["A_log"] = weights["A_log"].view(1, 1, 3, 1)
    for key in ("A_log", "dt_bias", "f_a_proj.weight", "f_b_proj.weight"):
        weights[f"forget_gate.{key}"] = weights.pop(key)
    oracle.load_state_dict(weights)
    assert_same(model, oracle, torch.randn(2, 11, 7), **TOLERANCES)


@pytest.mark.parametrize("layer", LAYERS)
def test_one_exported_program_takes_any_length(layer):
    model = build(f"input: [B, T, 12]\n{layer}")
    dims = {0: torch.export.Dim("B"), 1: torch.export.Dim("T")}
    exported = torch.export.export(model, (randn(2, 11, 12),), dynamic_shapes=(dims,)).module()
    for length in (1, 4, 19):
        x = randn(3, length, 12)
        torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize("layer", LAYERS)
def test_runs_traced_and_under_autocast(layer):
    model = build(f"input: [B, T, 12]\n{layer}", dtype="float32")
    x = torch.randn(2, 11, 12)
    torch.testing.assert_close(torch.fx.symbolic_trace(model.n0)(x), model(x))
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x)
    torch.testing.assert_close(out.float(), model(x), rtol=0.1, atol=0.1)


@pytest.mark.parametrize(
    ("width", "arguments", "heads"),
    [(256, "", 8), (64, "", 2), (12, "", 8), (12, "heads=3", 3), (12, "head_dim=6", 4)],
)
def test_mamba2_fits_omitted_heads_to_the_width(width, arguments, heads):
    assert build(f"input: [B, T, {width}]\nmamba2({arguments})").n0.A_log.shape == (heads,)


@pytest.mark.parametrize(("arguments", "width"), [("heads=3, head_dim=4", 6), ("", 256), ("32", 32)])
def test_mamba2_decides_an_open_width(arguments, width):
    model = netdsl.loads(f"input: [B, T, 5]\nlinear()\nmamba2({arguments})").build(device="meta")
    assert model.n0.out_features == width


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        ("mamba2(heads=3, head_dim=4)", "E_CONSTRAINT"),
        ("mamba2(heads=5)", "E_CONSTRAINT"),
        ("mamba2(16)", "E_CONSTRAINT"),
        ("gated_delta_attention(5)", "E_CONSTRAINT"),
        ('gated_delta_attention(3, decay_kind="head", gate_rank=2)', "E_ARGUMENT"),
        ("gated_delta_attention(3, chunk_size=0)", "E_ARGUMENT"),
    ],
)
def test_refusals(layer, code):
    assert codes(f"input: [B, T, 12]\n{layer}") == [code]
