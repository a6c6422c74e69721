"""Every shipped family against `transformers`, on tiny random models with unusual settings."""

import copy
import json
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import transformers as hf

import netdsl
from netdsl.checkpoints.config_writing import config_of
from netdsl.runtime.origin import network_of, origin_of

SIZES = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 1}
DECODER = SIZES | {"num_key_value_heads": 2, "rms_norm_eps": 0.02, "max_position_embeddings": 64}
ENCODER = SIZES | {"layer_norm_eps": 0.02, "max_position_embeddings": 14, "type_vocab_size": 3}
ENCODER |= {"num_labels": 5, "hidden_act": "gelu_new"}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 16}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
GEMMA = DECODER | {"head_dim": 6, "sliding_window": 3, "query_pre_attn_scalar": 5, "attention_bias": True}
EXPERTS = DECODER | WINDOWS | {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
T5 = {"vocab_size": 31, "d_model": 12, "d_ff": 20, "num_layers": 2, "num_heads": 3, "d_kv": 5}
T5 |= {"num_decoder_layers": 1, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 9}
WHISPER = {"vocab_size": 31, "d_model": 8, "num_mel_bins": 5, "activation_function": "relu"}
WHISPER |= {"max_source_positions": 6, "max_target_positions": 13, "encoder_layers": 2, "decoder_layers": 1}
WHISPER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 12}
WHISPER |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"), 0)
VIT = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
VIT |= {"image_size": 8, "patch_size": 4, "num_channels": 2, "qkv_bias": False, "hidden_act": "relu"}


