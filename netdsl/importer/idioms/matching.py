"""What all the rewrites use to look at a trace."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from typing import Any

from netdsl.importer.rewriting import Readers, Rewrite, made_by
from netdsl.importer.trace import ModuleCall, Node, Stored, Untranslatable, Value
from netdsl.operators.registry import Registry

_find_operator = cache(Registry().find)


def on(*ops: str) -> Callable[[Rewrite], Rewrite]:
    """Limits a rewrite to the nodes of these operators, and to results that the checker accepts."""

    def limited(rewrite: Rewrite) -> Rewrite:
        @wraps(rewrite)
        def attempt(node: Node, readers: Readers) -> Value | None:
            try:
                return rewrite(node, readers) if node.op in ops else None
            except Untranslatable:
                return None

        return attempt

    return limited


def options(node: Node) -> dict[str, Any]:
    """The tensors and arguments of a named operator by their names, with the defaults."""
    operator = _find_operator(node.op)
    assert operator
    required = [port.name for port in operator.declared.inputs if not port.optional]
    found = {port.name: None for port in operator.declared.inputs} | dict(operator.defaults)
    names = [*required, *(argument.name for argument in operator.positional)]
    return found | dict(zip(names, node.args, strict=False)) | node.keywords


def cast_like(value: Value, model: Value) -> Value:
    if value.dtype == model.dtype:
        return value
    return value.then("cast", "compute" if model.dtype == value.trace.dtype else model.dtype)


def chained(value: Value | None, op: str, depth: int = 4) -> list[Value]:
    """The tensors of a sum or a product, however it is bracketed."""
    node = made_by(value, op)
    if node is None or len(node.inputs) != 2 or not depth:
        return [value] if value else []
    return [each for side in node.inputs for each in chained(side, op, depth - 1)]


def between(node: Node, *inputs: Value | None) -> set[Node]:
    """This node, and those that lead to it from the inputs or from nothing."""
    found, pending = {node}, [node]
    while pending:
        for value in pending.pop().inputs:
            if value.node and value.node not in found and value not in inputs:
                found.add(value.node)
                pending.append(value.node)
    return found


def is_private(node: Node, readers: Readers, *inputs: Value | None) -> bool:
    """Whether nothing else reads what is computed on the way from the inputs to this node.

    Weights are left out: `recognise` sees to it that each stays one tensor.
    """
    inside = between(node, *inputs)
    steps = [each for each in inside if each is not node and each.inputs]
    return all(reader in inside for step in steps for value in step.outputs for reader in readers[value])


def depends_on_input(value: Value) -> bool:
    seen, pending = {value}, [value]
    while pending:
        if (node := pending.pop().node) is None:
            return True
        pending += [each for each in node.inputs if each not in seen]
        seen.update(node.inputs)
    return False


def bottlenecks(
    node: Node, passes: Callable[[Node], bool], ignores: Callable[[Value], bool] = lambda _: False
) -> Iterator[Value]:
    """Tensors from which alone this node is computed, by a few nodes that pass. The nearest is first."""
    frontier = {value for value in node.inputs if not ignores(value)}
    for _ in range(32):
        if len(frontier) == 1:
            yield from frontier
        steps = [value.node for value in frontier if value.node]
        # Nodes from one rewrite have one time, so of those take one that no other is computed from.
        last = max(steps, key=lambda step: (step.time, _steps_at_its_time(step)), default=None)
        if last is None or not passes(last):
            return
        frontier = frontier - {*last.outputs} | {value for value in last.inputs if not ignores(value)}


def _steps_at_its_time(node: Node) -> int:
    before = [value.node for value in node.inputs if value.node and value.node.time == node.time]
    return 1 + max(map(_steps_at_its_time, before), default=0)


def owning_call(node: Node, weights: Mapping[str, Stored]) -> ModuleCall:
    """The innermost call around a node whose module holds all these weights."""
    # Not by their keys, since a tied weight has the key of another module.
    wanted = {id(node.outputs[0].trace.tensors[stored.key]) for stored in weights.values()}
    owners = (call for call in node.call.lineage[::-1] if wanted <= set(map(id, call.module.parameters())))
    return next(owners, node.call)


def add_layer(node: Node, op: str, weights: Mapping[str, Stored], /, *args: Any, **keywords: Any) -> Value:
    """Adds a layer in the place of a node, in the module that holds its weights."""
    trace = node.outputs[0].trace
    with trace.at(node, owning_call(node, weights)):
        return trace.add_layer(op, weights, *args, **keywords)


def given(**keywords: Any) -> dict[str, Any]:
    """The keywords that are not None."""
    return {name: value for name, value in keywords.items() if value is not None}


def per_axis(item: Any, axes: int) -> tuple[Any, ...]:
    return item if isinstance(item, tuple) else (item,) * axes
