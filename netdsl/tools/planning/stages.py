"""A pass on one device, as a row of blocks and single layers, from the timeline that `profile` reads."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple, TypeAlias

from netdsl.analysis.costs import Unknown, frozen_keys, unknown_costs
from netdsl.analysis.counts import elements
from netdsl.analysis.layouts import Splits, chunked_heads, gathered_units, recomputable_blocks
from netdsl.analysis.memory import ITEM_BYTES, Sizes, Timeline, Training
from netdsl.analysis.packing import chunk_rows, has_products, plan_packing
from netdsl.analysis.recomputing import candidates
from netdsl.ir.graph import Graph
from netdsl.ir.names import state_key
from netdsl.ir.nodes import Operation, TensorType
from netdsl.operators import Memory, traits
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Dim, evaluate, product


class Count(NamedTuple):
    """Parameters on one device, before sharding."""

    all: int = 0
    trained: int = 0


class Summed(NamedTuple):
    """The bytes that tensor parallelism adds up over its devices."""

    forward: int
    backward: int
    for_a_token: int


class Stage(NamedTuple):
    """Sizes are bytes on one device."""

    #: Its place among the blocks that can be recomputed.
    block: int | None
    #: What is gathered for it alone.
    unit: Count
    #: The parameters whose gradients its backward pass is the first to make.
    trained: int
    inputs: int
    saved: int
    #: The activations, and the bytes of weights' gradients, at the peak of its backward pass.
    backward: tuple[int, int]
    #: At the peak of a pass without gradients.
    held: int
    cache: int
    macs: int
    summed: Summed
    is_head: bool


class _Layer(NamedTuple):
    """One run, in a form that is equal for layers that are alike."""

    operation: Operation
    saved: tuple[Dim, ...]
    held: Sizes
    #: "parts" for heads or hidden features, "rows" for a vocabulary.
    split: str | None
    #: The parameters that get their first gradient from it, and those that get a further one.
    trained: int
    again: int
    is_chunked: bool
    #: Whether it scores the ids of an embedding.
    is_head: bool


#: The layers of a stage, last first, and its inputs.
_Kind: TypeAlias = tuple[tuple[_Layer, ...], tuple[TensorType, ...]]


class Stages:
    """`whole` has all the variants, and `graph` is the one that runs, with only the batch left free.

    `skips` is for `optimize=True` where no layer is split.
    """

    def __init__(self, whole: Graph, graph: Graph, training: Training, lora: int | None, skips: bool) -> None:
        self.whole, self.graph, self.splits = whole, graph, Splits(whole)
        self.blocks = {path: at for at, path in enumerate(recomputable_blocks(whole))}
        self._units = set(gathered_units(whole, self.blocks, chunked_heads(whole) if skips else ()))
        self._item = ITEM_BYTES[graph.dtype]
        self._shapes = {key: shape for key, shape in whole.weights().items() if key not in whole.ties}
        self._rank, self._adapted = lora or 0, set(self._adapted_keys() if lora else ())
        self._frozen = set(whole.weights()) if lora else frozen_keys(whole, training.freeze)
        plan = plan_packing(graph) if skips else None
        # A layer with an adapter saves what it would for its own weight.
        self._timeline = Timeline(graph, self._frozen - self._adapted, training, plan)
        self._optimize = training.optimize
        self.buffer_bytes = ITEM_BYTES[whole.dtype] * sum(map(elements, whole.buffers().values()))
        self.counts, self._rows = cache(self._counts), cache(self._rows_for)
        self._value, self._memory = cache(self._value_at), cache(self._memory_of)

    def _adapted_keys(self) -> Iterator[str]:
        """The projections of attention and of the feed-forward blocks."""
        for path, split in self.splits.layers.items():
            yield from (f"{path}.{key}" for key in split.weights if key.endswith(".weight"))

    def _counts(self, tensor: int) -> dict[str, Count]:
        layers = self.splits.layers.items()
        axes = {f"{path}.{key}": role.axis for path, split in layers for key, role in split.weights.items()}
        axes |= {
            f"{path}.{key}": 0 for path in self.splits.vocabularies(tensor) for key in ("weight", "bias")
        }
        counts, size_of = {}, cache(elements)
        for key, shape in self._shapes.items():
            size = size_of(shape) // (tensor if key in axes else 1)
            adapter = 0
            if key in self._adapted:
                adapter = self._rank * evaluate(shape[axes[key]] // tensor + shape[1 - axes[key]], {})
            counts[key] = Count(size + adapter, adapter if key in self._frozen else size)
        return counts

    def _spans(self) -> Iterator[tuple[str, range, tuple[TensorType, ...]]]:
        runs, start = self._timeline.runs, 0
        blocks = [(call, self._timeline.spans[call]) for call in candidates(self.graph.root)]
        for call, span in sorted([each for each in blocks if each[1]], key=lambda each: each[1].start):
            yield from ((runs[at].path, range(at, at + 1), ()) for at in range(start, span.start))
            yield call.path, span, tuple([value.type for value in call.inputs])
            start = span.stop
        yield from ((runs[at].path, range(at, at + 1), ()) for at in range(start, len(runs)))

    def _rows_for(self, tensor: int) -> tuple[list[tuple[int | None, Count, int]], list[_Kind], Count]:
        """Each stage's block, unit and kind; the kinds; and what no unit holds."""
        counts, over_ids = self.counts(tensor), set(self.splits.vocabularies(1))
        splits = dict.fromkeys(self.splits.vocabularies(tensor), "rows")
        splits |= dict.fromkeys(self.splits.layers, "parts")
        kinds: dict[_Kind, int] = {}
        rows, seen, in_units = [], set[str](), set[str]()
        for path, span, inputs in reversed(list(self._spans())):
            layers, keys = [], set[str]()
            for run in reversed(self._timeline.runs[span.start : span.stop]):
                own = [state_key(run.path, key) for key in run.operation.weights]
                own = [self.whole.ties.get(key, key) for key in own]
                trained = sum([counts[key].trained for key in own if key not in seen])
                again = sum([counts[key].trained for key in own]) - trained
                seen.update(own)
                keys.update(own)
                is_head = run.path in over_ids and has_products(run.operation)
                facts = splits.get(run.path), trained, again, run.path in self._timeline.heads, is_head
                layers.append(_Layer(run.operation, tuple(run.saved), run.held, *facts))
            keys = keys if path in self._units else set()
            in_units |= keys
            kind = kinds.setdefault((tuple(layers), inputs), len(kinds))
            rows.append((self.blocks.get(path), total(counts[key] for key in keys), kind))
        return rows[::-1], list(kinds), total(count for key, count in counts.items() if key not in in_units)

    def unknown(self) -> list[Unknown]:
        return [
            each
            for operation in dict.fromkeys(run.operation for run in self._timeline.runs)
            for each in unknown_costs(operation)
        ]

    def outside_units(self, tensor: int) -> Count:
        return self._rows(tensor)[2]

    def ends(self, batch: int) -> int:
        """The inputs and outputs."""
        return sum([self._value(size, batch) for size in self._timeline.ends])

    def at(self, tensor: int, batch: int) -> list[Stage]:
        rows, kinds, _ = self._rows(tensor)
        # Stages of one kind differ only in their first two fields.
        sized = [self._sized(layers, inputs, tensor, batch)[2:] for layers, inputs in kinds]
        return [Stage(block, unit, *sized[kind]) for block, unit, kind in rows]

    def _value_at(self, size: Dim, batch: int) -> int:
        return evaluate(size, dict.fromkeys(self.graph.free, batch))

    def _floats(self, types: Iterable[TensorType], batch: int) -> int:
        shapes = [type.shape for type in types if type.dtype in FLOATS]
        return self._item * sum([self._value(product(shape), batch) for shape in shapes])

    def _memory_of(self, operation: Operation) -> tuple[Memory, Dim, Dim]:
        operator, args = operation.operator, operation.args
        state = sum([product(shape) for shape in (traits.state_shapes(operator, args) or {}).values()])
        return traits.memory(operator, args) or Memory(), traits.macs(operator, args) or 0, state

    def _sized(
        self, layers: tuple[_Layer, ...], inputs: tuple[TensorType, ...], tensor: int, batch: int
    ) -> Stage:
        """`layers` come last first, as the backward pass meets them."""
        sums: Counter[str] = Counter()
        moments, held = [], 0
        for operation, saved, holds, split, trained, again, is_chunked, _ in layers:
            memory, macs, state = self._memory(operation)
            parts, work = tensor if split == "parts" else 1, tensor if split else 1
            *others, scratch = [self._value(size, batch) * times for size, times in holds]
            own, *kept = [self._value(size, batch) for size in saved] or [0]
            unsplit = min(own, self._item * self._value(memory.unsplit, batch))
            given, results = (self._floats(x, batch) for x in (operation.input_types, operation.result_types))
            # Its scratch is counted less its result, which stays whole.
            scratch = max(0, (scratch + results) // parts - results)
            working = self._item * self._value(memory.backward, batch) or results + max(scratch, given)
            if self._optimize and memory.optimized is not None:
                # What it saved as recipes is computed again.
                working += self._item * self._value(memory.saved - memory.optimized, batch) // parts
            own = unsplit + (own - unsplit) // parts
            if is_chunked:
                kept_gradient, working = self._chunks(operation, results, trained + again)
                own, given, results = own + kept_gradient, 0, 0
            # It starts on one of its products with all that it saved. It ends with all its gradients.
            moments.append((working - sums["saved"], (sums["trained"] + trained // 3) * self._item))
            sums["trained"] += trained
            moments.append(
                (given + results - sums["saved"] - own, (sums["trained"] + 2 * again) * self._item)
            )
            sums["saved"] += sum(kept) + own
            sums["cache"] += self._item * self._value(state, batch) // parts
            sums["macs"] += self._value(macs, batch) // work
            held = max(held, sum(others) + scratch)
            if split and tensor > 1:
                # A head's result is gathered, which sends half of what a sum does.
                sent = results // 2 if split == "rows" and given else results
                width = self._value(operation.result_types[0].shape[-1], batch)
                sums.update(forward=sent, backward=given, token=sent * batch * width * self._item // results)
        entering, (working, gradients) = self._floats(inputs, batch), max(moments, key=sum)
        return Stage(
            block=None,
            unit=Count(),
            trained=sums["trained"],
            inputs=entering,
            saved=sums["saved"],
            backward=(sums["saved"] + working + entering, gradients),
            held=held,
            cache=sums["cache"],
            macs=sums["macs"],
            summed=Summed(sums["forward"], sums["backward"], sums["token"]),
            is_head=layers[0].is_head,
        )

    def _chunks(self, operation: Operation, logits: int, trained: int) -> tuple[int, int]:
        """What a chunked head saves and works in. It adds up its weight's gradient in at least float32."""
        if not has_products(operation):
            return 0, 0
        types = operation.input_types[0], operation.result_types[0]
        width, classes = (evaluate(type.shape[-1], {}) for type in types)
        chunk, wide = self._item * classes * chunk_rows(width, classes), max(self._item, 4)
        if logits <= chunk:
            return logits, 2 * logits
        narrow = self._item if self._item < wide else 0
        # Beside a chunk's logits there is first their widened copy, and then the weight's gradient.
        in_forward = chunk + max(chunk // self._item * wide if narrow else 0, self._item * trained)
        return wide * trained, max(in_forward, (wide + narrow) * trained)


def total(counts: Iterable[Count]) -> Count:
    return Count(*map(sum, zip(*counts, strict=True)))
