"""Freezes a draft into the IR, with its inferred widths put in."""

from typing import Any

from netdsl.builder.drafts import (
    DraftBlock,
    DraftLoop,
    DraftNode,
    DraftOperation,
    DraftType,
    OpStep,
    Shared,
    Step,
    Tensor,
)
from netdsl.builder.inferred_values import resolved
from netdsl.ir import nodes
from netdsl.shapes.dims import Poly
from netdsl.shapes.solver import Solver

#: Makes a NamedTuple in half the time of its constructor.
_new = tuple.__new__
_SCALARS = (int, float, bool, str, Poly, type(None))


class Converter:
    """After an error it converts as much as there is, and the result does not pass the verifier."""

    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self.calls: dict[Step, nodes.Call] = {}
        self.blocks: dict[DraftBlock, nodes.Block] = {}
        self._values: dict[Tensor, nodes.Value] = {}
        self._types: dict[DraftType, nodes.TensorType] = {}
        self.operations: dict[DraftOperation, nodes.Operation] = {}

    def take_over(self, other: "Converter") -> None:
        """Keeps what another has made, for the drafts that both networks hold."""
        self.calls |= other.calls
        self.blocks |= other.blocks
        self.operations |= other.operations

    def block(self, draft: DraftBlock) -> nodes.Block:
        if draft in self.blocks:
            return self.blocks[draft]
        self.blocks[draft] = block = nodes.Block(
            draft.name,
            draft.prefix,
            {name: resolved(self._solver, v) for name, v in draft.arguments.items() if _is_plain(v)},
            self.values(draft.parameters),
            self._body(draft.body),
            self.values(draft.results),
            tuple(map(self.calls.__getitem__, draft.members)),
            tuple(map(_instance, draft.borrowed)),
        )
        return block

    def values(self, tensors: list[Tensor]) -> tuple[nodes.Value, ...]:
        known, values = self._values, []
        for tensor in tensors:
            if (value := known.get(tensor)) is None:
                type = self._types.get(tensor.type) or self._type(tensor.type)
                value = known[tensor] = _new(nodes.Value, (type, tensor.name))
            values.append(value)
        return tuple(values)

    def _type(self, draft: DraftType) -> nodes.TensorType:
        if draft not in self._types:
            shape = draft.shape if draft.is_fixed else tuple(map(self._solver.final, draft.shape))
            dtype = nodes.UNKNOWN_DTYPE if draft.is_unknown else draft.dtype
            self._types[draft] = _new(nodes.TensorType, (shape, dtype, draft.features, draft.has_batch))
        return self._types[draft]

    def _body(self, body: list[DraftNode]) -> nodes.Body:
        converted: list[nodes.Node] = []
        for node in body:
            if isinstance(node, DraftLoop):
                converted.append(nodes.Loop(tuple([self._body(iteration) for iteration in node.iterations])))
            else:
                converted.append(self._call(node))
        return tuple(converted)

    def _call(self, step: Step) -> nodes.Call:
        inputs, outputs = self.values(step.inputs), self.values(step.outputs)
        kind: type[nodes.Call]
        target: nodes.Operation | nodes.Block
        if isinstance(step, OpStep):
            draft = step.operation.merged_into or step.operation
            kind, target = nodes.OpCall, self.operations.get(draft) or self._operation(draft, inputs)
        else:
            kind, target = nodes.BlockCall, self.block(step.block)
        shared, is_reuse = (_instance(step.shared), step.is_reuse) if step.shared else (None, False)
        fields = (
            target,
            inputs,
            outputs,
            step.name,
            step.run,
            step.path,
            shared,
            is_reuse,
            step.site,
            step.statement,
        )
        call = self.calls[step] = _new(kind, fields)
        return call

    def _operation(self, draft: DraftOperation, inputs: tuple[nodes.Value, ...]) -> nodes.Operation:
        self.operations[draft] = operation = _new(
            nodes.Operation,
            (
                draft.operator,
                draft.arguments,
                draft.given,
                draft.args,
                tuple(draft.ports),
                tuple(draft.results),
                tuple([value.type for value in inputs]),
                tuple(map(self._type, draft.types)),
                draft.weights,
                draft.buffers,
                self.block(draft.block) if draft.block else None,
            ),
        )
        return operation


def _instance(shared: Shared) -> nodes.Instance:
    first = shared.first
    kind = first.operation.operator.name if isinstance(first, OpStep) else first.block.name
    return nodes.Instance(first.name, first.run, first.path, kind)


def _is_plain(value: Any) -> bool:
    """A number, a string or a short flat list of them: what may name a parameter or stand in a picture."""
    if type(value) in (tuple, list):
        return len(value) <= 8 and all(type(item) in _SCALARS for item in value)
    return type(value) in _SCALARS
