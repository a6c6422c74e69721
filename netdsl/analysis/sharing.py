"""Finds the one form that the calls of a shared block can all run.

Calls may leave out optional inputs, such as a mask. The call with the most inputs gives the code, and the
others pass None.
"""

from collections.abc import Callable, Hashable
from typing import TypeAlias

from netdsl.ir.nodes import Block, Call, Instance, OpCall, Operation, Value
from netdsl.ir.walking import calls_in, walk

#: For each input of the fuller call, the slot that has it in the other call, or None.
Slots: TypeAlias = tuple[int | None, ...]
Key: TypeAlias = Callable[[Operation], Hashable]


def fullest_calls(root: Block) -> dict[Instance, Call]:
    """For each shared instance, the first of its calls with the most inputs."""
    fullest: dict[Instance, Call] = {}
    for call in walk(root):
        if call.shared and len(call.inputs) > len(fullest.setdefault(call.shared, call).inputs):
            fullest[call.shared] = call
    return fullest


def has_other_inputs(call: Call, fullest: Call) -> bool:
    """Whether a call leaves out inputs of the fullest one, or passes them in another order."""
    if isinstance(call, OpCall) and isinstance(fullest, OpCall):
        return call.operation.ports != fullest.operation.ports
    return len(call.inputs) < len(fullest.inputs)


def _slots_in_call(call: Call, fuller: Call, key: Key) -> Slots | None:
    if call.block and fuller.block:
        return slots_in(call.block, fuller.block, key)
    if not (isinstance(call, OpCall) and isinstance(fuller, OpCall)):
        return None
    own, other = call.operation, fuller.operation
    if own.operator is not other.operator or key(own) != key(other):
        return None
    optional = own.operator.optional_ports
    if list(own.ports) != [port for port in other.ports if port in own.ports or port not in optional]:
        return None
    return tuple(own.ports.index(port) if port in own.ports else None for port in other.ports)


def slots_in(block: Block, fuller: Block, key: Key) -> Slots | None:
    """How `fuller`'s code can run `block`, or None if it cannot. `key` is equal for the same code."""
    calls, others = list(calls_in(block.body)), list(calls_in(fuller.body))
    if block.borrowed != fuller.borrowed or list(map(_outline, calls)) != list(map(_outline, others)):
        return None
    # What each value of the fuller block is in the other one.
    counterparts: dict[Value, Value | None] = {}
    for call, other in zip(calls, others, strict=True):
        if (slots := _slots_in_call(call, other, key)) is None:
            return None
        for value, slot in zip(other.inputs, slots, strict=True):
            own = None if slot is None else call.inputs[slot]
            if counterparts.setdefault(value, own) is not own:
                return None
        counterparts.update(zip(other.outputs, call.outputs, strict=True))
    if len(block.results) != len(fuller.results):
        return None
    for value, result in zip(fuller.results, block.results, strict=True):
        if counterparts.setdefault(value, result) is not result:
            return None
    places: dict[Value | None, int] = {value: slot for slot, value in enumerate(block.parameters)}
    given = [counterparts.get(value) for value in fuller.parameters]
    if any(value is not None and value not in places for value in given):
        return None
    return tuple(map(places.get, given))


def _outline(call: Call) -> Hashable:
    return call.label, call.shared, call.kind, len(call.outputs)
