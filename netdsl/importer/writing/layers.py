"""Names the layers that have weights, as nearly as can be after the original's keys."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any, TypeVar

from torch.nn import Parameter

from netdsl.builder.layer_names import name_problem
from netdsl.importer.trace import ModuleCall, Node, Stored, Trace, substituted
from netdsl.ir.names import is_automatic, state_key

_Item = TypeVar("_Item")
_SHORT_NAMES = {
    "attention": "attn",
    "cross_attention": "cross_attn",
    "feed_forward": "mlp",
    "swiglu": "mlp",
    "geglu": "mlp",
    "reglu": "mlp",
    "squeeze_excite": "se",
    "linear": "fc",
}


@dataclass(eq=False)
class Layer:
    """One module of the network. Several nodes call it if it is shared."""

    weights: dict[str, Stored]
    #: The module that it has moved out to, as it serves others than its own.
    moved_to: str | None
    nodes: list[Node] = field(default_factory=list)
    path: str = ""
    #: For each of its own keys that is tied, the key that owns the tensor.
    ties: dict[str, str] = field(default_factory=dict)
    #: The value of its `trainable=`, unless all its weights are.
    trainable: Any = None


def aliases_in(trace: Trace) -> dict[str, list[str]]:
    """For each key of the original, all the keys of its tensor."""
    keys: dict[int, list[str]] = defaultdict(list)
    for key, tensor in trace.tensors.items():
        keys[id(tensor)].append(key)
    return {key: keys[id(tensor)] for key, tensor in trace.tensors.items()}


def find_layers(trace: Trace, homes: Mapping[Node, list[ModuleCall]]) -> list[Layer]:
    """`homes` has the nodes, each with the calls that it is to stand in."""
    aliases, found = aliases_in(trace), dict[object, Layer]()
    for node, home in homes.items():
        if node.weights:
            arguments = substituted([node.args, node.keywords], dict.fromkeys(node.inputs))
            settings = {key: value for key, value in arguments[1].items() if value is not None}
            likeness = node.op, repr((arguments[0], settings)), frozenset(node.weights.items())
            own = {key: _nearest(stored, node, aliases) for key, stored in node.weights.items()}
            moved_to = None if home[-1] is node.call else home[-1].path
            found.setdefault(likeness, Layer(own, moved_to)).nodes.append(node)
    layers = list(found.values())
    _name(sorted(layers, key=lambda layer: "" in layer.weights), set(trace.externs))
    owners: dict[Stored, str] = {}
    for layer in layers:
        for key, stored in layer.nodes[0].weights.items():
            full = state_key(layer.path, key)
            if owners.setdefault(stored, full) != full:
                layer.ties[key] = owners[stored]
        layer.trainable = _trainable(trace, layer)
    return layers


def _nearest(stored: Stored, node: Node, aliases: dict[str, list[str]]) -> Stored:
    """Of the keys of a tied tensor, that of the module which ran."""
    inside = (key for key in aliases.get(stored.key, ()) if key.startswith(f"{node.call.path}."))
    return stored._replace(key=next(inside, stored.key))


def _trainable(trace: Trace, layer: Layer) -> Any:
    tensors = {key: trace.tensors.get(stored.key) for key, stored in layer.weights.items()}
    frozen = [key for key, each in tensors.items() if isinstance(each, Parameter) and not each.requires_grad]
    if not frozen:
        return None
    # `False` would also stop running statistics, which in torch go on.
    return False if len(frozen) == len(tensors) else dict.fromkeys(frozen, False)


def prefixes(path: str) -> list[str]:
    """`a` and `a.b`, for `a.b.c`."""
    return [path[:at] for at, sign in enumerate(path) if sign == "."]


def _name(layers: list[Layer], externs: set[str]) -> None:
    #: The keys in use under each module of the original.
    under: dict[str, set[str]] = defaultdict(set)
    for layer in layers:
        for stored in layer.weights.values() if layer.moved_to is None else ():
            for prefix in prefixes(stored.key):
                under[prefix].add(stored.key)
    taken, containers = set(externs), set[str]()
    for layer in layers:
        own = {stored.key for stored in layer.weights.values()}
        for wish in _wishes(layer):
            path = _valid(wish, externs)
            is_free = path not in containers and taken.isdisjoint([path, *prefixes(path)])
            if wish and is_free and own.issuperset(under.get(wish, ())):
                break
        layer.path = path
        taken.add(path)
        containers.update(prefixes(path))


def _wishes(layer: Layer) -> Iterator[str]:
    node, keys = layer.nodes[0], [stored.key for stored in layer.weights.values()]
    modules = list(dict.fromkeys(key.rpartition(".")[0] for key in keys))
    common = _common(modules)
    short = _SHORT_NAMES.get(node.op, node.op)
    if layer.moved_to is not None:
        yield f"{layer.moved_to}.{common.rpartition('.')[2] or short}".lstrip(".")
    if "" in layer.weights:
        yield keys[0]
    else:
        yield common
        if len(modules) > 2:
            # Three projections of an attention may be in one module, and the fourth in another.
            yield _common(modules[:2])
        if len(keys) == 1 and not keys[0].endswith(".weight"):
            yield keys[0]
        yield node.call.path
    inside = node.call.path if len(node.call.path) > len(common) else common
    yield f"{inside}.{short}".lstrip(".")
    yield f"{node.call.path}.{short}".lstrip(".")
    stem = keys[0] if "" in layer.weights else common or short
    yield from (f"{stem}_{number}" for number in range(2, 100))
    yield from (f"{short}_{number}" for number in count(2))


def _common(paths: list[str]) -> str:
    return ".".join(common_start(path.split(".") for path in paths))


def common_start(sequences: Iterable[Sequence[_Item]]) -> list[_Item]:
    levels = zip(*sequences, strict=False)
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, levels)]


def _valid(path: str, externs: set[str]) -> str:
    parts = [
        re.sub("[^A-Za-z0-9_]", "_", part).strip("_") + "_"
        if name_problem(part) or is_automatic(part)
        else part
        for part in path.split(".")
    ]
    return ".".join([f"{parts[0]}_" if parts[0] in externs else parts[0], *parts[1:]])
