"""Holds the layers that a checkpoint fills to the `config.json` beside it."""

from collections.abc import Iterator
from math import isclose
from typing import Any, NamedTuple

from netdsl.checkpoints.configs import Config, Section, Wanted, section_for
from netdsl.checkpoints.differences import Difference, followers, is_same, literal, scaling_advice
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.layers import Flat, Layer, settings_of

_ATTENTION = (
    *("heads", "kv_heads", "head_dim", "scale", "logit_softcap"),
    *("causal", "window_size", "alibi", "rope"),
)
#: By `zero_centered`.
_QK_NORMS = ("rms_norm", "zero_centered_rms_norm")
_EXPERTS = ("top_k", "scoring", "routed_scaling_factor", "norm_topk_prob")
#: The functions that a config may name as its activation. Others, such as `tanh`, serve as gates and poolers.
_NONLINEARITIES = ("relu", "relu6", "gelu", "gelu_tanh", "silu", "quick_gelu", "mish", "elu", "leaky_relu")


class _Claim(NamedTuple):
    layer: Layer
    setting: str
    found: Any
    wanted: Wanted
    #: False where the layer may be an exception: then it is enough that one other layer agrees.
    is_binding: bool
    section: Section

    @property
    def holds(self) -> bool:
        return any(is_same(self.found, value) for value in (self.wanted.value, *self.wanted.others))


def config_differences(flat: Flat, fit: Fit, config: Config, name: str) -> Iterator[Difference]:
    sources = {transfer.key: transfer.source for transfer in fit.transfers}
    claims: dict[object, list[_Claim]] = {}
    sources = {key: sources[owner] for key, owner in fit.graph.ties.items() if owner in sources} | sources
    section = None
    factors = {_factor(layer) for layer in flat.layers} - {1}
    for index, layer in enumerate(flat.layers):
        # A layer without weights goes with the last one that has some.
        if keys := layer.keys:
            source = next((sources[key] for key in keys if key in sources), None)
            section = None if source is None else section_for(config, source)
        if section and _lacks_final_cap(flat, index, section):
            cap = section.settings["final_logit_softcapping"]
            message = f"`{layer.path}` gives plain logits, but the config.json of {name} {cap.reason}"
            advice = f"cap them: `{literal(cap.value)} * tanh(logits / {literal(cap.value)})`"
            yield Difference(layer, "final_logit_softcapping", message, advice=advice)
        if section and keys:
            yield from _factor_differences(flat, layer, section, factors, name)
            yield from _position_differences(flat, layer, section, name)
        if section:
            for claim in _claims(layer, section):
                side = section.side if claim.setting == "heads" else ""
                claims.setdefault((section.place, side, claim.setting), []).append(claim)
    for group in claims.values():
        one_agrees = any(claim.holds for claim in group)
        for claim in group:
            if not claim.holds and (claim.is_binding or not one_agrees):
                yield _difference(claim, name)


def _factor(layer: Layer) -> float:
    """The constant that a layer multiplies by, or 1."""
    kind, settings = layer.operation.operator.name, settings_of(layer.operation)
    number = settings.get("factor" if kind == "scale" else "operand")
    if kind not in ("mul", "div", "scale") or not isinstance(number, int | float) or not number:
        return 1
    return 1 / number if kind == "div" else number


def _factor_differences(
    flat: Flat, layer: Layer, section: Section, factors: set[float], name: str
) -> Iterator[Difference]:
    """A factor can be written in many places, so it is enough that the network has it somewhere."""
    kind, vocab = layer.operation.operator.name, section.settings.get("vocab")
    has_vocab = vocab and any(shape[:1] == (vocab.value,) for shape in layer.operation.weights.values())
    if has_vocab and kind in ("embedding", "linear"):
        setting = "embedding_multiplier" if kind == "embedding" else "logit_scale"
    else:
        setting = "residual_multiplier" if kind == "attention" else ""
    if not (wanted := section.settings.get(setting)):
        return
    said = f"the config.json of {name} {wanted.reason}"
    if wanted.value != 1:
        # Some models round theirs to bfloat16.
        if not any(isclose(factor, wanted.value, rel_tol=2**-8) for factor in factors):
            message = f"the result of `{layer.path}` is not scaled, but {said}"
            yield Difference(layer, setting, message, advice=f"multiply it by {literal(wanted.value)}")
    elif setting == "logit_scale" and (before := _before(flat, layer)) and _factor(before) != 1:
        message = f"the input of `{layer.path}` is scaled, but {said}"
        yield Difference(layer, setting, message, advice=f"remove the factor in `{before.span.brief}`")


def _position_differences(flat: Flat, layer: Layer, section: Section, name: str) -> Iterator[Difference]:
    first, before = section.settings.get("first_position"), _before(flat, layer)
    is_shifted = before and before.operation.operator.name in ("pad", "concat")
    if first and layer.operation.operator.name == "pos_embed" and not is_shifted:
        message = (
            f"`{layer.path}` counts positions from 0, but the config.json of {name} {first.reason}, "
            f"which counts from {first.value}"
        )
        advice = f"look them up with `embedding(arange(T) + {first.value}, ...)` in place of `pos_embed`"
        yield Difference(layer, "first_position", message, advice=advice)


def _before(flat: Flat, layer: Layer) -> Layer | None:
    wire = layer.inputs[0] if layer.inputs else None
    return None if wire is None else flat.layers[wire[0]]


