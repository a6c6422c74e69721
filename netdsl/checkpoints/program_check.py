"""Holds the layers that a saved model fills to the program that it was saved with."""

import re
from collections.abc import Iterator, Mapping, Sequence

from netdsl.checkpoints.differences import WIRING, Difference, followers, is_same, literal, scaling_advice
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.layers import Flat, Layer, Wire, flatten, settings_of
from netdsl.ir.graph import Graph
from netdsl.operators.lowering import Lowering, Port

_AUTOMATIC_NAME = re.compile(r"(?<![^.])n\d+(?![^.])")
TRAINING_ATTRIBUTES = ("p", "dropout", "momentum", "inplace")
_NAME_THE_LAYERS = (
    "layers without a `name=` are numbered by position, so name the new ones, "
    'and send the weights of those that moved after them: `weights: {"n2": "n4"}`'
)


def ambiguous_positions(flat: Flat, fit: Fit) -> Iterator[Difference]:
    """Once a network has gained a layer, the weights stored under a position may be those of a later one."""
    sources = {transfer.key: transfer.source for transfer in fit.transfers}
    numbered = [layer for layer in flat.layers if layer.keys and _AUTOMATIC_NAME.search(layer.path)]
    fresh = [layer for layer in numbered if sources.keys().isdisjoint(layer.keys)]
    stored = {key for route in fit.routes.values() for key in route.keys}
    has_grown = any(key not in stored for layer in fresh for key in layer.keys)
    # A mapping that moves a numbered layer shows that the user has seen to this.
    is_mapped = any(not sources.get(key, key).endswith(key) for layer in numbered for key in layer.keys)
    if not has_grown or is_mapped:
        return
    filled: dict[object, Layer] = {}
    for layer in numbered:
        if not sources.keys().isdisjoint(layer.keys):
            filled[_likeness(layer)] = layer
        elif earlier := filled.get(_likeness(layer)):
            message = (
                f"the weights stored as `{earlier.path}` may belong to `{layer.path}`, "
                "as the network has gained a layer that is like it"
            )
            yield Difference(earlier, WIRING, message, advice=_NAME_THE_LAYERS)
            return


def _likeness(layer: Layer) -> object:
    operation = layer.operation
    return _AUTOMATIC_NAME.sub("n", layer.path), operation.operator.name, *operation.weights.items()


def program_differences(
    flat: Flat, fit: Fit, saved: Graph, changed: Mapping[str, object], name: str, *, may_go_on: bool = True
) -> Iterator[Difference]:
    """`changed` holds the attributes that were set on the saved model after it was built.

    Unless it `may_go_on`, the network must also end where the saved one does.
    """
    theirs = flatten(saved)
    pairs = _pairs(flat, theirs, fit, saved)
    for layer in flat.layers:
        if other := pairs.get(layer.path):
            yield from _setting_differences(layer, other, changed, name)
    filled = {path: other.path for path, other in pairs.items()}
    sizes = [
        [tensor.shape[1:] for name, tensor in graph.inputs.items() if name not in graph.optional]
        for graph in (fit.graph, saved)
    ]

    def flows(places: dict[str, str]) -> tuple[_Flow, _Flow]:
        formulas: dict[object, int] = {}
        new = _Flow(flat, places, formulas, sizes[0] == sizes[1])
        return new, _Flow(theirs, {path: path for path in places.values()}, formulas, sizes[0] == sizes[1])

    # A skipped layer that both have under one name still marks a place on the way to later layers.
    old = {layer.path for layer in theirs.layers if layer.keys} - set(filled.values())
    skipped = {layer.path: layer.path for layer in flat.layers if layer.path in old}
    # Only the first counts, since all that comes after it differs too.
    first = _rewired_layer(*flows(skipped | filled), filled, name) or _rewired_output(
        *flows(filled), name, has_same_inputs=len(sizes[0]) == len(sizes[1])
    )
    if first or (not may_go_on and (first := _other_output(*flows(filled), name))):
        yield first


def _pairs(flat: Flat, theirs: Flat, fit: Fit, saved: Graph) -> dict[str, Layer]:
    """The saved layer that fills each layer. One that a mapping cuts up or joins has no counterpart."""
    owners = {key: layer for layer in theirs.layers for key in layer.keys}
    sources = {transfer.key: transfer.source for transfer in fit.transfers}
    sources |= {key: key for key, owner in fit.graph.ties.items() if owner in sources and key in saved.ties}
    pairs = {}
    for layer in flat.layers:
        moves = [(key, sources[key]) for key in layer.keys if sources.get(key) in owners]
        other = owners[moves[0][1]] if moves else None
        if other and all(source == other.path + key.removeprefix(layer.path) for key, source in moves):
            pairs[layer.path] = other
    return pairs