def rope(kind="default", theta=50.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


LONGROPE = rope(
    "longrope", short_factor=[1.5, 2], long_factor=[3.0, 9.0], original_max_position_embeddings=12
)
CASES = {
    "llama": ("LlamaForCausalLM", DECODER | {"head_dim": 6, "attention_bias": True, "mlp_bias": True}),
    "llama linear": (
        "LlamaForCausalLM",
        DECODER | rope("linear", factor=3.0) | {"tie_word_embeddings": True},
    ),
    "llama 3": (
        "LlamaForCausalLM",
        DECODER | rope("llama3", **STRETCH, low_freq_factor=0.2, high_freq_factor=3.0),
    ),
    "llama yarn": ("LlamaForCausalLM", DECODER | rope("yarn", **STRETCH, beta_fast=2.0, mscale=2.0)),
    "llama dynamic": (
        "LlamaForCausalLM",
        DECODER | rope("dynamic", factor=2.0) | {"max_position_embeddings": 12},
    ),
    "mistral": ("MistralForCausalLM", DECODER | rope() | {"sliding_window": 3, "head_dim": 6}),
    "mistral without a window": ("MistralForCausalLM", DECODER | {"sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", DECODER | WINDOWS | rope("yarn", **STRETCH, attention_factor=1.5)),
    "qwen3": ("Qwen3ForCausalLM", DECODER | WINDOWS | rope() | {"head_dim": 6, "attention_bias": True}),
    "gemma2": (
        "Gemma2ForCausalLM",
        GEMMA | rope() | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        GEMMA
        | {"final_logit_softcapping": 2.0, "sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
        | {"rope_theta": 90.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "phi3": ("Phi3ForCausalLM", DECODER | rope(partial_rotary_factor=0.5) | {"sliding_window": 3}),
    "phi3.5": ("Phi3ForCausalLM", DECODER | LONGROPE | {"original_max_position_embeddings": 12}),
    "mixtral": (
        "MixtralForCausalLM",
        DECODER | rope() | {"sliding_window": 3, "num_local_experts": 4, "num_experts_per_tok": 3},
    ),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        EXPERTS | {"shared_expert_intermediate_size": 6, "mlp_only_layers": [1], "qkv_bias": False},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS | {"decoder_sparse_step": 2, "norm_topk_prob": True}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 31, "n_embd": 12, "n_layer": 2, "n_head": 3, "n_inner": 20, "n_positions": 20}
        | {"activation_function": "relu", "layer_norm_epsilon": 0.02, "tie_word_embeddings": False}
        | {"bos_token_id": 0, "eos_token_id": None},
    ),
    **{
        f"{family}{head}": (f"{family}{head}", ENCODER | {"num_hidden_layers": 1})
        for family in ("Bert", "Roberta")
        for head in ("Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")
    },
    "bert spans": ("BertForQuestionAnswering", ENCODER | {"num_labels": 2}),
    "bert regression": ("BertForSequenceClassification", ENCODER | {"num_labels": 1}),
    "bert untied": ("BertForMaskedLM", ENCODER | {"tie_word_embeddings": False, "hidden_act": "silu"}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", ENCODER | {"pad_token_id": 0}),
    "t5": ("T5ForConditionalGeneration", T5 | {"layer_norm_epsilon": 0.02}),
    "t5 1.1": (
        "T5ForConditionalGeneration",
        T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "whisper": ("WhisperForConditionalGeneration", WHISPER | {"encoder_ffn_dim": 20}),
    "vit": ("ViTForImageClassification", VIT | {"num_labels": 5}),
    "vit encoder": ("ViTModel", VIT),
}


def saved(folder, case, **keywords):
    """Every tensor is random, so that no two can be swapped unnoticed."""
    torch.manual_seed(0)
    name, settings = CASES[case]
    oracle = getattr(hf, name)
    theirs = oracle(oracle.config_class(**copy.deepcopy(settings), attn_implementation="eager"), **keywords)
    with torch.no_grad():
        for weight in theirs.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    theirs.save_pretrained(folder)
    return theirs.eval()


@torch.no_grad()
def results(ours, theirs):
    """Pairs of what must be equal, with padding on the right in one row."""
    torch.manual_seed(1)
    config, names = theirs.config, list(network_of(ours).inputs)
    keep = torch.arange(12) < torch.tensor([[12], [7]])
    ids, target = torch.randint(2, 31, (2, 2, 12))
    ids = ids.where(keep, getattr(config, "pad_token_id", 0) or 0)
    labels = target.where(keep, -100)
    if names[0] == "image":
        given = (torch.randn(2, config.num_channels, config.image_size, config.image_size),)
        keep, expected = slice(None), theirs(*given)
    elif names[0] == "audio":
        given = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions), target
        expected = theirs(given[0], decoder_input_ids=target, labels=labels)
    elif names[0] == "source":
        given, expected = (ids, keep, target), theirs(ids, keep, decoder_input_ids=target, labels=labels)
    elif "segments" in names:
        given = ids, target % config.type_vocab_size, keep
        head, labels = type(theirs).__name__, labels.where(labels < 0, labels % config.num_labels)
        if "Sequence" in head:
            labels = labels[:, 0] if config.num_labels > 1 else torch.tensor([0.5, -2.0])
        targets = {"labels": labels} if "labels" in names else {}
        if "Question" in head:
            labels = torch.tensor([[2, 5], [3, 40]])
            targets = {"start_positions": labels[:, 0], "end_positions": labels[:, 1]}
        expected = theirs(ids, keep.long(), given[1], **targets)
    else:
        given, expected = (ids, keep), theirs(ids, attention_mask=keep.long(), labels=labels)
    if "labels" in names:
        yield ours(*given, labels=labels), expected.loss
    if "start_logits" in expected:
        expected["logits"] = torch.stack((expected.start_logits, expected.end_logits), -1)
    found = ours(*given)
    if not isinstance(found, dict):
        found = {"logits" if "logits" in expected else "states": found}
    for name, value in found.items():
        wanted = expected[{"states": "last_hidden_state", "pooled": "pooler_output"}.get(name, name)]
        yield (value[keep], wanted[keep]) if value.ndim == 3 else (value, wanted)


def assert_same(ours, theirs):
    for found, wanted in results(ours, theirs):
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


@pytest.mark.parametrize("case", CASES)
def test_there_and_back(case, tmp_path):
    theirs = saved(tmp_path, case)
    with warnings.catch_warnings(action="error"):
        ours = netdsl.from_pretrained(tmp_path)
    assert not ours.training
    assert_same(ours, theirs)
    # The config that the network alone gives is that of the same model, whose own keys load too.
    network = network_of(ours)
    assert not network.diagnostics
    config = config_of(network.graph)
    assert config["model_type"] in (theirs.config.model_type, "roberta")
    tokens = {key: value for key, value in CASES[case][1].items() if key.endswith("token_id")}
    again = type(theirs)(type(theirs.config).from_dict(tokens | config, attn_implementation="eager")).eval()
    again.load_state_dict(theirs.state_dict())
    assert_same(network.build(weights=theirs.state_dict()).eval(), again)


@pytest.mark.parametrize("case", ["qwen3", "gemma3", "qwen2_moe", "phi3", "phi3.5"])
def test_generating_past_the_window(case, tmp_path):
    theirs, prompt = saved(tmp_path, case), torch.tensor([[5, 9, 4, 17]])
    expected = theirs.generate(prompt, max_new_tokens=8, do_sample=False)
    assert torch.equal(netdsl.from_pretrained(tmp_path).generate(prompt, 8), expected)


@pytest.mark.parametrize("case", ["t5 1.1", "whisper"])
def test_generating_from_an_encoder(case, tmp_path):
    theirs, tokens = saved(tmp_path, case), torch.zeros(2, 1, dtype=torch.int64)
    source = torch.randn(2, 5, 12) if case == "whisper" else torch.randint(31, (2, 7))
    given = {"audio": source} if case == "whisper" else {"source": source, "keep": source >= 0}
    found = netdsl.from_pretrained(tmp_path).generate(tokens, 6, **given)
    for _ in range(6):
        tokens = torch.cat((tokens, theirs(source, decoder_input_ids=tokens).logits[:, -1:].argmax(-1)), 1)
    assert torch.equal(found, tokens)


@pytest.mark.parametrize("case", ["llama 3", "qwen2", "gemma3", "phi3", "phi3.5", "qwen2_moe"])
def test_the_spellings_of_transformers_4(case, tmp_path):
    theirs = saved(tmp_path, case)
    new = copy.deepcopy(theirs.config.rope_parameters)
    old = {"rope_parameters": ..., "layer_types": ...}
    if case == "gemma3":
        old |= {"rope_local_base_freq": 20.0, "sliding_window_pattern": 2}
        new = new["full_attention"]
    old |= {key: new.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in new}
    kind = new.pop("rope_type")
    edit_config(tmp_path, **old, rope_scaling=None if kind == "default" else new | {"type": kind})
    ours = netdsl.from_pretrained(tmp_path)
    assert_same(ours, theirs)
    (tmp_path / "config.json").write_text(
        json.dumps(config_of(network_of(ours).graph, origin_of(ours).pretrained.config))
    )
    assert_same(ours, type(theirs).from_pretrained(tmp_path, attn_implementation="eager"))


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, '"hidden_act": "gelu"'),
        ("llama", rope("proportional"), '"rope_type": "proportional"'),
        ("llama", rope(partial_rotary_factor=0.5), '"partial_rotary_factor": 0.5'),
        ("llama", {"is_causal": False}, '"is_causal": false'),
        ("mistral", {"layer_types": ["full_attention"] * 3}, '"layer_types"'),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("phi3", rope("longrope"), '"long_factor": null'),
        ("phi3", rope("linear", factor=2.0), "LongRoPE"),
        ("gemma3", {"use_bidirectional_attention": True}, '"use_bidirectional_attention": true'),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("BertModel", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("BertModel", {"hidden_act": "mish"}, "mish"),
        ("t5", {"dense_act_fn": "gelu"}, '"dense_act_fn": "gelu"'),
    ],
)
def test_a_setting_that_is_not_computed_is_an_error(case, changes, words, tmp_path):
    name, settings = CASES[case]
    getattr(hf, name).config_class(**copy.deepcopy(settings)).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(netdsl.CheckError) as caught:
        netdsl.from_pretrained(tmp_path)
    assert words in str(caught.value)


def test_an_encoder_may_lack_its_pooler(tmp_path):
    theirs = saved(tmp_path, "RobertaModel", add_pooling_layer=False)
    assert_same(netdsl.from_pretrained(tmp_path), theirs)


def test_a_head_that_differs_from_the_embeddings_is_not_tied(tmp_path):
    theirs = saved(tmp_path, "llama")
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_same(netdsl.from_pretrained(tmp_path), theirs)


def test_weights_that_the_head_leaves_over_are_named(tmp_path):
    theirs = saved(tmp_path, "BertModel")
    hf.BertForPreTraining(theirs.config).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])
    with pytest.warns(UserWarning, match=r"no use for bert\.pooler\.dense and cls\.seq_relationship"):
        model = netdsl.from_pretrained(tmp_path)
    assert model(torch.tensor([[3, 4]])).shape == (1, 2, 31)


