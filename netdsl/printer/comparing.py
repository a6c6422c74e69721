"""Tells whether a printed program is the network that it was printed from."""

from collections.abc import Hashable
from math import isclose

from netdsl.analysis.likeness import same_arguments
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import OpCall, Value
from netdsl.ir.walking import crossings, original, walk
from netdsl.printer.merging import RATES


def variants_of(graph: Graph) -> list[Graph]:
    variants = sorted(graph.variants, key=lambda variant: sorted(variant.given.items()))
    return [variant.graph for variant in variants] or [graph]


def are_same(one: Graph, other: Graph) -> bool:
    """Whether they run the same layers on the same tensors, with the same keys. Blocks make no difference."""
    if _state(one) != _state(other):
        return False
    for ours, theirs in zip(variants_of(one), variants_of(other), strict=True):
        (layers, rates), (their_layers, their_rates) = _computation(ours), _computation(theirs)
        # A formula for drop rates gives them more exactly than float32 did.
        pairs = zip(rates, their_rates, strict=False)
        if layers != their_layers or not all(isclose(*pair, abs_tol=1e-6) for pair in pairs):
            return False
    return True


def _state(graph: Graph) -> object:
    settings = dict(graph.ties), dict(graph.inits), set(graph.frozen)
    variants = sorted(sorted(variant.given.items()) for variant in graph.variants)
    return graph.weights(), graph.buffers(), settings, graph.optional, variants


def _computation(graph: Graph) -> tuple[list[Hashable], list[float]]:
    across, rates = crossings(graph.root), list[float]()
    numbers = {value: at for at, value in enumerate(graph.root.parameters)}

    def number_of(value: Value) -> int:
        return numbers[original(value, across)]

    layers: list[Hashable] = [tuple(graph.inputs), *(value.type for value in graph.root.parameters)]
    for call in walk(graph.root):
        if isinstance(call, OpCall):
            operation, function = call.operation, same_arguments(call.operation)
            if call.kind in RATES and operation.operator.is_built_in:
                rate = getattr(operation.args, RATES[call.kind])
                if not rate:
                    across[call.outputs[0]] = call.inputs[0]
                    continue
                rates.append(rate)
                function = getattr(operation.args, "scale_by_keep", None)
            path = call.path if operation.weights or operation.buffers or call.block else None
            inputs = frozenset(zip(operation.ports, map(number_of, call.inputs), strict=True))
            layers.append((operation.operator.identity, function, path, inputs))
            numbers.update({value: len(numbers) + at for at, value in enumerate(call.outputs)})
    return [*layers, *((name, number_of(value)) for name, value in graph.outputs.items())], rates
