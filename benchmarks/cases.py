"""The sizes at which each example is timed, and the same networks as others build them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import by_hand
import torch
from measuring import RESNET18_HNDL
from torch import Tensor, nn

Dims = dict[str, int]


class Case(NamedTuple):
    small: Dims
    large: Dims
    #: Deep stacks of like layers are cut short, so that the whole run stays short.
    params: dict[str, Any] | None = None
    #: Sizes after the first two, for which OpenVINO gets no program of their own.
    later: tuple[Dims, ...] = ()


def images(side: int, batch: int = 8) -> Case:
    return Case({"B": 1, "H": side, "W": side}, {"B": batch, "H": side, "W": side})


TOKENS = {"B": 1, "T": 16}, {"B": 2, "T": 128}
MIXTRAL = {"width": 512, "hidden": 1792, "layers": 2, "heads": 8, "kv_heads": 2}
CASES = {
    "resnet18": images(224)._replace(later=({"B": 3, "H": 150, "W": 202},)),
    "resnet50": images(224),
    "mobilenet_v2": images(224),
    "convnext": images(224, batch=4)._replace(params={"depths": (1, 1, 3, 1)}),
    "unet": Case({"B": 1, "H": 64, "W": 64}, {"B": 2, "H": 128, "W": 128}),
    "dcgan": Case({"B": 1}, {"B": 16}),
    "siamese": images(28, batch=128),
    "vit": Case({"B": 1}, {"B": 3}, {"layers": 4}),
    "dit": Case({"B": 1}, {"B": 4}, {"layers": 4, "width": 384, "heads": 6}),
    "bert": Case(*TOKENS, {"layers": 4}, ({"B": 1, "T": 512}, {"B": 3, "T": 37})),
    "gpt2": Case(*TOKENS, {"layers": 4}),
    "llama": Case(*TOKENS, {"layers": 8}),
    "mixtral": Case(*TOKENS, MIXTRAL),
    "t5": Case({"B": 1, "S": 16, "T": 16}, {"B": 2, "S": 128, "T": 128}, {"layers": 3}),
    "whisper": Case({"B": 1, "Frames": 200, "T": 16}, {"B": 1, "Frames": 3000, "T": 64}),
    "lstm_tagger": Case({"B": 1, "T": 16}, {"B": 32, "T": 64}),
    "vae": Case({"B": 1}, {"B": 512}),
    "swiglu": Case({"B": 1}, {"B": 4096}),
}


class Peer(nn.Module):
    """Another library's model, which takes its inputs by these names."""

    def __init__(self, model: nn.Module, *names: str, **fixed: object) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def from_transformers(name: str) -> nn.Module | None:
    """With random weights, and without dropout where the example has none."""
    import transformers as hf

    def classifier(kind: str, **config: object) -> Peer:
        made = getattr(hf, f"{kind}Config")(num_labels=1000, **config)
        return Peer(getattr(hf, f"{kind}ForImageClassification")(made), "pixel_values")

    def decoder(config: Any) -> Peer:
        return Peer(hf.AutoModelForCausalLM.from_config(config), "input_ids", use_cache=False)

    def llama_like(width: int, hidden: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
        return {
            "hidden_size": width,
            "intermediate_size": hidden,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
        }

    bert = {"num_hidden_layers": 4, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    makers: dict[str, Callable[[], Peer]] = {
        "resnet18": lambda: classifier(
            "ResNet", layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
        ),
        "resnet50": lambda: classifier("ResNet"),
        "mobilenet_v2": lambda: classifier("MobileNetV2", tf_padding=False),
        "convnext": lambda: classifier("ConvNext", depths=[1, 1, 3, 1]),
        "vit": lambda: classifier("ViT", num_hidden_layers=4),
        "bert": lambda: Peer(hf.BertModel(hf.BertConfig(**bert)), "input_ids"),
        "gpt2": lambda: decoder(hf.GPT2Config(n_layer=4, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
        "llama": lambda: decoder(
            hf.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **llama_like(576, 1536, 8, 9, 3))
        ),
        "mixtral": lambda: decoder(hf.MixtralConfig(**llama_like(**MIXTRAL))),
        "t5": lambda: Peer(
            hf.T5ForConditionalGeneration(hf.T5Config(num_layers=3, dropout_rate=0.0)),
            *("input_ids", "attention_mask", "decoder_input_ids"),
            use_cache=False,
        ),
        "whisper": lambda: Peer(
            hf.WhisperForConditionalGeneration(hf.WhisperConfig()),
            *("input_features", "decoder_input_ids"),
            use_cache=False,
        ),
    }
    return makers[name]() if name in makers else None


def from_hndl(name: str) -> nn.Module | None:
    import hndl.torch

    programs = {
        "resnet18": (RESNET18_HNDL, ("B", 3, 224, 224), ("B", 1000)),
        "swiglu": ("linear(32)\nswiglu(96)\nlinear(10)\n", ("B", 16), ("B", 10)),
    }
    if name not in programs:
        return None
    source, given, made = programs[name]
    return hndl.torch.network(source, input_shape=given, output_shape=made, device=torch.device("cpu"))


def peers(name: str, dims: Dims) -> dict[str, nn.Module]:
    written = {"resnet18": by_hand.resnet18, "gpt2": lambda: by_hand.GPT2(layers=4)}.get(name)
    # The Whisper of transformers takes 30 seconds of sound and nothing else.
    is_refused = dims.get("Frames", 3000) != 3000
    found = {
        "By hand": written and written(),
        "HNDL": from_hndl(name),
        "transformers": None if is_refused else from_transformers(name),
    }
    return {peer: model for peer, model in found.items() if model is not None}
