"""A `config.json` is held against the network: it loads if, and only if, it gives `transformers`' numbers."""

import json
import re

import pytest
import torch
import transformers as hf

import netdsl
from netdsl.tools.cli import main
from tests.checkpoints.families import BERT, EXAMPLES, GPT2, LLAMA, RESNET18, T5, VIT, WHISPER

DECODER = """
param heads = 4
param kv_heads = 2
param eps = 1e-6
param gemma = 0
param top_k = 0
input ids: int64[B, T]

def norm(x):
    return rms_norm(x, eps=eps, zero_centered=gemma > 0, name="rms")

def layer(x, slides):
    h = attention(
        norm(x, name="input_layernorm"), heads, kv_heads=kv_heads, causal=True, rope=True, bias=False,
        name="self_attn", ATTENTION
    )
    x = x + (norm(h, name="post_attention_layernorm") if gemma > 1 else h)
    h = norm(x, name="pre_feedforward_layernorm" if gemma > 1 else "post_attention_layernorm")
    h = FEED_FORWARD
    return x + (norm(h, name="post_feedforward_layernorm") if gemma > 1 else h)

x = embedding(31, 32, name="embed_tokens")
if gemma:
    x = x * sqrt(32)
for i in range(2):
    x = layer(x, i == 0, name="layers")
linear(norm(x, name="norm"), 31, bias=False, name="lm_head")

weights: {
    "model": "", "*norm": "*norm.rms", "q_norm.rms": "q_norm", "k_norm.rms": "k_norm",
    "mlp.gate": "mlp.router", "gate_proj": "gate", "up_proj": "up", "down_proj": "down",
    "block_sparse_moe.gate": "mlp.router", "block_sparse_moe": "mlp",
    "w1": "gate", "w3": "up", "w2": "down",
}
"""
SIZES = {"vocab_size": 31, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-6}
SIZES |= {"tie_word_embeddings": False, "initializer_range": 0.3, "max_position_embeddings": 64}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SWIGLU, GEGLU = 'swiglu(h, 24, name="mlp")', 'geglu(h, 24, approximate="tanh", name="mlp")'
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0}


def decoder(attention="", feed_forward=SWIGLU, **params):
    source = DECODER.replace("ATTENTION", attention).replace("FEED_FORWARD", feed_forward)
    return netdsl.loads(source, params=params or {"heads": 4})


def save_theirs(folder, model_type, **changes):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **SIZES | changes)
    theirs = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    theirs.save_pretrained(folder)
    return theirs


def edit_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def refusal(net, weights, **options):
    with pytest.raises(netdsl.CheckError) as caught:
        net.build(weights=weights, **options)
    assert {found.code for found in caught.value.diagnostics} == {"E_WEIGHTS"}
    return str(caught.value)


def experts(top_k):
    return f'moe(h, 4, 24, {top_k}, expert_kind="swiglu", bias=False, name="mlp")'


