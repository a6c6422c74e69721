"""Pairs the layers of two networks, and says how each pair differs."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from netdsl.graph.graph import Graph, weights_in
from netdsl.graph.nodes import Block, Operation, Step, Tensor, steps_in
from netdsl.shapes.dims import Poly, show_shape
from netdsl.tools.sizing.profiling import kind_of

Pair: TypeAlias = tuple[Step | None, Step | None]


class Change(NamedTuple):
    kind: Literal["added", "removed", "changed"]
    #: The layer's name in the second network, or in the first if it was removed.
    path: str
    operation: str
    #: Such as `hidden: 3072 -> 2048`.
    details: tuple[str, ...] = ()


def changed_layers(before: Graph, after: Graph) -> list[Change]:
    """Empty only if the two compute the same function of their inputs and weights."""
    layers = _Comparison(before, after).of_blocks(before.root, after.root)
    # Every call of a shared block reports the changes inside it.
    return list(dict.fromkeys([*_changed_interface(before, after), *layers]))


def _changed_interface(before: Graph, after: Graph) -> Iterator[Change]:
    def facts(graph: Graph) -> dict[str, str]:
        inputs = [f"{name}: {_type_text(tensor, graph)}" for name, tensor in graph.inputs.items()]
        return {"dtype": graph.dtype, "inputs": ", ".join(inputs), "outputs": ", ".join(graph.outputs)}

    if details := _differences(facts(before), facts(after)):
        yield Change("changed", "network", "", tuple(details))


def _type_text(tensor: Tensor, graph: Graph) -> str:
    dtype = "" if tensor.type.dtype == graph.dtype else tensor.type.dtype
    return dtype + show_shape(tensor.shape)


class _Comparison:
    def __init__(self, *graphs: Graph) -> None:
        self._graphs = graphs
        self._frozen = [set(graph.frozen) for graph in graphs]
        self._with_settings = [{*graph.frozen, *graph.ties, *graph.inits} for graph in graphs]
        #: Repeated layers share their operations, so each pair of those is compared once.
        self._known: dict[tuple[Operation | None, Operation | None], list[str]] = {}
        #: For each step of the first network that the second has too, that step.
        self._partners: dict[Step, Step] = {}

    def of_blocks(self, before: Block, after: Block) -> Iterator[Change]:
        keys = (
            lambda step: (_role(step), *_arguments(step).items()),
            _role,
            lambda step: step.label,
            kind_of,
        )
        pairs = list(_paired(list(steps_in(before.body)), list(steps_in(after.body)), keys))
        wiring = _Wiring(before, after, pairs)
        for old, new in pairs:
            if old and new:
                self._partners[old] = new
                reads = wiring.changes(old.inputs, new.inputs, _keyword_ports(old), _keyword_ports(new))
                yield from self._of_pair(old, new, [f"reads: {text}" for text in reads])
            elif step := old or new:
                yield Change("removed" if old else "added", step.path, kind_of(step))
        if results := wiring.changes(before.results, after.results, {}, {}):
            path = after.prefix.removesuffix(".") or "output"
            yield Change("changed", path, after.name, tuple(f"returns: {text}" for text in results))

    def _of_pair(self, old: Step, new: Step, wiring: list[str]) -> Iterator[Change]:
        operation = " -> ".join(dict.fromkeys(map(kind_of, (old, new))))
        details = [f"was {old.label}"] if old.label != new.label and _has_weights(new) else []
        if self._partners.get(_first_call(old)) is not _first_call(new) and _has_weights(new):
            details.append(f"weights: {_weights_text(old)} -> {_weights_text(new)}")
        if not (old.callee and new.callee):
            details += self._details(old, new)
        if details or wiring or (kind_of(old) != kind_of(new) and not (old.callee and new.callee)):
            yield Change("changed", new.path, operation, (*details, *wiring))
        if old.callee and new.callee:
            yield from self.of_blocks(old.callee, new.callee)

    def _details(self, old: Step, new: Step) -> list[str]:
        operations = old.operation, new.operation
        if operations not in self._known:
            self._known[operations] = _differences(_facts(old), _facts(new))
        details = list(self._known[operations])
        if kind_of(old) == kind_of(new) and _form(old) != _form(new):
            details.insert(0, f"{_form(old)} -> {_form(new)}")
        for name in _weight_names(new) if any(self._with_settings) else ():
            keys = f"{old.path}.{name}", f"{new.path}.{name}"
            if keys[0] in self._with_settings[0] or keys[1] in self._with_settings[1]:
                details += _differences(*(self._settings(name, key, side) for side, key in enumerate(keys)))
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
        olds, news = ({t.name: t for t in block.parameters} for block in (before, after))
        by_name = olds.keys() == news.keys() and len(olds) == len(before.parameters) and not after.prefix
        #: For each tensor of `before` that `after` has too, that tensor.
        self._twins = dict(zip(before.parameters, after.parameters, strict=False))
        if by_name:
            self._twins = {tensor: news[name] for name, tensor in olds.items()}
        #: For the result of an added or removed layer, the tensor that would be there without it.
        self._bypass: dict[Tensor, Tensor] = {}
        for old, new in pairs:
            if old and new:
                self._twins.update(zip(old.outputs, new.outputs, strict=False))
            elif (step := old or new) and step.inputs:
                self._bypass.update(dict.fromkeys(step.outputs, self._bypassed(step.inputs[0])))

    def _bypassed(self, tensor: Tensor) -> Tensor:
        return self._bypass.get(tensor, tensor)

    def changes(
        self, olds: list[Tensor], news: list[Tensor], old_ports: dict[int, str], new_ports: dict[int, str]
    ) -> list[str]:
        """A layer that was only put into a path, or taken out of it, has a line of its own."""
        if len(olds) != len(news) or old_ports != new_ports:
            return [f"({_origins(olds, old_ports)}) -> ({_origins(news, new_ports)})"]
        return [
            f"{_origin(old)} -> {_origin(new)}"
            for old, new in zip(olds, news, strict=True)
            if self._twins.get(self._bypassed(old)) is not self._bypassed(new)
        ]


def _keyword_ports(step: Step) -> dict[int, str]:
    """The optional ports that a layer uses, by their position among its inputs."""
    if not step.operation:
        return {}
    optional = {port.name for port in step.operation.operator.declared.inputs if port.optional}
    return {at: port for at, port in enumerate(step.operation.ports) if port in optional}


def _form(step: Step) -> str:
    """Tells apart what goes by one name, as `1 - x` and `x - 1` do."""
    return (step.operation.operator.notation or "an operator") if step.operation else "a block"


def _first_call(step: Step) -> Step:
    return step.shared.first if step.shared else step


def _weights_text(step: Step) -> str:
    return f"those of {_first_call(step).path}" if step.is_repeat else "its own"


def _differences(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [f"{name}: {old} -> {after[name]}" for name, old in before.items() if after.get(name, old) != old]


def _facts(step: Step) -> dict[str, str]:
    facts = _arguments(step)
    # A layer without weights follows the shapes of those around it, which is no change of its own.
    if _weight_names(step):
        facts["shape"] = ", ".join(show_shape(tensor.shape) for tensor in step.outputs)
    if step.operation:
        facts["version"] = str(step.operation.operator.version)
    return facts


def _weight_names(step: Step) -> list[str]:
    if not step.operation:
        return []
    return list(weights_in(step.block) if step.block else step.operation.weights)


def _has_weights(step: Step) -> bool:
    return bool(weights_in(step.callee) if step.callee else _weight_names(step))


def _role(step: Step) -> Hashable:
    """A name that the user chose. A numbered layer goes by its operation, as an insertion renumbers it."""
    return (kind_of(step), step.run) if re.fullmatch(r"n\d+", step.name) else step.label


def _arguments(step: Step) -> dict[str, str]:
    if not step.operation:
        return {}
    args, operator = step.operation.args, step.operation.operator
    return {name: _text(getattr(args, name)) for name in operator.by_name}


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, slice):
        return ":".join("" if end is None else str(end) for end in (value.start, value.stop, value.step))
    if isinstance(value, dict):
        return ", ".join(f"{name}={_text(item)}" for name, item in value.items())
    return str(value) if isinstance(value, Poly | str) else repr(value)


def _origin(tensor: Tensor) -> str:
    if tensor.step is None:
        return tensor.name or "x"
    step = tensor.step
    return f"{step.label}[{step.outputs.index(tensor)}]" if len(step.outputs) > 1 else step.label


def _origins(tensors: list[Tensor], ports: dict[int, str]) -> str:
    return ", ".join(
        f"{ports[at]}={_origin(t)}" if at in ports else _origin(t) for at, t in enumerate(tensors)
    )


def _paired(olds: list[Step], news: list[Step], keys: Sequence[Callable[[Step], Hashable]]) -> Iterator[Pair]:
    """Pairs steps in order by the first key, and what is left between those pairs by the next."""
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
