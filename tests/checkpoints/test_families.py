"""The examples against tiny random `transformers` models, saved to disk as that library saves them."""

import re

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import netdsl
from tests.checkpoints import families
from tests.checkpoints.families import BERT, FAMILIES, GPT2, LLAMA, RESNET18, RESNET50, T5

TOLERANCE = 1e-4
each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.example)


@each_family
def test_an_example_gives_the_numbers_of_transformers(family, tmp_path):
    theirs = family.random_oracle()
    theirs.save_pretrained(tmp_path)
    net = family.network(theirs.config)
    assert family.error(net.build(weights=tmp_path), theirs) < TOLERANCE
    assert family.error(net.build(), theirs) > 100 * TOLERANCE


@each_family
def test_an_example_has_no_warning_on_its_mapping(family):
    assert netdsl.load(families.EXAMPLES / f"{family.example}.net").diagnostics == ()


@each_family
def test_a_state_dict_with_its_tied_copies_loads(family, tmp_path):
    theirs = family.random_oracle()
    torch.save(theirs.state_dict(), tmp_path / "weights.pt")
    ours = family.network(theirs.config).build(weights=tmp_path / "weights.pt")
    assert family.error(ours, theirs) < TOLERANCE


@pytest.mark.parametrize("options", [{"generate": True}, {"optimize": True}], ids=str)
@pytest.mark.parametrize("family", [GPT2, LLAMA], ids=lambda family: family.example)
def test_weights_load_into_every_form_of_the_model(family, options):
    theirs = family.random_oracle()
    ours = family.network(theirs.config).build(weights=theirs.state_dict(), **options)
    assert family.error(ours, theirs) < TOLERANCE


def test_weights_load_into_an_optimised_convolutional_network():
    theirs = RESNET18.random_oracle()
    ours = RESNET18.network(theirs.config).build(weights=theirs.state_dict(), optimize=True)
    assert RESNET18.error(ours, theirs) < TOLERANCE


def test_sharded_bfloat16_with_an_untied_head(tmp_path):
    theirs = LLAMA.random_oracle(tie_word_embeddings=False)
    theirs.bfloat16().save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    theirs = hf.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours = LLAMA.network(theirs.config).build(weights=str(tmp_path))
    assert LLAMA.error(ours, theirs) < TOLERANCE


def test_an_untied_checkpoint_does_not_load_into_a_tied_network():
    theirs = LLAMA.random_oracle(tie_word_embeddings=False)
    net = LLAMA.network(LLAMA.random_oracle().config)
    with pytest.raises(
        netdsl.CheckError, match=r"different values in `model\.embed_tokens\.weight` and `lm_head"
    ):
        net.build(weights=theirs.state_dict())


def test_gpt2_without_its_prefix_and_with_stored_masks():
    theirs = GPT2.random_oracle()
    masks = {"h.0.attn.bias": torch.ones(1, 1, 9, 9), "h.1.attn.masked_bias": torch.tensor(-1e4)}
    ours = GPT2.network(theirs.config).build(weights=theirs.transformer.state_dict() | masks)
    assert GPT2.error(ours, theirs) < TOLERANCE
    assert ours.n4.weight is ours.wte.weight


def test_bert_with_pretraining_heads_and_old_names():
    theirs = BERT.random_oracle(hf.BertForPreTraining)
    weights = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in theirs.state_dict().items()
    }
    assert BERT.error(BERT.network(theirs.config).build(weights=weights), theirs) < TOLERANCE


def test_t5_with_a_stray_bias_table(tmp_path):
    theirs, path = T5.random_oracle(), tmp_path / "model.safetensors"
    theirs.save_pretrained(tmp_path)
    stray = {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": torch.randn(32, 3)}
    save_file(load_file(path) | stray, tmp_path / "stray.safetensors")
    assert (
        T5.error(T5.network(theirs.config).build(weights=tmp_path / "stray.safetensors"), theirs) < TOLERANCE
    )


def as_torchvision(key):
    key = re.sub(r"^classifier\.1", "fc", key.removeprefix("resnet."))
    key = re.sub(r"encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", key)
    key = key.replace("shortcut.convolution", "downsample.0").replace(
        "shortcut.normalization", "downsample.1"
    )
    kinds = {"convolution": "conv", "normalization": "bn"}
    key = key.replace("embedder.embedder", "layer.0")
    return re.sub(r"layer\.(\d)\.(\w+)", lambda m: f"{kinds[m[2]]}{int(m[1]) + 1}", key)


@pytest.mark.parametrize("family", [RESNET18, RESNET50], ids=lambda family: family.example)
def test_resnets_load_the_keys_of_torchvision(family):
    theirs, image = family.random_oracle(), torch.randn(2, 3, 40, 40)
    weights = {as_torchvision(key): value for key, value in theirs.state_dict().items()}
    ours = family.network(theirs.config).build(weights=weights).eval()
    torch.testing.assert_close(ours(image), families.torchvision_resnet(weights, image))
    assert family.error(ours, theirs) < TOLERANCE
