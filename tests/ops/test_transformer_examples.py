"""The BERT, T5, Whisper and Mixtral examples compute what the `transformers` models do."""

from pathlib import Path

import pytest
import torch
import transformers

import netdsl
from tests.ops.attention_oracles import FLOAT32, filled_from, randn, with_stacked_experts
from tests.support import assert_same, build

EXAMPLES = Path(__file__).parents[2] / "examples"
IDS = torch.arange(24).view(2, 12) * 7 % 23
KEEP = torch.arange(12) < torch.tensor([[12], [7]])


def tiny(name, **params):
    return build(
        (EXAMPLES / f"{name}.net").read_text(),
        params={"vocab": 23, "width": 8, "layers": 2, "heads": 2} | params,
    )


@pytest.mark.parametrize(
    ("name", "count"),
    [("bert", 109_482_240), ("t5", 60_506_624), ("whisper", 37_760_640), ("mixtral", 46_702_792_704)],
)
def test_published_parameter_counts(name, count):
    net = netdsl.load(EXAMPLES / f"{name}.net")
    assert (net.parameter_count, list(net.diagnostics)) == (count, [])


def test_bert():
    model = tiny("bert")
    config = transformers.BertConfig(
        vocab_size=23, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    bert = filled_from(
        model,
        transformers.BertModel(config),
        ("^words", "embeddings.word_embeddings"),
        ("^types", "embeddings.token_type_embeddings"),
        ("^positions", "embeddings.position_embeddings"),
        ("^norm", "embeddings.LayerNorm"),
        ("^layers", "encoder.layer"),
        ("^pooler", "pooler.dense"),
        ("attn.q_proj", "attention.self.query"),
        ("attn.k_proj", "attention.self.key"),
        ("attn.v_proj", "attention.self.value"),
        ("attn.o_proj", "attention.output.dense"),
        ("norm1", "attention.output.LayerNorm"),
        ("ffn.up", "intermediate.dense"),
        ("ffn.down", "output.dense"),
        ("norm2", "output.LayerNorm"),
    )
    assert_same(model, lambda ids, segments, keep: bert(ids, keep, segments)[:2], IDS, IDS % 2, KEEP)


def test_t5():
    model = tiny("t5", head_dim=3)
    config = transformers.T5Config(vocab_size=23, d_model=8, d_kv=3, d_ff=32, num_layers=2, num_heads=2)
    copies = {f"{stack}.embed_tokens.weight": model.embed.weight for stack in ("encoder", "decoder")}
    t5 = filled_from(
        model.state_dict() | copies,
        transformers.T5ForConditionalGeneration(config),
        ("^embed", "shared"),
        ("^head", "lm_head"),
        (r"\.positions", ".block.0.layer.0.SelfAttention.relative_attention_bias"),
        (r"\.norm", ".final_layer_norm"),
        (r"(encoder.*)\.ffn", r"\1.layer.1.ffn"),
        (r"(decoder.*)\.ffn", r"\1.layer.2.ffn"),
        (r"\.attn", ".layer.0.attn"),
        (r"\.cross", ".layer.1.cross"),
        ("(attn|cross|ffn)_norm", "layer_norm"),
        ("attn.(.)_proj", r"SelfAttention.\1"),
        ("cross.(.)_proj", r"EncDecAttention.\1"),
        ("ffn.up", "DenseReluDense.wi"),
        ("ffn.down", "DenseReluDense.wo"),
        ("layers", "block"),
    )
    assert_same(model, lambda *inputs: t5(*inputs).logits, IDS, KEEP, IDS[:, :5], **FLOAT32)


def test_whisper():
    model = tiny("whisper", mels=3)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(vocab_size=23, num_mel_bins=3, d_model=8, pad_token_id=0, **stacks)
    whisper = filled_from(
        model,
        transformers.WhisperForConditionalGeneration(config),
        ("^(?!encoder|head)", "decoder."),
        ("^(?!head)", "model."),
        ("^head", "proj_out"),
        (r"\.embed\.", ".embed_tokens."),
        ("positions", "embed_positions"),
        (r"\.norm\.", ".layer_norm."),
        ("norm1|attn_norm", "self_attn_layer_norm"),
        ("cross_norm", "encoder_attn_layer_norm"),
        ("norm2|ffn_norm", "final_layer_norm"),
        (r"\.attn\.", ".self_attn."),
        (r"\.cross\.", ".encoder_attn."),
        ("o_proj", "out_proj"),
        ("ffn.up", "fc1"),
        ("ffn.down", "fc2"),
    )
    assert_same(
        model, lambda audio, ids: whisper(audio, decoder_input_ids=ids).logits, randn(1, 3, 3000), IDS[:1]
    )


def test_whispers_encoder_positions_are_frozen():
    model = netdsl.load(EXAMPLES / "whisper.net").build(device="meta")
    assert sum(weight.numel() for weight in model.parameters() if not weight.requires_grad) == 576_000


def test_mixtral():
    model = tiny("mixtral", hidden=5, kv_heads=1)
    sizes = {"hidden_size": 8, "intermediate_size": 5, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(
        vocab_size=23, num_hidden_layers=2, experts_implementation="eager", **sizes
    )
    mixtral = filled_from(
        with_stacked_experts(model.state_dict()),
        transformers.MixtralForCausalLM(config),
        ("^embed", "embed_tokens"),
        ("^(?!head)", "model."),
        ("^head", "lm_head"),
        ("attn_norm", "input_layernorm"),
        ("moe_norm", "post_attention_layernorm"),
        ("attn", "self_attn"),
        ("moe", "mlp"),
    )
    assert_same(model, lambda ids: mixtral(ids).logits, IDS, **FLOAT32)
