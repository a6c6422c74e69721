"""Makes the module of a Hugging Face repository or folder. The repository's own code is never run."""

import inspect
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn

from netdsl.checkpoints.sources import Location
from netdsl.importer.copies import without_weights
from netdsl.importer.example import Example
from netdsl.importer.importing import import_module
from netdsl.importer.origins import BadSource, Origin, library
from netdsl.network import Network
from netdsl.runtime.weights.reading import Checkpoint

#: These settings can name code on the Hub, or packages that replace the layers.
_CODE_SETTINGS = re.compile(
    r"auto_map|custom_pipelines|quantization_config|_?(attn|experts)_implementation\w*"
)
_DEPTHS = (
    "num_hidden_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
    "n_layer",
)
_WIDTHS = re.compile(r"\w*intermediate_size|\w*ffn_dim|ffn_hidden_size|d_ff|n_inner")


def _without_code(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    return {key: _without_code(each) for key, each in config.items() if not _CODE_SETTINGS.fullmatch(key)}


def _class_and_config(location: Location, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    transformers, kind = library("transformers"), settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise BadSource(
            f"transformers has no model of the type {kind!r} that {location.name} names, and a "
            "repository's own code is never run; if you trust it, import a function that makes the model"
        )
    config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(settings))
    config.use_cache = False
    named = [getattr(transformers, str(name), None) for name in settings.get("architectures") or ()]
    known = [
        each for each in named if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
    ]
    return known[0] if known else transformers.MODEL_MAPPING[type(config)], config


def _settings(location: Location) -> Mapping[str, Any]:
    if not (settings := location.config()):
        raise BadSource(
            f"{location.name} has no config.json; to import a module of yours, name it as mine.py:Net"
        )
    return settings


def origin_of_config(location: Location, *, is_reduced: bool = False) -> Origin:
    """No weight is read or downloaded. A reduced model is narrow and shallow enough to have random ones."""
    settings = _settings(location)
    name = PurePosixPath(location.name.partition("@")[0].replace("\\", "/")).name.lower() or "model"
    try:
        kind, config = _class_and_config(location, _reduced(settings) if is_reduced else settings)
        with without_weights():
            module = kind(config).eval()
    except BadSource:
        raise
    except Exception as error:  # A config may be wrong in any way.
        raise BadSource(f"transformers cannot make the model of {location.name}: {error}") from error
    return Origin(module, name, _usual_inputs(module))


def _reduced(settings: Mapping[str, Any]) -> dict[str, Any]:
    small: dict[str, Any] = {
        key: _reduced(each) if isinstance(each, Mapping) else each for key, each in settings.items()
    }
    heads = next(
        (small[key] for key in ("num_attention_heads", "n_head", "num_heads") if small.get(key)), None
    )
    for key, value in small.items():
        if key in _DEPTHS and isinstance(value, int):
            small[key] = min(value, 6)
        elif key == "layer_types" and isinstance(value, list):
            small[key] = value[:6]
        elif isinstance(value, int) and (_WIDTHS.fullmatch(key) or key == "vocab_size"):
            small[key] = min(value, 128)
        elif key.endswith("_token_id") and isinstance(value, int):
            small[key] = value % 128
        elif isinstance(heads, int) and key in ("hidden_size", "n_embd", "d_model"):
            small[key] = min(value, 16 * heads)
        elif key in ("head_dim", "d_kv") and isinstance(value, int):
            small[key] = min(value, 16)
    return small


def _usual_inputs(module: Any) -> dict[str | None, Tensor] | None:
    config, taken = module.config, inspect.signature(module.forward).parameters
    text, vision = getattr(config, "text_config", config), getattr(config, "vision_config", config)
    inputs: dict[str | None, Tensor] = {}
    main = module.main_input_name
    is_causal = module.can_generate() and not config.is_encoder_decoder

    def ids(length: int) -> Tensor:
        return torch.randint(min(getattr(text, "vocab_size", 2), 1000), (2, length))

    if main == "input_ids":
        inputs["input_ids"] = ids(13)
        if "attention_mask" in taken and not is_causal:
            inputs["attention_mask"] = torch.ones(2, 13, dtype=torch.int64)
    if main == "pixel_values" or ("pixel_values" in taken and not is_causal):
        size = getattr(vision, "image_size", 224)
        inputs["pixel_values"] = torch.randn(
            2, getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
        )
    if main == "input_values":
        inputs[main] = torch.randn(2, 4000)
    if main == "input_features" and hasattr(config, "max_source_positions"):
        inputs[main] = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
    if inputs and config.is_encoder_decoder and "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = ids(7)
    return inputs or None


def example_of(origin: Origin) -> Example:
    assert origin.inputs
    named = {name: tensor for name, tensor in origin.inputs.items() if name}
    return Example.of(origin.module, [origin.inputs[None]] if None in origin.inputs else [], named)


def import_pretrained(location: Location) -> tuple[Network, nn.Module]:
    """The network of a model that has no shipped one, and the module of `transformers` with its weights."""
    kind, config = _class_and_config(location, _settings(location))
    checkpoint = Checkpoint(location.name)
    state = {key: checkpoint.read(key) for key in checkpoint.stored}
    module, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    # A model that is built from this one finds its tokenizer there.
    module.config.name_or_path = os.path.dirname(location.files()[0])
    # `transformers` fills them at random. Encoders are often published without their pooler.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise BadSource(f"{location.name} lacks {len(missing)} of its class's weights, such as {missing[0]}")
    origin = Origin(module, location.name, _usual_inputs(module))
    if origin.inputs is None:
        raise BadSource(
            f"the inputs of a {kind.__name__} are not known; pass an example to `netdsl.from_torch`"
        )
    return import_module(module, example_of(origin)).network, module
