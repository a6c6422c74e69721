"""RoPE, position biases and the published attention variants, against `transformers`."""

import math

import pytest
import torch
import transformers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.swin.modeling_swin import SwinAttention, SwinRelativePositionBias
from transformers.models.t5.modeling_t5 import T5Attention

import netdsl
from tests.generation.support import build_pair, standalone
from tests.ops.attention_oracles import (
    FLOAT32,
    causal_bias,
    filled_from,
    heads_of,
    joined,
    looped_layer,
    randn,
)
from tests.support import assert_same, build, codes

X = "input x: [B, T, 32]\n"
DECODER = X + "attention(4, kv_heads=2, head_dim=16, causal=True, rope=True, bias=False, {})"
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "attn_implementation": "eager"}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 16}


def assert_same_decoder(model, attention, rotary):
    theirs = filled_from(model.n0, attention)

    def oracle(x):
        return theirs(x, rotary(x, torch.arange(19)[None]), causal_bias(19))[0]

    assert_same(model, oracle, randn(2, 19, 32), **FLOAT32)


def scaled(kind, length=None, **others):
    return {"rope_type": kind, "factor": 4.0, **others} | (
        {"original_max_position_embeddings": length} if length else {}
    )


@pytest.mark.parametrize(
    ("arguments", "rope"),
    [
        ("", {}),
        ("rope_theta=50", {"rope_theta": 50.0}),
        ('rope_scaling="linear", rope_scale=4', scaled("linear")),
        ('rope_scaling="ntk", rope_scale=4', {"rope_theta": 10000 * 4 ** (16 / 14)}),
        (
            'rope_scaling="llama3", rope_scale=4',
            scaled("llama3", 8192, low_freq_factor=1.0, high_freq_factor=4.0),
        ),
        (
            'rope_scaling="llama3", rope_scale=4, rope_original_length=64, rope_low_freq_factor=2, '
            "rope_high_freq_factor=7",
            scaled("llama3", 64, low_freq_factor=2.0, high_freq_factor=7.0),
        ),
        ('rope_scaling="yarn", rope_scale=4', scaled("yarn", 4096)),
        ('rope_scaling="yarn", rope_scale=4, rope_original_length=4', scaled("yarn", 4)),
        (
            'rope_scaling="yarn", rope_scale=4, rope_original_length=256, rope_beta_fast=16, '
            "rope_beta_slow=2, rope_truncate=False, rope_attention_factor=1.3",
            scaled("yarn", 256, beta_fast=16.0, beta_slow=2.0, truncate=False, attention_factor=1.3),
        ),
    ],
)
def test_llama_attention_with_each_scaling(arguments, rope):
    rope = {"rope_type": "default", "rope_theta": 10000.0} | rope
    config = transformers.LlamaConfig(**GROUPED, max_position_embeddings=16384, rope_parameters=rope)
    model = build(DECODER.format(arguments))
    assert_same_decoder(model, llama.LlamaAttention(config, 0), llama.LlamaRotaryEmbedding(config))


def test_qwen3_normalises_heads_before_rotating_them():
    config = transformers.Qwen3Config(**GROUPED, rms_norm_eps=0.1)
    model = build(DECODER.format('qk_norm="rms_norm", eps=0.1'))
    assert_same_decoder(model, qwen3.Qwen3Attention(config, 0), qwen3.Qwen3RotaryEmbedding(config))


def test_gemma2_caps_scores():
    config = transformers.Gemma2Config(**GROUPED, attn_logit_softcapping=3.0, query_pre_attn_scalar=4)
    model = build(DECODER.format("logit_softcap=3, scale=0.5"))
    assert_same_decoder(model, gemma2.Gemma2Attention(config, 0), gemma2.Gemma2RotaryEmbedding(config))


@pytest.mark.parametrize(("q_rank", "bias", "interleaved"), [(None, False, True), (11, True, False)])
def test_deepseek_latent_attention(q_rank, bias, interleaved):
    sizes = {"q_lora_rank": q_rank, "qk_nope_head_dim": 5, "qk_rope_head_dim": 6, "v_head_dim": 3}
    config = transformers.DeepseekV3Config(
        **SIZES,
        **sizes,
        num_key_value_heads=4,
        kv_lora_rank=7,
        attention_bias=bias,
        rope_interleave=interleaved,
    )
    arguments = ", ".join(f"{name}={size}" for name, size in sizes.items())
    model = build(X + f"latent_attention(4, 7, {arguments}, bias={bias}, rope_interleaved={interleaved})")
    attention, rotary = deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RotaryEmbedding(config)
    assert_same_decoder(model, attention, rotary)