def test_a_new_head_on_a_pretrained_encoder(tmp_path):
    theirs = saved(tmp_path, "BertModel")
    model = netdsl.from_pretrained(tmp_path, params={"task": "classifier", "classes": 3}, skip=["classifier"])
    assert model(torch.tensor([[3, 4]])).shape == (1, 3)
    assert torch.equal(model.pooler.weight, theirs.pooler.dense.weight)
    config = config_of(network_of(model).graph, origin_of(model).pretrained.config)
    assert (config["architectures"], len(config["id2label"])) == (["BertForSequenceClassification"], 3)


def test_it_is_saved_and_pickled_with_what_it_imports(tmp_path):
    theirs = saved(tmp_path, "qwen3_moe")
    (tmp_path / "tokenizer.json").write_text("{}")
    ours = netdsl.from_pretrained(tmp_path)
    netdsl.save(ours, tmp_path / "own.safetensors")
    assert_same(netdsl.restore(tmp_path / "own.safetensors"), theirs)
    assert_same(netdsl.loads(network_of(ours).source).build(weights=ours.state_dict()), theirs)
    again = pickle.loads(pickle.dumps(ours))
    assert_same(again, theirs)
    assert [path.name for path in origin_of(again).pretrained.companions()] == [
        "tokenizer.json",
        "generation_config.json",
    ]


