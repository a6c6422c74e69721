"""How an operator names its torch code: a small expression tree that the code generator prints.

A target is a name from torch (`"nn.Linear"`, `"F.gelu"`, `"torch.cat"`), a definition in a source file
relative to the declaring file (`"impl/dense.py:GatedFeedForward"`), or a class or function itself. The
source of the last two is copied into the generated file, and a keyword that equals the default there is
left out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from netdsl.shapes.dims import Shape

Target: TypeAlias = str | Callable[..., Any]


#: How tightly an expression binds, in Python and in a program.
ANY, COMPARISON, OR, XOR, AND, SUM, PRODUCT, SIGN, POWER, ATOM = range(10)
_LEFT_TO_RIGHT = {"|": OR, "^": XOR, "&": AND, "+": SUM, "-": SUM}
_LEFT_TO_RIGHT |= dict.fromkeys(("*", "/", "//", "%", "@"), PRODUCT)


def precedences(sign: str) -> tuple[int, int, int]:
    """That of `left sign right`, and what each side needs to go without parentheses."""
    if level := _LEFT_TO_RIGHT.get(sign):
        return level, level, level + 1
    if sign in ("==", "!=", "<", "<=", ">", ">="):
        return COMPARISON, SUM, SUM
    return (POWER, ATOM, SIGN) if sign == "**" else (ANY, ATOM, ATOM)


class Port(NamedTuple):
    """An input tensor, as an operator's methods see it."""

    shape: Shape
    dtype: str
    #: The axis that holds the features, if that is known.
    features: int | None
    #: Its position among the layer's input tensors.
    slot: int
    #: Whether axis 0 is the batch; see `netdsl.operators.axes`.
    has_batch: bool = True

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
    keywords: tuple[tuple[str, Any], ...] = ()


def new(target: Target, /, *args: Any, **keywords: Any) -> Lowering:
    """A submodule. It is called with the layer's tensors: required ports in order, optional ones by name.

    Inside another `new` it is a constructor argument. Inside any other expression it stands for the result
    of that call; a layer has at most one such submodule.
    """
    return Lowering("new", target, args, tuple(keywords.items()))


def call(target: Target, /, *args: Any, **keywords: Any) -> Lowering:
    """A function call in `forward`. Arguments may be ports, free dimensions and other expressions."""
    return Lowering("call", target, args, tuple(keywords.items()))


def method(tensor: Port | Lowering, name: str, /, *args: Any, **keywords: Any) -> Lowering:
    return Lowering("method", name, (tensor, *args), tuple(keywords.items()))


def infix(left: Any, sign: str, right: Any) -> Lowering:
    return Lowering("infix", sign, (left, right))


def negate(operand: Port | Lowering) -> Lowering:
    return Lowering("negate", "-", (operand,))


def invert(operand: Port | Lowering) -> Lowering:
    return Lowering("negate", "~", (operand,))


def subscript(tensor: Port | Lowering, *items: Any) -> Lowering:
    """`tensor[items]`, where an item is a dimension, a slice, None or `...`."""
    # These two decide which axes the other items cut, so they are part of the code and never parameters.
    fixed = [
        Lowering("literal", "None" if item is None else "...", ()) if item in (None, ...) else item
        for item in items
    ]
    return Lowering("subscript", "", (tensor, *fixed))


def reference(target: Target) -> Lowering:
    """A name used as a value, such as `torch.float32` or `F.silu`."""
    return Lowering("reference", target, ())


def unless(value: Any, default: Any) -> Unless:
    """A keyword's value, left out of the generated code where it is torch's default."""
    return Unless(value, default)
