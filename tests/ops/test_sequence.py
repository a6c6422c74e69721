from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock, load_balancing_loss_func
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import netdsl
from tests.generation.support import build_pair
from tests.ops.attention_oracles import FLOAT32, causal_bias, filled_from, randn, with_stacked_experts
from tests.support import assert_same, build, codes

X = "input x: [B, T, 12]\n"
GELU_TANH = partial(F.gelu, approximate="tanh")


def affine(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def gated(block, activation, x):
    return affine(block.down, activation(affine(block.gate, x)) * affine(block.up, x))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(3, 12), (2, 5, 12)])
def test_swiglu_is_exactly_its_formula(dtype, bias, shape):
    model = build(f"swiglu(19, bias={bias})", dtype, input_shape=("B", *shape[1:]))
    x = randn(*shape).to(getattr(torch, dtype))
    formula = partial(gated, model.n0, F.silu)
    assert_same(model, formula, x, rtol=0, atol=0)
    gradients = [torch.autograd.grad(f(x).square().sum(), list(model.parameters())) for f in (model, formula)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert torch.equal(model.train()(x), formula(x))
    assert sum(weight.numel() for weight in model.parameters()) == 3 * 12 * 19 + bias * (2 * 19 + 12)


@pytest.mark.parametrize(
    ("call", "activation"),
    [("geglu(19)", F.gelu), ('geglu(19, approximate="tanh")', GELU_TANH), ("reglu(19)", F.relu)],
)
def test_other_gates(call, activation):
    model = build(X + call)
    assert_same(model, partial(gated, model.n0, activation), randn(2, 5, 12))


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("gelu", F.gelu),
        ("gelu_tanh", GELU_TANH),
        ("relu", F.relu),
        ("silu", F.silu),
        ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    ],
)
def test_feed_forward_activations(name, activation):
    model = build(X + f'feed_forward(19, activation="{name}", dropout=0.5)')
    assert_same(model, lambda x: affine(model.n0.down, activation(affine(model.n0.up, x))), randn(2, 5, 12))


def test_feed_forward_drops_hidden_units_in_training():
    model = build(X + "feed_forward(19, dropout=0.5)").train()
    assert_same(model, lambda x: model.n0.down(F.dropout(F.gelu(model.n0.up(x)), 0.5)), randn(2, 5, 12))


def test_equalized_feed_forward_scales_by_fan_in():
    model = build(X + "feed_forward(19, equalized=True, bias=False)")
    up, down = model.n0.up.weight / 12**0.5, model.n0.down.weight / 19**0.5
    assert_same(model, lambda x: F.gelu(x @ up.T) @ down.T, randn(2, 5, 12))


def test_moe_matches_mixtral():
    model = build(X + 'moe(5, 7, expert_kind="swiglu", bias=False)')
    config = transformers.MixtralConfig(hidden_size=12, intermediate_size=7, num_local_experts=5)
    mixtral = filled_from(with_stacked_experts(model.n0.state_dict()), MixtralSparseMoeBlock(config))
    assert_same(model, mixtral, randn(2, 9, 12), **FLOAT32)


def test_sigmoid_routing_with_a_shared_expert_matches_deepseek():
    model = build(
        X + 'moe(6, 7, 3, expert_kind="swiglu", bias=False, scoring="sigmoid", routed_scaling_factor=2.5)'
        " + swiglu(7)"
    )
    config = transformers.DeepseekV3Config(
        hidden_size=12,
        moe_intermediate_size=7,
        n_routed_experts=6,
        num_experts_per_tok=3,
        n_group=1,
        topk_group=1,
    )
    state = with_stacked_experts(model.n0.state_dict()) | {"gate.e_score_correction_bias": torch.zeros(6)}
    state |= {f"shared_experts.{name}_proj.weight": layer.weight for name, layer in model.n1.named_children()}
    assert_same(model, filled_from(state, DeepseekV3MoE(config)), randn(2, 9, 12), **FLOAT32)


def test_plain_experts_match_a_loop_over_tokens():
    model = build('input: [B, 12]\nmoe(9, 7, activation="relu")')

    def one_token(x):
        scores, chosen = model.n0.router(x).softmax(0).topk(2)
        experts = [model.n0.experts[index] for index in chosen]
        return scores / scores.sum() @ torch.stack([expert.down(expert.up(x).relu()) for expert in experts])

    # Three tokens leave some of the nine experts idle.
    assert_same(model, lambda x: torch.stack([one_token(token) for token in x]), randn(3, 12))


def test_experts_see_only_their_own_tokens():
    model, seen = build(X + "moe(5, 7)"), []
    for expert in model.n0.experts:
        expert.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    x = randn(2, 9, 12)
    model(x)
    assert seen == model.n0.router(x).topk(2).indices.flatten().bincount(minlength=5).tolist()


