"""How a network can be laid out over devices. `plan` estimates this, and `distribute` applies it."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from netdsl.analysis.counts import elements
from netdsl.analysis.packing import plan_packing
from netdsl.analysis.recomputing import candidates
from netdsl.diagnostics.diagnostic import Diagnostic, Fix
from netdsl.diagnostics.source import Span
from netdsl.ir.graph import Graph
from netdsl.ir.names import state_key
from netdsl.ir.nodes import Block, BlockCall, Call, OpCall, Operation
from netdsl.ir.walking import layers_in, own_weights, walk, weights_in
from netdsl.operators import traits
from netdsl.operators.axes import Roles
from netdsl.shapes.dims import evaluate

PRECISIONS = ("bfloat16", "float16")
#: A layer outside the blocks is gathered by itself if it has this many parameters.
_LARGE_LAYER = 2**20
_NOUNS = {"kv_heads": "KV heads", "heads": "heads", "hidden": "hidden features"}


class Layout(NamedTuple):
    """`data * tensor` devices, of which each `tensor` in a row work on the same examples."""

    data: int
    tensor: int
    #: How many of the `data` share one copy of the weights, gradients and optimiser state.
    shards: int
    #: How many blocks run again in the backward pass, from the first on.
    recompute: int = 0
    #: The dtype in which weights are gathered and used, if it is not the one that they are kept in.
    precision: str | None = None
    serve: bool = False
    #: The examples in one call, and the calls in one step of the optimiser.
    micro_batch: int = 0
    accumulate: int = 1
    #: The peak on one device, and what it consists of.
    bytes: int = 0
    parts: Mapping[str, int] = {}
    #: What one device sends in a step, or in serving for a token.
    communicated_bytes: int = 0
    seconds: float = 0.0

    @property
    def uses_fsdp(self) -> bool:
        """It averages gradients and casts weights, also where it shards nothing."""
        return not self.serve and (self.data > 1 or self.precision is not None)


class Split(NamedTuple):
    """A layer whose heads or hidden features are dealt out. The devices add up their results."""

    weights: Roles
    inputs: Roles
    span: Span


class Splits:
    """What tensor parallelism divides. Everything else is repeated on each device."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.layers: dict[str, Split] = {}
        #: The shape of each embedding's table, and of each linear layer's weight.
        self._tables: dict[str, tuple[int, ...]] = {}
        self._matrices: dict[str, tuple[int, ...]] = {}
        roles: dict[Operation, Roles | None] = {}
        tied, whole = {*graph.ties, *graph.ties.values()}, set()
        for path, layer, span in (each for root in graph.roots for each in _layers_with_spans(root)):
            # A plugin's roles do not promise that its code runs on a part of its weights.
            if not layer.operator.is_built_in:
                continue
            if layer not in roles:
                roles[layer] = traits.weight_roles(layer.operator, layer.args)
            if weights := roles[layer]:
                split = Split(weights, traits.input_roles(layer.operator, layer.args), span)
                is_tied = bool(tied) and any(state_key(path, key) in tied for key in layer.weights)
                if is_tied or self.layers.setdefault(path, split).inputs != split.inputs:
                    whole.add(path)
            elif "weight" in layer.weights and not layer.buffers:
                self._note_matrix(path, layer)
        self.layers = {path: split for path, split in self.layers.items() if path not in whole}

    def _note_matrix(self, path: str, layer: Operation) -> None:
        identity, shape = layer.operator.identity, layer.weights["weight"]
        if identity == "embedding@1":
            self._tables[path] = tuple([evaluate(size, {}) for size in shape])
        elif identity == "linear@1":
            self._matrices[path] = tuple([evaluate(size, {}) for size in shape])

    def vocabularies(self, tensor: int) -> list[str]:
        """The embeddings, and the heads over the same ids, whose rows divide over `tensor` devices."""
        ids = {shape[0] for shape in self._tables.values() if shape[0] % tensor == 0}
        paths = [path for path, shape in (self._tables | self._matrices).items() if shape[0] in ids]
        keys = {f"{path}.{name}" for path in paths for name in ("weight", "bias")}
        ties = self._graph.ties.items()
        mixed = {owner for key, owner in ties if (key in keys) != (owner in keys)}
        mixed |= {key for key, owner in ties if owner in mixed}
        return [path for path in paths if mixed.isdisjoint((f"{path}.weight", f"{path}.bias"))]

    def refusal(self, tensor: int) -> Diagnostic | None:
        """Why the shapes forbid this many devices."""
        if tensor > 1 and not self.layers:
            message = f"no layer has heads or hidden features to divide over {tensor} devices"
            advice = Fix("`attention`, `cross_attention`, `moe` and the feed-forward blocks have them")
            return Diagnostic("E_CONSTRAINT", message, Span(self._graph.source, 0, 0), fixes=(advice,))
        for split in self.layers.values():
            counts: dict[str, int] = {role: evaluate(parts, {}) for _, role, parts in split.weights.values()}
            if counts.get("kv_heads") == counts.get("heads"):
                counts.pop("kv_heads", None)
            for role, noun in _NOUNS.items():
                if (count := counts.get(role, 0)) % tensor:
                    subject = f"{count:,} {noun} do" if count > 1 else f"1 {noun[:-1]} does"
                    message = f"{subject} not divide over {tensor} devices"
                    advice = Fix(f"the tensor size must divide {count}")
                    return Diagnostic("E_CONSTRAINT", message, split.span, fixes=(advice,))
        return None


