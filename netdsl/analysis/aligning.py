"""Pairs the layers of two networks, and says how each pair differs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from netdsl.analysis.variants import condition_text
from netdsl.ir.graph import Graph
from netdsl.ir.names import is_automatic, state_key
from netdsl.ir.nodes import Block, BlockCall, Call, OpCall, Operation, Value
from netdsl.ir.walking import calls_in, own_buffers, own_weights, producers
from netdsl.operators import traits
from netdsl.shapes.dims import Poly, show_shape

Pair: TypeAlias = tuple[Call | None, Call | None]
_Key: TypeAlias = Callable[[Call], Hashable]


class Change(NamedTuple):
    kind: Literal["added", "removed", "changed"]
    #: The layer's name in the second network, or in the first if it was removed.
    path: str
    operation: str
    #: Such as `hidden: 3072 -> 2048`.
    details: tuple[str, ...] = ()


def changed_layers(before: Graph, after: Graph) -> list[Change]:
    """Empty only if the two compute the same function of their inputs and weights."""
    layers = list(_Comparison(before, after).of_blocks(before.root, after.root))
    for given, old in before.variants[1:]:
        for new in (variant.graph for variant in after.variants if variant.given == given):
            layers += [*_changed_interface(old, new), *_Comparison(old, new).of_blocks(old.root, new.root)]
    # Every call of a shared block reports the changes inside it.
    return list(dict.fromkeys([*_changed_interface(before, after), *layers]))


def paired_layers(before: Graph, after: Graph, is_new: Callable[[Call], bool]) -> Iterator[tuple[Call, Call]]:
    """The layers that `changed_layers` takes to be the same, inside blocks too. New ones have no partner."""

    def inside(old_block: Block, new_block: Block) -> Iterator[tuple[Call, Call]]:
        news = [call for call in calls_in(new_block.body) if not is_new(call)]
        olds = list(calls_in(old_block.body))
        pairs = _pairs_with_weights(olds, news)
        # A long run of like layers without weights must not cost a layer its partner.
        alone = _pairs_with_weights([*filter(own_keys, olds)], [*filter(own_keys, news)])
        for old, new in max(pairs, alone, key=len):
            if isinstance(old, BlockCall) and isinstance(new, BlockCall):
                yield from inside(old.block, new.block)
            else:
                yield old, new

    for roots in zip(before.roots, after.roots, strict=False):
        yield from inside(*roots)


def own_keys(call: Call) -> list[str]:
    """Those of its weights and buffers, without its path."""
    if isinstance(call, OpCall) and not call.block:
        return [*call.operation.weights, *call.operation.buffers]
    return [*own_weights(call), *own_buffers(call)]


def _pairs_with_weights(olds: list[Call], news: list[Call]) -> list[tuple[Call, Call]]:
    pairs = _paired(olds, news)
    return [(old, new) for old, new in pairs if old and new and own_keys(old)]


def _changed_interface(before: Graph, after: Graph) -> Iterator[Change]:
    def facts(graph: Graph) -> dict[str, str]:
        inputs = [
            f"{name}: {_type_text(tensor, graph)}{' = None' if name in graph.optional else ''}"
            for name, tensor in graph.inputs.items()
        ]
        return {
            "dtype": graph.dtype,
            "inputs": ", ".join(inputs),
            "outputs": ", ".join(graph.outputs),
            "variants": "; ".join(condition_text(given) for given, _ in graph.variants[1:]) or "none",
        }

    if details := _differences(facts(before), facts(after)):
        yield Change("changed", "network", "", tuple(details))


def _type_text(tensor: Value, graph: Graph) -> str:
    dtype = "" if tensor.type.dtype == graph.dtype else tensor.type.dtype
    return dtype + show_shape(tensor.shape)


class _Comparison:
    def __init__(self, *graphs: Graph) -> None:
        self._graphs = graphs
        self._frozen = [set(graph.frozen) for graph in graphs]
        self._with_settings = [{*graph.frozen, *graph.ties, *graph.inits} for graph in graphs]
        #: Repeated layers share their operations, so each pair of those is compared once.
        self._known: dict[tuple[Operation | Block, Operation | Block], list[str]] = {}
        #: For the path of each module that the second network has too, its path there.
        self._partners: dict[str, str] = {}

    def of_blocks(self, before: Block, after: Block) -> Iterator[Change]:
        pairs = list(_paired(list(calls_in(before.body)), list(calls_in(after.body))))
        wiring = _Wiring(before, after, pairs)
        for old, new in pairs:
            if old and new:
                if not old.is_reuse:
                    self._partners[old.path] = new.path
                reads = wiring.changes(old.inputs, new.inputs, _keyword_ports(old), _keyword_ports(new))
                yield from self._of_pair(old, new, [f"reads: {text}" for text in reads])
            elif call := old or new:
                yield Change("removed" if old else "added", call.path, call.kind)
        if results := wiring.changes(before.results, after.results, {}, {}):
            path = after.prefix.removesuffix(".") or "output"
            yield Change("changed", path, after.name, tuple(f"returns: {text}" for text in results))

    def _of_pair(self, old: Call, new: Call, wiring: list[str]) -> Iterator[Change]:
        operation = " -> ".join(dict.fromkeys((old.kind, new.kind)))
        details = [f"was {old.label}"] if old.label != new.label and own_weights(new) else []
        is_other_module = old.is_reuse != new.is_reuse or self._partners.get(old.path) != new.path
        if is_other_module and own_weights(new):
            details.append(f"weights: {_weights_text(old)} -> {_weights_text(new)}")
        are_blocks = isinstance(old, BlockCall) and isinstance(new, BlockCall)
        if not are_blocks:
            details += self._details(old, new)
        if details or wiring or (old.kind != new.kind and not are_blocks):
            yield Change("changed", new.path, operation, (*details, *wiring))
        if isinstance(old, BlockCall) and isinstance(new, BlockCall):
            yield from self.of_blocks(old.block, new.block)

    def _details(self, old: Call, new: Call) -> list[str]:
        operations = old.target, new.target
        if operations not in self._known:
            self._known[operations] = _differences(_facts(old), _facts(new))
        details = list(self._known[operations])
        if old.kind == new.kind and _form(old) != _form(new):
            details.insert(0, f"{_form(old)} -> {_form(new)}")
        for name in _weight_names(new) if any(self._with_settings) else ():
            keys = state_key(old.path, name), state_key(new.path, name)
            if keys[0] in self._with_settings[0] or keys[1] in self._with_settings[1]:
                before, after = (self._settings(name or "weight", key, side) for side, key in enumerate(keys))
                details += _differences(before, after)
        return details

    def _settings(self, name: str, key: str, side: int) -> dict[str, str]:
        init = self._graphs[side].inits.get(key)
        keywords = ", ".join(f"{word}={value}" for word, value in init.keywords) if init else ""
        return {
            f"tie of {name}": self._graphs[side].ties.get(key, "none"),
            f"{name} trainable": str(key not in self._frozen[side]),
            f"init of {name}": f"{init.function.rstrip('_')}({keywords})" if init else "default",
        }


class _Wiring:
    """Follows the tensors of one block from the first network into the second."""

    def __init__(self, before: Block, after: Block, pairs: list[Pair]) -> None:
        self._producers = producers(before) | producers(after)
        olds, news = ({t.name: t for t in block.parameters} for block in (before, after))
        by_name = olds.keys() == news.keys() and len(olds) == len(before.parameters) and not after.prefix
        #: For each tensor of `before` that `after` has too, that tensor.
        self._twins = dict(zip(before.parameters, after.parameters, strict=False))
        if by_name:
            self._twins = {tensor: news[name] for name, tensor in olds.items()}
        #: For the result of an added or removed layer, the tensor that would be there without it.
        self._bypass: dict[Value, Value] = {}
        for old, new in pairs:
            if old and new:
                self._twins.update(zip(old.outputs, new.outputs, strict=False))
            elif (call := old or new) and call.inputs:
                self._bypass.update(dict.fromkeys(call.outputs, self._bypassed(call.inputs[0])))

    def _origin(self, tensor: Value) -> str:
        if (call := self._producers.get(tensor)) is None:
            return tensor.name or "x"
        return f"{call.label}[{call.outputs.index(tensor)}]" if len(call.outputs) > 1 else call.label

    def _origins(self, tensors: Sequence[Value], ports: dict[int, str]) -> str:
        texts = enumerate(map(self._origin, tensors))
        return ", ".join(f"{ports[at]}={text}" if at in ports else text for at, text in texts)

    def _bypassed(self, tensor: Value) -> Value:
        return self._bypass.get(tensor, tensor)

    def changes(
        self,
        olds: Sequence[Value],
        news: Sequence[Value],
        old_ports: dict[int, str],
        new_ports: dict[int, str],
    ) -> list[str]:
        """A layer that was only put into a path, or taken out of it, has a line of its own."""
        if len(olds) != len(news) or old_ports != new_ports:
            return [f"({self._origins(olds, old_ports)}) -> ({self._origins(news, new_ports)})"]
        return [
            f"{self._origin(old)} -> {self._origin(new)}"
            for old, new in zip(olds, news, strict=True)
            if self._twins.get(self._bypassed(old)) is not self._bypassed(new)
        ]


def _keyword_ports(call: Call) -> dict[int, str]:
    """The optional ports that a layer uses, by their position among its inputs."""
    if isinstance(call, BlockCall):
        return {}
    optional = call.operation.operator.optional_ports
    return {at: port for at, port in enumerate(call.operation.ports) if port in optional}


def _form(call: Call) -> str:
    """Tells apart what goes by one name, as `1 - x` and `x - 1` do."""
    return (call.operation.operator.notation or "an operator") if isinstance(call, OpCall) else "a block"


def _weights_text(call: Call) -> str:
    return f"those of {call.path}" if call.is_reuse else "its own"


def _differences(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [f"{name}: {old} -> {after[name]}" for name, old in before.items() if after.get(name, old) != old]


def _facts(call: Call) -> dict[str, str]:
    facts = _arguments(call)
    # A layer without weights follows the shapes of those around it, which is no change of its own.
    if _weight_names(call):
        facts["shape"] = ", ".join(show_shape(tensor.shape) for tensor in call.outputs)
    if isinstance(call, OpCall):
        facts["version"] = str(call.operation.operator.version)
    return facts


def _weight_names(call: Call) -> list[str]:
    return [] if isinstance(call, BlockCall) else list(own_weights(call))


def _role(call: Call) -> Hashable:
    """A name that the user chose. A numbered layer goes by its operation, as an insertion renumbers it."""
    return (call.kind, call.run) if is_automatic(call.name) else call.label


def _arguments(call: Call) -> dict[str, str]:
    if isinstance(call, BlockCall):
        return {}
    settings = traits.settings(call.operation.operator, call.operation.args)
    return {name: _text(value) for name, value in settings.items()}


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, slice):
        return ":".join("" if end is None else str(end) for end in (value.start, value.stop, value.step))
    if isinstance(value, dict):
        return ", ".join(f"{name}={_text(item)}" for name, item in value.items())
    return str(value) if isinstance(value, Poly | str) else repr(value)


_PAIRING_KEYS: Sequence[_Key] = (
    lambda call: (_role(call), *_arguments(call).items()),
    _role,
    lambda call: call.label,
    lambda call: call.kind,
)


def _paired(olds: list[Call], news: list[Call], keys: Sequence[_Key] = _PAIRING_KEYS) -> Iterator[Pair]:
    """Pairs calls in order by the first key, and what is left between those pairs by the next."""
    if not (keys and olds and news):
        yield from [(old, None) for old in olds]
        yield from [(None, new) for new in news]
        return
    if list(map(_role, olds)) == list(map(_role, news)):
        yield from zip(olds, news, strict=True)
        return
    from difflib import SequenceMatcher

    matcher = SequenceMatcher(None, list(map(keys[0], olds)), list(map(keys[0], news)))
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        parts = olds[old_start:old_end], news[new_start:new_end]
        yield from zip(*parts, strict=True) if tag == "equal" else _paired(*parts, keys[1:])
