import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netdsl
from tests.ops.attention_oracles import heads_of, joined, looped_attention, looped_layer, randn
from tests.support import assert_same, build, codes, diagnostics

X = "input x: [B, T, 12]\n"
PAIR = X + "input context: [B, S, 7]\n"
KEEP = torch.tensor([[True, True, True, False, False], [False, True, True, True, True]])


def multihead_attention(layer, heads, context_width):
    oracle = nn.MultiheadAttention(
        12, heads, kdim=context_width, vdim=context_width, batch_first=True
    ).double()
    projections = {name: getattr(layer, f"{name}_proj") for name in "qkv"}
    state = {f"{name}_proj_weight": projection.weight for name, projection in projections.items()}
    if context_width == 12:
        state = {"in_proj_weight": torch.cat(list(state.values()))}
    state["in_proj_bias"] = torch.cat([projection.bias for projection in projections.values()])
    oracle.load_state_dict(state | layer.o_proj.state_dict(prefix="out_proj."))
    return oracle


@pytest.mark.parametrize("causal", [False, True])
def test_attention_matches_multihead_attention(causal):
    model = build(X + f"attention(3, causal={causal})")
    oracle = multihead_attention(model.n0, 3, 12)
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    assert_same(model, lambda x: oracle(x, x, x, attn_mask=hidden)[0], randn(2, 5, 12))


def test_cross_attention_with_padding_matches_multihead_attention():
    model = build(PAIR + "input keep: bool[B, S]\ncross_attention(x, context, 3, mask=keep)")
    oracle = multihead_attention(model.n0, 3, 7)
    inputs = randn(2, 3, 12), randn(2, 5, 7), KEEP
    assert_same(model, lambda x, context, keep: oracle(x, context, context, ~keep)[0], *inputs)


@pytest.mark.parametrize(
    ("arguments", "reference"),
    [
        ("kv_heads=2", {"kv_heads": 2}),
        ("head_dim=5, scale=0.7", {"scale": 0.7}),
        ("window_size=2", {"sees": lambda b, t, s: abs(t - s) <= 1}),
        ("window_size=3, causal=True", {"sees": lambda b, t, s: t - 2 <= s <= t}),
        ('qk_norm="l2_norm", scale=9', {"prepare": lambda x: F.normalize(x, dim=-1), "scale": 9}),
        ("logit_softcap=0.5", {"score": lambda value, *_: 0.5 * torch.tanh(2 * value)}),
        ("alibi=True", {"score": lambda value, b, h, t, s: value - abs(t - s) / 4 ** (h + 1)}),
        ("equalized=True, k_bias=False", {}),
    ],
)
def test_attention_options_match_a_loop(arguments, reference):
    model = build(X + f"attention(4, {arguments})")
    assert_same(model, lambda x: looped_layer(model.n0, x, x, 4, **reference), randn(2, 5, 12))


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("mask_axes", ["B, T", "B, T, T", "B, 1, T"])
@pytest.mark.parametrize("bias_axes", ["B, 4, T, T", "B, T, T", "B, 1, 1, T"])
def test_masks_and_biases_combine_with_causality(cap, mask_axes, bias_axes):
    model = build(
        f"{X}input keep: bool[{mask_axes}]\ninput extra: [{bias_axes}]\n"
        f"attention(x, 4, kv_heads=2, causal=True, logit_softcap={cap}, mask=keep, score_bias=extra)"
    )
    sizes = {"B": 2, "T": 5, "4": 4, "1": 1}
    keep, extra = [randn(*[sizes[axis] for axis in axes.split(", ")]) for axes in (mask_axes, bias_axes)]

    def oracle(x, keep, extra):
        keep = (keep[:, None] if keep.dim() == 2 else keep).expand(2, 5, 5)
        extra = (extra[:, None] if extra.dim() == 3 else extra).expand(2, 4, 5, 5)

        def score(value, *at):
            return (cap * torch.tanh(value / cap) if cap else value) + extra[at]

        return looped_layer(model.n0, x, x, 4, 2, sees=lambda b, t, s: s <= t and keep[b, t, s], score=score)

    assert_same(model, oracle, randn(2, 5, 12), keep > 0, extra)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("options", ["", "causal=True", "alibi=True", "logit_softcap=30", "dropout=0.5"])