WINDOW = "window_size=5 if slides else None"
GEMMA2 = {"sliding_window": 5, "query_pre_attn_scalar": 16, "final_logit_softcapping": None}
GEMMA2 |= {"attn_logit_softcapping": 2.0}
#: Their model, the right network, and wrong ones with the advice that each must get.
CASES = {
    "llama": (
        ("llama", {}),
        {},
        [
            ({"heads": 2, "kv_heads": 1}, "--set heads=4"),
            ({"eps": 0.5}, "--set eps=1e-06"),
            ({"attention": "rope_theta=50.0"}, "`rope_theta=10000.0`"),
            ({"attention": "rope_interleaved=True"}, "`rope_interleaved=False`"),
            ({"attention": "rope_dim=4"}, "`rope_dim=8`"),
            ({"attention": "scale=1"}, "`scale=0.35"),
            ({"attention": "window_size=4"}, "`window_size=None`"),
            ({"attention": "alibi=True"}, "`alibi=False`"),
            ({"feed_forward": GEGLU}, 'activation is "silu"'),
        ],
    ),
    "llama3": (
        ("llama", {"rope_parameters": LLAMA3}),
        {
            "attention": 'rope_scaling="llama3", rope_scale=4, rope_original_length=16, '
            "rope_high_freq_factor=2"
        },
        [
            ({}, '`rope_scaling="llama3"`'),
            ({"attention": 'rope_scaling="llama3", rope_scale=4'}, "`rope_original_length=16`"),
        ],
    ),
    "yarn": (
        ("llama", {"rope_parameters": YARN}),
        {"attention": 'rope_scaling="yarn", rope_scale=4, rope_original_length=16'},
        [({"attention": 'rope_scaling="yarn", rope_scale=2, rope_original_length=16'}, "`rope_scale=4.0`")],
    ),
    "helium": (
        ("helium", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        {"attention": "rope_interleaved=True"},
        [({}, "`rope_interleaved=True`")],
    ),
    "mistral": (
        ("mistral", {"sliding_window": 5}),
        {"attention": "window_size=5"},
        [({}, "`window_size=5`")],
    ),
    "an endless window": (("mistral", {"sliding_window": 64}), {}, []),
    "mixtral": (
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 3}),
        {"attention": "rope_theta=1e6", "feed_forward": experts(3)},
        [({"attention": "rope_theta=1e6", "feed_forward": experts("top_k"), "top_k": 2}, "--set top_k=3")],
    ),
    "qwen3_moe": (
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
        {"attention": 'qk_norm="rms_norm"', "feed_forward": experts("2, norm_topk_prob=False")},
        [({"attention": 'qk_norm="rms_norm"', "feed_forward": experts(2)}, "`norm_topk_prob=False`")],
    ),
    "qwen3": (
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        {"attention": 'qk_norm="rms_norm", window_size=None if slides else 5'},
        [({"attention": 'qk_norm="rms_norm", window_size=5'}, "gives layer 0 no window")],
    ),
    "gemma": (
        ("gemma", {}),
        {"feed_forward": GEGLU, "gemma": 1},
        [({"feed_forward": GEGLU}, "zero_centered=True"), ({"gemma": 1}, 'activation is "gelu_tanh"')],
    ),
    "gemma2": (
        ("gemma2", GEMMA2),
        {"attention": f"{WINDOW}, scale=0.25, logit_softcap=2", "feed_forward": GEGLU, "gemma": 2},
        [
            (
                {"attention": f"{WINDOW}, scale=0.25", "feed_forward": GEGLU, "gemma": 2},
                "`logit_softcap=2.0`",
            ),
            ({"attention": f"{WINDOW}, logit_softcap=2", "feed_forward": GEGLU, "gemma": 2}, "`scale=0.25`"),
        ],
    ),
}


def in_the_old_spelling(config):
    rope = config.pop("rope_parameters")
    config.pop("layer_types", None)
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    return config | {
        "rope_theta": theta,
        "rope_scaling": None if kind == "default" else rope | {"type": kind},
    }


@pytest.mark.parametrize("case", CASES)
def test_only_the_network_with_their_numbers_loads(case, tmp_path):
    (model_type, changes), right, wrongs = CASES[case]
    theirs, ids = save_theirs(tmp_path, model_type, **changes), torch.randint(31, (2, 24))
    logits = theirs(ids).logits
    torch.testing.assert_close(decoder(**right).build(weights=tmp_path)(ids), logits, atol=2e-4, rtol=1e-3)
    for wrong, _ in wrongs:
        model = decoder(**wrong).build(weights=tmp_path, may_differ=["*"])
        assert not torch.allclose(model(ids), logits, atol=1e-3)
    for spelling in (dict, in_the_old_spelling, lambda config: {"text_config": config, "vision_config": {}}):
        edit_config(tmp_path, spelling)
        decoder(**right).build(weights=tmp_path)
        for wrong, advice in wrongs:
            assert advice in refusal(decoder(**wrong), tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        (GPT2, {"n_head": 2}, "--set heads=2"),
        (GPT2, {"activation_function": "relu"}, "--set activation=relu"),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}, "`scale=0.25`"),
        (BERT, {"layer_norm_eps": 0.1}, "--set eps=0.1"),
        (BERT, {"is_decoder": True}, "`causal=True`"),
        (T5, {"feed_forward_proj": "gelu"}, "--set ffn_kind=gelu"),
        (T5, {"relative_attention_max_distance": 20}, "--set max_distance=20"),
        (T5, {"tie_word_embeddings": False}, "remove the factor"),
        (LLAMA, {"is_causal": False}, "`causal=False`"),
        (LLAMA, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, '"rope_type": "dynamic"'),
        (WHISPER, {"decoder_attention_heads": 4}, "`layers.0.attn` has heads=2"),
        (VIT, {"hidden_act": "silu"}, "--set activation=silu"),
        (RESNET18, {"hidden_act": "gelu"}, '"hidden_act": "gelu"'),
    ],
)
def test_the_spellings_of_other_families(family, changes, words, tmp_path):
    family.random_oracle(**changes).save_pretrained(tmp_path)
    # Without its `config` declaration, a file keeps its own settings.
    source = re.sub(r"(?ms)^config:.*?^}", "", (EXAMPLES / f"{family.example}.net").read_text())
    network = netdsl.loads(source, params=family.params(family.random_oracle().config))
    assert words in refusal(network, tmp_path)