@pytest.mark.parametrize("normalize", [False, True])
def test_hopfield_repeats_its_update_rule(normalize):
    model = build(X + f"hopfield(7, beta=0.4, steps=3, normalize={normalize})")
    norm = nn.LayerNorm(12, elementwise_affine=False) if normalize else nn.Identity()
    stored = model.n0.stored

    def oracle(x):
        for _ in range(3):
            x = F.scaled_dot_product_attention(norm(x), norm(stored), stored, scale=0.4)
        return x

    assert_same(model, oracle, randn(2, 5, 12))


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_transformer_block_matches_torchs_encoder_layer(post_norm, bias):
    model = build(
        X + "input keep: bool[B, T]\n"
        f'transformer_block(x, 3, mlp_ratio=1.5, activation="relu", eps=0.1, mask=keep, '
        f"post_norm={post_norm}, bias={bias})"
    )
    layer = nn.TransformerEncoderLayer(
        12, 3, 18, layer_norm_eps=0.1, batch_first=True, norm_first=not post_norm, bias=bias
    )
    state = model.n0.state_dict()
    for kind in ["weight", "bias"][: 1 + bias]:
        state[f"attn.in_proj_{kind}"] = torch.cat([state.pop(f"attn.{name}_proj.{kind}") for name in "qkv"])
    renames = ("attn", "self_attn"), ("o_proj", "out_proj"), ("ffn.up", "linear1"), ("ffn.down", "linear2")
    filled_from(state, layer, *renames)
    keep = torch.arange(5) < torch.tensor([[3], [5]])
    assert_same(model, lambda x, keep: layer(x, src_key_padding_mask=~keep), randn(2, 5, 12), keep)


def test_transformer_block_matches_a_gemma_layer():
    model = build(
        X + 'transformer_block(3, hidden=17, ffn_kind="geglu", activation="gelu_tanh", norm="rms_norm", '
        "eps=0.1, zero_centered=True, kv_heads=1, head_dim=6, causal=True, rope=True, bias=False)"
    )
    sizes = {"hidden_size": 12, "intermediate_size": 17, "num_attention_heads": 3, "head_dim": 6}
    config = transformers.GemmaConfig(
        **sizes, num_key_value_heads=1, rms_norm_eps=0.1, attn_implementation="eager"
    )
    renames = [("attn", "self_attn"), (r"ffn\.(\w+)", r"mlp.\1_proj")]
    renames += [("norm1", "input_layernorm"), ("norm2", "post_attention_layernorm")]
    layer = filled_from(model.n0, gemma.GemmaDecoderLayer(config, 0), *renames)
    x = randn(2, 5, 12)
    angles = gemma.GemmaRotaryEmbedding(config)(x, torch.arange(5)[None])
    assert_same(model, lambda x: layer(x, causal_bias(5), position_embeddings=angles), x, **FLOAT32)


def test_layer_scale_weighs_both_branches():
    source = X + "transformer_block(3, layer_scale=True, layer_scale_init=0.25)"
    fresh, block = netdsl.loads(source).build().n0, build(source).n0
    assert fresh.scale1.weight.tolist() == fresh.scale2.weight.tolist() == [0.25] * 12

    def oracle(x):
        x = x + block.scale1.weight * block.attn(block.norm1(x))
        return x + block.scale2.weight * block.ffn(block.norm2(x))

    assert_same(block, oracle, randn(2, 5, 12))


def test_transformer_block_hands_every_option_to_its_attention():
    options = (
        'kv_heads=1, head_dim=8, qk_norm="rms_norm", eps=0.1, scale=0.4, logit_softcap=3, equalized=True, '
        "qkv_bias=False, k_bias=True, out_bias=False, window_size=4, rope=True, rope_dim=6, rope_theta=9, "
        "rope_interleaved=True, rope_scale=3, rope_original_length=20, "
    )
    for more in (
        'rope_scaling="llama3", rope_low_freq_factor=2, rope_high_freq_factor=5, alibi=True, causal=True',
        'rope_scaling="yarn", rope_beta_fast=2, rope_beta_slow=0.5, rope_truncate=False, dropout=0.5, '
        "rope_attention_factor=2, relative_position_bias=True, spatial_shape=(2, 3)",
    ):
        inner = build(f"input: [B, 6, 12]\ntransformer_block(3, {options}{more})").n0.attn
        alone = filled_from(inner, build(f"input: [B, 6, 12]\nattention(3, {options}{more})").n0)
        assert_same(inner.train(), alone.train(), randn(2, 6, 12))


@pytest.mark.parametrize(("ratio", "hidden"), [("4", 48), ("8 / 3", 32), ("2.3", 27)])
def test_mlp_ratio_rounds_down(ratio, hidden):
    assert build(X + f"transformer_block(3, mlp_ratio={ratio})").n0.ffn.up.out_features == hidden


