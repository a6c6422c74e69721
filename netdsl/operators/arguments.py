"""The types of an operator's compile-time arguments. Each checks a value and describes itself."""

from collections.abc import Callable, Sequence
from enum import Enum
from math import inf, isfinite
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Never, TypeAlias, TypeVar, overload

from netdsl import limits
from netdsl.shapes.dims import Dim, Poly, Shape

Value = TypeVar("Value")
#: A condition on a layer's other arguments, in words and as a test.
Condition: TypeAlias = tuple[str, Callable[[Any], object]]


class Marker(Enum):
    REQUIRED = "required"
    INFERRED = "inferred"


REQUIRED = Marker.REQUIRED
INFERRED = Marker.INFERRED
#: In the subscript of `x[:, index]`, this stands for the next of the tensors that are passed beside it.
TENSOR_INDEX = "index"


class Needs(NamedTuple):
    """When an argument has an effect: `holds(a)` tests it, and `text` says it (`rope=True`)."""

    text: str
    holds: Callable[[Any], object]


def when(**settings: bool | str | tuple[str, ...]) -> Condition:
    """The `needs` that any of these settings meets: `when(rope=True)`, `when(norm=("rms", "l2"))`."""
    options = {name: value if isinstance(value, tuple) else (value,) for name, value in settings.items()}
    words = [f"{name}={' or '.join(map(literal, values))}" for name, values in options.items()]
    return " or ".join(words), lambda a: any(vars(a)[name] in values for name, values in options.items())


def literal(value: object) -> str:
    """A number, string, None, or a sequence of those, as a program would write it."""
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, tuple | list):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return str(value)


class Argument:
    """One argument. A default of None makes it optional, and passing None is then the same as omitting it.

    `needs=("rope=True", lambda a: a.rope)` makes it an error to pass an argument that would be ignored.
    `alias` is a second keyword for it. `sample` lists the values that conformance tests try.
    """

    type = "value"
    #: Takes all remaining positional values, as a tuple.
    variadic = False
    #: Takes all the keywords that name nothing else, as a dict.
    collects_keywords = False
    #: May hold widths that are inferred later. They are plain ints by the time that `torch` sees them.
    symbolic = False
    #: May hold free dimensions, which only a function call can be given.
    runtime = False
    #: The strings that it takes, if it takes only some.
    words: Sequence[str] = ()

    def __init__(
        self,
        name: str,
        default: object,
        help: str,
        *,
        needs: Condition | None = None,
        alias: str | None = None,
        sample: Sequence[object] = (),
    ) -> None:
        self.name, self.default, self.help, self.alias, self.sample = name, default, help, alias, sample
        self.needs = Needs(*needs) if needs else None
        #: The name in the port pattern that this argument gives a value to.
        self.dim: str | None = None

    def __str__(self) -> str:
        if self.collects_keywords:
            return f"**{self.name}"
        name = f"*{self.name}" if self.variadic else self.name
        if self.default is REQUIRED:
            return name
        if self.default is INFERRED or self.variadic:
            return f"{name}?"
        return f"{name}={literal(self.default)}"

    def named(self, name: str, needs: Condition | None) -> "Argument":
        """A copy for one record, since several may share a field."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), name=name, needs=self.needs or (needs and Needs(*needs)))
        return copy

    @property
    def constraints(self) -> str:
        return ""

    def accepts(self, value: Any) -> bool:
        return True

    def normalize(self, value: Any) -> Any:
        """The accepted value in the form that the operator's methods see."""
        return value


#: In a list of arguments, those after this one are keyword-only.
KEYWORD_ONLY = Argument("*", None, "")


