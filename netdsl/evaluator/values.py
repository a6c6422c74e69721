"""The compile-time values that Python has no type for, and the variables that hold values."""

from collections.abc import Callable
from typing import Any

from netdsl.builder.drafts import Tensor
from netdsl.builder.requests import SharedLayer
from netdsl.operators.declaration import Operator
from netdsl.syntax import tree


class Environment:
    __slots__ = ("callables", "outer", "read_inside", "values")

    def __init__(self, outer: "Environment | None" = None) -> None:
        self.outer = outer
        self.values: dict[str, Any] = {}
        # Kept apart so that `stage = stage(x)` does not hide the block.
        self.callables: dict[str, Any] = {}
        #: The names that blocks inside have looked for here. Assigning to one changes what those do.
        self.read_inside: set[str] = set()

    def assign(self, name: str, value: Any) -> None:
        self.values[name] = value
        if isinstance(value, CALLABLES):
            self.callables[name] = value
        elif value is None:
            self.callables.pop(name, None)

    def owner(self, name: str) -> "Environment | None":
        environment: Environment | None = self
        while environment and name not in environment.values:
            if environment := environment.outer:
                environment.read_inside.add(name)
        return environment

    def callable(self, name: str) -> Any:
        environment: Environment | None = self
        while environment:
            if name in environment.callables:
                return environment.callables[name]
            if environment := environment.outer:
                environment.read_inside.add(name)
        return None

    def names(self, *, callables: bool = False) -> list[str]:
        own = self.callables if callables else self.values
        return [*own, *(self.outer.names(callables=callables) if self.outer else ())]


class Definition:
    """A block, with the variables around it and its defaults."""

    def __init__(
        self,
        node: tree.Def,
        environment: Environment,
        defaults: dict[str, Any],
        run: "Callable[[Definition, dict[str, Any]], Any] | None" = None,
    ) -> None:
        """`run` takes the place of its body. It is given the arguments."""
        self.node, self.environment, self.defaults, self.run = node, environment, defaults, run
        self.name = node.name.name
        self.description = f"`{self.name}` itself"
        self.parameter_names = [parameter.name.name for parameter in node.parameters]


class Builtin:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function, self.description = name, function, f"`{name}` itself"


class Instance:
    """What `shared(...)` gives."""

    description = "a shared instance"

    def __init__(self, target: Operator | Definition, layer: SharedLayer) -> None:
        self.target, self.layer = target, layer


class OnDemand:
    """Results of a block that it computes only if its caller reads them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors


CALLABLES = (Definition, Instance, Operator, Builtin)


def holds_tensor(value: Any) -> bool:
    """Whether a value is a tensor, or a list, tuple or dict with one among its own items."""
    if type(value) in (list, tuple, dict):
        return any(type(item) is Tensor for item in (value.values() if type(value) is dict else value))
    return type(value) is Tensor