@pytest.mark.parametrize(("port", "kind", "fill"), [("mask", "bool", False), ("score_bias", "", -math.inf)])
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(dtype, options, port, kind, fill):
    model = build(f"{X}input m: {kind}[B, T, T]\nattention(x, 3, {port}=m, bias=False, {options})", dtype)
    x = randn(2, 5, 12).to(getattr(torch, dtype)).requires_grad_()
    out = model.train()(x, torch.full((2, 5, 5), fill, dtype=torch.bool if kind else x.dtype))
    out.sum().backward()
    assert not out.any()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("options", ["", "window_size=3", "logit_softcap=5"])
def test_dropout_acts_only_in_training(options):
    model, plain = build(X + f"attention(3, dropout=0.5, {options})"), build(X + f"attention(3, {options})")
    x = randn(2, 5, 12)
    torch.testing.assert_close(model(x), plain(x))
    assert not torch.allclose(model.train()(x), plain(x))


@pytest.mark.parametrize(
    ("arguments", "biased"),
    [
        ("", "qkvo"),
        ("k_bias=False", "qvo"),
        ("qkv_bias=False", "o"),
        ("qkv_bias=False, k_bias=True, out_bias=False", "k"),
        ("bias=False, qkv_bias=True, k_bias=True, out_bias=True", ""),
    ],
)
def test_bias_flags_choose_the_projections(arguments, biased):
    keys = build(X + f"attention(3, {arguments})").n0.state_dict()
    assert "".join(key[0] for key in keys if key.endswith(".bias")) == biased


def test_joint_attention_is_one_softmax_over_both_streams():
    model = build(
        PAIR + 'output a\noutput b\na, b = joint_attention(x, context, 3, qk_norm="rms_norm", eps=0.1)'
    )

    def oracle(x, context):
        streams = [(model.n0.main, x), (model.n0.context, context)]

        def both(name):
            parts = [heads_of(getattr(layer, f"{name}_proj")(tokens), 3) for layer, tokens in streams]
            if name != "v":
                gains = [getattr(layer, f"{name}_norm").weight for layer, _ in streams]
                parts = [F.rms_norm(part, [4], gain, 0.1) for part, gain in zip(parts, gains, strict=True)]
            return torch.cat(parts, dim=2)

        mixed = joined(looped_attention(*map(both, "qkv")))
        return model.n0.main.o_proj(mixed[:, :5]), model.n0.context.o_proj(mixed[:, 5:])

    assert_same(model, oracle, randn(2, 5, 12), randn(2, 3, 7))


def test_scaled_dot_product_groups_heads():
    model = build(
        "input q: [B, 4, T, 3]\ninput k: [B, 2, T, 3]\ninput v: [B, 2, T, 7]\n"
        "scaled_dot_product(q, k, v, causal=True, scale=0.9)"
    )
    inputs = randn(2, 4, 5, 3), randn(2, 2, 5, 3), randn(2, 2, 5, 7)
    assert_same(model, lambda *qkv: looped_attention(*qkv, sees=lambda b, t, s: s <= t, scale=0.9), *inputs)


def test_scaled_dot_product_works_without_an_axis_of_heads():
    model = build(
        "input q: [B, T, 3]\ninput k: [B, S, 3]\ninput v: [B, S, 7]\ninput keep: bool[B, S]\n"
        "scaled_dot_product(q, k, v, mask=keep)"
    )

    def oracle(q, k, v, keep):
        return looped_attention(q[:, None], k[:, None], v[:, None], sees=lambda b, t, s: keep[b, s])[:, 0]

    assert_same(model, oracle, randn(2, 4, 3), randn(2, 5, 3), randn(2, 5, 7), KEEP)


def test_fewer_queries_than_keys_are_the_last_positions():
    kernel = build(X + "attention(3, causal=True, window_size=3, alibi=True)").n0.kernel
    q, k, v = randn(3, 2, 3, 6, 4)
    torch.testing.assert_close(kernel(q[:, :, -2:], k, v), kernel(q, k, v)[:, :, -2:])


@pytest.mark.parametrize("options", ["causal=True", "kv_heads=1, rope=True", "window_size=2", "alibi=True"])
def test_attention_runs_on_the_fused_kernel(options):
    model = build(X + f"attention(3, {options})", "float32")
    with torch.profiler.profile() as profile:
        model(torch.randn(2, 5, 12))
    assert any("flash_attention" in event.name for event in profile.events())


def test_plain_attention_brings_no_optional_code():
    source = netdsl.loads(X + "attention(3, causal=True)").to_python()
    assert not [name for name in ("Rotary", "Masked", "Alibi", "RMSNorm", "Equalized") if name in source]


