"""Freezes a draft into the IR, with its inferred widths put in."""

from operator import attrgetter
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
_TYPE = attrgetter("type")
_SCALARS = (int, float, bool, str, Poly, type(None))


class _Types(dict[DraftType, nodes.TensorType]):
    """Converts a type when it is first looked up."""

    def __init__(self, solver: Solver) -> None:
        self._solver = solver

    def __missing__(self, draft: DraftType) -> nodes.TensorType:
        shape = draft.shape if draft.is_fixed else tuple(map(self._solver.final, draft.shape))
        dtype = nodes.UNKNOWN_DTYPE if draft.is_unknown else draft.dtype
        type = self[draft] = _new(nodes.TensorType, (shape, dtype, draft.features, draft.has_batch))
        return type


class _Values(dict[Tensor, nodes.Value]):
    def __init__(self, types: _Types) -> None:
        self._types = types

    def __missing__(self, tensor: Tensor) -> nodes.Value:
        value = self[tensor] = _new(nodes.Value, (self._types[tensor.type], tensor.name))
        return value


class Converter:
    """After an error it converts as much as there is, and the result does not pass the verifier."""

    def __init__(self, solver: Solver) -> None:
        self._solver, types = solver, _Types(solver)
        self._type_of, self._value_of = types.__getitem__, _Values(types).__getitem__
        self.calls: dict[Step, nodes.Call] = {}
        self.blocks: dict[DraftBlock, nodes.Block] = {}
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
            tuple(map(self._value_of, draft.parameters)),
            self._body(draft.body),
            tuple(map(self._value_of, draft.results)),
            tuple(map(self.calls.__getitem__, draft.members)),
            tuple(map(_instance, draft.borrowed)),
        )
        return block

    def _body(self, body: list[DraftNode]) -> nodes.Body:
        converted: list[nodes.Node] = []
        for node in body:
            if isinstance(node, DraftLoop):
                converted.append(nodes.Loop(tuple(map(self._body, node.iterations))))
            else:
                converted.append(self._call(node))
        return tuple(converted)

    def _call(self, step: Step) -> nodes.Call:
        inputs, outputs = tuple(map(self._value_of, step.inputs)), tuple(map(self._value_of, step.outputs))
        kind: type[nodes.Call]
        target: nodes.Operation | nodes.Block
        if isinstance(step, OpStep):
            draft = step.operation.merged_into or step.operation
            kind, target = nodes.OpCall, self.operations.get(draft) or self._operation(draft, inputs)
        else:
            kind, target = nodes.BlockCall, self.block(step.block)
        shared, is_reuse = (_instance(step.shared), step.is_reuse) if step.shared else (None, False)
        names = step.name, step.run, step.path
        fields = target, inputs, outputs, *names, shared, is_reuse, step.site, step.statement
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
                tuple(map(_TYPE, inputs)),
                tuple(map(self._type_of, draft.types)),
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
