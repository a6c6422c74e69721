"""Proves which positions `[b, t]` of each tensor can reach an output, in terms of the masks and labels.

It is a backward pass over the inlined network. The outputs are live everywhere, each layer's trait `reads`
says what its live positions read, and a layer without the trait reads all. The answers are symbolic, and hold
for any masks and labels. Only tensors that are known before the first weight is used count as those.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from netdsl.analysis.liveness import liveness
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Block, BlockCall, Call, Operation, TensorType, Value
from netdsl.operators import traits
from netdsl.operators.pattern import FLOATS
from netdsl.operators.positions import Cut, Kept, Keys, Labels, Reads, SamePosition
from netdsl.operators.stepping import mentions
from netdsl.operators.templates import template_of
from netdsl.shapes.dims import Dim, Poly, Shape


class Step(NamedTuple):
    """One run of a primitive layer. No two steps give the same `Value`."""

    #: Of its module, from the model.
    path: str
    operation: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    #: The calls that it is part of, from the outermost to its own.
    calls: tuple[Call, ...]


class Labelled(NamedTuple):
    """Where `labels != ignore_index`."""

    labels: Value
    ignore_index: int


class Masked(NamedTuple):
    """Where `mask` is True."""

    mask: Value


class Placed(NamedTuple):
    """The positions `[:, start:stop:step]`, or of those only the ones that are `within` a set."""

    start: int | None
    stop: int | None
    step: int | None
    within: "Live"


class Seen(NamedTuple):
    """The keys that `mask` keeps in the rows that have `queries`: if `causal`, up to the last of those."""

    queries: "Positions"
    mask: Value | None
    causal: bool


Term: TypeAlias = Labelled | Masked | Placed | Seen


class Positions(NamedTuple):
    """The union of the terms, among the positions of a tensor whose shape starts with `grid`."""

    grid: Shape
    terms: frozenset[Term]


#: None is every position.
Live: TypeAlias = Positions | None


class LivePositions(NamedTuple):
    steps: list[Step]
    #: The network's inputs and outputs, among the values of the steps.
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    #: What each step reads, or None for all. Unlike the bare trait, this has been checked against the shapes.
    reads: list[Reads | None]
    #: Where each step's results are needed.
    needed: list[Live]
    #: Where each value is read. A value that nothing reads is missing.
    live: dict[Value, Live]
    #: The inputs, and the bools and ints that follow from them alone. Every mask and label is among them.
    early: set[Value]

    def read_by(self, index: int) -> list[Live]:
        """Where a step reads each of its inputs."""
        return _positions_read(self.steps[index], self.reads[index], self.needed[index], self.early)


def live_positions(graph: Graph) -> LivePositions:
    """For a graph without optional inputs, as `Network.variant` gives."""
    steps: list[Step] = []
    results = _inline(graph.root, "", graph.root.parameters, (), steps)
    early = set(graph.root.parameters)
    for step in steps:
        if _is_early(step, early):
            early.update(step.outputs)
    answers = {operation: _checked_reads(operation) for operation in {step.operation for step in steps}}
    reads = [answers[step.operation] for step in steps]
    live: dict[Value, Live] = dict.fromkeys(results)
    needed: list[Live] = []
    for step, read in zip(reversed(steps), reversed(reads), strict=True):
        wanted = union([live[value] for value in step.outputs if value in live])
        needed.append(wanted if isinstance(read, SamePosition | Keys | Cut) else None)
        for value, positions in zip(step.inputs, _positions_read(step, read, wanted, early), strict=True):
            live[value] = union([live.get(value, positions), positions])
    outputs = dict(zip(graph.outputs, results, strict=True))
    return LivePositions(steps, graph.inputs, outputs, reads, needed[::-1], live, early)


def _inline(
    block: Block, prefix: str, arguments: Sequence[Value], outer: tuple[Call, ...], steps: list[Step]
) -> list[Value]:
    values, live = dict(zip(block.parameters, arguments, strict=True)), liveness(block)
    for call in live.times:
        inputs, calls = tuple([values[value] for value in live.inputs[call]]), (*outer, call)
        if isinstance(call, BlockCall):
            outputs = _inline(call.block, prefix, inputs, calls, steps)
        elif call.block:
            outputs = _inline(call.block, f"{prefix}{call.path}.", inputs, calls, steps)
        else:
            outputs = [Value(*value) for value in call.outputs]
            steps.append(Step(prefix + call.path, call.operation, inputs, tuple(outputs), calls))
        values.update(zip(call.outputs, outputs, strict=True))
    return [values[value] for value in block.results]


def _is_early(step: Step, early: set[Value]) -> bool:
    operation = step.operation
    is_pure = operation.operator.is_built_in and not (operation.weights or operation.buffers)
    is_exact = all(value.type.dtype not in FLOATS for value in step.outputs)
    return is_pure and is_exact and early.issuperset(step.inputs)


def union(sets: Sequence[Live]) -> Live:
    known = [each for each in sets if each is not None]
    if not known or len(known) < len(sets):
        return None
    return Positions(known[0].grid, frozenset().union(*[each.terms for each in known]))


def grid_of(tensor: TensorType) -> Shape | None:
    return tensor.shape[:2] if tensor.has_batch and len(tensor.shape) >= 2 else None


def _checked_reads(operation: Operation) -> Reads | None:
    """The trait's answer, if the first two axes of the tensors can only be the same positions."""
    reads = traits.reads(operation.operator, operation.args)
    inputs, results = operation.input_types, operation.result_types
    if isinstance(reads, Cut):
        return reads if _is_token(inputs[0], inputs[0].shape[1]) else None
    if not isinstance(reads, SamePosition | Keys):
        return reads
    grid = grid_of(results[0])
    if grid is None or grid[1] == 1 or any(grid_of(result) != grid for result in results):
        return None
    if isinstance(reads, Keys):
        return reads if grid_of(inputs[0]) == grid else None
    own = [tensor for tensor in inputs if grid_of(tensor) == grid]
    if not own or not all(_is_token(tensor, grid[1]) for tensor in (*own, *results)):
        return None
    others = [tensor for tensor in inputs if tensor not in own]
    if traits.mixes(operation.operator, operation.args) == ():
        fits = not others or all(len(tensor.shape) == len(results[0].shape) for tensor in own)
    else:  # The others must be weights that the program computes.
        fits = not any(tensor.has_batch or mentions(tensor.shape, grid[1]) for tensor in others)
    return SamePosition(reads.packs and fits and not _names(operation, grid))