@pytest.mark.parametrize(
    ("line", "width"),
    [
        ("attention(linear(), 3)", 12),
        ("cross_attention(linear(), x, 2)", 12),
        ("latent_attention(linear(), 3, 5)", 12),
        ("rope(linear(), 2)", 12),
        ("scaled_dot_product(x, x, linear())", 12),
    ],
)
def test_widths_are_inferred_backwards(line, width):
    assert build(f"{X}output: [B, T, {width}]\n{line}").n0.out_features == width


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        (X + "attention(5)", "E_CONSTRAINT", "5 heads"),
        (X + "attention(4, kv_heads=3)", "E_CONSTRAINT", "cannot share 3"),
        (X + "attention(4, rope=True)", "E_CONSTRAINT", "pairs"),
        (X + "attention(3, rope=True, rope_dim=6)", "E_CONSTRAINT", "too few"),
        (X + "attention(3, rope_theta=500)", "E_ARGUMENT", "rope=True"),
        (X + "attention(3, rope=True, rope_scale=2)", "E_ARGUMENT", "rope_scaling"),
        (X + 'attention(3, rope=True, rope_scaling="yarn", rope_beta_slow=40)', "E_ARGUMENT", "below"),
        (X + "attention(3, eps=0.1)", "E_ARGUMENT", "qk_norm"),
        (X + "attention(3, relative_position_bias=True)", "E_ARGUMENT", "grid"),
        ("input: [B, 7, 12]\nattention(3, rope=True, spatial_shape=(2, 3))", "E_CONSTRAINT", "6 cells"),
        ("input: [B, 6, 12]\nrope(6, spatial_shape=(2, 3))", "E_CONSTRAINT", "each axis"),
        ("input: [B, 3, T, 8]\nrope(2)", "E_CONSTRAINT", "3 heads"),
        (X + "input keep: [B, T]\nattention(x, 3, mask=keep)", "E_DTYPE", "bool"),
        (X + "input keep: bool[B, S]\nattention(x, 3, mask=keep)", "E_CONSTRAINT", "keys"),
        (X + "attention(x, 3, score_bias=relative_bias(x, 2))", "E_CONSTRAINT", "heads"),
        (X + "relative_bias(2, max_distance=8)", "E_CONSTRAINT", "max_distance"),
        (X + "relative_bias(2, buckets=3)", "E_CONSTRAINT", "4 buckets"),
        (X + "latent_attention(3, 5, qk_rope_head_dim=3)", "E_CONSTRAINT", "pairs"),
        (X + "latent_attention(3, 5, rope_theta=500)", "E_ARGUMENT", "qk_rope_head_dim"),
        (PAIR + "scaled_dot_product(x, context, context)", "E_CONSTRAINT", "7 features"),
        (
            X + "input k: [B, S, 12]\nscaled_dot_product(x, k, k, causal=True)",
            "E_CONSTRAINT",
            "equal lengths",
        ),
    ],
)
def test_refusals_name_their_cause(source, code, words):
    assert codes(source) == [code]
    assert words in diagnostics(source)[0].message


def test_layers_that_differ_only_in_their_options_keep_their_own_weights():
    model = build(
        X + "def pair(x, eps):\n    for _ in range(2):\n"
        '        attention(3, qk_norm="rms_norm", eps=eps, name="layers")\npair(0.1)\npair(0.2)'
    )
    norms = [module for name, module in model.named_modules() if name.endswith("_norm")]
    assert [norm.eps for norm in norms] == [0.1] * 4 + [0.2] * 4


def test_an_explicit_head_width_frees_the_number_of_heads():
    assert netdsl.loads(X + "attention(5, head_dim=2, bias=False)").parameter_count == 4 * 12 * 10


@pytest.mark.parametrize(
    ("options", "dtype", "shares"),
    [("", "bfloat16", True), ("", "float32", False), ("window_size=2", "bfloat16", False)],
)
def test_off_the_cpu_key_heads_are_shared_only_where_the_fused_kernel_can(options, dtype, shares):
    calls = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), keywords=None):
            if function is F.scaled_dot_product_attention:
                calls.append((keywords["enable_gqa"], args[1].shape[1]))
            return function(*args, **(keywords or {}))

    model = build(X + f"attention(3, kv_heads=1, causal=True, {options})", dtype).to("meta")
    with Watching():
        model(torch.empty(2, 5, 12, dtype=getattr(torch, dtype), device="meta"))
    assert calls == [(True, 1) if shares else (False, 3)]
