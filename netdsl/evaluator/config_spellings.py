"""The ways in which `transformers`, old and new, spells one setting in a `config.json`."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "dense_act_fn", "activation")
#: Their names for an activation that has another one here.
ACTIVATIONS = {"swish": "silu", "gelu_python": "gelu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"
)
FACTORS = ("short_factor", "long_factor")
_STRETCH = {"rope_scale": "factor", "rope_original_length": "original_max_position_embeddings"}
#: For each kind of RoPE scaling that `attention` has, its arguments with their keys in a config.
SCALINGS = {
    "linear": {"rope_scale": "factor"},
    "dynamic": _STRETCH,
    "longrope": _STRETCH | {f"rope_{key}": key for key in ("attention_factor", *FACTORS)},
    "llama3": _STRETCH | {f"rope_{key}": key for key in ("low_freq_factor", "high_freq_factor")},
    "yarn": _STRETCH
    | {
        f"rope_{key}": key
        for key in ("attention_factor", "mscale", "mscale_all_dim", "beta_slow", "beta_fast", "truncate")
    },
}
#: For text, these turn features as plain RoPE does.
UNSCALED = ("default", "mrope")
SYNONYMS = {"num_experts": "num_local_experts", "num_local_experts": "num_experts"}
#: The keys and params of dropout rates, and of other noise that only training has.
NOISE = ("*drop*", "router_jitter_noise", "apply_spec_augment")
SLIDING, FULL = "sliding_attention", "full_attention"


def value_of(config: Config, key: str) -> Any:
    """The value of a key in its usual form, or `...` if the config lacks it. Dots lead into dicts."""
    if key == "num_labels" and isinstance(config.get("id2label"), dict):
        return len(config["id2label"])
    if key == "partial_rotary_factor":
        return rope_of(config).get(key, ...)
    value: Any = config
    for name in key.split("."):
        value = value.get(name, ...) if isinstance(value, Mapping) else ...
    if value is ... and key in SYNONYMS:
        return config.get(SYNONYMS[key], ...)
    if key == "architectures" and (value is None or isinstance(value, list)):
        return value[0] if value else ...
    return usual_form(key, value)


def usual_form(key: str, value: Any) -> Any:
    return ACTIVATIONS.get(value, value) if key in ACTIVATION_KEYS and isinstance(value, str) else value


def rope_of(config: Config, layer_type: str = "") -> dict[str, Any]:
    """The `rope_parameters` of `transformers` 5. `layer_type` is for models that have some for each."""
    new, old = (_dict(config.get(key)) for key in ("rope_parameters", "rope_scaling"))
    outer = ["rope_theta", "partial_rotary_factor"]
    if layer_type == SLIDING:
        rope = {"rope_theta": config.get("rope_local_base_freq")} | _dict(new.get(SLIDING))
    else:
        own = _dict(new.get(layer_type)) | old if layer_type else old or new
        rope = {key: config.get(key) for key in outer} | own
    rope["rope_type"] = str(rope.get("rope_type") or rope.get("type") or "default")
    length, longest = "original_max_position_embeddings", config.get("max_position_embeddings")
    rope[length] = (not layer_type and config.get(length)) or rope.get(length) or longest
    if config.get("model_type") == "phi3" and rope["rope_type"] in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    if rope["rope_type"] == "dynamic":
        rope[length] = longest
    lacks_factor, original = rope["rope_type"] == "longrope" and rope.get("factor") is None, rope[length]
    if lacks_factor and isinstance(longest, int) and isinstance(original, int) and original > 0:
        rope["factor"] = longest / original
    return {key: value for key, value in rope.items() if value is not None}


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
