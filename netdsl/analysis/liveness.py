"""Which calls matter, and how long each value is needed."""

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from netdsl.ir.nodes import Block, Call, OpCall, Value
from netdsl.ir.walking import calls_in


class Liveness(NamedTuple):
    #: The calls that reach a result of the block, each with its place in the order of execution.
    times: dict[Call, int]
    #: How often each value is read. Being a result of the block counts as once.
    reads: Counter[Value]
    #: When each value is last read; never, for a result of the block. A value that nothing reads is missing.
    last_read: dict[Value, float]
    #: The inputs that each live call reads when it runs.
    inputs: dict[Call, tuple[Value, ...]]

    def live(self, calls: Iterable[Call]) -> tuple[Call, ...]:
        return tuple([call for call in calls if call in self.times])


def liveness(block: Block) -> Liveness:
    reads = Counter(block.results)
    live: dict[Call, tuple[Value, ...]] = {}
    for call in reversed(list(calls_in(block.body))):
        if any(value in reads for value in call.outputs):
            # The input of a buffer only says what it starts as.
            is_stored = isinstance(call, OpCall) and call.operation.operator.is_tensor
            live[call] = () if is_stored else call.inputs
            reads.update(live[call])
    times = {call: time for time, call in enumerate(reversed(live))}
    last_read: dict[Value, float] = {}
    for call, time in times.items():
        last_read.update(dict.fromkeys(live[call], time))
    last_read.update(dict.fromkeys(block.results, inf))
    return Liveness(times, reads, last_read, live)