def test_what_may_differ_is_named_on_the_command_line_too(tmp_path, capsys):
    theirs = LLAMA.random_oracle()
    theirs.save_pretrained(tmp_path)
    params = LLAMA.params(theirs.config) | {"theta": 500.0, "eps": 0.1}
    flags = [str(EXAMPLES / "llama.net"), "--weights", str(tmp_path)]
    flags += [word for name, value in params.items() for word in ("--set", f"{name}={value}")]
    for command in (["check"], ["export", "-o", str(tmp_path / "m.pt2")]):
        assert main([*command, *flags, "--may-differ", "eps"]) == 1
        report = capsys.readouterr().err
        assert "--set theta=10000.0" in report
        assert "eps=" not in report.replace("eps=eps", "")
    assert main(["check", *flags, "--may-differ", "eps", "--may-differ", "rope_*"]) == 0
    assert main(["check", *flags, "--may-differ", "layers.*", "--may-differ", "norm"]) == 0


def test_layers_that_it_does_not_fill_are_free(tmp_path):
    theirs = BERT.random_oracle()
    theirs.save_pretrained(tmp_path)
    source = (EXAMPLES / "bert.net").read_text()
    extra = 'x = gelu(transformer_block(x, 1, activation="relu", name="extra"), "tanh")\n    states = x'
    source = source.replace('name="pooler"))\n', 'name="pooler"))\n    pooled = relu(pooled)\n')
    net = netdsl.loads(source.replace("states = x", extra), params=BERT.params(theirs.config))
    assert torch.equal(net.build(weights=tmp_path, skip=["extra"]).pooler.bias, theirs.pooler.dense.bias)


HAND_WRITTEN = """
input x: [B, T, 8]
qkv = rearrange(linear(layer_norm(x, eps=1e-3, name="a"), 8, name="qkv"), "b t (h d) -> b h t d", h=HEADS)
rearrange(scaled_dot_product(qkv, qkv, qkv), "b h t d -> b t (h d)")
linear(ACTIVATION(linear(layer_norm(name="b"), 20, name="up")), 8, name="down")
"""


def test_in_an_unknown_family_one_layer_must_agree(tmp_path):
    def network(heads="2", activation="silu"):
        return netdsl.loads(HAND_WRITTEN.replace("HEADS", heads).replace("ACTIVATION", activation))

    torch.save(network().build().state_dict(), tmp_path / "a.pt")
    config = {"model_type": "new", "n_heads": 2, "hidden_act": "swish", "layer_norm_eps": 1e-3, "lr": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    network().build(weights=tmp_path)
    assert '"n_heads": 2' in refusal(network(heads="4"), tmp_path)
    assert '"hidden_act": "swish"' in refusal(network(activation="relu"), tmp_path)


@pytest.mark.parametrize("junk", [None, "x", -1, 1e999, 10**400, [], [[]], {}, {"a": {}}, True])
def test_no_value_in_a_config_gives_a_traceback(junk, tmp_path):
    save_theirs(tmp_path, "llama", rope_parameters=YARN)
    net, good = decoder(), json.loads((tmp_path / "config.json").read_text())
    more = ("layer_types", "sliding_window", "rope_scaling", "text_config", "partial_rotary_factor")
    configs = [good | {key: junk} for key in (*good, *more)]
    configs += [good | {"rope_parameters": YARN | {key: junk}} for key in YARN]
    for config in configs:
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            net.build(weights=tmp_path, device="meta")
        except (netdsl.CheckError, ValueError) as error:
            assert "E_WEIGHTS" in str(error) or "meta device" in str(error)


def test_a_config_that_is_not_json_is_named(tmp_path):
    save_theirs(tmp_path, "llama")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(netdsl.CheckpointError, match=r"config\.json .* not JSON"):
        decoder().build(weights=tmp_path)


def test_capped_logits_must_be_capped(tmp_path):
    theirs = save_theirs(tmp_path, "gemma2", **GEMMA2 | {"final_logit_softcapping": 3.0})
    net, ids = decoder(**CASES["gemma2"][1]), torch.randint(31, (2, 9))
    assert "`3.0 * tanh(logits / 3.0)`" in refusal(net, tmp_path)
    source = net.graph.source.text.replace("linear(norm", "3 * tanh(linear(norm").replace(
        'head")', 'head") / 3)'
    )
    model = netdsl.loads(source, params={"gemma": 2}).build(weights=tmp_path)
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=2e-4, rtol=1e-3)


