"""Decides which widths are left to the checker, and which become params."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from netdsl.importer.trace import Trace
from netdsl.ir.names import Namespace, identifier
from netdsl.operators.declaration import Operator
from netdsl.printer.outline import Step, Tensor
from netdsl.printer.params import DEPTH, DEPTHS, INPUT, SIZE, WIDTH, WIDTHS, Param, Params

_WIDTHS = ("out_features", "out_channels", "dim")
_KEEPING_SHAPES = ("activation", "normalization", "regularization")
#: The roles of the constants that a setting of the original may stand for, by its name.
_SETTINGS = {
    r"hidden_size|d_model|n_embe?d|embed_dim|hidden_dim|dim|width": (WIDTH, SIZE, "groups", INPUT, "hidden"),
    r"\w*(intermediate_size|ffn_dim)|d_ff|n_inner|mlp_dim": ("hidden", WIDTH, SIZE),
    r"\w*attention_heads|n_heads?|num_heads": ("heads", SIZE),
    r"num_key_value_heads|n_kv_heads": ("kv_heads",),
    r"head_dim|d_kv": ("head_dim", SIZE),
    r"(type_)?vocab_size": ("num_embeddings", WIDTH),
    r"max_position_embeddings|n_positions|block_size": ("max_len", "num_embeddings"),
    r"num_classes|num_labels|projection_dim": ("classes", WIDTH),
    r"cross_attention_dim": (INPUT,),
    r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers|layers_per_block|depth": (DEPTH,),
    r"depths": (DEPTHS,),
    r"hidden_sizes|block_out_channels|conv_dim": (WIDTHS,),
    r"\w*norm_eps(ilon)?": ("eps",),
    r"att\w*drop\w*": ("dropout",),
    r"(hidden_)?dropout(_prob|_rate)?|resid_pdrop": ("p", "dropout"),
    r"rope_theta": ("rope_theta", "theta"),
    r"sliding_window": ("window_size",),
    r"num_(local_)?experts": ("experts",),
    r"num_experts_per_tok": ("top_k",),
}


def leave_open(steps: Sequence[Step], outputs: Iterable[Tensor]) -> None:
    """Marks the widths that follow from an output, or from an earlier tensor that they are added to."""
    readers: dict[Tensor, list[Step | None]] = defaultdict(list)
    times: dict[Tensor, int] = defaultdict(lambda: -1)
    for time, step in enumerate(steps):
        times.update(dict.fromkeys(step.outputs, time))
        for tensor in step.inputs:
            readers[tensor].append(step)
    for tensor in outputs:
        readers[tensor].append(None)

    def follows(tensor: Tensor, axis: int, time: int) -> bool:
        (reader, *others), shape = readers[tensor] or [None, None], tensor.shape or ()
        if others or reader is None:
            return not others
        assert isinstance(reader.target, Operator)
        if reader.target.notation in ("tensor + tensor", "tensor * tensor"):
            (other,) = set(reader.inputs) - {tensor}
            is_alike = other.shape and len(other.shape) == len(shape) and other.shape[axis] == shape[axis]
            return bool(is_alike) and times[other] < time
        keeps_shape = reader.target.category in _KEEPING_SHAPES and len(reader.inputs) == 1
        return keeps_shape and follows(reader.outputs[0], axis, time)

    for time, step in enumerate(steps):
        for name, axis in (("out_features", -1), ("out_channels", 1)):
            is_plain = step.values.get("groups", 1) == 1 and not step.values.get("channels_last")
            if step.values.get(name, 1) > 1 and is_plain and follows(step.outputs[0], axis, time):
                step.inferred.add(name)


def offered_params(trace: Trace, steps: Sequence[Step], outputs: Iterable[Tensor]) -> list[Param]:
    """Those of the original's config, and then any that the layers themselves suggest."""
    namespace, found = Namespace({*trace.inputs, *trace.outputs, *trace.free, *trace.externs}), []
    widths = [size for step in steps if (size := _width_of(step))]
    names: dict[tuple[Any, tuple[str, ...], str], list[str]] = defaultdict(list)
    for name, key, value in _settings_of(trace.module):
        roles = next((roles for keys, roles in _SETTINGS.items() if re.fullmatch(keys, key)), None)
        value = tuple(value) if isinstance(value, list) else value
        if roles and _suits(value, roles[0]) and (roles[0] != WIDTH or _is_base(value, widths, 0.3)):
            # Where two towers agree, nothing tells which of them a constant is from, so they share it.
            common = key if roles[0] == DEPTH else re.sub("^(en|de)coder_", "", key)
            names[value, roles, common].append(name)
    taken = {name for twins in names.values() for name in twins}
    for (value, roles, common), twins in names.items():
        name = common if len(twins) > 1 and (common in twins or common not in taken) else twins[0]
        found.append(Param(namespace.claim(identifier(name)), value, roles))

    def suggest(name: str, values: Iterable[Any], roles: tuple[str, ...]) -> None:
        if len(distinct := set(values)) == 1 and not any(each.roles[0] == roles[0] for each in found):
            found.append(Param(namespace.claim(name), distinct.pop(), roles))

    def given(argument: str) -> list[Any]:
        return [step.values[argument] for step in steps if step.values.get(argument)]

    suggest("vocab", given("num_embeddings")[:1], ("num_embeddings", WIDTH))
    # A net's first linear layer may only embed a condition.
    firsts = [size for step in steps if "out_features" not in step.values and (size := _width_of(step))]
    bases = [size for size in (firsts or widths)[:1] if _is_base(size, widths[:-1], 0.9)]
    suggest("width", bases, (WIDTH, SIZE, "groups", "hidden"))
    results = [x.shape[x.features] for x in outputs if x.shape and x.features is not None]
    if (
        len(results) == 1
        and widths[-1:] == results
        and results[0] not in widths[:-1] + given("num_embeddings")
    ):
        is_image = any(x.features == 1 and len(x.shape or ()) > 2 for x in outputs)
        suggest("out_channels" if is_image else "classes", results, ("classes", WIDTH))
    suggest("heads", given("heads"), ("heads", SIZE) if min(given("heads"), default=0) > 4 else ("heads",))
    if rates := given("drop_prob"):
        suggest("drop_path_rate", [float(f"{max(rates):.7g}")], ("drop_prob",))
    return found


