"""Reads a `config.json` of `transformers` as the settings that it asks of each layer."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from netdsl.checkpoints.headers import CheckpointError
from netdsl.checkpoints.layers import yarn_gain
from netdsl.evaluator import config_spellings as spellings
from netdsl.evaluator.config_spellings import Config as Config

_LONGEST_CONFIG = 2**24
#: The keys under which configs give a setting. The first that is there counts.
_SPELLINGS = {
    "heads": ("attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim", "d_kv"),
    "eps": ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"),
    "activation": spellings.ACTIVATION_KEYS,
    "hidden": ("intermediate_size", "d_ff", "n_inner", "ffn_dim", "hidden_dim"),
    "logit_softcap": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "vocab": ("vocab_size",),
    "rope_interleaved": ("rope_interleave",),
    "top_k": ("num_experts_per_tok",),
    "norm_topk_prob": ("norm_topk_prob",),
    "scoring": ("scoring_func",),
    "routed_scaling_factor": ("routed_scaling_factor",),
    "max_distance": ("relative_attention_max_distance",),
    "num_groups": ("norm_num_groups",),
    "scale": ("attention_multiplier",),
}
_YARN = {"rope_beta_slow": 1.0, "rope_beta_fast": 32.0, "rope_truncate": True}
#: The families whose RoPE pairs neighbouring features.
_INTERLEAVED = ("cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "glm", "glm4", "helium")
#: The families that leave the first two rows of their table of positions unused.
_COUNTING_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "bart", "mbart", "opt")
#: The names in a key that show which nested config it belongs to, besides that config's own name.
_PARTS = {"vision": ("visual",), "text": ("language",)}

_PLAIN: dict[str, Any] = {"alibi": False, "logit_softcap": None, "window_size": None, "post_norm": False}
_ABSOLUTE = _PLAIN | {"rope": False, "zero_centered": None, "eps": 1e-5, "activation": "gelu"}
_BERT = _ABSOLUTE | {"causal": False, "post_norm": True, "eps": 1e-12, "heads": 12}
_T5 = _ABSOLUTE | {"zero_centered": False, "eps": 1e-6, "activation": "relu"}
_T5 |= {"scale": 1.0, "max_distance": 128}
_LLAMA = _PLAIN | {"causal": True, "rope": True, "rope_interleaved": False, "rope_theta": 1e4}
_LLAMA |= {"zero_centered": False, "eps": 1e-6, "activation": "silu"}
_EXPERTS = _LLAMA | {"scoring": "softmax", "routed_scaling_factor": 1.0}
_GEMMA = _LLAMA | {"zero_centered": True, "activation": "gelu_tanh"}
#: What the code of each `model_type` does where its config is silent. A layer norm has no `zero_centered`.
_FAMILIES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), _LLAMA),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), _EXPERTS | {"norm_topk_prob": False}),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "distilbert"), _BERT),
    **dict.fromkeys(("t5", "mt5"), _T5),
    "phi3": _LLAMA | {"eps": 1e-5},
    "mixtral": _EXPERTS | {"eps": 1e-5, "rope_theta": 1e6, "top_k": 2, "norm_topk_prob": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"logit_softcap": 50.0, "scale": 256**-0.5},
    "gemma3_text": _GEMMA | {"rope_theta": 1e6, "scale": 256**-0.5},
    "gpt2": _ABSOLUTE | {"causal": True, "activation": "gelu_tanh", "heads": 12},
    "vit": _ABSOLUTE | {"causal": False, "eps": 1e-12, "heads": 12},
    "resnet": {},
    "whisper": _ABSOLUTE,
    "bart": _ABSOLUTE | {"post_norm": True},
}
#: One layer in so many sees the whole sequence, unless the config lists `layer_types`.
_WINDOW_PATTERNS = {"gemma2": 2, "gemma3_text": 6}


class Wanted(NamedTuple):
    value: Any
    #: Where that comes from, in words.
    reason: str
    #: Values that are right as well.
    others: tuple[Any, ...] = ()


class Section(NamedTuple):
    """What a config says of the layer that holds one of the checkpoint's tensors."""

    #: The path to the nested config that it comes from.
    place: tuple[str, ...]
    #: "encoder", "decoder" or "".
    side: str
    #: Whether its family is known, so that every layer can be held to it.
    is_known: bool
    settings: dict[str, Wanted]
    #: The longest sequence that the model is meant for.
    context: int | None


