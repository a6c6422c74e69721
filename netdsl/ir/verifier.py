"""Checks the rules that every back end relies on. A graph that breaks one is a fault of its front end."""

from collections import Counter
from collections.abc import Iterable

from netdsl.ir.graph import Graph
from netdsl.ir.names import RUN
from netdsl.ir.nodes import UNKNOWN_DTYPE, Block, BlockCall, Call, Instance, TensorType, Value
from netdsl.ir.walking import calls_in
from netdsl.shapes.dims import Poly, product


class InvalidGraph(Exception):
    """The message names the rule and the layer that breaks it."""


def verify(graph: Graph) -> None:
    for variant in graph.variants:
        verify(variant.graph)
        _expect(variant.graph.inputs.keys() == graph.inputs.keys(), "a variant has other inputs")
    root, weights, buffers = graph.root, graph.weights(), graph.buffers()
    _expect(tuple(graph.inputs.values()) == root.parameters, "the inputs are not the root's parameters")
    _expect(tuple(graph.outputs.values()) == root.results, "the outputs are not the root's results")
    _expect(not root.borrowed, "the root borrows a shared instance")
    _Verifier(graph).check_block(root, set())
    for key, shape in (weights | buffers).items():
        _expect(all(type(size) is int for size in shape), f"the shape of `{key}` is not fixed")
    for key in (*graph.ties, *graph.ties.values(), *graph.inits, *(set(graph.frozen) - buffers.keys())):
        _expect(key in weights, f"`{key}` has a setting, but is no weight")
    for key, owner in graph.ties.items():
        _expect(owner not in graph.ties, f"`{key}` is tied to `{owner}`, which does not own its tensor")
        _expect(weights[key] == weights[owner], f"`{key}` is tied to a weight of another shape")
    count = sum(product(shape) for key, shape in weights.items() if key not in graph.ties)
    _expect(count == graph.parameter_count, f"there are {count} parameters, not {graph.parameter_count}")


class _Verifier:
    def __init__(self, graph: Graph) -> None:
        self._free = frozenset(graph.free)
        self._checked: set[Block] = set()

    def check_block(self, block: Block, called: set[Instance]) -> None:
        """`called` holds the shared instances that have run so far."""
        where = f"`{block.prefix or block.name}`"
        owned = {call.shared for call in block.members if call.shared}
        called -= owned
        defined: set[Value] = set()
        self._define(block.parameters, defined, where)
        calls = list(calls_in(block.body))
        for call in calls:
            _expect(defined.issuperset(call.inputs), f"`{call.path}` reads a value that is not defined there")
            borrowed = call.block.borrowed if isinstance(call, BlockCall) else ()
            for instance in filter(None, (call.shared, *borrowed)):
                in_reach = instance in owned or instance in block.borrowed
                _expect(in_reach, f"`{call.path}` calls `{instance.path}`, which is not in its reach")
            self._check_call(call, called)
            self._define(call.outputs, defined, f"`{call.path}`")
        _expect(defined.issuperset(block.results), f"{where} returns a value that it does not define")
        own = [call for call in calls if not call.shared]
        _expect(own == [call for call in block.members if not call.shared], f"{where} has other members")
        _check_names(block)

    def _check_call(self, call: Call, called: set[Instance]) -> None:
        if call.shared:
            _expect(call.is_reuse == (call.shared in called), f"`{call.path}` is wrong about its first call")
            called.add(call.shared)
        if isinstance(call, BlockCall):
            takes, gives = _types(call.block.parameters), _types(call.block.results)
            _expect(call.block.prefix == f"{call.path}.", f"the block of `{call.path}` has another prefix")
            self.check_block(call.block, called)
        else:
            takes, gives = call.operation.input_types, call.operation.result_types
            if call.block and call.block not in self._checked:
                self._checked.add(call.block)
                self.check_block(call.block, set())
        _expect(takes == _types(call.inputs), f"`{call.path}` is given other types than it takes")
        _expect(gives == _types(call.outputs), f"`{call.path}` has other types than it gives")

    def _define(self, values: Iterable[Value], defined: set[Value], where: str) -> None:
        for value in values:
            _expect(value not in defined, f"{where} defines a value a second time")
            _expect(value.type.dtype != UNKNOWN_DTYPE, f"{where} has a value of unknown type")
            symbols = {name for size in value.shape if isinstance(size, Poly) for name in size.symbols}
            _expect(symbols <= self._free, f"{where} has a size that is neither fixed nor free")
            defined.add(value)


def _check_names(block: Block) -> None:
    """A name is one layer's, or that of a list numbered from 0, unless it has a place for any number."""
    runs: Counter[str] = Counter()
    labels = Counter(call.label for call in block.members)
    for call in block.members:
        is_next = (call.run in (None, runs[call.name]) or RUN in call.name) and labels[call.label] == 1
        _expect(is_next, f"`{call.path}` is not the next layer of its name")
        _expect(call.path == block.prefix + call.label, f"`{call.path}` is not under its owner's path")
        containers = (call.label[:at] for at, sign in enumerate(call.label) if sign == ".")
        _expect(labels.keys().isdisjoint(containers), f"`{call.path}` is inside another layer")
        runs[call.name] += 1


def _types(values: Iterable[Value]) -> tuple[TensorType, ...]:
    return tuple([value.type for value in values])


def _expect(rule: bool, problem: str) -> None:
    if not rule:
        raise InvalidGraph(problem)
