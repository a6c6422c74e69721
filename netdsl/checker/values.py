"""The compile-time values that Python has no type for, and the variables that hold values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from netdsl.diagnostics.source import Span, shorten
from netdsl.graph.graph import Init
from netdsl.graph.nodes import Shared, Tensor
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.shapes.dims import Poly, show_shape
from netdsl.syntax import tree


class Poison:
    """The value of something that failed. What is computed from it is poison too, with no further error."""


POISON = Poison()


class Silent(Exception):
    """Gives up on something whose inputs an earlier error spoilt."""


class Environment:
    __slots__ = ("callables", "outer", "values")

    def __init__(self, outer: "Environment | None" = None) -> None:
        self.outer = outer
        self.values: dict[str, Any] = {}
        # Kept apart so that `stage = stage(x)` does not hide the block.
        self.callables: dict[str, Any] = {}

    def assign(self, name: str, value: Any) -> None:
        self.values[name] = value
        if isinstance(value, CALLABLES):
            self.callables[name] = value
        elif value is None:
            self.callables.pop(name, None)

    def owner(self, name: str) -> "Environment | None":
        environment: Environment | None = self
        while environment and name not in environment.values:
            environment = environment.outer
        return environment

    def callable(self, name: str) -> Any:
        environment: Environment | None = self
        while environment:
            if name in environment.callables:
                return environment.callables[name]
            environment = environment.outer
        return None

    def names(self, *, callables: bool = False) -> list[str]:
        own = self.callables if callables else self.values
        return [*own, *(self.outer.names(callables=callables) if self.outer else ())]


class Definition:
    """A block, with the variables around it and its defaults."""

    def __init__(self, node: tree.Def, environment: Environment, defaults: dict[str, Any]) -> None:
        self.node, self.environment, self.defaults = node, environment, defaults
        self.name = node.name.name
        self.parameter_names = [parameter.name.name for parameter in node.parameters]


class Builtin:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function


class Instance:
    """What `shared(...)` gives. It becomes part of the network when it is first called."""

    def __init__(self, target: Operator | Definition, preset: "Call", scope: Any, in_loop: bool) -> None:
        self.target, self.preset, self.scope, self.in_loop = target, preset, scope, in_loop
        self.name: str | None = None
        self.shared: Shared | None = None


CALLABLES = (Definition, Instance, Operator, Builtin)


class Call(NamedTuple):
    """The values that a layer is called with. `node` is a call, arithmetic or a slice."""

    node: tree.Expression
    positional: list[Any]
    keywords: dict[str, Any]

    def keyword(self, name: str) -> tree.Keyword | None:
        return keyword_node(self.node, name)

    def span_of(self, place: int | str) -> Span:
        """The span of an argument's value, or failing that of the whole call."""
        return (argument_node(self.node, place) or self.node).span


def keyword_node(node: tree.Expression, name: str) -> tree.Keyword | None:
    return next((keyword for keyword in getattr(node, "keywords", ()) if keyword.key.name == name), None)


def argument_node(node: tree.Expression, place: int | str) -> "tree.Expression | None":
    """The expression for a keyword, or for a position counted from the end."""
    if isinstance(place, str):
        keyword = keyword_node(node, place)
        return keyword.value if keyword else None
    if isinstance(node, tree.Call) and -place <= len(node.arguments):
        is_spread = any(isinstance(argument, tree.Starred) for argument in node.arguments[place:])
        return None if is_spread else node.arguments[place]
    return None


def describe(value: Any) -> str:
    """A value as messages quote it."""
    if isinstance(value, Tensor):
        return "a tensor" if value.type.vague else f"a tensor {show_shape(value.shape)}"
    if isinstance(value, Port):
        return f"a tensor {show_shape(value.shape)}"
    if isinstance(value, Definition | Operator | Builtin):
        return f"`{value.name}` itself"
    if isinstance(value, Instance):
        return "a shared instance"
    if isinstance(value, Init):
        return "an init scheme"
    if value is ...:
        return "`...`"
    if isinstance(value, tuple | list):
        return _describe_sequence(value)
    return literal(value) if _is_scalar(value) else f"a {type(value).__name__}"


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
    return literal(items)


def holds_tensor(value: Any) -> bool:
    """Whether a value is a tensor, or a list, tuple or dict with one among its own items."""
    if type(value) in (list, tuple, dict):
        return any(type(item) is Tensor for item in (value.values() if type(value) is dict else value))
    return type(value) is Tensor


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | Poly)


def literal(value: Any) -> str:
    """A number, string, None, or a flat sequence of those, as a program would spell it."""
    if isinstance(value, str):
        return '"' + shorten(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, tuple | list):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return str(value)