def read_config(path: str) -> Config:
    with open(path, "rb") as file:
        try:
            config = json.loads(file.read(_LONGEST_CONFIG))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not JSON: {error}") from None
    return config if isinstance(config, dict) else {}


def section_for(config: Config, key: str) -> Section | None:
    """None for a tensor between the parts of a nested config, such as a projection from image to text."""
    names = key.split(".")
    place, own = _innermost(config, set(re.split(r"[._]", key)), names)
    side = next((side for side in ("decoder", "encoder") if side in names), "")
    if not own:
        return None
    # `decoder_attention_heads` is the decoder's `attention_heads`, and wins over `num_attention_heads`.
    prefix = f"{side or 'encoder'}_"
    own = {**own, **{k.removeprefix(prefix): v for k, v in own.items() if k.startswith(prefix)}}
    # A repository that brings its own code may compute anything under a known name.
    family = "" if "auto_map" in own else str(own.get("model_type"))
    index = next((int(name) for name in names if name.isdecimal() and len(name) < 10), 0)
    reader = _Reader(own, family, index, side)
    if family == "resnet":
        reader.read_stride(key)
    return Section(
        place, side, family in _FAMILIES, reader.settings, reader.number("max_position_embeddings")
    )


def _innermost(config: Config, words: set[str], names: list[str]) -> tuple[tuple[str, ...], Config]:
    parts = {
        name.removesuffix("_config"): part
        for name, part in config.items()
        if isinstance(part, dict) and (name.endswith("_config") or name in ("encoder", "decoder"))
    }
    # The outermost name decides: a decoder may have an `encoder` inside it.
    for name in sorted(parts, key=lambda name: names.index(name) if name in names else -1):
        seen = names if name in ("encoder", "decoder") else words
        if any(word in seen for word in (name, *_PARTS.get(name, ()))):
            place, inner = _innermost(parts[name], words, names)
            return (name, *place), inner
    if "text" in parts:
        return (("text",), parts["text"]) if "layers" in names or names[-2:-1] == ["norm"] else ((), {})
    return (), config


