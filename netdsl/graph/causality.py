"""Proves that a network is causal along its sequence axis, and finds what a cached step has to do.

The sequence axis is a free dimension, so a tensor's shape tells where that axis is. The proof is an induction
over the layers. Each one that meets the axis must keep it whole and declare that it reads no later position.
So a tensor without the axis does not depend on the sequence at all. A tensor may have the axis twice only as
its last two, for queries and keys: a bias on its way to attention.
"""

from collections.abc import Iterator
from typing import NamedTuple

from netdsl.graph.graph import Graph
from netdsl.graph.nodes import Block, Operation, Step, Tensor, layers_in, steps_in
from netdsl.graph.outline import Stepping, template_of
from netdsl.operators import traits
from netdsl.operators.lowering import Lowering
from netdsl.operators.rules import Advice
from netdsl.operators.stepping import mentions
from netdsl.shapes.dims import Poly, Shape, show_shape, symbol


class Objection(NamedTuple):
    #: The user's layer: for one inside a composite, the composite.
    step: Step
    problem: str
    advice: Advice


def sequence_axis(graph: Graph) -> Poly | None:
    """The free dimension that an input has after its batch. One that reaches an output comes first."""
    shapes = [tensor.shape for tensor in graph.inputs.values()]
    free = set(map(symbol, graph.free)) - {shape[0] for shape in shapes}
    found = [size for shape in shapes for size in shape if isinstance(size, Poly) and size in free]
    kept = [size for size in found if any(size in tensor.shape for tensor in graph.outputs.values())]
    return next(iter(kept + found), None)


class Proof:
    def __init__(self, graph: Graph, time: Poly) -> None:
        self.graph, self.time = graph, time
        self._cached: dict[Operation, Lowering] = {}
        self._verdicts: dict[Operation, tuple[str, Advice] | None] = {}
        self.objections = list(self._objections(graph.root, None))
        if not self.objections:
            self.objections = list(self._shared_objections(graph.root))

    def is_sequence(self, shape: Shape) -> bool:
        """Whether the shape has the sequence axis once, whole, and after the batch."""
        return [size for size in shape if mentions(size, self.time)] == [self.time] and shape[0] != self.time

    def _is_pairs(self, shape: Shape) -> bool:
        return len(shape) > 2 and shape[-2:] == (self.time,) * 2 and not mentions(shape[:-2], self.time)

    def _objections(self, block: Block, composite: Step | None) -> Iterator[Objection]:
        for step in steps_in(block.body):
            if step.block:
                yield from self._objections(step.block, composite or (step if step.operation else None))
            elif operation := step.operation:
                if operation not in self._verdicts:
                    self._verdicts[operation] = self._verdict(step, operation)
                if verdict := self._verdicts[operation]:
                    yield Objection(composite or step, *verdict)

    def _verdict(self, step: Step, operation: Operation) -> tuple[str, Advice] | None:
        operator, time = operation.operator, self.time
        inputs, outputs = ([t.shape for t in side if mentions(t.shape, time)] for side in _sides(step))
        if not (inputs or outputs or mentions(vars(operation.args), time)):
            return None
        if not all(self.is_sequence(shape) or self._is_pairs(shape) for shape in inputs):
            return None  # An earlier layer has been blamed for this.
        answer = traits.causal(operator, operation.args, time)
        if isinstance(answer, Advice):
            return f"lets a position along {time} read later ones", answer
        if operator.reads_values and len(outputs) < len(step.outputs):
            advice = "keep one result for each position; `step(..., last_only=True)` gives the last"
            return f"leaves no axis {time}", Advice(advice)
        for shape in outputs:
            if not (self.is_sequence(shape) or self._is_pairs(shape)):
                advice = f"keep {time} as one axis of its own, with its length unchanged"
                return f"gives {show_shape(shape)}, which does not keep the axis {time} whole", Advice(advice)
        cached = traits.cached(operator, operation.args, time) if answer else None
        if not answer or not self._treats_pairs_well(operation, inputs, outputs, cached is not None):
            if answer is None:
                advice = f"use it only on tensors without {time}; a plugin can declare `mixes` or `causal`"
                return f"is not declared to be causal along {time}", Advice(advice)
            advice = "apply it along another axis, or mix positions with a causal layer such as `attention`"
            return f"depends on later positions along {time}, or on their number", Advice(advice)
        if cached is not None:
            self._cached[operation] = cached
        return None

    def _treats_pairs_well(
        self, operation: Operation, inputs: list[Shape], outputs: list[Shape], has_state: bool
    ) -> bool:
        """A bias is made from positions alone, passes elementwise, and ends in a layer that keeps keys."""
        takes, gives = (any(map(self._is_pairs, shapes)) for shapes in (inputs, outputs))
        if has_state:
            return not gives or not operation.operator.reads_values
        if not (takes or gives):
            return True
        is_elementwise = traits.mixes(operation.operator, operation.args) == ()
        return bool(inputs) and is_elementwise and all(map(self._is_pairs, inputs + outputs))

    def _shared_objections(self, block: Block) -> Iterator[Objection]:
        for step in steps_in(block.body):
            if step.shared and self._class_of(step) != self._class_of(step.shared.first):
                problem = f"is shared between a call that runs along {self.time} and one that does not"
                yield Objection(step, problem, Advice("make two layers, and join their weights with `tie=`"))
            elif step.callee:
                yield from self._shared_objections(step.callee)

    def _class_of(self, step: Step) -> object:
        """What a cache changes about a step's module."""
        if step.block:
            return [layer in self._cached for _, layer in layers_in(step.block)]
        return step.operation in self._cached and self._cached[step.operation].form == "with_cache"

    def stepping(self) -> Stepping:
        root = self.graph.root
        once = frozenset(step for step in steps_in(root.body) if step.block and not self._meets_time(step))
        states = len(once) + sum(layer in self._cached for _, layer in layers_in(root))
        return Stepping(self.time, self._cached, self._head(root), once, states)

    def _meets_time(self, step: Step) -> bool:
        if any(mentions(tensor.shape, self.time) for side in _sides(step) for tensor in side):
            return True
        return step.block is not None and any(map(self._meets_time, steps_in(step.block.body)))

    def _head(self, block: Block) -> Step | None:
        """The first of the closing layers that treat each position by itself, such as a norm and a head."""
        head, step = None, block.results[0].step if len(block.results) == 1 else None
        while step and len(step.outputs) == 1:
            read = {tensor for tensor in step.inputs if mentions(tensor.shape, self.time)}
            if len(read) != 1 or not self._is_local(step):
                is_own_class = step.callee and step.run is None and not step.shared
                return (self._head(step.callee) if step.callee and is_own_class else None) or head
            head, step = step, read.pop().step
        return head

    def _is_local(self, step: Step) -> bool:
        """Whether a step has no state, and takes any number of positions without being told."""
        if step.block:
            return all(map(self._is_local, steps_in(step.block.body)))
        operation = step.operation
        assert operation is not None
        values = template_of(operation.operator.torch(operation.args)).values
        return operation not in self._cached and not mentions(values, self.time)


def _sides(step: Step) -> tuple[list[Tensor], list[Tensor]]:
    return step.inputs, step.outputs
