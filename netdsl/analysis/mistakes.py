"""Finds what runs and is almost surely wrong, from the traits in `netdsl.operators.meanings`.

One pass follows each value's meaning through blocks and through the layers that keep it, to the layers that
need another. The pass is skipped unless the network's distinct operations show that it could find something.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from netdsl.diagnostics.diagnostic import Diagnostic, Fix, Label
from netdsl.ir.advice import fix_for
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Block, BlockCall, OpCall, Operation, Value
from netdsl.ir.walking import calls_in, walk
from netdsl.operators import meanings, traits
from netdsl.operators.meanings import Kind, Meaning, Mistake, Need, Wanted
from netdsl.operators.rules import Advice

_ACTIVATIONS: tuple[Kind, ...] = ("probabilities", "bounded", "activated")
#: The meanings that may be wrong for each need. `_conflicts` knows the exceptions.
_SUSPECTS: dict[Wanted, tuple[Kind, ...]] = {
    "logits": (*_ACTIVATIONS, "log-probabilities"),
    "unsquashed": ("probabilities", "bounded", "log-probabilities"),
    "log-probabilities": (*_ACTIVATIONS, "scores", "log-probabilities"),
    "probabilities": ("scores", "log-probabilities"),
    "last step": ("both directions",),
    "first step": (),
    "kept": ("padding",),
}
#: How the names of inputs end that say they are True for padding.
_PADDING_NAMES = ("key_padding_mask", "is_pad", "is_padding")


class _Origin(NamedTuple):
    """Where a value got its meaning."""

    meaning: Meaning
    #: A layer, or the name of an input.
    source: OpCall | str
    #: Whether nothing else reads the values in between, and whether they all have one shape.
    is_private: bool = True
    is_in_place: bool = True


class _Conflict(NamedTuple):
    call: OpCall
    need: Need
    origin: _Origin


def find_mistakes(graph: Graph, operations: Collection[Operation]) -> Iterator[tuple[OpCall, Diagnostic]]:
    """`operations` are those of all the graph's calls."""
    mistakes: dict[Operation, list[Mistake]] = {}
    needs: dict[Operation, list[Need]] = {}
    operators = {operation.operator for operation in operations}
    declaring = {each for each in operators if hasattr(each, "mistakes") or hasattr(each, "needs")}
    for operation in [each for each in operations if each.operator in declaring]:
        if found := list(meanings.mistakes(operation.operator, operation.args)):
            mistakes[operation] = found
        if wanted := list(meanings.needs(operation.operator, operation.args)):
            needs[operation] = wanted
    for call in walk(graph.root) if mistakes else ():
        if isinstance(call, OpCall):
            for code, message, advice in mistakes.get(call.operation, ()):
                yield call, _warning(call, code, message, fix_for(call, advice))

    padding = {name: value for name, value in graph.inputs.items() if name.endswith(_PADDING_NAMES)}
    for operation in operations if padding else ():
        needs[operation] = [*needs.get(operation, ()), *_mask_needs(operation)]
    if not needs:
        return
    given = {operation: meanings.meaning(operation.operator, operation.args) for operation in operations}
    suspects = {kind for listed in needs.values() for need in listed for kind in _SUSPECTS[need.wanted]}
    if padding or any(meaning and meaning.kind in suspects for meaning in given.values()):
        origins = {value: _Origin(Meaning("padding"), name) for name, value in padding.items()}
        yield from _Flow(graph.root, given, needs, origins).warnings()


def _mask_needs(operation: Operation) -> Iterator[Need]:
    """An optional mask is always True for what to keep."""
    for name in operation.operator.optional_ports:
        if name.endswith("mask") and (port := vars(operation.args)[name]):
            yield Need(port, "kept")


def _warning(call: OpCall, code: str, message: str, fix: Fix | None, *related: Label) -> Diagnostic:
    return Diagnostic(code, message, call.span, related=related, fixes=(fix,) if fix else ())