def test_it_imports_neither_transformers_nor_the_repository_s_code(tmp_path):
    saved(tmp_path, "phi3")
    (tmp_path / "own.py").write_text("raise SystemExit('this ran')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    script = "import sys, netdsl, torch; netdsl.from_pretrained(sys.argv[1])(torch.tensor([[1]]))"
    script += "; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert not {"transformers", "huggingface_hub", "torch._dynamo", "sympy"}.intersection(modules)


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("OlmoForCausalLM", "logits"),
        ("LlamaModel", "last_hidden_state"),
        ("LlamaForSequenceClassification", "logits"),
    ],
)
def test_another_family_or_head_is_imported(name, result, tmp_path):
    torch.manual_seed(0)
    oracle, ids = getattr(hf, name), torch.randint(2, 31, (3, 9))
    theirs = oracle(
        oracle.config_class(**DECODER | {"num_hidden_layers": 1, "initializer_range": 0.3})
    ).eval()
    theirs.save_pretrained(tmp_path)
    ours = netdsl.from_pretrained(tmp_path, dtype=torch.float64)
    masks = [ids > 0] if len(network_of(ours).inputs) > 1 else []
    found = ours(ids, *[mask.long() for mask in masks])
    torch.testing.assert_close(found, theirs(ids)[result].double(), atol=1e-3, rtol=0)


