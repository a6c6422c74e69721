"""Each example beside its `transformers` class: how to size the one from the other's config, and run both."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

import netdsl

EXAMPLES = Path(__file__).parents[2] / "examples"


class Family(NamedTuple):
    example: str
    oracle: type
    tiny: dict
    params: Callable
    #: Runs our model and theirs on the same inputs, and gives the two lists of results.
    run: Callable

    def network(self, config, **options):
        return netdsl.load(EXAMPLES / f"{self.example}.net", params=self.params(config), **options)

    def random_oracle(self, oracle=None, **changes):
        """Every tensor is random, so that no two can be swapped unnoticed."""
        torch.manual_seed(0)
        model = (oracle or self.oracle)(self.oracle.config_class(**self.tiny | changes)).eval()
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5) if "running_var" in key else tensor.add_(
                    0.1 * torch.randn_like(tensor)
                )
        return model

    @torch.no_grad()
    def error(self, ours, theirs):
        torch.manual_seed(1)
        pairs = zip(*self.run(ours.eval(), theirs.eval()), strict=True)
        return max((a - b).abs().max().item() for a, b in pairs)


def tokens(theirs, length=12):
    return torch.randint(theirs.config.vocab_size, (2, length))


def padding():
    return torch.arange(12) < torch.tensor([[12], [7]])


def run_language_model(ours, theirs):
    ids = tokens(theirs)
    return [ours(ids)], [theirs(ids).logits]


def run_bert(ours, theirs):
    ids, segments, keep = tokens(theirs), torch.randint(2, (2, 12)), padding()
    expected = theirs.base_model(ids, attention_mask=keep.long(), token_type_ids=segments)
    found = ours(ids, segments, keep)
    return [found["states"][keep], found["pooled"]], [
        expected.last_hidden_state[keep],
        expected.pooler_output,
    ]


def run_t5(ours, theirs):
    source, keep, target = tokens(theirs), padding(), tokens(theirs, 5)
    return [ours(source, keep, target)], [theirs(source, keep.long(), decoder_input_ids=target).logits]


def run_whisper(ours, theirs):
    audio, ids = torch.rand(2, theirs.config.num_mel_bins, 3000) * 2 - 1, tokens(theirs, 5)
    return [ours(audio, ids)], [theirs(audio, decoder_input_ids=ids).logits]


def run_classifier(ours, theirs):
    size = getattr(theirs.config, "image_size", 64)
    image = torch.randn(2, 3, size, size)
    return [ours(image)], [theirs(image).logits]


def named(**names):
    return lambda config: {ours: getattr(config, theirs) for ours, theirs in names.items()}


def llama_params(config):
    rest = named(**ENCODER, kv_heads="num_key_value_heads", tied="tie_word_embeddings", eps="rms_norm_eps")
    return rest(config) | {"theta": float(config.rope_parameters["rope_theta"])}


ENCODER = {
    "vocab": "vocab_size",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
}
SMALL = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 48}
NO_SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "vocab_size": 31}
RESNET = named(classes="num_labels", width="embedding_size", depths="depths")

GPT2 = Family(
    "gpt2",
    hf.GPT2LMHeadModel,
    {"n_embd": 12, "n_layer": 2, "n_head": 3, **NO_SPECIAL_TOKENS},
    named(vocab="vocab_size", width="n_embd", layers="n_layer", heads="n_head"),
    run_language_model,
)
LLAMA = Family(
    "llama",
    hf.LlamaForCausalLM,
    {**SMALL, "num_key_value_heads": 1, "tie_word_embeddings": True, **NO_SPECIAL_TOKENS},
    llama_params,
    run_language_model,
)
BERT = Family("bert", hf.BertModel, {**SMALL, "vocab_size": 31}, named(**ENCODER), run_bert)
T5 = Family(
    "t5",
    hf.T5ForConditionalGeneration,
    {"vocab_size": 31, "d_model": 12, "d_ff": 20, "num_layers": 2, "num_heads": 3, "d_kv": 4},
    named(
        vocab="vocab_size",
        width="d_model",
        hidden="d_ff",
        layers="num_layers",
        heads="num_heads",
        head_dim="d_kv",
    ),
    run_t5,
)
WHISPER = Family(
    "whisper",
    hf.WhisperForConditionalGeneration,
    {"d_model": 8, "num_mel_bins": 5, "decoder_start_token_id": 0, **NO_SPECIAL_TOKENS}
    | {
        f"{stack}_{size}": value
        for stack in ("encoder", "decoder")
        for size, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    },
    named(
        vocab="vocab_size",
        mels="num_mel_bins",
        width="d_model",
        layers="encoder_layers",
        heads="encoder_attention_heads",
    ),
    run_whisper,
)
VIT = Family(
    "vit",
    hf.ViTForImageClassification,
    {**SMALL, "image_size": 8, "patch_size": 4, "num_labels": 5},
    named(
        classes="num_labels",
        size="image_size",
        patch="patch_size",
        width="hidden_size",
        layers="num_hidden_layers",
        heads="num_attention_heads",
    ),
    run_classifier,
)
RESNET50 = Family(
    "resnet50",
    hf.ResNetForImageClassification,
    {"embedding_size": 2, "hidden_sizes": [8, 16, 32], "depths": [2, 11, 1], "num_labels": 5},
    RESNET,
    run_classifier,
)
RESNET18 = Family(
    "resnet18",
    hf.ResNetForImageClassification,
    {"embedding_size": 3, "hidden_sizes": [3, 6], "depths": [2, 2], "layer_type": "basic", "num_labels": 5},
    RESNET,
    run_classifier,
)
FAMILIES = [GPT2, LLAMA, BERT, T5, WHISPER, VIT, RESNET50, RESNET18]


def torchvision_resnet(weights, image):
    """A ResNet computed straight from a state dict in the keys of torchvision and timm."""
    functional = torch.nn.functional

    def conv_bn(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = functional.max_pool2d(conv_bn(image, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(40)):
        if f"{block}.conv1.weight" not in weights:
            continue
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        branch = x
        for n, own_stride in enumerate(strides, 1):
            branch = conv_bn(branch.relu(), f"{block}.conv{n}", f"{block}.bn{n}", own_stride)
        if f"{block}.downsample.0.weight" in weights:
            x = conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + branch).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