class _Flow:
    def __init__(
        self,
        root: Block,
        given: dict[Operation, Meaning | None],
        needs: dict[Operation, list[Need]],
        origins: dict[Value, _Origin],
    ) -> None:
        self._given, self._needs, self._origins = given, needs, origins
        #: For a sequence that was read in both directions, the layer that did so.
        self._sequences: dict[Value, _Origin] = {}
        self._read_at_start: set[OpCall | str] = set()
        self._conflicts: list[_Conflict] = []
        self._runs = Counter(call.site for call in walk(root))
        self._visit(root)

    def _visit(self, block: Block) -> None:
        reads = Counter([*block.results, *(value for call in calls_in(block.body) for value in call.inputs)])
        self._note_readers(block.parameters, reads)
        for call in calls_in(block.body):
            if isinstance(call, BlockCall):
                self._cross(call.inputs, call.block.parameters)
                self._visit(call.block)
                self._cross(call.block.results, call.outputs)
            else:
                self._check(call)
                self._follow(call)
            self._note_readers(call.outputs, reads)

    def _note_readers(self, values: tuple[Value, ...], reads: Counter[Value]) -> None:
        for value in values:
            if reads[value] > 1 and value in self._origins:
                self._origins[value] = self._origins[value]._replace(is_private=False)

    def _cross(self, values: tuple[Value, ...], others: tuple[Value, ...]) -> None:
        for known in (self._origins, self._sequences):
            known.update({new: known[old] for old, new in zip(values, others, strict=True) if old in known})

    def _check(self, call: OpCall) -> None:
        for need in self._needs.get(call.operation, ()):
            known = self._sequences if need.wanted in ("first step", "last step") else self._origins
            if origin := known.get(call.inputs[need.port.slot]):
                if need.wanted == "first step":
                    self._read_at_start.add(origin.source)
                elif _conflicts(need, origin):
                    self._conflicts.append(_Conflict(call, need, origin))

    def _follow(self, call: OpCall) -> None:
        operator, result, meaning = call.operation.operator, call.outputs[0], self._given[call.operation]
        if meaning and meaning.kind == "both directions":
            self._sequences[result], meaning = _Origin(meaning, call), Meaning("scores")
        if meaning:
            self._origins[result] = _Origin(meaning, call)
        if not call.inputs:
            return
        x, mixed = call.inputs[0], traits.mixes(operator, call.operation.args)
        keeps_steps = mixed in ((), (-1,), (2,)) and result.shape[:-1] == x.shape[:-1]
        if x in self._sequences and keeps_steps and len(call.inputs) == len(call.outputs) == 1:
            self._sequences[result] = self._sequences[x]
        origin = None if meaning else self._origins.get(x)
        if origin and meanings.preserves(operator, origin.meaning.kind):
            is_in_place = origin.is_in_place and mixed == () and result.shape == x.shape
            passed = origin._replace(
                is_private=origin.is_private and len(call.outputs) == 1, is_in_place=is_in_place
            )
            self._origins.update(dict.fromkeys(call.outputs, passed))

    def warnings(self) -> Iterator[tuple[OpCall, Diagnostic]]:
        # A line may be edited only if every run of it serves nothing but a mistake.
        private = [origin.source for _, _, origin in self._conflicts if origin.is_private]
        mistaken_runs = Counter(source.site for source in private if isinstance(source, OpCall))
        for call, need, origin in self._conflicts:
            source = origin.source
            if isinstance(source, str):
                message = f"a mask is True for what to keep, but by its name `{source}` is True for padding"
                advice = Advice("invert it with `~`", insert="~", slot=need.port.slot)
                yield call, _warning(call, "W_MASK", message, fix_for(call, advice))
            elif need.wanted != "last step":
                is_editable = mistaken_runs[source.site] == self._runs[source.site]
                yield call, _wrong_values(call, need, origin, source, is_editable)
            elif source not in self._read_at_start:
                message = f"at the last step, the backward half of `{source.kind}` has read only one token"
                label = Label(source.span, "this is bidirectional")
                yield call, _warning(call, "W_LAST_STEP", message, fix_for(call, need.advice), label)


def _conflicts(need: Need, origin: _Origin) -> bool:
    kind, axis = origin.meaning
    is_on_other_axis = origin.is_in_place and None not in (axis, need.axis) and axis != need.axis
    if kind not in _SUSPECTS[need.wanted]:
        return need.wanted == "probabilities" and is_on_other_axis
    if need.wanted == "unsquashed" and need.axis is not None:
        # Attention and matching squash their scores, or normalise one axis after another, on purpose.
        if kind == "bounded":
            return need.axis == need.port.features or (need.port.has_batch and need.port.rank == 2)
        return kind == "probabilities" and not is_on_other_axis
    if kind == "log-probabilities" and need.wanted != "probabilities":
        # They are the logits of the same classes, but not of a sigmoid.
        return is_on_other_axis or (need.axis is None and need.wanted != "log-probabilities")
    return True


def _wrong_values(call: OpCall, need: Need, origin: _Origin, source: OpCall, is_editable: bool) -> Diagnostic:
    kind, axis = origin.meaning
    takes_logits = need.wanted in ("logits", "unsquashed")
    wanted: str = "logits" if takes_logits else need.wanted
    found = {"scores": "the raw scores", "bounded": "the result", "activated": "the result"}.get(kind, kind)
    found += f" of `{source.kind}`" if found.startswith("the") else f" from `{source.kind}`"
    if kind == wanted:
        wanted, found = f"{wanted} along axis {need.axis}", f"those of `{source.kind}` along axis {axis}"
    port = f" as `{call.operation.ports[need.port.slot]}`" if need.port.slot else ""
    message = f"`{call.kind}` takes {wanted}{port}, but is given {found}"

    def insert(layer: str, text: str) -> Fix | None:
        return fix_for(call, Advice(text, insert=layer, slot=need.port.slot))

    layer = need.advice.insert if need.advice else None
    fix: Fix | None
    if takes_logits and is_editable:
        fix = fix_for(source, Advice(f"remove `{source.kind}`", instead=""))
    elif takes_logits:
        fix = Fix(f"pass the tensor from before `{source.kind}`")
        if kind == "probabilities" and None not in (axis, need.axis):
            fix = insert("log()", f"{fix.text}, or less exactly, take the `log()` of this one")
    elif layer is None:
        fix = fix_for(call, need.advice)
    elif kind != "scores" and is_editable and origin.is_in_place:
        fix = fix_for(source, Advice(f"use `{layer}` in place of `{source.span.brief}`", instead=layer))
    elif (kind, need.wanted) == ("probabilities", "log-probabilities"):
        fix = insert("log()", "take their `log()`, or more exactly, use `log_softmax` on the logits")
    else:
        fix = insert(layer, f"apply `{layer}` first")
    code = "W_LOGITS" if takes_logits else "W_PROBABILITIES"
    return _warning(call, code, message, fix, Label(source.span, "it comes from here"))