def test_an_unknown_family_is_refused_without_running_its_code(tmp_path):
    saved(tmp_path, "gpt2")
    (tmp_path / "own.py").write_text("raise SystemExit('this ran')")
    edit_config(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    with pytest.raises(ValueError, match="never run"):
        netdsl.from_pretrained(tmp_path)


def test_a_folder_without_a_config_is_named(tmp_path):
    saved(tmp_path, "gpt2")
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"No config\.json there"):
        netdsl.from_pretrained(tmp_path)


def test_the_importer_is_not_given_weights_that_are_quantised_or_missing(tmp_path):
    hf.OlmoForCausalLM(hf.OlmoConfig(**DECODER | {"num_hidden_layers": 1})).save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=2)
    with pytest.raises(ValueError, match=r"lacks 7 .* model\.layers\.1"):
        netdsl.from_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=1, quantization_config={"quant_method": "fp8"})
    with pytest.raises(netdsl.CheckpointError, match="quantised"):
        netdsl.from_pretrained(tmp_path)


@pytest.mark.parametrize("case", ["phi3.5", "llama dynamic"])
def test_a_scaling_that_goes_by_the_length_is_refused_past_its_limit(case, tmp_path):
    saved(tmp_path, case)
    model, ids = netdsl.from_pretrained(tmp_path), torch.full((1, 13), 3)
    model.step(ids[:, :12], cache := model.new_cache())
    for run in (
        lambda: model(ids),
        lambda: model.generate(ids[:, :5], 9),
        lambda: model.step(ids[:, :1], cache),
    ):
        with pytest.raises(ValueError, match="12"):
            run()


