"""Turns a trace with torch's semantics into the calls of a program, where the batch stays on axis 0."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from netdsl.importer.patterns import Pattern, Step, laid_out, without_batch
from netdsl.importer.trace import SIGNS, Node, Trace, Untranslatable, Value, substituted
from netdsl.operators.registry import Registry

_WHOLE = slice(None)
_BROADCASTING = (*SIGNS, "where", "masked_fill", "maximum", "minimum", "atan2")
_OVER_BATCH = ("softmax", "log_softmax", "l2_norm")
_RECURRENT = ("lstm", "gru", "rnn")
#: These find the classes or channels by the feature axis, and the trace has them on this one.
_FEATURES = {"cross_entropy": -1, "nll_loss": -1, "prelu": 1}
_REGISTRY = Registry()


class View(NamedTuple):
    """A value with changes of layout that are still to be made, so that several become one call."""

    base: Value
    steps: tuple[Step, ...] = ()
    #: The node of the latest step.
    node: Node | None = None


def with_batch(trace: Trace) -> Trace:
    return _Batching(trace).result


class _Batching:
    def __init__(self, trace: Trace) -> None:
        self.source, self.readers = trace, trace.readers()
        self.result = new = Trace(trace.module, trace.dtype, trace.solver, has_batch=True)
        new.root, new.externs, new.notes = trace.root, trace.externs, trace.notes
        self.views = {
            old: View(new.add_input(name, old.shape, old.dtype)) for name, old in trace.inputs.items()
        }
        self.made: dict[tuple[Value, tuple[Step, ...]], Value] = {}
        nodes = trace.nodes()
        for node in nodes:
            with new.at(node):
                self.views.update(zip(node.outputs, self._translated(node), strict=False))
        new.outputs = {name: self._value(self.views[old]) for name, old in trace.outputs.items()}
        for call in {call for node in nodes for call in node.call.lineage}:
            found = {name: self._known(old) for name, old in call.arguments.items()}
            call.arguments = {name: value for name, value in found.items() if value}

    def _known(self, old: Value) -> Value | None:
        view = self.views.get(old)
        return view and (self.made.get(view[:2]) if view.steps else view.base)

    def _value(self, view: View) -> Value:
        if view.node is None:
            return view.base
        if view[:2] not in self.made:
            with self.result.at(view.node):
                self.made[view[:2]] = laid_out(view.base, view.steps)
        return self.made[view[:2]]

    def _then(self, view: View, step: Step, node: Node) -> View:
        if view.node and view.node.call is not node.call:
            view = View(self._value(view))
        return View(view.base, (*view.steps, step), node)

    def _translated(self, node: Node) -> list[View]:
        if node.op in ("reshape", "permute"):
            shape = node.outputs[0].shape if node.op == "reshape" else tuple(node.args[1:])
            return [self._then(self.views[node.args[0]], (node.op, shape), node)]
        if node.op == "[]" and (view := self._cut_beside_batch(node)):
            return [view]
        if node.op in self.source.externs:
            types = [(value.shape, value.dtype) for value in node.outputs]
            args = [self._value(self.views[value]) for value in node.args]
            return [View(value) for value in self.result.add_typed(node.op, types, *args).outputs]
        refusal = None
        for op, args, keywords in self._spellings(node):
            try:
                made = self.result.add_node(op, *args, **keywords)
            except Untranslatable as problem:
                refusal = refusal or problem
                continue
            if all(new.shape == old.shape for new, old in zip(made.outputs, node.outputs, strict=False)):
                made.own(node.weights)
                return [View(value) for value in made.outputs]
        raise Untranslatable(f"`{node.op}` at line {node.span.line} has no spelling: {refusal}")

    def _cut_beside_batch(self, node: Node) -> View | None:
        """A slice of axis 0 moves the examples to the front, or else an axis that it leaves whole."""
        x, items = node.args
        view = self.views[x]
        if items[0] == _WHOLE or len(node.inputs) > 1 or not view.base.tensor.type.has_batch:
            return None
        pattern = Pattern(view.base)
        examples = pattern.batch_axis if all(map(pattern.take, view.steps)) else None
        whole = [axis for axis, item in enumerate(items) if item == _WHOLE]
        if not whole:
            return None
        front = examples if examples in whole else whole[0]
        order = (front, *(axis for axis in range(x.rank) if axis != front))
        moved = self._value(self._then(view, ("permute", order), node))
        kept = [axis for axis in order if isinstance(items[axis], slice)]
        back = tuple(kept.index(axis) for axis in sorted(kept))
        return View(moved.then("[]", tuple(items[axis] for axis in order)), (("permute", back),), node)

    def _spellings(self, node: Node) -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
        """From the plainest to one that always passes."""
        op, keywords = node.op, dict(node.keywords)
        values = {old: self._value(self.views[old]) for old in node.inputs}
        if (mask := keywords.get("mask")) and mask.rank == 3 and mask.shape[1] == 1 and mask.shape[0] != 1:
            # The same keys for every query: a padding mask.
            by_key = self._value(self._then(self.views[mask], ("reshape", mask.shape[::2]), node))
            values[mask] = by_key if by_key.tensor.type.has_batch else values[mask]
        if op in _RECURRENT and not self.readers[node.outputs[-1]] and len(node.outputs) > 1:
            del keywords["return_state"]
        if op == "full" and node.args[0] and keywords["value"] in (0, 1):
            dtype = {} if node.outputs[0].dtype == self.result.dtype else {"dtype": node.outputs[0].dtype}
            yield "ones" if keywords["value"] else "zeros", list(node.args[0]), dtype
        if op == "expand":
            x, *sizes = node.args
            yield (
                op,
                [values[x], *(-1 if new == old else new for new, old in zip(sizes, x.shape, strict=True))],
                {},
            )
        if node.args and isinstance(first := node.args[0], Value):
            values[first] = _with_features(op, values[first])

        def spelt(op: str = op, **more: Any) -> tuple[str, list[Any], dict[str, Any]]:
            return op, substituted(node.args, values), substituted(keywords, values) | more

        yield spelt()
        if op in _OVER_BATCH:
            yield spelt(over_batch=True)
        if op == "@" and all(old.rank == 2 for old in node.args):
            yield "einsum", [*(values[old] for old in node.args), "i d, d j -> i j"], {}
        plain, result = dict(values), node.outputs[0]
        if op in _BROADCASTING and (op != "@" or min(old.rank for old in values) > 1):
            for old in [old for old, new in values.items() if new.tensor.type.has_batch or op in "+*"]:
                shape = (1,) * (result.rank - old.rank) + old.shape
                values[old] = self._value(self._then(self.views[old], ("reshape", shape), node))
            yield spelt()
            if op in "+*":
                yield spelt("broadcast_add" if op == "+" else "broadcast_mul")
            with suppress(Untranslatable):
                values[node.args[0]] = (
                    values[node.args[0]].then("expand", *result.shape) if op != "@" else plain[node.args[0]]
                )
                yield spelt()
        values = {old: without_batch(new) for old, new in plain.items()}
        yield spelt()


def _with_features(op: str, x: Value) -> Value:
    """Says where the features are, if the checker would take them to be elsewhere."""
    features, operator = x.tensor.type.features, _REGISTRY.find(op)
    wanted = _FEATURES.get(op, -1 if operator and operator.works_on == "last" and x.rank > 3 else None)
    if wanted is None or features is None or x.rank < 2 or features == wanted % x.rank:
        return x
    return x.then("feature_axis", wanted)
