"""Adds up what a network, or any part of it, costs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple, TypeAlias

from netdsl import limits
from netdsl.analysis.counts import elements
from netdsl.analysis.memory import ITEM_BYTES, Sizes, Timeline, Training
from netdsl.analysis.packing import plan_packing
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing
from netdsl.ir.graph import Graph
from netdsl.ir.names import state_key
from netdsl.ir.nodes import BlockCall, Call, Operation
from netdsl.ir.walking import layers_in
from netdsl.operators import traits
from netdsl.operators.extern import Extern
from netdsl.shapes.dims import Dim, Floor, Monomial, Shape, evaluate, floors, from_terms, product, terms_of

#: A number, or the text of a formula of free dimensions.
Quantity: TypeAlias = int | str
#: How many values each optimiser keeps for a parameter.
OPTIMIZER_STATES = {"adam": 2, "momentum": 1, "sgd": 0}
#: The traits that costs rest on: what each is called, and the fields of `Costs` that it adds to.
_TRAITS = (
    (traits.macs, "multiply-adds", ("macs",)),
    (traits.state_shapes, "state for generation", ("kv_cache_bytes",)),
    (
        traits.memory,
        "own memory",
        ("peak_activation_bytes", "inference_bytes", "saved_activation_bytes", "training_bytes"),
    ),
)


class Costs(NamedTuple):
    """What depends on a free dimension is the text of a formula, such as `73728 * B * T`."""

    parameters: int
    trainable_parameters: int
    #: All but those of the experts that a token does not choose.
    active_parameters: int
    #: Of matrix products and convolutions, with full attention scores and without biases.
    macs: Quantity
    #: Parameters and buffers.
    weight_bytes: int
    #: What generation keeps between tokens: keys and values, and recurrent states.
    kv_cache_bytes: Quantity
    #: The most that a forward pass without gradients holds at once, inputs and outputs included.
    peak_activation_bytes: Quantity
    #: The weights and those activations.
    inference_bytes: Quantity
    saved_activation_bytes: Quantity
    gradient_bytes: int
    optimizer_bytes: int
    #: Weights, gradients, the optimiser's state and saved activations. The total has the inputs and outputs
    #: too, and what the backward pass starts with.
    training_bytes: Quantity


_OF_PARAMETERS = (
    *("parameters", "trainable_parameters", "active_parameters", "weight_bytes", "inference_bytes"),
    *("gradient_bytes", "optimizer_bytes", "training_bytes"),
)


class Unknown(NamedTuple):
    """A cost that an operator does not declare. The `fields` of `Costs` lack it."""

    operator: str
    what: str
    fields: tuple[str, ...]


def unknown_notes(unknowns: Iterable[Unknown]) -> list[str]:
    missing: dict[str, list[str]] = {}
    for unknown in dict.fromkeys(unknowns):
        missing.setdefault(unknown.operator, []).append(unknown.what)
    return [
        f"Unknown, and not counted: `{operator}` does not declare its {listing(costs, 'or')}."
        for operator, costs in missing.items()
    ]


class _Owned(NamedTuple):
    """The weights that a run is the first to use."""

    parameters: int = 0
    trainable: int = 0
    active: int = 0
    buffer_bytes: int = 0
    #: The trainable ones of a layer that never runs, which get no gradient.
    idle: int = 0


def total(sizes: Iterable[tuple[Dim, int]]) -> Dim:
    terms: Counter[Monomial] = Counter()
    for size, times in sizes:
        for atoms, factor in terms_of(size).items():
            terms[atoms] += factor * times
    return from_terms(terms)


def quantity(dim: Dim) -> Quantity:
    """A division by the largest size gives 0 or 1. It stands for a condition, as with attention's windows."""
    conditions = [floor for floor in floors(dim) if floor.divisor % limits.SIZE == 0]
    if not conditions:
        return dim if isinstance(dim, int) else str(dim)
    lowest = min(conditions, key=lambda floor: _condition(floor)[1])
    length, bound = _condition(lowest)
    unmet = {floor for floor in conditions if _condition(floor)[0] == length}
    within = from_terms({atoms: factor for atoms, factor in terms_of(dim).items() if unmet.isdisjoint(atoms)})
    beyond = total(
        (from_terms({tuple([atom for atom in atoms if atom != lowest]): 1}), factor)
        for atoms, factor in terms_of(dim).items()
    )
    return f"({quantity(within)} if {length} <= {bound} else {quantity(beyond)})"