@pytest.mark.parametrize(
    "yarn",
    [
        {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
        {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707},
        {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.3, "mscale_all_dim": 0.6},
    ],
    ids=["v3", "v2", "uneven"],
)
def test_deepseeks_yarn_is_written_as_its_config_gives_it(yarn):
    sizes = {"q_lora_rank": 11, "qk_nope_head_dim": 5, "qk_rope_head_dim": 16, "v_head_dim": 3}
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 64}
    config = transformers.DeepseekV3Config(
        **SIZES,
        **sizes,
        num_key_value_heads=4,
        kv_lora_rank=7,
        max_position_embeddings=2560,
        rope_parameters=rope | yarn,
    )
    settings = sizes | {f"rope_{name}": value for name, value in yarn.items()}
    arguments = ", ".join(f"{name}={value}" for name, value in settings.items())
    stretch = 'rope_scaling="yarn", rope_scale=40, rope_original_length=64, rope_interleaved=True'
    model = build(X + f"latent_attention(4, 7, {arguments}, {stretch})")
    attention, rotary = deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RotaryEmbedding(config)
    assert_same_decoder(model, attention, rotary)


def test_a_transformer_block_takes_deepseeks_form_of_the_attention_factor():
    block = X + 'transformer_block(4, rope=True, rope_scaling="yarn", rope_scale=8, {})'
    factor = (0.13 * math.log(8) + 1) / (0.06 * math.log(8) + 1)
    forms = "rope_mscale=1.3, rope_mscale_all_dim=0.6", f"rope_attention_factor={factor}"
    assert_same(*(build(block.format(form)) for form in forms), randn(2, 5, 32))
    assert codes(block.format("rope_mscale=1.3")) == ["E_ARGUMENT"]


def neox_rotation(x):
    config = transformers.GPTNeoXConfig(**SIZES, rotary_pct=0.5)
    cos, sin = neox.GPTNeoXRotaryEmbedding(config)(x, torch.arange(x.shape[2])[None])
    return neox.apply_rotary_pos_emb(x, x, cos, sin)[0]


def gptj_rotation(x):
    sin, cos = gptj.create_sinusoidal_positions(x.shape[2], 4)[None].chunk(2, dim=-1)
    rotated = gptj.apply_rotary_pos_emb(x[..., :4].transpose(1, 2), sin, cos).transpose(1, 2)
    return torch.cat((rotated, x[..., 4:]), dim=-1)


def qwen2_vl_rotation(x):
    rotary = qwen2_vl.Qwen2VLVisionRotaryEmbedding(
        transformers.Qwen2VLVisionConfig(embed_dim=32, num_heads=4)
    )
    cos, sin = rotary(x, torch.cartesian_prod(torch.arange(2), torch.arange(3)))
    return qwen2_vl.apply_rotary_pos_emb_vision(x.transpose(1, 2), x.transpose(1, 2), cos, sin)[0].transpose(
        1, 2
    )


@pytest.mark.parametrize(
    ("arguments", "rotation"),
    [
        ("rope_dim=4", neox_rotation),
        ("rope_dim=4, rope_interleaved=True", gptj_rotation),
        ("spatial_shape=(2, 3)", qwen2_vl_rotation),
    ],
)
def test_partial_interleaved_and_grid_rotations(arguments, rotation):
    x = randn(2, 6, 32)
    assert_same(build(f"input: [B, 4, 6, 8]\nrope({arguments})"), rotation, heads_of(x, 4), **FLOAT32)
    tokens = build(f"input: [B, 6, 32]\nrope(4, {arguments})")
    assert_same(tokens, lambda x: joined(rotation(heads_of(x, 4))), x, **FLOAT32)
    model = build(f"input: [B, 6, 32]\nattention(4, rope=True, {arguments})")
    assert_same(model, lambda x: looped_layer(model.n0, x, x, 4, prepare=rotation), x, **FLOAT32)


