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
    if advice.insert:
        return Fix(advice.text, layer.site.insert_layer(advice.insert, operand_spans(layer)[advice.slot]))
    operation = layer.operation
    return Fix(
        advice.text, layer.site.set_arguments(operation.given, advice.arguments or {}, _variadic(layer))
    )


def operand_spans(layer: Layer) -> list[Span | None]:
    """The span of each input of a layer, or None where there is none to point at."""
    operation = layer.operation
    if layer.shared:
        return [None] * len(operation.ports)
    positional = [place for place in operation.given.values() if isinstance(place, int)]
    return layer.site.operands(operation.ports, None if _variadic(layer) else positional)


def _variadic(layer: Layer) -> str:
    """The name of the argument that takes all remaining positional values, if there is one."""
    return next((argument.name for argument in layer.operation.operator.positional if argument.variadic), "")