class Field(Argument, Generic[Value]):
    """An argument whose values have a known type. In a record it is a read-only attribute of that type."""

    @overload
    @classmethod
    def field(cls, default: None, help: str, *rest: Any, **options: Any) -> "Field[Value | None]": ...
    @overload
    @classmethod
    def field(
        cls, default: object, help: str, *, words: Sequence[str], **options: Any
    ) -> "Field[Value | str]": ...
    @overload
    @classmethod
    def field(cls, default: object, help: str, *rest: Any, **options: Any) -> "Field[Value]": ...
    @classmethod
    def field(cls, default: object, help: str, *rest: Any, **options: Any) -> "Field[Any]":
        """The argument without its name, which is that of the attribute."""
        return cls("", default, help, *rest, **options)

    if TYPE_CHECKING:

        def __get__(self, a: object, owner: object) -> Value: ...

        def __set__(self, a: object, value: Never) -> None: ...

    else:
        __class_getitem__ = classmethod(GenericAlias)  # Cheaper than that of `Generic`.


class Flag(Field[bool]):
    type = "bool"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, bool)


class Text(Field[str]):
    type = "string"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str)


class Choice(Field[str]):
    type = "string"

    def __init__(self, name: str, default: object, help: str, among: Sequence[str], **options: Any) -> None:
        super().__init__(name, default, help, **options)
        self.words = among

    @property
    def constraints(self) -> str:
        return "one of " + ", ".join(map(literal, self.words))

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.words


class Float(Field[float]):
    """A finite number. `low` and `high` are inclusive bounds; `above` and `below` are exclusive."""

    type = "float"

    def __init__(
        self,
        name: str,
        default: object,
        help: str,
        *,
        low: float = -inf,
        high: float = inf,
        above: float = -inf,
        below: float = inf,
        **options: Any,
    ) -> None:
        super().__init__(name, default, help, **options)
        self.low, self.high, self.above, self.below = low, high, above, below

    @property
    def constraints(self) -> str:
        bounds = {"at least": self.low, "above": self.above, "at most": self.high, "below": self.below}
        return " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if isfinite(bound))

    def accepts(self, value: Any) -> bool:
        number = type(value) in (int, float)
        return number and self.low <= value <= self.high and self.above < value < self.below

    def normalize(self, value: Any) -> Any:
        return float(value)


class IntKind(Field[Value]):
    """The base of the kinds that take ints within bounds, or one of `words`."""

    type = "int"

    def __init__(
        self,
        name: str,
        default: object,
        help: str,
        *,
        low: int = 1,
        high: int = limits.SIZE,
        words: Sequence[str] = (),
        dim: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name, default, help, **options)
        self.low, self.high, self.words, self.dim = low, high, words, dim

    @property
    def constraints(self) -> str:
        return f"from {self.low:,} to {self.high:,}" + "".join(f', or "{word}"' for word in self.words)

    def accepts(self, value: Any) -> bool:
        return self.accepts_number(value) or (isinstance(value, str) and value in self.words)

    def accepts_number(self, value: Any) -> bool:
        if isinstance(value, Poly):
            return self.symbolic
        return type(value) is int and self.low <= value <= self.high


class Int(IntKind[int]):
    """An int that is known when the layer runs."""


class Size(IntKind[Dim]):
    """A width. It may be open while the layer is solved; with the default INFERRED it may be omitted."""

    symbolic = True


class Extent(Size):
    """A size that may also depend on free dimensions, such as the target of a resize."""

    runtime = True


class Spatial(IntKind[int | tuple[int, ...]]):
    """An int for every spatial axis, or a tuple with one for each. `Rules.per_axis` expands it."""

    type = "int or tuple of ints"

    def accepts(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return bool(value) and all(map(self.accepts_number, value))
        return super().accepts(value)

    def normalize(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value


class _Variadic(IntKind[Value]):
    type = "ints"
    variadic = True

    def accepts(self, value: Any) -> bool:
        items = value if isinstance(value, tuple | list) else (value,)
        return len(items) <= 2 * limits.RANK and all(map(self.accepts_number, items))

    def normalize(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, tuple | list) else (value,)


class Ints(_Variadic[tuple[int, ...]]):
    """The remaining positional ints, or one tuple of them."""


class Extents(_Variadic[Shape]):
    """Like `Ints`, for sizes that may be open or depend on free dimensions."""

    symbolic = True
    runtime = True
