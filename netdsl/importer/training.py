"""Makes one trace of a module's two: that in training mode, and that in eval mode."""

from collections.abc import Hashable
from difflib import SequenceMatcher

from netdsl.diagnostics.wording import listing
from netdsl.importer import noise
from netdsl.importer.arguments import mapped
from netdsl.importer.likeness import TRAINING_ONLY, Fingerprints, stored_in
from netdsl.importer.recording import Unsupported
from netdsl.importer.rewriting import rewrite
from netdsl.importer.trace import NOWHERE, ModuleCall, Node, Note, Trace, Value, substituted, upstream


def serve_both_modes(training: Trace, evaluating: Trace) -> None:
    """Makes the first trace compute in eval mode what the second does, or raises `Unsupported`."""
    _check_same_externs(training, evaluating)
    _find_noise_layers(training, evaluating)
    omitted = _omit_extra_results(training, evaluating)
    _run_updates(training, omitted)
    prints = Fingerprints(in_eval=True)
    if prints.of(training) != prints.of(evaluating):
        _Merging(training, evaluating).merge()


def _check_same_externs(*traces: Trace) -> None:
    """A block that is called in one mode only would run in both, and may have state."""
    first, second = (
        [node for node in upstream(*trace.outputs.values(), *trace.updates) if node.op in trace.externs]
        for trace in traces
    )
    for nodes, others in ((first, second), (second, first)):
        for node in nodes:
            types = [_types(each) for each in nodes if each.call.path == node.call.path]
            if types != [_types(each) for each in others if each.call.path == node.call.path]:
                raise Unsupported("it calls an extern block in another way", node.call, node.span)


def _types(node: Node) -> str:
    return repr([(value.shape, value.dtype) for value in (*node.inputs, *node.outputs)])


def _find_noise_layers(training: Trace, evaluating: Trace) -> None:
    """Ours are off in eval mode, so they stand only for noise that the module draws in training alone."""
    names, drawn = list(training.outputs), {node.op for node in evaluating.nodes()}
    layers = {"rand": noise.drop_path, "randn": noise.sample_normal}
    # A rewrite keeps only what reaches an output.
    training.outputs |= {f"update {at}": value for at, value in enumerate(training.updates)}
    rewrite(training, *(layer for op, layer in layers.items() if op not in drawn))
    training.updates = [training.outputs.pop(name) for name in list(training.outputs) if name not in names]


def _omit_extra_results(training: Trace, evaluating: Trace) -> list[Value]:
    """A program has the same outputs in both modes, so those of auxiliary heads are left out."""
    results = list(training.outputs.values())
    if len(results) > len(evaluating.outputs):
        prints = Fingerprints(in_eval=True)
        by_print = dict(zip(prints.of(training), results, strict=True))
        results = [by_print[each] for each in prints.of(evaluating) if each in by_print]
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in evaluating.outputs.values()]:
        raise Unsupported("it gives results of other shapes", training.root, NOWHERE)
    extra = {name: value for name, value in training.outputs.items() if value not in results}
    if extra:
        names = listing([f"`{name}`" for name in extra])
        training.notes.append(Note(f"In training mode the module also gives {names}, which this leaves out."))
    training.outputs = dict(zip(evaluating.outputs, results, strict=True))
    return list(extra.values())


def _run_updates(trace: Trace, omitted: list[Value]) -> None:
    """Keeps the calls that update statistics although no result needs them, except in omitted layers."""
    live, left_out = set(trace.nodes()), set(upstream(*omitted))
    kept = {stored for node in live for stored in node.weights.values()}
    name = next(iter(trace.outputs))
    for value in reversed(trace.updates):
        is_omitted = value.node in left_out and value.node and kept.isdisjoint(value.node.weights.values())
        if value.node not in live and not is_omitted:
            trace.outputs[name] = trace.outputs[name].then("also_run", value)
            live.update(upstream(value))


