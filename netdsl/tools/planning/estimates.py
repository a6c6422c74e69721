"""The peak memory, the traffic and the time of one layout."""

from itertools import accumulate, takewhile
from typing import NamedTuple

from netdsl.analysis.costs import OPTIMIZER_STATES
from netdsl.analysis.layouts import Layout
from netdsl.analysis.memory import ITEM_BYTES, Training
from netdsl.tools.planning.stages import Stage, Stages, total

#: The device that layouts are ranked for. These are per second.
FLOPS, MEMORY_BYTES, BYTES_IN_NODE, BYTES_BETWEEN_NODES = 400e12, 2e12, 300e9, 40e9
MODEL_NOTE = (
    "Ranked by time, as computing plus sending with no overlap, at 400 TFLOP/s, 2 TB/s from memory, "
    "300 GB/s inside a node and 40 GB/s between nodes."
)


class _Moment(NamedTuple):
    gradients: int
    activations: int
    #: Gathered weights, their whole gradients, and the buffers of collectives and of the optimiser.
    buffers: int


class Estimator:
    """For one tensor size and micro-batch."""

    def __init__(self, stages: Stages, training: Training, per_node: int, tensor: int, batch: int) -> None:
        self._stages, self._per_node = stages.at(tensor, batch), per_node
        self._count, self._rest = total(stages.counts(tensor).values()), stages.outside_units(tensor)
        self._stored, self._used = ITEM_BYTES[stages.whole.dtype], ITEM_BYTES[stages.graph.dtype]
        self._states = OPTIMIZER_STATES[training.optimizer]
        self._state_item = ITEM_BYTES[training.optimizer_dtype or stages.whole.dtype]
        self._ends, self._buffers = stages.ends(batch), stages.buffer_bytes

    def completed(self, layout: Layout) -> Layout:
        parts = self.parts(layout)
        sent, seconds = self._serving_time(layout) if layout.serve else self._training_time(layout)
        return layout._replace(
            bytes=sum(parts.values()), parts=parts, communicated_bytes=sent, seconds=seconds
        )

    def parts(self, layout: Layout) -> dict[str, int]:
        weights = self._count.all * self._stored // layout.shards + self._buffers
        if layout.serve:
            cache = sum([stage.cache for stage in self._stages])
            # In generation the head sees only the last position.
            stages = takewhile(lambda stage: not (cache and stage.is_head), self._stages)
            held = max([stage.held for stage in stages], default=0)
            return {"weights": weights, "kv_cache": cache, "activations": held}
        peak = _Moment(*max(self._moments(layout), key=sum))
        state = self._count.trained * self._states * self._state_item // layout.shards
        return {"weights": weights, "optimizer": state, **peak._asdict()}

    def _moments(self, layout: Layout) -> list[tuple[int, int, int]]:
        """Of a backward pass and the optimiser's step. The forward pass holds less."""
        gathered = self._used if layout.uses_fsdp else 0
        reducing = (4 if layout.precision else self._stored) if layout.uses_fsdp else 0
        share = self._stored / layout.shards
        all_gradients = int(self._count.trained * share)
        kept = [min(s.inputs, s.saved) if _is_recomputed(s, layout) else s.saved for s in self._stages]
        before = list(accumulate(kept, initial=self._ends))
        # The backward pass fetches the next unit while it works on one.
        ahead = [0]
        for stage in self._stages:
            ahead.append(stage.unit.all * gathered or ahead[-1])
        gradients = all_gradients if layout.accumulate > 1 else 0
        outside, in_flight, moments = self._rest.all * gathered, 0, []
        for at, stage in reversed(list(enumerate(self._stages))):
            unit, (activations, made) = stage.unit.all * gathered, stage.backward
            others = outside + ahead[at]
            moments.append((gradients, before[at] + activations, others + in_flight + unit + made))
            if unit and stage.unit.trained:
                in_flight = stage.unit.trained * reducing
                whole = stage.unit.trained * self._used
                moments.append((gradients, before[at] + stage.inputs, others + whole + in_flight))
            if layout.uses_fsdp and not unit:
                outside += stage.trained * self._used
            elif layout.accumulate == 1:
                gradients += int(stage.trained * share)
        moments.append((gradients, self._ends, self._rest.trained * (gathered + reducing)))
        # torch's Adam on a GPU makes one more tensor for each parameter.
        moments.append((all_gradients, self._ends, all_gradients if self._states > 1 else 0))
        return moments

    def _training_time(self, layout: Layout) -> tuple[int, float]:
        again = [stage for stage in self._stages if _is_recomputed(stage, layout)]
        passes = 2 + self._count.trained / max(1, self._count.all)
        macs = passes * sum([stage.macs for stage in self._stages]) + sum([stage.macs for stage in again])
        summed = sum([stage.summed.forward + stage.summed.backward for stage in self._stages])
        summed += sum([stage.summed.forward for stage in again])
        gathered = self._rest.all + 2 * sum([stage.unit.all for stage in self._stages])
        gradients = self._count.trained * (4 if layout.precision else self._stored)
        sends = [
            self._ring(2 * summed, layout.tensor, 1),
            self._ring(gathered * self._used + gradients, layout.shards, layout.tensor),
            self._ring(
                2 * gradients // layout.shards, layout.data // layout.shards, layout.shards * layout.tensor
            ),
        ]
        sent, seconds = map(sum, zip(*sends, strict=True))
        return int(sent * layout.accumulate), (seconds + 2 * macs / FLOPS) * layout.accumulate

    def _serving_time(self, layout: Layout) -> tuple[int, float]:
        """Of one token, which reads the weights and the cache, or else of one call."""
        cache = sum([stage.cache for stage in self._stages])
        summed = sum([each.summed.for_a_token if cache else each.summed.forward for each in self._stages])
        sent, seconds = self._ring(2 * summed, layout.tensor, 1)
        reading = (self._count.all * self._stored + cache) / MEMORY_BYTES
        computing = 0 if cache else 2 * sum([stage.macs for stage in self._stages]) / FLOPS
        return sent, seconds + max(reading, computing)

    def _ring(self, size: int, devices: int, stride: int) -> tuple[int, float]:
        """The bytes that each device sends when all exchange their parts, and the time for that."""
        sent = size * (devices - 1) // devices
        is_local = self._per_node % (devices * stride) == 0
        return sent, sent / (BYTES_IN_NODE if is_local else BYTES_BETWEEN_NODES)


def _is_recomputed(stage: Stage, layout: Layout) -> bool:
    return stage.block is not None and stage.block < layout.recompute