def complex_rotation(x, theta):
    pairs = x.shape[-1] // 2
    angles = [[t * theta ** (-i / pairs) for i in range(pairs)] for t in range(x.shape[1])]
    turned = torch.complex(*x.double().chunk(2, dim=-1)) * torch.exp(
        1j * torch.tensor(angles, dtype=torch.float64)
    )
    return torch.cat((turned.real, turned.imag), dim=-1)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-10), (torch.float16, 1e-2), (torch.bfloat16, 1e-1)]
)
def test_far_positions_keep_their_precision_after_a_cast(dtype, error):
    model = build("input: [B, T, 6]\nrope(theta=500)", "float32").to(dtype)
    x = randn(1, 5000, 6).to(dtype)
    assert not model.state_dict()
    torch.testing.assert_close(model(x).double(), complex_rotation(x, 500), atol=error, rtol=0)


def test_given_positions_replace_those_of_the_tokens():
    x = randn(2, 7, 32)
    rotated = build(X + "rope()").n0(x[:, 4:], positions=torch.arange(4, 7)[None])
    torch.testing.assert_close(rotated, complex_rotation(x, 10000)[:, 4:])


@pytest.mark.parametrize("heads", [1, 4, 6])
def test_alibi_has_blooms_slopes(heads):
    model = build(f"input: [B, T, 12]\nattention({heads}, alibi=True, causal=True)")
    alibi = build_alibi_tensor(torch.ones(1, 5), heads, torch.float64)
    options = {"sees": lambda b, t, s: s <= t, "score": lambda value, b, h, t, s: value + alibi[h, 0, s]}
    assert_same(model, lambda x: looped_layer(model.n0, x, x, heads, **options), randn(2, 5, 12), **FLOAT32)


def test_swin_attention_on_an_oblong_window():
    model = build("input: [B, 15, 32]\nattention(4, relative_position_bias=True, spatial_shape=(3, 5))")
    swin = SwinAttention(transformers.SwinConfig(attn_implementation="sdpa"), 32, 4, 3)
    swin.relative_position_bias = SwinRelativePositionBias(4, (3, 5))
    filled_from(model.n0, swin, ("kernel.*", "relative_position_bias.relative_position_bias_table"))
    assert_same(model, lambda x: swin(x)[0], randn(2, 15, 32))


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (7, 20)])
def test_relative_bias_has_the_buckets_of_t5(bidirectional, buckets, distance):
    model = build(
        X + f"relative_bias(3, buckets={buckets}, max_distance={distance}, bidirectional={bidirectional})"
    )
    config = transformers.T5Config(
        num_heads=3, relative_attention_num_buckets=buckets, relative_attention_max_distance=distance
    )
    config.is_decoder = not bidirectional
    t5 = T5Attention(config, has_relative_attention_bias=True, layer_idx=0)
    t5.relative_attention_bias.weight = model.n0.weight
    ours, theirs = model(randn(2, 150, 32)), t5.compute_bias(150, 150)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *[torch.autograd.grad(bias.square().sum(), model.n0.weight) for bias in (ours, theirs)]
    )


IDS = "input at: int64[B, T]\n"


def test_position_ids_turn_as_llamas_do():
    config = transformers.LlamaConfig(**GROUPED)
    model, at = build(DECODER.format("position_ids=at").replace(X, X + IDS)), torch.randint(99, (2, 19))
    theirs, rotary = (
        filled_from(model.n0, llama.LlamaAttention(config, 0)),
        llama.LlamaRotaryEmbedding(config),
    )
    assert_same(
        model, lambda x, at: theirs(x, rotary(x, at), causal_bias(19))[0], randn(2, 19, 32), at, **FLOAT32
    )

    def rotated(x, at):
        return llama.apply_rotary_pos_emb(x, x, *rotary(x, at))[0]

    heads = "input x: [B, 3, T, 16]\n"
    assert_same(build(f"{heads}{IDS}rope(x, position_ids=at)"), rotated, randn(2, 3, 19, 16), at, **FLOAT32)
    model = build(f"{heads}rope(x, position_ids=3 * arange(T))")
    assert_same(model, lambda x: rotated(x, 3 * torch.arange(19)[None]), randn(2, 3, 19, 16), **FLOAT32)


ROTATING = [
    "attention(x, 4, kv_heads=2, causal=True, rope=True, rope_dim=4, {})",
    "transformer_block(x, 4, causal=True, rope=True, qk_norm='zero_centered_rms_norm', {})",
    "latent_attention(x, 2, 5, qk_rope_head_dim=4, {})",
    "attention(rope(rms_norm(x), 4, {}), 4, causal=True)",
]


