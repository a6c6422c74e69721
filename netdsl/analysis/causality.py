"""Proves that a network is causal along its sequence axis, and finds what a cached step has to do.

The sequence axis is a free dimension, so a tensor's shape tells where that axis is. The proof is an induction
over the layers. Each one that meets the axis must keep it whole and declare that it reads no later position.
So a tensor without the axis does not depend on the sequence at all. A tensor may have the axis twice only as
its last two, for queries and keys: a bias on its way to attention.

Each row of a batch must also decode as it would alone, so no layer may cross the batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

from netdsl.analysis.liveness import liveness
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Block, BlockCall, Call, OpCall, Operation, TensorType
from netdsl.ir.walking import calls_in, layers_in, producers, walk
from netdsl.operators import traits
from netdsl.operators.axes import BATCH
from netdsl.operators.lowering import Lowering
from netdsl.operators.rules import Advice
from netdsl.operators.stepping import mentions
from netdsl.operators.templates import template_of
from netdsl.shapes.dims import Poly, Shape, show_shape, symbol


class Objection(NamedTuple):
    #: The user's layer: for one inside a composite, the composite.
    call: Call
    problem: str
    advice: Advice


class Stepping(NamedTuple):
    """How a causal network runs on the next positions of a sequence, given a cache of the earlier ones."""

    #: The size of the sequence axis.
    time: Poly
    #: The code of the layers that have a state.
    cached: dict[Operation, Lowering]
    #: From this call on, only the positions whose results are wanted need computing.
    head: Call | None
    #: The network's own block calls that do not meet the sequence, and so run in the first step only.
    once: frozenset[Call]
    #: How many states one step takes from the cache.
    states: int

    def needs_cache(self, block: Block) -> bool:
        return any(
            call is self.head or (self.needs_cache(call.block) if call.block else call.target in self.cached)
            for call in calls_in(block.body)
        )


def sequence_axis(graph: Graph) -> Poly | None:
    """The free dimension that an input has after its batch. One that reaches an output comes first."""
    shapes = [tensor.shape for tensor in graph.inputs.values()]
    free = set(map(symbol, graph.free)) - {shape[BATCH] for shape in shapes if shape}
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

    def is_sequence(self, tensor: TensorType) -> bool:
        """Whether it has the sequence axis once, whole, and not as its batch."""
        is_batch = tensor.has_batch and tensor.shape[BATCH] == self.time
        return [size for size in tensor.shape if mentions(size, self.time)] == [self.time] and not is_batch

    def _is_whole(self, tensor: TensorType) -> bool:
        return self.is_sequence(tensor) or (tensor.has_batch and self._is_pairs(tensor.shape))

    def _is_pairs(self, shape: Shape) -> bool:
        return len(shape) > 2 and shape[-2:] == (self.time,) * 2 and not mentions(shape[:-2], self.time)

    def _objections(self, block: Block, composite: Call | None) -> Iterator[Objection]:
        for call in liveness(block).times:
            if call.block:
                outermost = composite or (call if isinstance(call, OpCall) else None)
                yield from self._objections(call.block, outermost)
            elif isinstance(call, OpCall):
                operation = call.operation
                if operation not in self._verdicts:
                    self._verdicts[operation] = self._verdict(call, operation)
                if verdict := self._verdicts[operation]:
                    yield Objection(composite or call, *verdict)

    def _verdict(self, call: Call, operation: Operation) -> tuple[str, Advice] | None:
        operator, time = operation.operator, self.time
        inputs = [value.shape for value in call.inputs if mentions(value.shape, time)]
        outputs = [value.shape for value in call.outputs if mentions(value.shape, time)]
        if not call.inputs and self._reads_other_rows(operation):
            advice = "leave that axis out: the tensor broadcasts, and `expand` gives it the batch"
            return "depends on the size of the batch", Advice(advice)
        if self._reads_other_rows(operation):
            return "lets one example of the batch read another", Advice("leave axis 0, the batch, alone")
        if self._reads_batch_size(operation):
            return "depends on the size of the batch", Advice("use a number in its place")
        if not (inputs or outputs or mentions(vars(operation.args), time)):
            return None
        if not all(self._is_whole(t.type) for t in call.inputs if mentions(t.shape, time)):
            return None  # An earlier layer has been blamed for this.
        # A layer that needs a batch would take the positions of a tensor without one for that.
        is_leading = any(shape[BATCH] == time for shape in inputs)
        if is_leading and any(port.axes and "..." not in port.axes[:2] for port in operator.declared.inputs):
            return _as_batch(time)
        answer = traits.causal(operator, operation.args, time)
        if isinstance(answer, Advice):
            return f"lets a position along {time} read later ones", answer
        if operator.reads_values and len(outputs) < len(call.outputs):
            advice = "keep one result for each position; `step(..., last_only=True)` gives the last"
            return f"leaves no axis {time}", Advice(advice)
        for result in operation.result_types:
            if mentions(shape := result.shape, time) and not self._is_whole(result):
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
            if any(not t.type.has_batch for t in call.inputs if mentions(t.shape, time)):
                return _as_batch(time)
            self._cached[operation] = cached
        return None

    def _reads_other_rows(self, operation: Operation) -> bool:
        """Whether a row could come out otherwise than alone, if only by its place in the batch."""
        shapes = [result.shape for result in operation.result_types if not result.has_batch]
        return operation.args.crosses_batch or self._mentions_batch(shapes)

    def _reads_batch_size(self, operation: Operation) -> bool:
        arguments = {} if operation.operator.takes_only_sizes else dict(operation.arguments)
        examples = [result.shape[BATCH + 1 :] for result in operation.result_types]
        return self._mentions_batch([arguments, examples])

    def _mentions_batch(self, value: object) -> bool:
        inputs = self.graph.inputs.values()
        return any(mentions(value, tensor.shape[BATCH]) for tensor in inputs if tensor.type.has_batch)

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
        classes: dict[str, object] = {}
        for call in walk(block):
            if call.shared and (needed := self._class_of(call)) != classes.setdefault(call.path, needed):
                problem = f"is shared between a call that runs along {self.time} and one that does not"
                yield Objection(call, problem, Advice("make two layers, and join their weights with `tie=`"))

    def _class_of(self, call: Call) -> object:
        """What a cache changes about a step's module."""
        if call.block:
            return [layer in self._cached for _, layer in layers_in(call.block)]
        return call.target in self._cached and self._cached[call.target].form == "with_cache"

    def stepping(self) -> Stepping:
        root = self.graph.root
        once = frozenset(call for call in liveness(root).times if call.block and not self._meets_time(call))
        states = len(once) + self._count_states(root)
        return Stepping(self.time, self._cached, self._head(root), once, states)

    def _count_states(self, block: Block) -> int:
        calls = liveness(block).times
        return sum(
            self._count_states(call.block) if call.block else call.target in self._cached for call in calls
        )

    def _meets_time(self, call: Call) -> bool:
        if any(mentions(tensor.shape, self.time) for tensor in (*call.inputs, *call.outputs)):
            return True
        return call.block is not None and any(map(self._meets_time, calls_in(call.block.body)))

    def _head(self, block: Block) -> Call | None:
        """The first of the closing layers that treat each position by itself, such as a norm and a head."""
        made_by = producers(block)
        head, call = None, made_by.get(block.results[0]) if len(block.results) == 1 else None
        while call and len(call.outputs) == 1:
            read = {value for value in call.inputs if mentions(value.shape, self.time)}
            if len(read) != 1 or not self._is_local(call):
                if isinstance(call, BlockCall) and call.run is None and not call.shared:
                    return self._head(call.block) or head
                return head
            head, call = call, made_by.get(read.pop())
        return head

    def _is_local(self, call: Call) -> bool:
        """Whether a step has no state, and takes any number of positions without being told."""
        if call.block:
            return all(map(self._is_local, calls_in(call.block.body)))
        operation = call.target
        values = template_of(operation.operator.torch(operation.args)).values
        return operation not in self._cached and not mentions(values, self.time)


def _as_batch(time: Poly) -> tuple[str, Advice]:
    advice = Advice("first add it to a tensor that has the batch")
    return f"needs a batch, and is given a sequence along {time} without one", advice
