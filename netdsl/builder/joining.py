"""Makes sure that one module with one set of weights can serve all the variants of a network."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from netdsl.analysis.counts import elements
from netdsl.builder.layer_names import Labels
from netdsl.builder.sharing import Modules, buffer_values, build_for_any_input, layers_of
from netdsl.diagnostics.diagnostic import Diagnostic, Label, Refusal
from netdsl.ir.graph import Graph, Variant, describe_inputs
from netdsl.ir.names import RUN
from netdsl.ir.nodes import Block, BlockCall, Call, OpCall, Operation
from netdsl.ir.walking import calls_in, own_weights, walk
from netdsl.operators.declaration import OWN_KEY

_ADVICE = (
    "one module serves every variant: build the layer the same way in each, or give each its own `name=`"
)
_LOOP_ADVICE = 'name each run after what it is for, as in `name=f"proj{i}"`, so that it keeps its weights'


def join_variants(variants: Sequence[Variant]) -> tuple[Graph, list[Diagnostic]]:
    """The graph of the first variant, with the count and settings of all, and what keeps them apart."""
    graph = variants[0].graph._replace(variants=tuple(variants))
    graphs = graph.graphs
    graph = graph._replace(externs={name: extern for each in graphs for name, extern in each.externs.items()})
    joining = _Joining(variants)
    errors = list(joining.errors())
    if not joining.adds_state():
        return graph, errors
    ties = {key: owner for each in graphs for key, owner in each.ties.items()}
    count = sum(elements(shape) for key, shape in graph.weights().items() if key not in ties)
    return graph._replace(
        parameter_count=count,
        ties=ties,
        inits={key: init for each in graphs for key, init in each.inits.items()},
        frozen=tuple(dict.fromkeys(key for each in graphs for key in each.frozen)),
    ), errors


class _Disagreement(NamedTuple):
    call: Call
    variant: Variant
    other: Call
    other_variant: Variant
    problem: str


class _Joining:
    def __init__(self, variants: Sequence[Variant]) -> None:
        self._variants = variants
        #: The calls of each module, with their variants. A shared block stands for all that is inside it.
        self._calls: defaultdict[str, list[tuple[Call, Variant]]] = defaultdict(list)
        #: For each name in each block: its last call in each variant. Numbers in a name count as part of it.
        self._last: defaultdict[str, dict[int, Call]] = defaultdict(dict)
        #: The members of each block in any variant, by their labels.
        self._members: defaultdict[str, dict[str, Call]] = defaultdict(dict)
        #: A block that variants have in common agrees with itself.
        inside = [{call.target for call in variant.graph.root.members} for variant in variants]
        self._visited = set.intersection(*inside)
        for number, variant in enumerate(variants):
            self._visit(variant.graph.root, number)

    def _visit(self, block: Block, number: int) -> None:
        self._visited.add(block)
        for call in block.members:
            self._last[block.prefix + (call.label if RUN in call.name else call.name)][number] = call
            self._members[block.prefix][call.label] = call
        for call in calls_in(block.body):
            self._calls[call.path].append((call, self._variants[number]))
            if isinstance(call, BlockCall) and not call.shared and call.block not in self._visited:
                self._visit(call.block, number)

    def adds_state(self) -> bool:
        """Whether a layer that the first variant lacks has weights or buffers."""
        firsts = (calls[0] for calls in self._calls.values())
        return _has_state(call for call, variant in firsts if variant is not self._variants[0])

    def errors(self) -> Iterator[Diagnostic]:
        for members in self._members.values():
            # Only a dot in a name can make a container of what is a layer in another variant.
            if any("." in call.name for call in members.values()):
                labels = Labels()
                clashes = (labels.add(label, call.span) for label, call in members.items())
                yield from (clash.diagnostic for clash in clashes if clash)
        seen = set()
        disagreements = self._name_clashes() or self._misfits() or self._settings()
        for call, variant, other, theirs, problem in disagreements:
            if call.span not in seen:
                seen.add(call.span)
                here, there = describe_inputs(variant.given), describe_inputs(theirs.given)
                related = (Label(other.span, f"when {there}"),) if other.span != call.span else ()
                message = f"`{call.path}` {problem} when {here} than when {there}"
                advice = _ADVICE if call.run == other.run else _LOOP_ADVICE
                yield Refusal("E_CONSTRAINT", message, call.span, advice, related=related).diagnostic

    def _name_clashes(self) -> list[_Disagreement]:
        found = []
        for calls in self._last.values():
            (first, other), *rest = calls.items()
            for number, call in rest:
                if call.run != other.run:
                    # Which input a run count stands for would differ, and that matters only to weights.
                    if not _has_state(self._calls_under(call.path.removesuffix(str(call.run)))):
                        continue
                    problem = "is made another number of times"
                elif (type(call), call.kind, call.shared) != (type(other), other.kind, other.shared):
                    problem = "is another kind of layer"
                else:
                    continue
                here, there = self._variants[number], self._variants[first]
                found.append(_Disagreement(call, here, other, there, problem))
        return found

    def _calls_under(self, prefix: str) -> Iterator[Call]:
        return (call for path, each in self._calls.items() if path.startswith(prefix) for call, _ in each)

    def _misfits(self) -> list[_Disagreement]:
        """As for a shared instance, layers that differ are first asked to be built for any input."""
        pairs = []
        for calls in self._calls.values():
            fullest = max(calls, key=lambda each: len(each[0].inputs))
            pairs += [(*each, *fullest) for each in calls if each is not fullest]
        while True:
            modules = Modules({other.shared: other for _, _, other, _ in pairs if other.shared})
            known: dict[tuple[Operation, Operation], bool] = {}
            misfits = [pair for pair in pairs if not _agree(pair[0], pair[2], modules, known)]
            if not build_for_any_input(call for pair in misfits for call, _ in self._calls[pair[0].path]):
                return [_Disagreement(*pair, "needs other layers or sizes") for pair in misfits]

    def _settings(self) -> list[_Disagreement]:
        found = []
        first: dict[str, tuple[object, Variant]] = {}
        formulas: dict[Hashable, int] = {}
        has_buffers = any(
            isinstance(call, OpCall) and OWN_KEY in call.operation.buffers
            for (call, _), *_ in self._calls.values()
        )
        settings = [(graph.ties, graph.inits, graph.frozen) for _, graph in self._variants]
        if not has_buffers and all(each == settings[0] for each in settings):
            return []
        for variant in self._variants:
            graph, frozen = variant.graph, set(variant.graph.frozen)
            starts = {call.path: n for call, n in buffer_values(graph.root, formulas)} if has_buffers else {}
            for key in graph.weights() | graph.buffers():
                setting = graph.ties.get(key), graph.inits.get(key), key in frozen, starts.get(key)
                earlier, theirs = first.setdefault(key, (setting, variant))
                if earlier != setting:
                    call = [call for call in walk(graph.root) if f"{key}.".startswith(f"{call.path}.")][-1]
                    problem = "has another `tie=`, `init=`, `trainable=` or value"
                    found.append(_Disagreement(call, variant, call, theirs, problem))
        return found


def _has_state(calls: Iterable[Call]) -> bool:
    return any(layer.weights or layer.buffers for call in calls for layer in layers_of(call))


def _agree(call: Call, other: Call, modules: Modules, known: dict[tuple[Operation, Operation], bool]) -> bool:
    if call.kind != other.kind or type(call) is not type(other):
        return False
    if not (isinstance(call, OpCall) and isinstance(other, OpCall)):
        return not call.shared or modules.agree(call, other)
    pair = own, theirs = call.operation, other.operation
    if pair not in known:
        known[pair] = own.operator is theirs.operator and (
            (not own.block and _makeup(own) == _makeup(theirs))
            or (own_weights(call) == own_weights(other) and modules.are_one(call, other))
        )
    return known[pair]


def _makeup(operation: Operation) -> object:
    return repr(operation.arguments), operation.ports, operation.input_types, operation.args.for_any_input