def _is_token(tensor: TensorType, length: Dim) -> bool:
    """A layer that moves axes could swap two of one size. And a fixed size could be that of a weight."""
    if isinstance(length, Poly):
        return not mentions(tensor.shape[2:], length)
    is_sequence = len(tensor.shape) == 3 and tensor.features == 2
    return is_sequence and tensor.shape[2] != length


def _names(operation: Operation, grid: Shape) -> bool:
    """Whether its line of `forward` may hold the size of the batch or of the sequence."""
    template = template_of(operation.operator.torch(operation.args))
    pairs = zip(template.holes, template.values, strict=True)
    sizes = [value for hole, value in pairs if not hole.in_constructor and type(value) in (int, Poly)]
    return any(isinstance(size, Poly) or (size in grid and size != 1) for size in sizes)


def _positions_read(step: Step, reads: Reads | None, needed: Live, early: set[Value]) -> list[Live]:
    inputs = step.inputs
    found: list[Live] = [None] * len(inputs)

    def only(term: Term, slot: int = 0) -> Live:
        return Positions(inputs[slot].shape[:2], frozenset([term]))

    if isinstance(reads, SamePosition) and needed:
        found = [needed if grid_of(value.type) == needed.grid else None for value in inputs]
    elif isinstance(reads, Keys):
        mask = inputs[reads.mask] if reads.mask is not None and inputs[reads.mask] in early else None
        is_in_every_row = needed and any(isinstance(t, Placed) and not t.within for t in needed.terms)
        if needed and (reads.causal or not is_in_every_row):
            keys = only(Seen(_without_keys(needed, reads.causal), mask, reads.causal), reads.source)
        else:
            keys = only(Masked(mask), reads.source) if mask else None
        found[0] = needed
        found[reads.source] = union([needed, keys]) if reads.source == 0 else keys
    elif isinstance(reads, Cut):
        cut = reads.cut if isinstance(reads.cut, slice) else slice(reads.cut, reads.cut + 1 or None)
        within = needed if isinstance(reads.cut, slice) else None
        found[0] = within if cut == slice(None) else only(Placed(cut.start, cut.stop, cut.step, within))
    elif isinstance(reads, Kept) and inputs[reads.mask] in early:
        found[0] = only(Masked(inputs[reads.mask]))
    elif isinstance(reads, Labels) and len(inputs[0].shape) == 3 and inputs[reads.labels] in early:
        found[0] = only(Labelled(inputs[reads.labels], reads.ignore_index))
    return found


def _without_keys(queries: Positions, causal: bool) -> Positions:
    """Keys are in the rows of their own queries, and if causal no later. With those, they add nothing to see.

    So a stack of attention layers comes to one set, however deep it is.
    """

    def is_covered(term: Term) -> bool:
        if not isinstance(term, Seen) or (causal and not term.causal):
            return False
        return term.queries.grid == queries.grid and term.queries.terms <= queries.terms

    return queries._replace(terms=frozenset(term for term in queries.terms if not is_covered(term)))


def obstacles(found: LivePositions) -> Iterator[int]:
    """The steps that may read any position, and so make all before them run everywhere."""
    for index, (step, reads) in enumerate(zip(found.steps, found.reads, strict=True)):
        wanted = union([found.live[value] for value in step.outputs if value in found.live])
        takes_activations = step.operation.operator.reads_values and not found.early.issuperset(step.inputs)
        if reads is None and wanted and takes_activations and any(grid_of(x.type) for x in step.inputs):
            yield index