def _setting_differences(
    layer: Layer, other: Layer, changed: Mapping[str, object], name: str
) -> Iterator[Difference]:
    ours, theirs = layer.operation.operator, other.operation.operator
    found, wanted = settings_of(layer.operation), settings_of(other.operation)
    is_same_code = ours.name == theirs.name and _code(layer) == _code(other)
    if ours.identity != theirs.identity and not is_same_code:
        kinds = (ours.identity, theirs.identity) if ours.name == theirs.name else (ours.name, theirs.name)
        message = f"`{layer.path}` is a `{kinds[0]}`, but in {name} its weights are those of a `{kinds[1]}`"
        yield Difference(layer, WIRING, message, advice=f"use `{other.span.brief}` there")
        return
    for key, value in changed.items():
        setting = key.rpartition(".")[2]
        if key == f"{other.path}.{setting}" and setting in wanted:
            wanted[setting] = value
        elif key.startswith(f"{other.path}.") and setting not in TRAINING_ATTRIBUTES:
            message = f"`{key}` was set to {literal(value)} in {name} after it was built"
            yield Difference(layer, setting, message, advice="open the file with `netdsl.restore`")
    # Whether a layer has a bias shows in its keys, where `skip` decides.
    unequal = [
        setting
        for setting in found
        if setting in wanted and not setting.endswith("bias") and not is_same(found[setting], wanted[setting])
    ]
    follows = followers(unequal, found, wanted)
    for setting in unequal:
        if setting not in follows:
            ours_text, theirs_text = literal(found[setting]), literal(wanted[setting])
            message = f"`{layer.path}` has {setting}={ours_text}, but {name} was saved with {theirs_text}"
            yield Difference(
                layer, setting, message, found[setting], wanted[setting], scaling_advice(setting, wanted)
            )


class _Flow:
    """Numbers each tensor by the formula that gives it from the nearest layers with weights.

    Equal formulas get equal numbers, in both networks. One with a layer that the other lacks gets None.
    """

    def __init__(self, flat: Flat, places: dict[str, str], formulas: dict[object, int], sizes: bool) -> None:
        self.flat, self._formulas = flat, formulas
        self.numbers: list[int | None] = []
        for layer in flat.layers:
            inputs = self.inputs(layer)
            if layer.keys:
                self.numbers.append(self._number(places[layer.path]) if layer.path in places else None)
            elif _passes_through(layer):
                self.numbers.append(inputs[0])
            else:
                formula = (_describe(layer, sizes), *inputs)
                self.numbers.append(None if None in inputs else self._number(formula))
        self.outputs = [self.of(wire) for wire in flat.outputs]

    def _number(self, formula: object) -> int:
        return self._formulas.setdefault(formula, len(self._formulas))

    def of(self, wire: Wire) -> int | None:
        if wire is None:
            return self._number(None)
        number = self.numbers[wire[0]]
        return number if number is None or not wire[1] else self._number((number, wire[1]))

    def inputs(self, layer: Layer) -> list[int | None]:
        """Masks are left out: a network that gains one computes the same for inputs without padding."""
        ports = zip(layer.inputs, layer.ports, strict=True)
        return [self.of(wire) for wire, port in ports if port != "mask"]

    def source(self, wire: Wire) -> str:
        return "an input" if wire is None else f"`{self.flat.layers[wire[0]].span.brief}`"


def formulas_in(flat: Flat) -> set[str]:
    """What the layers without weights compute, in all the variants."""
    return {_describe(layer, False) for layer in flat.layers if not (layer.keys or _passes_through(layer))}


def dropout_in(flat: Flat) -> list[tuple[str, object]]:
    """The operator and the rate of each layer that drops anything."""
    found = {}
    for layer in flat.layers:
        operator = layer.operation.operator
        is_dropout = operator.category == "regularization"
        if rate := getattr(layer.operation.args, "p" if is_dropout else "dropout", is_dropout):
            found[layer.path] = operator.name, rate
    return sorted(found.values())


def padding_in(flat: Flat) -> set[int | None]:
    """The ids whose embeddings are not trained."""
    return {getattr(layer.operation.args, "padding_idx", None) for layer in flat.layers} - {None}


def _passes_through(layer: Layer) -> bool:
    """Dropout and its kin change nothing outside training."""
    operator = layer.operation.operator
    if sum(port != "mask" for port in layer.ports) != 1:
        return False
    code = _code(layer)
    return operator.category == "regularization" or isinstance(code, Port) or code.target == "nn.Identity"


def _code(layer: Layer) -> Lowering | Port:
    return layer.operation.operator.torch(layer.operation.args)