def _lacks_final_cap(flat: Flat, index: int, section: Section) -> bool:
    """Whether a layer is the head of a model that caps its logits, and gives them out as they are."""
    vocab = section.settings.get("vocab")
    if not vocab or "final_logit_softcapping" not in section.settings or (index, 0) not in flat.outputs:
        return False
    return any(shape[:1] == (vocab.value,) for shape in flat.layers[index].operation.weights.values())


def _difference(claim: _Claim, name: str) -> Difference:
    layer, setting, found, wanted, _, section = claim
    ours, advice = f"has {setting}={literal(found)}", ""
    if setting == "zero_centered" and None in (found, wanted.value):
        kinds = "a layer norm", "an RMS norm"
        setting, ours, advice = "norm", f"is {kinds[found is not None]}", f"use {kinds[found is None]} there"
    elif setting == "zero_centered" and hasattr(layer.operation.args, "qk_norm"):
        ours = f'has qk_norm="{_QK_NORMS[found]}"'
        advice = f'pass `qk_norm="{_QK_NORMS[bool(wanted.value)]}"`'
    message = f"`{layer.path}` {ours}, but the config.json of {name} {wanted.reason}"
    if not advice and not wanted.reason.endswith(literal(wanted.value)):
        message += f", which means {literal(wanted.value)}"
    advice = advice or scaling_advice(setting, {name: each.value for name, each in section.settings.items()})
    return Difference(layer, setting, message, found, wanted.value, advice)


def _claims(layer: Layer, section: Section) -> Iterator[_Claim]:
    found, wanted = _comparable(layer), dict(section.settings)
    head_dim = found.get("head_dim") or _head_dim_of_rotation(layer)
    if head_dim and (factor := wanted.get("relative_scale")):
        wanted["scale"] = factor._replace(value=factor.value * head_dim**-0.5)
    if head_dim and (share := wanted.get("rotary_share")):
        wanted["rope_dim"] = share._replace(value=int(share.value * head_dim))
    if window := wanted.get("window_size"):
        # A window that no sequence exceeds is as good as none.
        length = getattr(layer.operation.args, "T", None)
        longest = min(filter(None, (section.context, length if type(length) is int else None)), default=None)
        sizes = found.get("window_size"), window.value
        if longest and all(size is None or size >= longest for size in sizes):
            wanted["window_size"] = window._replace(others=sizes)
    is_binding = section.is_known and (
        bool(layer.keys) or "activation" not in found or _is_hidden(layer, section)
    )
    claims = {
        name: _Claim(layer, name, value, wanted[name], is_binding, section)
        for name, value in found.items()
        if name in wanted
    }
    unequal = [name for name, claim in claims.items() if not claim.holds]
    hidden = followers(unequal, found, {name: each.value for name, each in wanted.items()})
    yield from (claim for name, claim in claims.items() if name not in hidden)


def _comparable(layer: Layer) -> dict[str, Any]:
    """The settings that a config speaks of. An argument's name means the same in every operator."""
    operator = layer.operation.operator
    args: Any = layer.operation.args
    settings = settings_of(layer.operation)
    plain = ("activation", "num_groups", "stride")
    names = [name for name in settings if name.startswith("rope_") or name in plain]
    if "logit_softcap" in settings or "qk_rope_head_dim" in settings:
        names += _ATTENTION
        if getattr(args, "mask", None) and args.mask.rank > 2:
            # A mask for each query may hide later or distant positions.
            names = [name for name in names if name not in ("causal", "window_size")]
        if "heads" not in settings and hasattr(args, "q") and args.q.rank == 4:
            settings |= {"heads": args.q.shape[1], "kv_heads": args.k.shape[1], "head_dim": args.q.shape[3]}
            settings["scale"] = settings["scale"] or args.q.shape[3] ** -0.5
        elif "heads" not in settings:
            names.remove("scale")
        if settings.get("qk_norm", "none") != "none":
            names.append("eps")
        if settings.get("qk_norm") in _QK_NORMS:
            settings["zero_centered"] = settings["qk_norm"] != "rms_norm"
            names.append("zero_centered")
        if "post_norm" in layer.called.operator.by_name:
            settings["post_norm"] = vars(layer.called.args)["post_norm"]
            names.append("post_norm")
    elif "experts" in settings:
        names += _EXPERTS
    elif "max_distance" in settings:
        names += ("max_distance", "bidirectional")
    elif "affine" in settings and "eps" in settings and operator.works_on == "last":
        settings.setdefault("zero_centered", None)
        names += ("eps", "zero_centered")
    elif operator.category == "activation":
        function = f"{operator.name}_tanh" if settings.get("approximate") == "tanh" else operator.name
        return {"activation": function} if function in _NONLINEARITIES else {}
    return {name: settings[name] for name in names if name in settings}


def _head_dim_of_rotation(layer: Layer) -> int | None:
    """For a layer that only rotates its input."""
    values = vars(layer.operation.args)
    return values["x"].shape[-1] // values["heads"] if {"rope_dim", "heads", "x"} <= values.keys() else None


def _is_hidden(layer: Layer, section: Section) -> bool:
    """Whether a lone activation has the width of the config's feed-forward blocks."""
    hidden = section.settings.get("hidden")
    return hidden is not None and bool(layer.operation.args.x.shape[-1] == hidden.value)
