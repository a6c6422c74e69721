"""Turns an operator's advice about a layer into edits at the layer's site."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from netdsl.diagnostics.diagnostic import Fix
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Span
from netdsl.operators.declaration import Operator
from netdsl.operators.rules import Advice


class _Operation(Protocol):
    @property
    def operator(self) -> Operator: ...
    @property
    def given(self) -> Mapping[str, int | str]: ...
    @property
    def ports(self) -> Sequence[str]: ...


class Layer(Protocol):
    """The call of an operator, in the IR or in the builder's draft."""

    @property
    def site(self) -> Site: ...
    @property
    def shared(self) -> object: ...
    @property
    def operation(self) -> _Operation: ...


def fix_for(layer: Layer, advice: Advice | Fix | str | None) -> Fix | None:
    if not isinstance(advice, Advice):
        return Fix(advice) if isinstance(advice, str) else advice
    site = layer.site
    if advice.insert:
        edits = site.insert_layer(advice.insert, operand_spans(layer)[advice.slot])
    elif advice.instead is not None:
        edits = () if layer.shared else site.replace_layer(advice.instead, operand_spans(layer)[0])
    elif advice.number:
        edits = site.replace_number(*advice.number)
    else:
        edits = site.set_arguments(layer.operation.given, advice.arguments or {}, _variadic(layer))
        if edits and advice.then:
            edits += site.append_layer(advice.then)
    return Fix(advice.text, edits)


def operand_spans(layer: Layer) -> list[Span | None]:
    """The span of each input of a layer, or None where there is none to point at."""
    operation = layer.operation
    if layer.shared:
        return [None] * len(operation.ports)
    positional = [place for place in operation.given.values() if isinstance(place, int)]
    if _variadic(layer):
        # Its items run to the end of the call, unless tensors may stand among them.
        items = range(min(positional, default=0), 0) if operation.operator.implicit_port else None
        return layer.site.operands(operation.ports, items)
    return layer.site.operands(operation.ports, positional)


def _variadic(layer: Layer) -> str:
    """The name of the argument that takes all remaining positional values, if there is one."""
    return next((argument.name for argument in layer.operation.operator.positional if argument.variadic), "")