def _condition(floor: Floor) -> tuple[Dim, int]:
    """The length, and the most that it can be while the division gives 0."""
    offset = floor.numerator.terms.get((), 0)
    return floor.numerator - offset, floor.divisor - offset - 1


class Ledger:
    """The costs of one network."""

    def __init__(self, graph: Graph, training: Training | None = None) -> None:
        self._graph, self._item_bytes = graph, ITEM_BYTES[graph.dtype]
        training = training or Training()
        self._state_bytes = (
            OPTIMIZER_STATES[training.optimizer] * ITEM_BYTES[training.optimizer_dtype or graph.dtype]
        )
        self.plan = plan_packing(graph) if training.optimize else None
        self._frozen = frozen_keys(graph, training.freeze)
        with self._within_limits():
            self._timeline = Timeline(graph, self._frozen, training, self.plan)
        self._counts: dict[Operation, dict[str, int]] = {}
        seen: set[str] = set()
        self._owned = [self._own(run.path, run.operation, seen) for run in self._timeline.runs]
        #: The layers that never run, by path.
        self._idle = {
            path: owned._replace(active=0, idle=owned.trainable)
            for path, layer in layers_in(graph.root, repeats=False)
            if any(owned := self._own(path, layer, seen))
        }
        self._work_of = cache(self._work)
        with self._within_limits():
            operations = dict.fromkeys([run.operation for run in self._timeline.runs])
            self._unknown = {each: found for each in operations if (found := unknown_costs(each))}
        self._trials = _trial_sizes(graph.free)
        self._at_trials: dict[Dim, list[int]] = {}

    def whole(self) -> Costs:
        with self._within_limits():
            line = self._timeline
            ends = [*line.ends, *line.backward]
            return self._of_runs(range(len(self._owned)), self._idle, ends, line.saved_like_weights)

    def of(self, calls: Iterable[Call]) -> Costs:
        calls = list(calls)
        paths = {path for call in calls for path in _paths_in(call)} if self._idle else set()
        with self._within_limits():
            indices = [index for call in calls for index in self._timeline.spans[call]]
            return self._of_runs(indices, paths & self._idle.keys())

    def unknown(self, calls: Iterable[Call] | None = None) -> list[Unknown]:
        """What the costs of these steps, or of the whole network, leave out."""
        if calls is None or not self._unknown:
            operations: Iterable[Operation] = self._unknown
        else:
            runs, spans = self._timeline.runs, self._timeline.spans
            operations = [runs[index].operation for call in calls for index in spans[call]]
        return list(dict.fromkeys([item for each in operations for item in self._unknown.get(each, ())]))

    def macs(self) -> Dim:
        """The total, in a form that can be subtracted from another."""
        operations = Counter([run.operation for run in self._timeline.runs])
        return total([(self._work_of(operation)[0], times) for operation, times in operations.items()])

    @contextmanager
    def _within_limits(self) -> Iterator[None]:
        try:
            yield
        except limits.LimitExceeded as error:
            raise CheckError([Diagnostic("E_LIMIT", str(error), Span(self._graph.source, 0, 0))]) from None

    def _own(self, path: str, operation: Operation, seen: set[str]) -> _Owned:
        if path in seen or not (operation.weights or operation.buffers):
            return _Owned()
        seen.add(path)
        if operation not in self._counts:
            self._counts[operation] = {key: elements(shape) for key, shape in operation.weights.items()}
        counts = {state_key(path, key): count for key, count in self._counts[operation].items()}
        own = {key: count for key, count in counts.items() if key not in self._graph.ties}
        parameters, active = sum(own.values()), traits.active_parameters(operation.operator, operation.args)
        return _Owned(
            parameters,
            sum([count for key, count in own.items() if key not in self._frozen]),
            parameters if active is None else min(active, parameters),
            sum(self._buffer_bytes(operation, shape) for shape in operation.buffers.values()),
        )

    def _buffer_bytes(self, operation: Operation, shape: Shape) -> int:
        if operation.operator.is_tensor:
            return elements(shape) * ITEM_BYTES[operation.result_types[0].dtype]
        # A module's buffer without axes is a counter.
        return elements(shape) * self._item_bytes if shape else ITEM_BYTES["int64"]

    def _work(self, operation: Operation) -> tuple[Dim, Dim]:
        """The multiply-adds and the cached bytes of one run."""
        state = traits.state_shapes(operation.operator, operation.args) or {}
        cached = total([(product(shape), self._item_bytes) for shape in state.values()])
        return traits.macs(operation.operator, operation.args) or 0, cached

    def _of_runs(
        self,
        indices: Sequence[int],
        idle: Iterable[str],
        ends: Sequence[Dim] = (),
        also_saved: Sequence[Dim] = (),
    ) -> Costs:
        runs = [self._timeline.runs[index] for index in indices]
        parts = [self._owned[index] for index in indices] + [self._idle[path] for path in idle]
        owned = _Owned(*map(sum, zip(*parts, strict=True)))
        work = Counter([self._work_of(run.operation) for run in runs]).items()
        saved = total(Counter([*also_saved, *(size for run in runs for size in run.saved)]).items())
        peaks = self._peaks(list(dict.fromkeys([run.held for run in runs])))
        weights = owned.parameters * self._item_bytes + owned.buffer_bytes
        gradients = (owned.trainable - owned.idle) * self._item_bytes
        state = (owned.trainable - owned.idle) * self._state_bytes
        resident = weights + gradients + state
        return Costs(
            parameters=owned.parameters,
            trainable_parameters=owned.trainable,
            active_parameters=owned.active,
            macs=quantity(total([(macs, times) for (macs, _), times in work])),
            weight_bytes=weights,
            kv_cache_bytes=quantity(total([(cached, times) for (_, cached), times in work])),
            peak_activation_bytes=_largest(peaks, 0),
            inference_bytes=_largest(peaks, weights),
            saved_activation_bytes=quantity(saved),
            gradient_bytes=gradients,
            optimizer_bytes=state,
            training_bytes=quantity(total([(size, 1) for size in (saved, resident, *ends)])),
        )

    def _peaks(self, moments: list[Sizes]) -> list[Dim]:
        """The moments that hold the most, at one trial size or another."""
        scores = [self._score(moment) for moment in moments]
        winners = {trial.index(max(trial)) for trial in zip(*scores, strict=True)}
        return list(dict.fromkeys([total(moments[index]) for index in sorted(winners)])) or [0]

    def _score(self, moment: Sizes) -> list[int]:
        score = [0] * len(self._trials)
        for size, times in moment:
            if size not in self._at_trials:
                self._at_trials[size] = [evaluate(size, trial) for trial in self._trials]
            score = [so_far + times * more for so_far, more in zip(score, self._at_trials[size], strict=True)]
        return score


