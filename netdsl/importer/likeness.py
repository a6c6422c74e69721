"""Tells whether two traces of one module compute the same."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from netdsl.importer.arguments import mapped
from netdsl.importer.trace import Node, Trace, Value, sizes_in, upstream
from netdsl.shapes.dims import Dim, Poly, evaluate

#: In eval mode these give their first input.
TRAINING_ONLY = ("dropout", "drop_path", "sample_normal", "also_run")
#: These change nothing if they leave the shape as it is.
_RESIZING = ("reshape", "expand", "interpolate", "repeat")


class Fingerprints:
    """Gives one number to values that are computed alike.

    With `samples`, that is at each of those sizes, where padding by nothing is the same as not padding.
    With `in_eval`, it is apart from the layers that only act in training.
    """

    def __init__(self, samples: Sequence[Mapping[str, int]] = (), *, in_eval: bool = False) -> None:
        self.samples, self.in_eval = samples, in_eval
        self._sizes: dict[Poly, int | tuple[int, ...]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._of: dict[Value, int] = {}
        #: The same for values that differ only by reshapes.
        self._flat: dict[int, int] = {}

    def of(self, trace: Trace, *more: Value) -> list[int]:
        """Those of its outputs, and of more of its values."""
        results = [*trace.outputs.values(), *more]
        for name, value in trace.inputs.items():
            self._of[value] = self._number(name)
        for node in upstream(*results):
            self._of.update(zip(node.outputs, self._results(node), strict=True))
        return [self._of[value] for value in results]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _results(self, node: Node) -> list[int]:
        if self.in_eval and node.op in TRAINING_ONLY:
            return [self._of[node.args[0]]]
        args = self._key(node.args)
        keywords = {
            key: value for key, value in node.keywords.items() if not (self.in_eval and key == "dropout")
        }
        if node.op in (*_RESIZING, "pad", "[]"):
            x = node.args[0]
            before, after = self._key(x.shape), self._key(node.outputs[0].shape)
            if node.op == "[]":
                args = args[0], tuple(map(self._cut, node.args[1], x.shape))
            keeps = node.op in _RESIZING or (node.op == "[]" and len(node.inputs) == 1)
            if (keeps and before == after) or (node.op == "pad" and not any(args[1:])):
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
            return self._size(item) if self.samples else item
        if isinstance(item, slice):
            return self._key((item.start, item.stop, item.step))
        return tuple(map(self._key, item)) if isinstance(item, list | tuple) else item

    def _size(self, size: Poly) -> int | tuple[int, ...]:
        if size not in self._sizes:
            values = tuple(evaluate(size, sizes) for sizes in self.samples)
            self._sizes[size] = values if len(set(values)) > 1 else values[0]
        return self._sizes[size]

    def _cut(self, item: Any, size: Dim) -> Any:
        """The positions themselves, however they are spelt."""
        if isinstance(item, Value) or (not self.samples and any(sizes_in([size, item]))):
            return self._key(item)
        positions = []
        for sizes in self.samples or [{}]:
            index = mapped(partial(_at, sizes), item)
            positions.append(range(evaluate(size, sizes))[index])
        return tuple(positions)


def _at(sizes: Mapping[str, int], bound: Dim | None) -> int | None:
    return None if bound is None else evaluate(bound, sizes)


def stored_in(node: Node) -> Hashable:
    data = None if node.data is None or node.weights else node.data.cpu().double().numpy().tobytes()
    return tuple(node.weights.items()), data


def compute_alike(first: Trace, second: Trace, samples: Sequence[Mapping[str, int]] = ()) -> bool:
    prints = Fingerprints(samples)
    return prints.of(first, *first.updates) == prints.of(second, *second.updates)