def _layers_with_spans(root: Block) -> Iterator[tuple[str, Operation, Span]]:
    for call in walk(root):
        if isinstance(call, OpCall):
            inner = layers_in(call.block, f"{call.path}.") if call.block else [(call.path, call.operation)]
            yield from ((path, layer, call.span) for path, layer in inner if layer.weights)


def recomputable_blocks(graph: Graph) -> list[str]:
    """The paths of the blocks with weights, in the order that they run."""
    calls = (call for root in graph.roots for call in candidates(root))
    first = {call.path: call for call in calls if not call.is_reuse}
    return [path for path, call in first.items() if path and _weights_of(call)]


def chunked_heads(graph: Graph) -> list[str]:
    """The paths of the products that `optimize=True` runs a chunk at a time, together with their loss."""
    plans = map(plan_packing, [variant.graph for variant in graph.variants] or [graph])
    return list({plan.found.steps[chain[0]].path: None for plan in plans for chain in plan.heads.values()})


def gathered_units(graph: Graph, blocks: Container[str], heads: Iterable[str] = ()) -> list[str]:
    """The paths of the modules whose weights are gathered only while they run. Nothing else reads those.

    Processes differ in how often they call the chunked `heads`, so those stay gathered.
    """
    under = Counter([path for key in graph.weights() for path in _parents(key)])
    ties = [(set(_parents(key)), set(_parents(owner))) for key, owner in graph.ties.items()]
    sharing = {path for first, second in ties for path in first ^ second}
    sharing.update(path for head in heads for path in _parents(f"{head}.weight"))
    units = {}
    for call in (call for root in graph.roots for call in _outer_calls(root, blocks)):
        weights = _weights_of(call)
        is_large = call.path in blocks or sum(map(elements, weights.values())) >= _LARGE_LAYER
        if is_large and under[call.path] == len(weights) and call.path not in sharing:
            units[call.path] = call
    return list(units)


def _outer_calls(block: Block, blocks: Container[str]) -> Iterator[Call]:
    for call in block.members:
        if isinstance(call, BlockCall) and call.path not in blocks:
            yield from _outer_calls(call.block, blocks)
        else:
            yield call


def _weights_of(call: Call) -> Mapping[str, Any]:
    return weights_in(call.block) if call.block else own_weights(call)


def _parents(key: str) -> list[str]:
    return list(accumulate(key.split(".")[:-1], "{}.{}".format))
