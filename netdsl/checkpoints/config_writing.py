"""The `config.json` of a network, from its `config` declaration."""

from copy import deepcopy
from fnmatch import fnmatchcase
from typing import Any

from netdsl.evaluator import config_spellings as spellings
from netdsl.evaluator.config_spellings import Config
from netdsl.ir.config_entries import ConfigEntry
from netdsl.ir.graph import Graph

_LENGTH, _LONGEST = "original_max_position_embeddings", "max_position_embeddings"
#: A network without these computes the same outside training, so the config's own values stay.
_KEPT_IF_UNSET = (*spellings.NOISE, "pad_token_id")
#: What `attention` takes where these are not given. `transformers` wants them written out.
_SCALING_DEFAULTS: dict[str, dict[str, float]] = {
    "linear": {"factor": 1.0},
    "llama3": {"factor": 1.0, _LENGTH: 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    **{kind: {"factor": 1.0, _LENGTH: 4096} for kind in ("yarn", "longrope", "dynamic")},
}


def config_of(graph: Graph, base: Config | None = None) -> dict[str, Any]:
    """`base` is the config that the model came with. What the network does not speak of is kept from it."""
    if not graph.config:
        raise ValueError(f"{graph.source.name} has no `config` declaration, so its config.json is not known")
    base = base or {}
    config = deepcopy(dict(base))
    for entry in graph.config:
        if entry.form == "rope":
            _write_rope(config, entry)
            continue
        if entry.values == (None,) and any(fnmatchcase(entry.key, glob) for glob in _KEPT_IF_UNSET):
            continue
        options, old = _values(entry), spellings.value_of(base, entry.key)
        is_unchanged = any(spellings.usual_form(entry.key, option) == old for option in options)
        # The share of a head may have stood among the RoPE settings, which are written afresh.
        if not is_unchanged or entry.key == "partial_rotary_factor":
            _write(config, entry, options[0])
    return config


def _values(entry: ConfigEntry) -> list[Any]:
    """The values of the key that describe this network."""
    (value,) = entry.values
    if entry.form != "choice":
        return list(value) if entry.form == "fixed" and type(value) is tuple else [value]
    if matches := [theirs for theirs, ours in entry.choices if ours == value]:
        return matches
    raise ValueError(f'no value of "{entry.key}" in a config.json stands for {entry.params[0]}={value!r}')


def _write(config: dict[str, Any], entry: ConfigEntry, value: Any) -> None:
    *outer, key = entry.key.split(".")
    for name in outer:
        config = config.setdefault(name, {})
    if key == "num_labels":
        config.pop(key, None)
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(value)}
        config["label2id"] = {label: int(number) for number, label in config["id2label"].items()}
    elif key == "architectures":
        config[key] = [value]
    elif key in spellings.ACTIVATION_KEYS and value == "gelu_tanh":
        config[key] = "gelu_pytorch_tanh"
    elif value is None and entry.form == "fixed":
        config.pop(key, None)
    else:
        config[key] = deepcopy(list(value) if type(value) is tuple else value)
        config.pop(spellings.SYNONYMS.get(key, ""), None)


def _write_rope(config: dict[str, Any], entry: ConfigEntry) -> None:
    """In the spellings of both `transformers` 4 and 5, as 4 would pass over the new one without a word."""
    (theta, options), layer_type = entry.values, entry.key.partition(".")[2]
    options, scaling = dict(options or {}), None
    if (kind := options.pop("rope_scaling", "none")) != "none":
        scaling = {"rope_type": kind, **_SCALING_DEFAULTS.get(kind, {})}
    keys = spellings.SCALINGS.get(kind, {})
    if (scaling and not keys) or options.keys() - keys.keys():
        raise ValueError(f"a config.json has no words for {entry.params[1]}={entry.values[1]!r}")
    if scaling:
        scaling |= {keys[name]: value for name, value in options.items() if value is not None}
        _write_lengths(config, scaling)
    rope = {"rope_type": "default", **(scaling or {}), "rope_theta": float(theta)}
    if layer_type:
        config["rope_parameters"] = (config.get("rope_parameters") or {}) | {layer_type: rope}
    else:
        config["rope_parameters"] = rope
    if scaling and kind == "longrope":
        # In `transformers` 4, Phi-3 takes only these keys, and works out the rest.
        short = {"type": kind} | {key: scaling.get(key) for key in spellings.FACTORS}
        implied = spellings.rope_of(config | {"rope_scaling": short})
        scaling = short if all(implied.get(key) == value for key, value in scaling.items()) else scaling
    if layer_type == spellings.SLIDING:
        config["rope_local_base_freq"] = float(theta)
    else:
        config |= {"rope_theta": float(theta), "rope_scaling": scaling}


def _write_lengths(config: dict[str, Any], scaling: dict[str, Any]) -> None:
    """Some kinds of scaling read them from the config itself."""
    if scaling["rope_type"] == "dynamic":
        config[_LONGEST] = scaling.pop(_LENGTH)
    elif scaling["rope_type"] == "longrope":
        config[_LENGTH] = scaling[_LENGTH]
        config.setdefault(_LONGEST, round(scaling["factor"] * scaling[_LENGTH]))
    elif _LENGTH in config and _LENGTH in scaling:
        config[_LENGTH] = scaling[_LENGTH]