@torch.no_grad()
def test_the_long_factors_serve_past_that_limit(tmp_path):
    theirs, ids = saved(tmp_path / "in", "phi3.5"), torch.randint(2, 31, (2, 15))
    model = netdsl.from_pretrained(tmp_path / "in", params={"long": True})
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-3, rtol=0)
    assert torch.equal(model.generate(ids, 6), theirs.generate(ids, max_new_tokens=6, do_sample=False))
    netdsl.save_pretrained(model, tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"]
    assert written == {"type": "longrope", "short_factor": [3, 9], "long_factor": [3, 9]}
    assert_same(model, type(theirs).from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize(
    "case",
    [
        "gpt2",
        *("t5", "t5 1.1", "whisper", "vit", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3"),
        *("mixtral", "qwen2_moe", "qwen3_moe"),
        "BertForSequenceClassification",
        "RobertaForSequenceClassification",
        "BertForTokenClassification",
    ],
)
def test_dropout_is_that_of_transformers(case, tmp_path, monkeypatch):
    """Dropout is replaced by a factor that tells its rate, so that the two models can be compared."""

    def attend(q, k, v, attn_mask=None, dropout_p=0.0, *rest, **options):
        return plain(q, k, v, attn_mask, 0.0, *rest, **options) * (1 + dropout_p)

    kind, plain = type(saved(tmp_path, case)), torch.nn.functional.scaled_dot_product_attention
    keys = [key for key in json.loads((tmp_path / "config.json").read_text()) if "drop" in key]
    keys = [key for key in keys if "layerdrop" not in key]
    edit_config(tmp_path, **{key: (number + 1) / 10 for number, key in enumerate(keys)})
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", attend)
    monkeypatch.setattr(
        "torch.nn.functional.dropout", lambda x, p, training=True, inplace=False: x * (1 + p * training)
    )
    theirs, ours = (
        kind.from_pretrained(tmp_path, attn_implementation="eager"),
        netdsl.from_pretrained(tmp_path),
    )
    assert_same(ours.train(), theirs.train())


def test_loading_weights_neither_adds_dropout_nor_takes_it_out_of_the_config(tmp_path):
    theirs = saved(tmp_path, "gpt2")
    model = netdsl.load("netdsl:gpt2.net").build(weights=tmp_path)
    assert_same(model.train(), theirs)
    assert config_of(network_of(model).graph, origin_of(model).pretrained.config)["attn_pdrop"] == 0.1
    assert list(model.state_dict()) == list(netdsl.from_pretrained(tmp_path).state_dict())


def embedding_gradients(ours, theirs):
    """For ids that hold every token, none of them masked."""
    ids, first = torch.arange(36).view(3, 12) % 31, theirs.get_input_embeddings().weight
    audio = [torch.randn(3, 5, 12)] if theirs.config.is_encoder_decoder else []
    table = next(weight for weight in ours.parameters() if torch.equal(weight, first))
    found = ours(*audio, ids, labels=ids)
    wanted = theirs(*audio, **{"decoder_input_ids" if audio else "input_ids": ids}, labels=ids).loss
    return torch.autograd.grad(found, table)[0], torch.autograd.grad(wanted, first)[0]


PADDED = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "phi3",
    "gemma2",
    "gemma3",
]
PADDED += ["BertForMaskedLM", "RobertaForMaskedLM", "whisper"]


@pytest.mark.parametrize(
    ("case", "pad", "optimize"),
    [
        *((case, 1, False) for case in PADDED),
        *((case, 1, True) for case in ("llama", "llama linear", "bert untied")),
        ("llama", -1, False),
        ("llama", None, False),
        ("gemma2", ..., False),
        ("bert untied", ..., False),
    ],
)
def test_the_padding_token_is_trained_as_in_transformers(case, pad, optimize, tmp_path):
    kind = type(saved(tmp_path, case))
    edit_config(tmp_path, pad_token_id=pad, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    ours = netdsl.from_pretrained(tmp_path, optimize=optimize).train()
    theirs = kind.from_pretrained(tmp_path, attn_implementation="eager").train()
    torch.testing.assert_close(*embedding_gradients(ours, theirs), atol=1e-4, rtol=1e-3)


def test_an_import_keeps_the_padding_token(tmp_path):
    theirs, ids = saved(tmp_path, "llama"), torch.tensor([[3, 1, 4, 1], [5, 9, 2, 6]])
    ours = netdsl.from_torch(theirs.model.embed_tokens, ids).build(weights=theirs.model.embed_tokens)
    for table in (ours, theirs.model.embed_tokens):
        table(ids).sum().backward()
    assert torch.equal(next(ours.parameters()).grad, theirs.model.embed_tokens.weight.grad)


def test_a_vocabulary_may_end_before_the_padding_token(tmp_path):
    theirs = saved(tmp_path, "llama")
    edit_config(tmp_path, pad_token_id=30)
    ours = netdsl.from_pretrained(tmp_path, params={"vocab": 20}, resize=["embed", "head"])
    ids = torch.tensor([[3, 19, 4]])
    assert ours.embed.padding_idx is None
    torch.testing.assert_close(ours(ids), theirs(ids).logits[..., :20], atol=1e-3, rtol=0)


def test_a_model_saved_without_a_padding_token_loads_into_one_that_has_it(tmp_path):
    theirs = saved(tmp_path, "llama")
    old = netdsl.from_pretrained(tmp_path, params={"pad_id": None})
    assert config_of(network_of(old).graph, origin_of(old).pretrained.config)["pad_token_id"] == 1
    netdsl.save(old, tmp_path / "old.safetensors")
    assert_same(
        network_of(netdsl.from_pretrained(tmp_path)).build(weights=tmp_path / "old.safetensors"), theirs
    )


@pytest.mark.parametrize("optimize", [False, True])
def test_mixtral_jitters_only_in_training(optimize, tmp_path):
    kind, ids = type(saved(tmp_path, "mixtral")), torch.tensor([[5, 9, 4, 17]])
    edit_config(tmp_path, router_jitter_noise=0.5)
    theirs, ours = kind.from_pretrained(tmp_path), netdsl.from_pretrained(tmp_path, optimize=optimize)
    assert_same(ours, theirs)
    assert torch.equal(ours.generate(ids, 3), theirs.generate(ids, max_new_tokens=3, do_sample=False))
    torch.manual_seed(0)
    found = ours.train()(ids, labels=ids)
    torch.manual_seed(0)
    wanted = theirs.train()(ids, labels=ids).loss
    torch.testing.assert_close(found, wanted)
    gradients = map(
        torch.autograd.grad, (found, wanted), (ours.embed.weight, theirs.model.embed_tokens.weight)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("is_padded", [False, True])
def test_whisper_masks_spans_as_often_as_transformers(is_padded, tmp_path):
    kind = type(saved(tmp_path, "whisper"))
    spans = {"mask_time_prob": 0.6, "mask_time_length": 3, "mask_feature_prob": 0.3, "mask_feature_length": 2}
    edit_config(tmp_path, apply_spec_augment=True, mask_time_min_masks=1, **spans)
    theirs, ours = kind.from_pretrained(tmp_path), netdsl.from_pretrained(tmp_path)
    assert_same(ours, theirs)
    assert type(netdsl.to_transformers(ours)) is kind
    hf.set_seed(0)
    keep = torch.arange(12) < torch.tensor([[12], [7], [4], [2]]).repeat(10, 1) if is_padded else None
    found, wanted = [], []
    ours.encoder.register_forward_pre_hook(lambda layer, given: found.append(given[0]))
    for _ in range(150):
        ours.train()(torch.ones(40, 5, 12), torch.ones(40, 1).long(), keep=keep)
        wanted.append(theirs.train().model._mask_input_features(torch.ones(40, 5, 12), keep))
    shares = [torch.stack(each).view(-1, 4, 5, 12).mean(0) for each in (found, wanted)]
    # Where no span fits, `transformers` zeroes the last frame, which is padding.
    real = keep[:4, None].expand(4, 5, 12) if is_padded else ...
    torch.testing.assert_close(shares[0][real], shares[1][real], atol=0.08, rtol=0)


@pytest.mark.parametrize("case", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_experts_are_balanced_if_the_config_says_so(case, tmp_path):
    kind, ids = type(saved(tmp_path, case)), torch.tensor([[5, 9, 4, 17]])
    edit_config(tmp_path, output_router_logits=True, router_aux_loss_coef=0.5)
    theirs, ours = kind.from_pretrained(tmp_path), netdsl.from_pretrained(tmp_path)
    assert_same(ours, theirs)
    assert torch.equal(ours.generate(ids, 3), theirs.generate(ids, max_new_tokens=3, do_sample=False))
    for model in (ours, netdsl.to_transformers(ours)):
        loss = model(ids, labels=ids)
        torch.testing.assert_close(getattr(loss, "loss", loss), theirs(ids, labels=ids).loss)


@pytest.mark.parametrize("key", ["encoder_layerdrop", "decoder_layerdrop"])
def test_whisper_skips_layers_only_in_training(key, tmp_path):
    kind = type(saved(tmp_path, "whisper"))
    edit_config(tmp_path, **{key: 1.0})
    theirs, ours = kind.from_pretrained(tmp_path), netdsl.from_pretrained(tmp_path)
    for mode in (False, True):
        assert_same(ours.train(mode), theirs.train(mode))


def test_robertas_positions_are_stretched_from_its_first(tmp_path):
    old = saved(tmp_path, "RobertaModel").embeddings.position_embeddings.weight
    new = netdsl.from_pretrained(tmp_path, params={"context": 25}, resize=["positions"]).positions.weight
    torch.testing.assert_close(torch.cat([new[:2], new[2::2]]), old)


def test_an_input_may_depend_on_params():
    source = """
import "netdsl:bert.net" as bert
input ids: int64[B, T]
input labels: int64[B]
bert(ids, labels=labels, layers=1, task="classifier")
"""
    assert netdsl.loads(source).graph.outputs["out"].shape == ()
    with pytest.raises(netdsl.CheckError, match="has no input `labels`"):
        netdsl.loads(source.replace("classifier", "encoder"))
    assert "labels" not in netdsl.load("netdsl:bert.net").inputs
