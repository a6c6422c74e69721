"""Decides whether layers are alike.

Two blocks are alike if they have the same names and wiring, and like operations. Those need the same operator
and ports. What else they need depends on the purpose: see the functions `same_...`.
"""

from collections.abc import Callable, Hashable, Iterable

from netdsl.ir.nodes import (
    Arm,
    Block,
    BlockCall,
    Body,
    Branch,
    Call,
    Instance,
    Loop,
    Operation,
    TensorType,
    Value,
)
from netdsl.ir.walking import calls_in


def same_operator(operation: Operation) -> Hashable:
    """Alike whatever their arguments and sizes."""
    return None


def same_sizes(operation: Operation) -> Hashable:
    """Alike if their tensors and weights have the same shapes."""
    return _sizes((*operation.input_types, *operation.result_types)), tuple(operation.weights.items())


def same_arguments(operation: Operation) -> Hashable:
    # By text, as 1, 1.0 and True are equal but are not the same argument.
    return repr(operation.operator.defaults | dict(operation.arguments))


def same_function(operation: Operation) -> Hashable:
    """Alike if they compute the same, given the same weights."""
    return same_arguments(operation), _sizes(operation.input_types)


def same_in_inference(operation: Operation) -> Hashable:
    """As `same_function`, but a drop rate that grows with depth makes no difference."""
    is_noise = operation.operator.category == "regularization"
    return same_sizes(operation) if is_noise else same_function(operation)


def _sizes(types: Iterable[TensorType]) -> Hashable:
    """Without the axis of the features, which only guides the checks."""
    return tuple([(type.shape, type.dtype) for type in types])


class Likeness:
    """Numbers calls and blocks, so that those which are alike have the same number.

    `mark` tells apart calls that differ in anything else. A block's number is higher than those inside it.
    """

    def __init__(
        self, key: Callable[[Operation], Hashable], mark: Callable[[Call], Hashable] | None = None
    ) -> None:
        self._key, self._mark = key, mark
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Operation | Block, int] = {}

    def of_call(self, call: Call) -> int:
        """What the call does, whatever it is called and wherever its inputs come from."""
        if isinstance(call, BlockCall):
            return self.of_block(call.block)
        operation = call.operation
        if operation not in self._known:
            key = self.of_block(operation.block) if operation.block else self._key(operation)
            self._known[operation] = self._number((operation.operator, operation.ports, key))
        return self._known[operation]

    def of_block(self, block: Block) -> int:
        if block not in self._known:
            places = {value: place for place, value in enumerate(block.parameters)}
            borrowed = {instance: place for place, instance in enumerate(block.borrowed)}
            body = self._wired(block.body, places, borrowed)
            shared = tuple([(call.label, self.of_call(call)) for call in block.members if call.shared])
            results = tuple([places[result] for result in block.results])
            key = block.name, len(block.parameters), len(borrowed), shared, body, results
            self._known[block] = self._number((key, block.branch and _outline(block.branch, places)))
        return self._known[block]

    def of_iteration(self, body: Body) -> Hashable:
        """Equal for the iterations of a loop that call like layers, whatever they are wired to."""
        return tuple(
            [
                tuple(map(self.of_iteration, node.iterations))
                if isinstance(node, Loop)
                else (node.name, self.of_call(node), self._mark and self._mark(node))
                for node in body
            ]
        )

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _wired(self, body: Body, places: dict[Value, int], borrowed: dict[Instance, int]) -> Hashable:
        outline: list[Hashable] = []
        for node in body:
            if isinstance(node, Loop):
                outline.append(tuple([self._wired(each, places, borrowed) for each in node.iterations]))
                continue
            instances = (node.shared, *(node.block.borrowed if isinstance(node, BlockCall) else ()))
            modules = tuple([each and borrowed.get(each, (each.name, each.run)) for each in instances])
            inputs = tuple([places[value] for value in node.inputs])
            mark = self._mark and self._mark(node)
            outline.append((node.label, modules, self.of_call(node), inputs, len(node.outputs), mark))
            for value in node.outputs:
                places[value] = len(places)
        return tuple(outline)


def _outline(choice: Arm | Branch, places: dict[Value, int]) -> Hashable:
    if isinstance(choice, Branch):
        return places[choice.tested], _outline(choice.absent, places), _outline(choice.given, places)
    made = [value for call in calls_in(choice.body) for value in call.outputs]
    return len(choice.body), *[tuple([places[value] for value in side]) for side in (made, choice.results)]


def folding(key: Callable[[Operation], Hashable]) -> Likeness:
    """For layers that one row or box is to stand for, which also need inputs of the same sizes."""
    return Likeness(key, lambda call: (call.is_reuse, _sizes(value.type for value in call.inputs)))