def test_each_layer_of_gemma_3_has_its_own_window_and_base(tmp_path):
    rope = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
    rope["full_attention"] = {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0}
    kinds = {"layer_types": list(rope), "sliding_window": 5, "query_pre_attn_scalar": 8}
    theirs, ids = (
        save_theirs(tmp_path, "gemma3_text", rope_parameters=rope, **kinds),
        torch.randint(31, (2, 9)),
    )
    for name, weight in theirs.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, std=0.3)
    theirs.save_pretrained(tmp_path)
    common = f'qk_norm="zero_centered_rms_norm", {WINDOW}, rope_theta=100 if slides else 900'
    scaling = ', rope_scaling="none" if slides else "linear", rope_scale=1.0 if slides else 2'
    old = {"sliding_window_pattern": 2, "rope_local_base_freq": 100.0, "rope_theta": 900.0}
    old |= {"layer_types": None, "rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}}
    for changes in ({}, old):
        edit_config(tmp_path, lambda config, changes=changes: config | changes)
        model = decoder(common + scaling, GEGLU, gemma=2).build(weights=tmp_path)
        torch.testing.assert_close(model(ids), theirs(ids).logits, atol=2e-4, rtol=1e-3)
        net = decoder(common.replace("zero_centered_", "") + scaling, GEGLU, gemma=2)
        assert 'pass `qk_norm="zero_centered_rms_norm"`' in refusal(net, tmp_path)
        net.build(weights=tmp_path, may_differ=["zero_centered"])
        assert "`layers.1.self_attn` has rope_scaling" in refusal(decoder(common, GEGLU, gemma=2), tmp_path)


PARTIAL = """
param rotated = 2
input: [B, T, 16]
attention(2, causal=True, rope=True, rope_dim=rotated, name="attn")
"""


@pytest.mark.parametrize(
    "config",
    [
        {"rotary_pct": 0.5, "rotary_emb_base": 10000},
        {"partial_rotary_factor": 0.5, "rope_theta": 1e4},
        {"rope_parameters": {"partial_rotary_factor": 0.5, "rope_theta": 1e4, "rope_type": "default"}},
    ],
)
def test_a_partly_rotated_head(config, tmp_path):
    torch.save(netdsl.loads(PARTIAL).build().state_dict(), tmp_path / "a.pt")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "--set rotated=4" in refusal(netdsl.loads(PARTIAL), tmp_path)
    netdsl.loads(PARTIAL, params={"rotated": 4}).build(weights=tmp_path)


@pytest.mark.parametrize(
    ("changes", "old", "new"),
    [
        ({"embedding_multiplier": 3.0}, 'name="embed_tokens")', 'name="embed_tokens") * 3'),
        ({"residual_multiplier": 0.2}, "x + (", "x + 0.2 * ("),
        ({"logits_scaling": 4.0}, 'name="lm_head")', 'name="lm_head") / 4'),
    ],
)
def test_constant_factors_must_be_there(changes, old, new, tmp_path):
    theirs = save_theirs(tmp_path, "granite", attention_multiplier=8**-0.5, **changes)
    net, ids = decoder(), torch.randint(31, (2, 9))
    assert "is not scaled" in refusal(net, tmp_path)
    model = netdsl.loads(net.graph.source.text.replace(old, new), params={"heads": 4}).build(weights=tmp_path)
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=2e-4, rtol=1e-3)


def test_a_layer_that_has_no_rope(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    theirs = save_theirs(tmp_path, "smollm3", no_rope_layers=[1, 0], rope_parameters=rope)
    net, ids = decoder(), torch.randint(31, (2, 9))
    assert "`layers.1.self_attn` has rope=True" in refusal(net, tmp_path)
    model = netdsl.loads(
        net.graph.source.text.replace("rope=True", "rope=slides"), params={"heads": 4}
    ).build(weights=tmp_path)
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=2e-4, rtol=1e-3)


def test_roberta_counts_positions_from_two(tmp_path):
    theirs = hf.RobertaModel(hf.RobertaConfig(**BERT.tiny)).eval()
    theirs.save_pretrained(tmp_path)
    assert "arange(T) + 2" in refusal(BERT.network(theirs.config), tmp_path)
    source = (EXAMPLES / "bert.net").read_text()
    source = source.replace("\npos_embed(context,", " + embedding(arange(T) + 2, context, width,")
    model = netdsl.loads(source, params=BERT.params(theirs.config)).build(weights=tmp_path)
    ids = torch.randint(2, 31, (2, 9))
    torch.testing.assert_close(model(ids, ids * 0, ids > 0)["states"], theirs(ids).last_hidden_state)