class _Reader:
    def __init__(self, config: Config, family: str, index: int, side: str) -> None:
        self.config, self.family, self.index = config, family, index
        implied = f"is that of a `{family}` model"
        self.settings = {name: Wanted(value, implied) for name, value in _FAMILIES.get(family, {}).items()}
        self._copy(config, _SPELLINGS)
        self._read_activation()
        slides = self._read_window()
        if config.get("alibi") is True:
            self._set("alibi", True, "alibi")
        else:
            self._read_rope(slides)
        self._read_scale()
        self._read_factors()
        if family in _COUNTING_FROM_TWO:
            self.settings["first_position"] = Wanted(2, implied)
        if family in _FAMILIES:
            self._read_direction(side)
            if (kind := config.get("position_embedding_type")) in ("alibi", "rotary"):
                self._set("alibi" if kind == "alibi" else "rope", True, "position_embedding_type")

    def number(self, key: str, source: Config | None = None) -> Any:
        value: Any = (self.config if source is None else source).get(key)
        return value if type(value) in (int, float) and 0 < value < 1e18 else None

    def _set(
        self, setting: str, value: Any, key: str, source: Config | None = None, others: tuple[Any, ...] = ()
    ) -> None:
        given = (self.config if source is None else source).get(key)
        self.settings[setting] = Wanted(value, f'has "{key}": {json.dumps(given)[:60]}', others)

    def _copy(self, source: Config, keys_of: Mapping[str, tuple[str, ...]]) -> None:
        for setting, keys in keys_of.items():
            key = next((key for key in keys if source.get(key) is not None), None)
            if key is None:
                if setting == "logit_softcap" and keys[0] in source:
                    self._set(setting, None, keys[0], source)
            elif type(value := source[key]) in (int, float, bool, str):
                self._set(setting, value, key, source)
            elif type(value) is list and value:
                # A model with stages, such as Swin, has a value for each.
                self._set(setting, value[0], key, source, others=tuple(value))

    def _read_activation(self) -> None:
        kind = self.config.get("feed_forward_proj")
        if isinstance(kind, str) and "dense_act_fn" not in self.config:
            activation = "gelu_tanh" if kind == "gated-gelu" else kind.removeprefix("gated-")
            self._set("activation", activation, "feed_forward_proj")
        if wanted := self.settings.get("activation"):
            name = spellings.ACTIVATIONS.get(str(wanted.value), wanted.value)
            # The first Gemma configs say "gelu" of a model that was trained with the tanh form.
            others = ("gelu_tanh",) if (self.family, name) == ("gemma", "gelu") else ()
            self.settings["activation"] = Wanted(name, wanted.reason, others)

    def _read_window(self) -> bool:
        """Whether this layer is one of those with a sliding window."""
        config, index, kinds = self.config, self.index, self.config.get("layer_types")
        if isinstance(kinds, list) and index < len(kinds):
            slides = kinds[index] == "sliding_attention"
        elif pattern := self.number("sliding_window_pattern") or _WINDOW_PATTERNS.get(self.family):
            slides = (index + 1) % pattern != 0
        elif self.family == "qwen2_moe":
            is_early = index < (self.number("max_window_layers") or 0)
            slides = bool(config.get("use_sliding_window")) and index % 2 == 0 and is_early
        elif "use_sliding_window" in config or self.family.startswith("qwen"):
            first = 0 if self.family.endswith("_moe") else self.number("max_window_layers") or 0
            slides = bool(config.get("use_sliding_window")) and index >= first
        else:
            # The code of some families reads no window, whatever their config holds.
            slides = self.family not in _FAMILIES or self.family in ("mistral", "mixtral", "phi3")
        if "sliding_window" in config:
            self._set("window_size", self.number("sliding_window") if slides else None, "sliding_window")
            if not slides:
                self.settings["window_size"] = Wanted(None, f"gives layer {index} no window")
        elif slides and self.family in ("mistral", *_WINDOW_PATTERNS):
            self.settings["window_size"] = self.settings["window_size"]._replace(value=4096)
        return bool(slides)

    def _read_rope(self, slides: bool) -> None:
        config = self.config
        given, layer_type = config.get("rope_parameters"), spellings.SLIDING if slides else spellings.FULL
        has_several = self.family == "gemma3_text" or (isinstance(given, dict) and layer_type in given)
        source = {**config, **spellings.rope_of(config, layer_type if has_several else "")}
        if slides and has_several:
            source["rope_theta"] = spellings.rope_of(config, layer_type).get("rope_theta", 1e4)
        self._copy(source, {"rope_theta": ("rope_theta", "rotary_emb_base")})
        if "rope_theta" not in self.settings and not (given or config.get("rope_scaling")):
            return
        self.settings.setdefault("rope", Wanted(True, "has rotary positions"))
        if self.family in _INTERLEAVED:
            self._set("rope_interleaved", True, "model_type")
        rotates = config.get("no_rope_layers")
        if isinstance(rotates, list) and rotates[self.index : self.index + 1] == [0]:
            self._set("rope", False, "no_rope_layers")
        if (kind := source["rope_type"]) in spellings.UNSCALED:
            self.settings["rope_scaling"] = Wanted("none", "has no RoPE scaling")
        else:
            self._set("rope_scaling", kind, "rope_type", source)
        if kind == "yarn":
            self._imply_yarn(source)
        self._copy(source, {name: (key,) for name, key in spellings.SCALINGS.get(kind, {}).items()})
        if kind == "longrope":
            self._read_pair_factors(source)
        share_key = "rotary_pct" if "rotary_pct" in source else "partial_rotary_factor"
        if share := self.number(share_key, source):
            self._set("rotary_share", share, share_key, source)
        elif self.family in _FAMILIES:
            self.settings["rotary_share"] = Wanted(1.0, "rotates whole heads")

    def _read_pair_factors(self, source: Config) -> None:
        """A network may use the long factors at every length."""
        for key in spellings.FACTORS:
            if isinstance(source.get(key), list) and isinstance(source.get("long_factor"), list):
                self._set(f"rope_{key}", tuple(source[key]), key, source, (tuple(source["long_factor"]),))
        self.settings.setdefault("rope_attention_factor", Wanted(None, "has no attention factor"))

    def _imply_yarn(self, source: Config) -> None:
        mscales = self.number("mscale", source), self.number("mscale_all_dim", source)
        implied = _YARN | {"rope_attention_factor": yarn_gain(self.number("factor", source) or 1, *mscales)}
        self.settings |= {name: Wanted(value, "implies that for YaRN") for name, value in implied.items()}

    def _read_scale(self) -> None:
        """`scale` multiplies the scores, and `relative_scale` multiplies the usual `1 / sqrt(head_dim)`."""
        if scalar := self.number("query_pre_attn_scalar"):
            self._set("scale", scalar**-0.5, "query_pre_attn_scalar")
        by_depth = self.config.get("scale_attn_by_inverse_layer_idx")
        if self.config.get("scale_attn_weights") is False:
            self._set("scale", 1 / (self.index + 1) if by_depth else 1.0, "scale_attn_weights")
        elif by_depth:
            self._set("relative_scale", 1 / (self.index + 1), "scale_attn_by_inverse_layer_idx")
        elif self.family in _FAMILIES and "scale" not in self.settings:
            self.settings["relative_scale"] = Wanted(1.0, f"is that of a `{self.family}` model")

    def _read_factors(self) -> None:
        """The constants that multiply the embeddings, the residual branches and the logits."""
        for key in ("embedding_multiplier", "residual_multiplier", "logit_scale"):
            if factor := self.number(key):
                self._set(key, factor, key)
        if divisor := self.number("logits_scaling"):
            self._set("logit_scale", 1 / divisor, "logits_scaling")
        if self.family.startswith("gemma") and (width := self.number("hidden_size")):
            self._set("embedding_multiplier", width**0.5, "model_type")
        if self.family == "t5" and (width := self.number("d_model")):
            key = "scale_decoder_outputs" if "scale_decoder_outputs" in self.config else "tie_word_embeddings"
            self._set("logit_scale", 1 if self.config.get(key) is False else width**-0.5, key)

    def read_stride(self, key: str) -> None:
        """A ResNet's config chooses which convolutions halve the image."""
        if not (found := re.search(r"stages\.(\d+)\.layers\.0\.layer\.(\d+)\.convolution", key)):
            return
        config, is_first_stage = self.config, int(found[1]) == 0
        is_early = config.get("layer_type") == "basic" or config.get("downsample_in_bottleneck")
        halves = not is_first_stage or config.get("downsample_in_first_stage")
        stride = 2 if halves and int(found[2]) == (0 if is_early else 1) else 1
        cause = "downsample_in_first_stage" if is_first_stage else "downsample_in_bottleneck"
        self._set("stride", stride, cause, others=((stride, stride),))

    def _read_direction(self, side: str) -> None:
        if "causal" not in self.settings and side:
            reason = f"has this layer in its {side}"
            self.settings["causal"] = Wanted(side == "decoder", reason)
            self.settings["bidirectional"] = Wanted(side == "encoder", reason)
        elif self.config.get("is_decoder"):
            self._set("causal", True, "is_decoder")
        elif self.config.get("use_bidirectional_attention"):
            self._set("causal", False, "use_bidirectional_attention")
        elif self.config.get("is_causal") is False:
            self._set("causal", False, "is_causal")