@pytest.mark.parametrize("layer", ROTATING)
def test_position_ids_in_steps_and_in_an_optimized_model(layer):
    source = X + IDS + layer.format("position_ids=at")
    plain, model = build_pair(source)
    x, at = randn(2, 6, 32), torch.randint(99, (2, 6))
    wanted, default = plain(x, at), build_pair(X + layer.format(""))[0](x)
    torch.testing.assert_close(plain(x, torch.arange(6).expand(2, -1)), default)
    assert not torch.allclose(wanted, default)
    for each in (model, standalone(source, plain)):
        cache, reused = each.new_cache(), at[:, :1].clone()
        steps = [each.step(x[:, :2], at[:, :2], cache)]
        steps += [each.step(x[:, [t]], reused.copy_(at[:, [t]]), cache) for t in range(2, 6)]
        torch.testing.assert_close(torch.cat(steps, 1), wanted)

    optimized = netdsl.loads(source, dtype="float64").build(optimize=True)
    optimized.load_state_dict(plain.state_dict())
    losses = wanted.square().sum(), optimized(x, at).square().sum()
    at *= 2
    pairs = zip(losses, (plain, optimized), strict=True)
    torch.testing.assert_close(*(torch.autograd.grad(loss, each.parameters()) for loss, each in pairs))


def test_position_ids_over_leading_axes():
    layer = "attention(x, 2, rope=True, position_ids=at)"
    flat = build(f"input x: [B, T, 8]\n{IDS}{layer}")
    nested = build(f"input x: [B, 3, T, 8]\ninput at: int64[B, 1, T]\nx = feature_axis(x, -1)\n{layer}")
    x, at = randn(2, 3, 5, 8), torch.randint(99, (2, 1, 5))
    torch.testing.assert_close(
        nested(x, at).flatten(0, 1), flat(x.flatten(0, 1), at.expand(2, 3, 5).flatten(0, 1))
    )


@pytest.mark.parametrize("layer", ROTATING)
def test_a_free_grid_is_each_fixed_one(layer):
    source = 'input: [B, 32, H, W]\nx = rearrange("b c h w -> b (h w) c")\n' + layer.format(
        "spatial_shape=(H, W)"
    )
    model = build(source)
    tools = [model, torch.fx.symbolic_trace(model), netdsl.freeze(model)]
    if layer.startswith("transformer_block"):
        tools.append(netdsl.exported_program(model).module())
    for height, width in ((3, 4), (1, 2), (5, 1)):
        fixed, x = build(source, dims={"H": height, "W": width}), randn(2, 32, height, width)
        for each in tools:
            torch.testing.assert_close(each(x), fixed(x))


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (X + IDS + "attention(x, 4, position_ids=at)", "E_ARGUMENT"),
        (X + IDS + "transformer_block(x, 4, position_ids=at)", "E_ARGUMENT"),
        (X + IDS + "latent_attention(x, 4, 5, position_ids=at)", "E_ARGUMENT"),
        (X + IDS + "rope(x, 4, position_ids=at, spatial_shape=(T, 1))", "E_ARGUMENT"),
        (X + "input at: [B, T]\nrope(x, 4, position_ids=at)", "E_DTYPE"),
        (X + "input at: int64[B]\nrope(x, 4, position_ids=at)", "E_CONSTRAINT"),
        (X + "attention(x, 4, rope=True, position_ids=arange(T + 1))", "E_CONSTRAINT"),
        (X + "attention(x, 4, relative_position_bias=True, spatial_shape=(T, 1))", "E_CONSTRAINT"),
        (X + "rope(x, 4, spatial_shape=(T, 2))", "E_CONSTRAINT"),
    ],
)
def test_positions_that_do_not_fit(source, code):
    assert codes(source) == [code]


@pytest.mark.parametrize("layer", ROTATING)
def test_a_grid_along_the_sequence_cannot_generate(layer):
    with pytest.raises(netdsl.CheckError):
        netdsl.loads(X + layer.format("spatial_shape=(T, 1)")).to_python(generate=True)


def test_a_free_grid_exports_to_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    source = 'input x: [B, 4, H, W]\nrearrange("b c h w -> b (h w) c")\nrope(spatial_shape=(H, W))'
    model, x = build(source, "float32"), torch.randn(2, 4, 3, 5)
    netdsl.export(model, tmp_path / "a.onnx")
    (found,) = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))
