"""Values as messages spell them."""

from typing import Any

from netdsl.builder.drafts import Tensor
from netdsl.builder.failures import POISON
from netdsl.diagnostics.source import shorten
from netdsl.ir.graph import Init
from netdsl.operators.arguments import literal
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.shapes.dims import Poly, show_shape


def describe(value: Any) -> str:
    """A front end's own kinds of value describe themselves, with a `description`."""
    if isinstance(value, Tensor) and value.type.is_unknown:
        return "a tensor"
    if isinstance(value, Tensor | Port):
        return f"a tensor {show_shape(value.shape)}"
    if isinstance(value, Operator):
        return f"`{value.name}` itself"
    if isinstance(value, Init):
        return "an init scheme"
    if value is ...:
        return "`...`"
    if isinstance(value, tuple | list):
        return _describe_sequence(value)
    if _is_scalar(value):
        return literal(_shortened(value))
    return getattr(value, "description", f"a {type(value).__name__}")


def _describe_sequence(items: tuple[Any, ...] | list[Any]) -> str:
    """The items matter too: where a tuple of ints is wanted, "not a tuple" would mislead."""
    kind = type(items).__name__
    if len(items) > 8:
        return f"a {kind} of {len(items):,} items"
    for item in items:
        if type(item) in (tuple, list):
            return f"a {kind} that holds a {type(item).__name__}"
        if item is POISON:
            return f"a {kind}"
        if not _is_scalar(item):
            return f"a {kind} that holds {describe(item)}"
    return literal((list if isinstance(items, list) else tuple)(map(_shortened, items)))


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | Poly)


def _shortened(value: Any) -> Any:
    return shorten(value) if isinstance(value, str) else value
