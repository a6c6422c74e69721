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
    return list(_Comparison(before, after).of_blocks(before.root, after.root))


class _Comparison:
    def __init__(self, *graphs: Graph) -> None:
        self._graphs = graphs
        self._frozen = [set(graph.frozen) for graph in graphs]
        self._with_settings = [{*graph.frozen, *graph.ties, *graph.inits} for graph in graphs]
        #: Repeated layers share their operations, so each pair of those is compared once.
        self._known: dict[tuple[Operation | None, Operation | None], list[str]] = {}

    def of_blocks(self, before: Block, after: Block) -> Iterator[Change]:
        keys = (
            lambda step: (_role(step), *_arguments(step).items()),
            _role,
            lambda step: step.label,
            kind_of,
        )
        pairs = list(_paired(list(steps_in(before.body)), list(steps_in(after.body)), keys))
        #: For each tensor of `before` that `after` has too, that tensor.
        twins = dict(zip(before.parameters, after.parameters, strict=False))
        for old, new in pairs:
            twins.update(zip(old.outputs, new.outputs, strict=False) if old and new else ())
        paired = set(twins.values())

        def rewired(olds: list[Tensor], news: list[Tensor]) -> list[str]:
            """A tensor from an added or removed layer needs no mention."""
            common = [(a, b) for a, b in zip(olds, news, strict=False) if a in twins and b in paired]
            return [f"{_origin(a)} -> {_origin(b)}" for a, b in common if twins[a] is not b]

        for old, new in pairs:
            if old and new:
                yield from self._of_pair(old, new, [f"reads: {t}" for t in rewired(old.inputs, new.inputs)])
            elif step := old or new:
                yield Change("removed" if old else "added", step.path, kind_of(step))
        if results := rewired(before.results, after.results):
            path = after.prefix.removesuffix(".") or "output"
            yield Change("changed", path, after.name, tuple(f"returns: {text}" for text in results))

    def _of_pair(self, old: Step, new: Step, wiring: list[str]) -> Iterator[Change]:
        operation = " -> ".join(dict.fromkeys(map(kind_of, (old, new))))
        details = [f"was {old.label}"] if old.label != new.label and _has_weights(new) else []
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
    return tensor.step.label + f"[{tensor.step.outputs.index(tensor)}]" * (len(tensor.step.outputs) > 1)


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