def _suits(value: Any, role: str) -> bool:
    """Whether it is a number, or for the role of a list a tuple of them."""
    numbers = value if role in (DEPTHS, WIDTHS) else (value,)
    return isinstance(numbers, tuple) and all(type(x) in (int, float) for x in numbers) and bool(value)


def _width_of(step: Step) -> int | None:
    assert isinstance(step.target, Operator)
    return next((step.values.get(x.name) for x in step.target.inferable if x.name in _WIDTHS), None)


def _is_base(size: Any, widths: list[int], share: float) -> bool:
    """Whether enough of the widths are simple multiples or fractions of this one."""
    if type(size) is not int or size < 8:
        return False
    near = [
        each for each in widths if (each % size == 0 and each <= 32 * size) or size in (2 * each, 4 * each)
    ]
    return len(near) >= max(1, share * len(widths))


def _settings_of(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """The name, key and value of each. The name of one in a part of the config starts with that part's."""
    config = getattr(module, "config", None)
    entries = config if isinstance(config, Mapping) else getattr(config, "__dict__", None) or vars(module)
    for key, value in entries.items():
        if isinstance(key, str):
            yield key, key, value
            is_part = key.endswith("_config") and hasattr(value, "__dict__")
            parts = vars(value) if is_part else value if key == "rope_parameters" and value else {}
            prefix = key.removesuffix("config") if is_part else ""
            yield from ((prefix + name, name, each) for name, each in parts.items())


def fixed_params(params: Params, passes: Callable[[Mapping[str, Any]], bool]) -> set[str]:
    """Those for which another value gives no valid network, as other sizes would have to change with them."""
    changes = {x.name: other for x in params.used.values() if (other := _other_value(x)) is not None}
    if not changes or passes(changes):
        return set()
    kept: dict[str, Any] = {}
    for name in sorted(changes, key=lambda name: params.used[name].roles[0] != WIDTH):
        if passes(kept | {name: changes[name]}):
            kept[name] = changes[name]
    return changes.keys() - kept.keys()


def _other_value(param: Param) -> Any:
    role, value = param.roles[0], param.value
    if role == DEPTH:
        return 3 if value == 2 else 2
    if role == DEPTHS:
        return tuple([3 if each == 2 else 2 for each in value])
    if role == WIDTHS:
        return tuple([each and 2 * each for each in value])
    factors = {WIDTH: 4, "hidden": 3, "heads": 2, "head_dim": 2, "classes": 5, "num_embeddings": 7}
    return value * factors[role] if role in factors else None