def unknown_costs(operation: Operation) -> list[Unknown]:
    operator = operation.operator
    found = [Unknown(operator.name, "parameters", _OF_PARAMETERS)] if isinstance(operator, Extern) else []
    missing = [(what, fields) for trait, what, fields in _TRAITS if trait(operator, operation.args) is None]
    return found + [Unknown(operator.name, what, fields) for what, fields in missing]


def frozen_keys(graph: Graph, patterns: Iterable[str]) -> set[str]:
    """Those that the program freezes, those that match, and all that are tied to either."""
    owners = set(graph.frozen)
    for pattern in patterns:
        owners.update(graph.ties.get(key, key) for key in keys_matching(graph, pattern))
    return owners | {key for key, owner in graph.ties.items() if owner in owners}


def keys_matching(graph: Graph, pattern: str) -> list[str]:
    return [key for key in graph.weights() if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")]


def _paths_in(call: Call) -> list[str]:
    if call.block is None:
        return [call.path]
    prefix = "" if isinstance(call, BlockCall) else f"{call.path}."
    return [path for path, _ in layers_in(call.block, prefix, repeats=False)]


def _trial_sizes(free: Sequence[str]) -> list[dict[str, int]]:
    """Which layer has the peak depends on the sizes: try them all small, all large, and each large."""
    small, large = dict.fromkeys(free, 32), dict.fromkeys(free, 2**16)
    return [small, large, *[small | {name: large[name]} for name in free[1:]]] if free else [{}]


def _largest(candidates: list[Dim], base: int) -> Quantity:
    if len(candidates) == 1:
        return quantity(candidates[0] + base)
    return f"max({', '.join(str(quantity(each)) for each in candidates)})" + (f" + {base}" if base else "")
