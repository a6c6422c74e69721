"""Every example at a size that runs quickly, with its real proportions."""

from pathlib import Path

import netdsl

EXAMPLES = Path(__file__).parents[2] / "examples"
_TEXT = {"vocab": 200, "width": 64, "layers": 2, "heads": 4}
_GROUPED = _TEXT | {"hidden": 170, "kv_heads": 2, "head_dim": 16}
_EXPERTS = {"experts": 6, "top_k": 2, "expert_hidden": 48}
_TOKENS = {"B": 2, "T": 48}
_IMAGES = {"B": 2, "H": 64, "W": 64}
SMALL = {
    "bert": (_TEXT, _TOKENS),
    "clip": (
        {
            "size": 32,
            "patch": 8,
            "image_width": 64,
            "image_heads": 4,
            "vocab": 200,
            "text_width": 64,
            "layers": 2,
        },
        _TOKENS,
    ),
    "convnext": ({"classes": 10, "width": 8, "depths": (1, 1, 2, 1)}, _IMAGES),
    "dcgan": ({"width": 8}, {"B": 2}),
    "dinov2": ({"width": 64, "layers": 2, "heads": 4, "patch": 8, "grid": 4}, _IMAGES),
    "dit": ({"classes": 10, "size": 16, "width": 64, "layers": 2, "heads": 4}, {"B": 2}),
    "ffn_ablation/decoder": ({}, _TOKENS),
    "fno": ({"width": 8, "modes": 4}, _IMAGES),
    "gcn": ({"features": 16, "hidden": 64}, {"N": 100, "E": 400}),
    "gemma2": (_GROUPED, _TOKENS),
    "gemma3": (_GROUPED, _TOKENS),
    "gpt2": (_TEXT, _TOKENS),
    "llama": (_TEXT | {"hidden": 170, "kv_heads": 2}, _TOKENS),
    "lstm_tagger": ({"vocab": 50}, _TOKENS),
    "mistral": (_GROUPED, _TOKENS),
    "mixtral": (_TEXT | {"hidden": 224, "kv_heads": 1}, _TOKENS),
    "mobilenet_v2": ({"classes": 10}, _IMAGES),
    "phi3": (_GROUPED, _TOKENS),
    "qwen2": (_GROUPED, _TOKENS),
    "qwen2_moe": (_GROUPED | _EXPERTS | {"shared_hidden": 96}, _TOKENS),
    "qwen3": (_GROUPED, _TOKENS),
    "qwen3_moe": (_GROUPED | _EXPERTS, _TOKENS),
    "resnet18": ({"classes": 10, "width": 8}, _IMAGES),
    "resnet50": ({"classes": 10, "width": 8, "depths": (2, 1, 2, 1)}, _IMAGES),
    "roberta": (_TEXT, _TOKENS),
    "seq2seq": ({"vocab": 50, "width": 32, "hidden": 64}, _TOKENS | {"S": 80}),
    "siamese": ({}, _IMAGES),
    "swiglu": ({}, {"B": 8}),
    "swin": ({"classes": 10, "width": 24, "depths": (2, 2), "window": 4}, _IMAGES),
    "t5": (_TEXT | {"head_dim": 16}, _TOKENS | {"S": 80}),
    "unet": ({"width": 4}, _IMAGES),
    "vae": ({}, {"B": 8}),
    "vit": ({"classes": 10, "size": 48, "patch": 8, "width": 64, "layers": 2, "heads": 4}, {"B": 2}),
    "vqvae": ({"hidden": 16, "dim": 8, "entries": 32}, _IMAGES),
    "whisper": (_TEXT, _TOKENS | {"Frames": 200}),
}


def small(name, *, free=False, **options):
    params, dims = SMALL[name]
    return netdsl.load(EXAMPLES / f"{name}.net", params=params, dims={} if free else dims, **options)


GPT2 = EXAMPLES / "gpt2.net"
DECODER = EXAMPLES / "ffn_ablation" / "decoder.net"


def gpt2_parameters(width=768, layers=12, vocab=50257):
    return (vocab + 1024 + 2) * width + layers * (12 * width**2 + 13 * width)