def _signature(node: Node) -> Hashable:
    """The same for two nodes that differ only in which tensors they take."""
    keywords = {key: value for key, value in node.keywords.items() if key != "dropout"}
    arguments = repr(substituted([node.args, keywords], dict.fromkeys(node.inputs)))
    line = None if node.weights else (node.span.source.name, node.span.start)
    return node.op, node.call.path, line, arguments, _types(node), stored_in(node)


class _Merging:
    """Pairs the calls that both modes make. Where a pair's inputs differ, `if_training` chooses between them.

    Any pairing that keeps the order gives the right results. A good one leaves little to compute twice.
    """

    def __init__(self, training: Trace, evaluating: Trace) -> None:
        self.trace, self.evaluating = training, evaluating
        #: For what the eval trace has, that in the training trace which holds the same in eval mode.
        self.values = {value: training.inputs[name] for name, value in evaluating.inputs.items()}
        self.calls = {evaluating.root: training.root}
        self.choices: dict[tuple[Value, Value], Value] = {}

    def merge(self) -> None:
        trace, own, others = self.trace, self.trace.nodes(), self.evaluating.nodes()
        signatures = [list(map(_signature, nodes)) for nodes in (others, own)]
        matcher = SequenceMatcher(None, signatures[0], signatures[1], autojunk=False)
        pairs = {
            others[a + at]: own[b + at]
            for a, b, count in matcher.get_matching_blocks()
            for at in range(count)
        }
        for other, node in pairs.items():
            self.calls.update(zip(other.call.lineage, node.call.lineage, strict=False))
        latest = own[0] if own else others[0]
        for other in others:
            if other in pairs:
                latest = pairs[other]
                self._join(latest, other)
            else:
                with trace.at(latest, self._call(other.call)):
                    self._copy(other)
        for name, other_result in self.evaluating.outputs.items():
            trace.outputs[name] = self._chosen(trace.outputs[name], other_result)

    def _join(self, node: Node, other: Node) -> None:
        chosen = []
        for value, other_value in zip(node.inputs, other.inputs, strict=True):
            source = (value.node or node).call.lineage
            with self.trace.at(node, [call for call in node.call.lineage if call in source][-1]):
                chosen.append(self._chosen(value, other_value))
        # By position, since `x * x` may stand for `x * y` of the other mode.
        pending = iter(chosen)
        node.args, node.keywords = mapped(
            lambda item: next(pending) if isinstance(item, Value) else item, [node.args, node.keywords]
        )
        for value, other_value in zip(node.outputs, other.outputs, strict=True):
            value.is_constant &= all(each.is_constant for each in chosen)
            self.values[other_value] = value

    def _copy(self, other: Node) -> None:
        if other.op in self.evaluating.externs or "running_mean" in other.weights:
            raise Unsupported(
                "it leaves out a layer that has state", other.call.outer or other.call, other.span
            )
        args, keywords = substituted([other.args, other.keywords], self.values)
        if other.op in TRAINING_ONLY:
            self.values[other.outputs[0]] = args[0]
            return
        node = self.trace.add_typed(other.op, [(x.shape, x.dtype) for x in other.outputs], *args, **keywords)
        node.data, node.span = other.data, other.span
        node.own(other.weights)
        self.values.update(zip(other.outputs, node.outputs, strict=True))

    def _call(self, other: ModuleCall) -> ModuleCall:
        if other not in self.calls and other.outer:
            module = self.trace.module.get_submodule(other.path)
            self.calls[other] = ModuleCall(other.path, module, self._call(other.outer), span=other.span)
        return self.calls[other]

    def _chosen(self, value: Value, other: Value) -> Value:
        wanted, in_eval = self.values[other], value
        while in_eval is not wanted and in_eval.node and in_eval.op in TRAINING_ONLY:
            in_eval = in_eval.node.args[0]
        if in_eval is not wanted and (value, wanted) not in self.choices:
            self.choices[value, wanted] = value.then("if_training", wanted)
        return self.choices.get((value, wanted), value)
