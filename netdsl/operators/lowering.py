"""How an operator names its torch code: a small expression tree that the code generator prints.

A target is a name from torch (`"nn.Linear"`, `"F.gelu"`, `"torch.cat"`), a definition in a source file
relative to the declaring file (`"impl/dense.py:GatedFeedForward"`), or a class or function itself. The
source of the last two is copied into the generated file, and a keyword that equals the default there is
left out.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from netdsl.shapes.dims import Shape

Target: TypeAlias = str | Callable[..., Any]


class Port(NamedTuple):
    """An input tensor, as an operator's methods see it."""

    shape: Shape
    dtype: str
    #: The axis that holds the features, if that is known.
    features: int | None
    #: Its position among the layer's input tensors.
    slot: int

    @property
    def rank(self) -> int:
        return len(self.shape)


class Unless(NamedTuple):
    value: Any
    default: Any


class Lowering(NamedTuple):
    form: str
    target: Target
    args: tuple[Any, ...]
    keywords: dict[str, Any]


def new(target: Target, /, *args: Any, **keywords: Any) -> Lowering:
    """A submodule. It is called with the layer's tensors: required ports in order, optional ones by name."""
    return Lowering("new", target, args, keywords)


def call(target: Target, /, *args: Any, **keywords: Any) -> Lowering:
    """A function call in `forward`. Arguments may be ports, free dimensions and other expressions."""
    return Lowering("call", target, args, keywords)


def method(tensor: Port | Lowering, name: str, /, *args: Any, **keywords: Any) -> Lowering:
    return Lowering("method", name, (tensor, *args), keywords)


def infix(left: Any, sign: str, right: Any) -> Lowering:
    return Lowering("infix", sign, (left, right), {})


def negate(operand: Port | Lowering) -> Lowering:
    return Lowering("negate", "-", (operand,), {})


def subscript(tensor: Port | Lowering, *items: Any) -> Lowering:
    """`tensor[items]`, where an item is a dimension, a slice, None or `...`."""
    return Lowering("subscript", "", (tensor, *items), {})


def reference(target: Target) -> Lowering:
    """A name used as a value, such as `torch.float32` or `F.silu`."""
    return Lowering("reference", target, (), {})


def unless(value: Any, default: Any) -> Unless:
    """A keyword's value, left out of the generated code where it is torch's default."""
    return Unless(value, default)


def split(expression: Any, leaves: list[Any]) -> object:
    """Returns a hashable outline of an expression, and appends the plain values in it to `leaves`.

    Expressions with equal outlines print as the same code, but for those values.
    """
    if isinstance(expression, Port):
        return expression.slot
    if isinstance(expression, Lowering):
        if expression.form == "new":
            leaves.extend(v.value if isinstance(v, Unless) else v for v in _operands(expression))
            parts: tuple[object, ...] = (len(expression.args),)
        else:
            parts = tuple([split(operand, leaves) for operand in _operands(expression)])
        return expression.form, expression.target, tuple(expression.keywords), parts
    if isinstance(expression, Unless):
        leaves.append(expression.value)
        return "unless"
    if isinstance(expression, slice):
        bounds = (expression.start, expression.stop, expression.step)
        return "slice", *[None if bound is None else split(bound, leaves) for bound in bounds]
    if isinstance(expression, tuple | list):
        return type(expression), *[split(item, leaves) for item in expression]
    leaves.append(expression)
    return "leaf"


def _operands(expression: Lowering) -> Iterator[Any]:
    yield from expression.args
    yield from expression.keywords.values()
