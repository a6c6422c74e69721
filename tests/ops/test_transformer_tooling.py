"""The attention, sequence and embedding operators work with torch's tools."""

import copy
import pickle

import pytest
import torch

import netdsl
from tests.support import build

TOKENS = "input x: [B, T, 12]\ninput keep: bool[B, T]\n"
PROGRAMS = {
    "decoder": TOKENS
    + 'pos_embed(64)\nattention(3, kv_heads=1, causal=True, rope=True, qk_norm="rms_norm")\n'
    "attention(3, mask=keep)\nswiglu(7)\nfeed_forward(7)\ncls_token()",
    "scaled rope": TOKENS + 'rope(3, rope_scaling="ntk", rope_scale=2)\n'
    'rope(rope_scaling="llama3", rope_scale=2, rope_interleaved=True)\n'
    'attention(2, mask=keep, rope=True, rope_dim=4, rope_scaling="yarn", rope_scale=2, qk_norm="l2_norm")',
    "biases": TOKENS
    + "attention(x, 3, mask=keep, score_bias=relative_bias(x, 3), alibi=True, window_size=3)\n"
    "attention(3, kv_heads=1, causal=True, logit_softcap=5)",
    "grid": "input x: [B, 6, 12]\ninput keep: bool[B, 6]\n"
    "attention(x, 3, mask=keep, rope=True, relative_position_bias=True, spatial_shape=(2, 3))",
    "variants": TOKENS + "a, b = joint_attention(x, x, 3)\ncross_attention(a, b, 2, mask=keep)\n"
    "h = latent_attention(3, 5, qk_rope_head_dim=2)\nscaled_dot_product(h, x, x)",
    "experts": TOKENS + "transformer_block(3, mask=keep, layer_scale=True)\nmoe(4, 7)\nhopfield(5)",
    "features": TOKENS + "sinusoidal_positions()\nattention(3, mask=keep)\nfourier_features(2, scale=0.1)\n"
    "pool_tokens()\nsinusoidal_embed(16)",
}
pytestmark = pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)


def inputs(batch=2, length=6):
    torch.manual_seed(0)
    return torch.randn(batch, length, 12), torch.rand(batch, length) > 0.3


def test_copies_agree(source):
    model = build(source, "float32")
    emptied = netdsl.loads(source).build(device="meta").to_empty(device="cpu").eval()
    emptied.load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), emptied):
        torch.testing.assert_close(other(*inputs()), model(*inputs()))


def test_low_precision_runs_both_ways(source):
    x, keep = inputs()
    model = build(source, "float32")
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x, keep)
    out.float().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    halved = model.half()(x.half(), keep)
    assert halved.dtype == torch.float16
    assert halved.isfinite().all()


def test_compiles_to_one_graph(source):
    torch.compiler.reset()
    model = build(source, "float32")
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend="eager")(*inputs()), model(*inputs())
    )


def test_exports_with_free_sizes(source):
    model = build(source, "float32")
    free = dict.fromkeys([0, 1] if TOKENS in source else [0], torch.export.Dim.DYNAMIC)
    exported = torch.export.export(model, inputs(), dynamic_shapes=(free, free)).module()
    other = inputs(3, 9 if TOKENS in source else 6)
    torch.testing.assert_close(exported(*other), model(*other))


def test_traces_symbolically(source):
    model = build(source, "float32")
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(*inputs()), model(*inputs()))
