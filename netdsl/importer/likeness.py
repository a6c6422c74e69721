"""Tells whether two traces of one module compute the same."""

from collections.abc import Hashable, Mapping
from typing import Any

from netdsl.importer.trace import Node, Trace, Value
from netdsl.shapes.dims import Poly, evaluate

#: In eval mode these give their first input.
TRAINING_ONLY = ("dropout", "drop_path", "sample_normal", "detach", "also_run")
#: These change nothing if they leave the shape as it is.
_RESIZING = ("reshape", "expand", "interpolate", "repeat")


class Fingerprints:
    """Gives one number to values that are computed alike, apart from what only acts in training.

    With `sizes`, that is at those sizes, where padding by nothing is the same as not padding.
    """

    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        self.sizes = sizes
        self._numbers: dict[Hashable, int] = {}
        self._of: dict[Value, int] = {}
        #: The same for values that differ only by reshapes.
        self._flat: dict[int, int] = {}

    def of(self, trace: Trace) -> list[int]:
        for name, value in trace.inputs.items():
            self._of[value] = self._number(name)
        for node in trace.nodes():
            self._of.update(zip(node.outputs, self._results(node), strict=True))
        return [self._of[value] for value in trace.outputs.values()]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _results(self, node: Node) -> list[int]:
        args, keywords = self._key(node.args), {k: v for k, v in node.keywords.items() if k != "dropout"}
        if node.op in (*TRAINING_ONLY, *_RESIZING, "pad", "[]"):
            x = node.args[0]
            before, after = self._key(x.shape), self._key(node.outputs[0].shape)
            if node.op == "[]":
                args = args[0], tuple(map(_cut, node.args[1], args[1], before))
            keeps = node.op in _RESIZING or (node.op == "[]" and len(node.inputs) == 1)
            if (
                node.op in TRAINING_ONLY
                or (keeps and before == after)
                or (node.op == "pad" and not any(args[1:]))
            ):
                return [self._of[x]]
            if node.op == "reshape":
                return [self._reshaped(self._of[x], before, after)]
        key = node.op, args, self._key(sorted(keywords.items())), stored_in(node)
        return [self._number((key, at)) for at in range(len(node.outputs))]

    def _reshaped(self, number: int, before: Hashable, after: Hashable) -> int:
        source = self._flat.get(number, number)
        self._numbers.setdefault(("reshape", source, before), number)
        found = self._number(("reshape", source, after))
        self._flat[found] = source
        return found

    def _key(self, item: Any) -> Any:
        if isinstance(item, Value):
            return "value", self._of[item]
        if isinstance(item, Poly):
            return item if self.sizes is None else evaluate(item, self.sizes)
        if isinstance(item, slice):
            return self._key((item.start, item.stop, item.step))
        return tuple(map(self._key, item)) if isinstance(item, list | tuple) else item


def stored_in(node: Node) -> Hashable:
    data = None if node.data is None or node.weights else node.data.cpu().double().numpy().tobytes()
    return tuple(node.weights.items()), data


def _cut(item: Any, key: Any, size: Any) -> Any:
    """The positions themselves, however they are spelt."""
    parts = key if isinstance(item, slice) else (key,)
    if isinstance(item, Value) or any(isinstance(part, Poly) for part in (size, *parts)):
        return key
    return range(size)[slice(*key) if isinstance(item, slice) else key]


def compute_alike(first: Trace, second: Trace, sizes: Mapping[str, int] | None = None) -> bool:
    prints = Fingerprints(sizes)
    return prints.of(first) == prints.of(second)
