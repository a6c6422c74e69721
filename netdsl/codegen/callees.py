"""Decides which calls run a generated class, and with which inputs."""

from collections.abc import Callable
from typing import NamedTuple

from netdsl.analysis.merging import Merged
from netdsl.analysis.sharing import Key, Slots, fullest_calls, has_other_inputs, slots_in
from netdsl.ir.names import is_automatic
from netdsl.ir.nodes import Block, Call, OpCall, Operation, Value
from netdsl.operators.templates import Template


class Callee(NamedTuple):
    #: What the call runs, and the block that gives its class the code. They differ in optional inputs.
    block: Block
    model: Block
    #: For each parameter of `model`, the call's input for it, or None.
    slots: Slots


class Callees:
    def __init__(self, merged: Merged, template: Callable[[Operation], Template]) -> None:
        self._template, self._fullest, self._slots = template, fullest_calls(merged.root), merged.slots
        self._known: dict[Call, Callee | None] = {}
        self._wrappers: dict[Operation, Block] = {}
        self._code: Key = lambda operation: template(operation).code

    def of(self, call: Call) -> Callee | None:
        """None for a call that is written out in its caller's `forward`."""
        if call not in self._known:
            self._known[call] = self._callee(call)
        return self._known[call]

    def _callee(self, call: Call) -> Callee | None:
        fullest = self._fullest.get(call.shared, call) if call.shared else call
        block = call.block
        if block and fullest.block and has_other_inputs(call, fullest):
            return Callee(block, fullest.block, self.slots(block, fullest.block))
        if isinstance(call, OpCall) and not block and self._needs_wrapper(call, fullest):
            block = self._wrapper(call)
        return Callee(block, block, self._slots.get(call, tuple(range(len(call.inputs))))) if block else None

    def slots(self, block: Block, model: Block) -> Slots:
        slots = slots_in(block, model, self._code)
        assert slots is not None, "the builder refuses calls that cannot share their code"
        return slots

    def _needs_wrapper(self, call: OpCall, first: Call) -> bool:
        """A layer with a name is a module that can be hooked, even if its code is a function call."""
        if not call.shared and is_automatic(call.name):
            return False
        operation, template = call.operation, self._template(call.operation)
        if operation.weights or operation.buffers or template.code is template.module:
            return False
        return isinstance(first, OpCall) and self._code(first.operation) == template.code

    def _wrapper(self, call: OpCall) -> Block:
        """A block that holds this layer alone."""
        operation = call.operation
        if operation not in self._wrappers:
            ports = zip(operation.input_types, operation.ports, strict=True)
            inputs = tuple(Value(type, port.partition("[")[0]) for type, port in ports)
            outputs = tuple(Value(type, None) for type in operation.result_types)
            inner = OpCall(operation, inputs, outputs, "n0", None, "n0", None, False, call.site, 0)
            self._wrappers[operation] = Block(call.kind, "", {}, inputs, (inner,), outputs, (inner,), ())
        return self._wrappers[operation]