@pytest.mark.parametrize(
    "call",
    ["swiglu(5)", "feed_forward(5)", "moe(3, 5)", "hopfield(5)", "feature_scale()", "transformer_block(2)"],
)
def test_widths_are_inferred_backwards(call):
    assert build(f"{X}output: [B, T, 14]\nlinear()\n{call}").n0.out_features == 14


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("input: [B, 3, 8, 8]\nswiglu(5)", ["E_CONSTRAINT"]),
        (X + "swiglu()", ["E_ARGUMENT"]),
        (X + "swiglu(0)", ["E_ARGUMENT"]),
        (X + "swiglu(2147483648)", ["E_ARGUMENT"]),
        (X + "swiglu(5, True)", ["E_ARGUMENT"]),
        (X + "moe(2, 5, 3)", ["E_CONSTRAINT"]),
        (X + 'moe(3, 5, expert_kind="swiglu", activation="relu")', ["E_ARGUMENT"]),
        (X + 'moe(3, 5, expert_kind="swiglu", activation="silu")', []),
        (X + "transformer_block(5)", ["E_CONSTRAINT"]),
        (X + "transformer_block(3, mlp_ratio=0.01)", ["E_CONSTRAINT"]),
        (X + "transformer_block(3, mlp_ratio=2, hidden=7)", ["E_ARGUMENT"]),
        (X + "transformer_block(3, zero_centered=True)", ["E_ARGUMENT"]),
        (X + "transformer_block(3, layer_scale_init=0.1)", ["E_ARGUMENT"]),
    ],
)
def test_refusals(source, expected):
    assert codes(source) == expected


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_one_expert_has_a_constant_weight_and_the_gradient_of_its_log_score(scoring):
    model = build(f'input: [B, 12]\nmoe(3, 7, 1, scoring="{scoring}", routed_scaling_factor=2.0)')
    layer, x = model.n0, randn(9, 12)
    scores = layer.router(x).softmax(-1) if scoring == "softmax" else layer.router(x).sigmoid()
    best, chosen = scores.max(-1)
    results = torch.stack([2 * layer.experts[expert](token) for expert, token in zip(chosen, x, strict=True)])
    torch.testing.assert_close(model(x), results)
    losses = model(x).sum(), (best.log() * results.sum(-1).detach()).sum()
    ours, theirs = (torch.autograd.grad(loss, layer.router.weight)[0] for loss in losses)
    torch.testing.assert_close(ours, theirs)
    assert ours.any()


@pytest.mark.parametrize("top_k", [1, 3])
def test_moe_without_renormalising_matches_qwen(top_k):
    model = build(X + f'moe(5, 7, {top_k}, expert_kind="swiglu", bias=False, norm_topk_prob=False)')
    config = transformers.Qwen3MoeConfig(
        hidden_size=12,
        moe_intermediate_size=7,
        num_experts=5,
        num_experts_per_tok=top_k,
        norm_topk_prob=False,
    )
    qwen = filled_from(with_stacked_experts(model.n0.state_dict()), Qwen3MoeSparseMoeBlock(config))
    assert_same(model, qwen, randn(2, 9, 12), **FLOAT32)


def test_sigmoid_scores_without_renormalising_match_a_loop_over_tokens():
    model = build(
        'input: [B, 12]\nmoe(4, 7, scoring="sigmoid", norm_topk_prob=False, routed_scaling_factor=3)'
    )

    def one_token(x):
        scores, chosen = model.n0.router(x).sigmoid().topk(2)
        return 3 * scores @ torch.stack([model.n0.experts[index](x) for index in chosen])

    assert_same(model, lambda x: torch.stack([one_token(token) for token in x]), randn(3, 12))


BALANCED = """
input x: [B, T, 12]
input keep: bool[B, T]
output y
output loss
output masked
routers = []
for _ in range(2):
    x, logits = moe(x, 5, 7, return_logits=True, name="moe")
    routers += [logits]
y = x
loss = balancing_loss(routers, 2)
masked = balancing_loss(routers, 2, mask=keep)
"""


def test_the_balancing_loss_is_mixtrals():
    model, keep = build(BALANCED), torch.rand(2, 9) < 0.6

    def oracle(x, keep):
        routers = []
        for layer in model.moe:
            routers.append(F.linear(x, layer.router.weight).flatten(0, 1))
            x = layer(x)
        return x, *(load_balancing_loss_func(tuple(routers), 5, 2, mask).double() for mask in (None, keep))

    x = randn(2, 9, 12)
    for each in (model, torch.fx.symbolic_trace(model)):
        assert_same(each, oracle, x, keep, **FLOAT32)
    torch.testing.assert_close(netdsl.freeze(model)(x, keep), model(x, keep))
    assert model(x, torch.zeros_like(keep))["masked"] == 0 == model(x[:0], keep[:0])["loss"]


def test_steps_give_the_routers_logits():
    plain, model = build_pair(
        X + "output y\noutput z\ny, z = moe(5, 7, norm_topk_prob=False, return_logits=True)"
    )
    x = randn(2, 1, 12)
    torch.testing.assert_close(model.step(x, model.new_cache()), plain(x))
