"""The record of one layer: its arguments, its inputs, and what the operator derives from them."""

from collections.abc import Iterator
from typing import Generic, Literal, TypeVar

from netdsl.operators.arguments import KEYWORD_ONLY, Argument, Condition
from netdsl.operators.lowering import Port
from netdsl.shapes.dims import Dim, Shape


class Args:
    """One layer's values, as attributes: its arguments, its input ports, and the names of its pattern.

    `solve` adds what it derives. Dimensions among those are resolved when the whole program is.

    A subclass gives them types. Its fields (`bias = Flag.field(True, "...")`) are the operator's arguments,
    with those of base classes first; `_ = KEYWORD_ONLY` applies to the rest of its own class. Its
    annotations (`D: Dim`) are the ports, the pattern's names and what `solve` derives.
    """

    #: The usual names of the first input and of its batch, and the axes that `...` matched.
    x: Port
    B: Dim
    between: Shape
    #: `solve` sets this for the output `out[*]`.
    out: Shape
    #: `solve` may set these, to override the pattern's dtype and the operator's attributes for one layer.
    out_dtype: str | None = None
    #: The least and greatest element of an int result, if they are known; see `Rules.index_within`.
    out_extremes: tuple[Dim, ...] | None = None
    #: All its elements, as nested tuples or ranges, if the program lists them.
    out_table: object = None
    features: int | None
    works_on: Literal["last", "channels"] | None
    mixes: tuple[int, ...] | None
    #: For `solve` to set, if it breaks the batch's usual rules; see `netdsl.operators.axes`.
    has_batch: bool | None = None
    crosses_batch: bool = False
    #: True for a shared layer whose calls need different modules. `torch` should then give one that takes any
    #: size and rank that it can, with or without the optional inputs.
    for_any_input: bool = False

    def __init__(self, /, **values: object) -> None:
        self.__dict__ = values

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


Part = TypeVar("Part", bound=Args)


class Group(Generic[Part]):
    """Another record's arguments, placed among a record's own: `rotary = Group(RotaryArgs)`.

    `a.rotary` is the same layer, seen as that record. `needs` is for its arguments that have none.
    """

    def __init__(self, record: type[Part], needs: Condition | None = None) -> None:
        self.record, self.needs = record, needs

    def __get__(self, a: Args, owner: type) -> Part:
        part = self.record()
        part.__dict__ = a.__dict__
        return part


def arguments_of(record: type[Args]) -> tuple[Argument, ...]:
    """A record's fields, as an operator would list them in `arguments`."""
    # An override keeps the place of the field that it replaces.
    fields = {argument.name: (argument, is_keyword) for argument, is_keyword in _fields(record, None)}
    positional = [argument for argument, is_keyword in fields.values() if not is_keyword]
    keywords = [argument for argument, is_keyword in fields.values() if is_keyword]
    return (*positional, KEYWORD_ONLY, *keywords) if keywords else tuple(positional)


def _fields(record: type, needs: Condition | None) -> Iterator[tuple[Argument, bool]]:
    """Each argument, and whether it is keyword-only."""
    for base in record.__bases__:
        if base is not Args and issubclass(base, Args):
            yield from _fields(base, needs)
    is_keyword = False
    for name, value in vars(record).items():
        if value is KEYWORD_ONLY:
            is_keyword = True
        elif isinstance(value, Argument):
            yield value.named(name, needs), is_keyword
        elif isinstance(value, Group):
            yield from _fields(value.record, value.needs or needs)