def _describe(layer: Layer, with_sizes: bool) -> str:
    """Arguments that may hold the inputs' sizes count only if those sizes are the same in both networks."""
    operator, settings = layer.operation.operator, settings_of(layer.operation)
    sized = [name for name, argument in operator.by_name.items() if argument.runtime and not with_sizes]
    # The versions of a layer with weights are compared when those are paired.
    kind = operator.name if layer.keys else operator.identity
    return f"{kind} {[_plain(value) for name, value in settings.items() if name not in sized]}"


def _plain(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _rewired_layer(new: _Flow, old: _Flow, pairs: dict[str, str], name: str) -> Difference | None:
    runs: dict[str, list[Layer]] = {}
    for layer in old.flat.layers:
        runs.setdefault(layer.path, []).append(layer)
    known = {path: {tuple(old.inputs(run)) for run in runs[path]} for path in pairs.values()}
    for layer in new.flat.layers:
        if layer.path not in pairs:
            continue
        inputs, before = tuple(new.inputs(layer)), known[pairs[layer.path]]
        if inputs not in before and None not in inputs and not any(None in each for each in before):
            other = runs[pairs[layer.path]][0]
            return _rewired(layer, f"`{layer.path}`", (new, layer.inputs), (old, other.inputs), name)
    return None


def _rewired_output(new: _Flow, old: _Flow, name: str, *, has_same_inputs: bool) -> Difference | None:
    """A network may go on after the saved one's outputs, or leave some of them out."""
    if None in new.outputs or None in old.outputs or set(new.outputs) <= set(old.outputs):
        return None
    computed = {*new.outputs, *(number for layer in new.flat.layers for number in new.inputs(layer))}
    if not new.flat.layers or (computed.issuperset(old.outputs) and not _bypasses(new, old, has_same_inputs)):
        return None
    return _rewired(new.flat.layers[-1], "the output", (new, new.flat.outputs), (old, old.flat.outputs), name)


def _other_output(new: _Flow, old: _Flow, name: str) -> Difference | None:
    """Outputs beside those of the saved network do no harm. One in place of them does."""
    ours, theirs = set(new.outputs) - {None}, set(old.outputs) - {None}
    if None in new.outputs or ours <= theirs or (theirs and theirs <= ours):
        return None
    return _rewired(new.flat.layers[-1], "the output", (new, new.flat.outputs), (old, old.flat.outputs), name)


def _bypasses(new: _Flow, old: _Flow, has_same_inputs: bool) -> bool:
    """Whether what follows the saved outputs also reads a tensor from before them, as a residual does."""
    if set(old.outputs) <= set(new.outputs):
        return False
    sources = zip(old.numbers, old.flat.layers, strict=True)
    earlier = {number for number, layer in sources if layer.inputs} - set(old.outputs)
    seen, wires = set(), [wire for wire in new.flat.outputs if new.of(wire) not in earlier]
    while wires:
        wire = wires.pop()
        if wire in seen or new.of(wire) in old.outputs:
            continue
        seen.add(wire)
        if new.of(wire) in earlier or (wire is None and has_same_inputs):
            return True
        if wire is not None:
            layer = new.flat.layers[wire[0]]
            wires += [each for each, port in zip(layer.inputs, layer.ports, strict=True) if port != "mask"]
    return False


def _rewired(
    layer: Layer, what: str, new: tuple[_Flow, Sequence[Wire]], old: tuple[_Flow, Sequence[Wire]], name: str
) -> Difference:
    """Follows the two formulas back to where they part."""
    (ours, our_wires), (theirs, their_wires) = new, old
    sources = "other tensors", "others"
    while unequal := [
        (a, b) for a, b in zip(our_wires, their_wires, strict=False) if ours.of(a) != theirs.of(b)
    ]:
        here, there = unequal[0]
        sources = ours.source(here), theirs.source(there)
        if here is None or there is None:
            break
        first, second = ours.flat.layers[here[0]], theirs.flat.layers[there[0]]
        if first.keys or second.keys or _describe(first, True) != _describe(second, True):
            break
        our_wires, their_wires = first.inputs, second.inputs
    message = f"{what} follows {sources[0]}, but in {name} it follows {sources[1]}"
    if sources[0] == sources[1]:
        message = f"{what} follows {sources[0]}, which has other values or inputs than in {name}"
    is_numbered = _AUTOMATIC_NAME.search(layer.path) and len(ours.flat.layers) != len(theirs.flat.layers)
    advice = "write it as it was saved, or open the file with `netdsl.restore`"
    return Difference(layer, WIRING, message, advice=_NAME_THE_LAYERS if is_numbered else advice)
