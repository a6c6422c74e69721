"""What an operator's `solve` method may ask of the checker."""

from collections.abc import Mapping
from typing import NamedTuple, NoReturn, Protocol

from netdsl.operators.lowering import Port
from netdsl.shapes.dims import Dim


class Advice(NamedTuple):
    """A suggested fix. The checker offers its edit only after seeing that it removes the error."""

    text: str
    #: Arguments to set on the layer's call; None removes one.
    arguments: Mapping[str, object] | None = None
    #: A layer to run beforehand, such as `flatten()`, on the input with this `Port.slot`.
    insert: str | None = None
    slot: int = 0
    #: A layer to run afterwards, together with `arguments`.
    then: str | None = None
    #: A layer to run in place of this one. "" removes it.
    instead: str | None = None
    #: A number in the call, and what to write for its magnitude.
    number: tuple[float, str] | None = None


class Written(NamedTuple):
    """In advice for a variadic argument: one of its present items, as the program spells it."""

    place: int


class Rules(Protocol):
    """States conditions on a layer's dimensions.

    A dimension may be an int, a formula of free dimensions, or a width that is inferred later, so `solve`
    states conditions here and never compares dimensions itself. A condition on free dimensions becomes a
    requirement, and one on open widths helps to infer them. In a `message`, `{0}` and `{1}` are the two
    dimensions. `argument` names the argument to blame: the checker then finds its nearest valid values.
    """

    #: The program's compute dtype.
    dtype: str

    def equal(self, left: Dim, right: Dim, message: str, argument: str | None = None) -> None: ...

    def at_least(self, value: Dim, bound: Dim, message: str, argument: str | None = None) -> None: ...

    def multiple(self, value: Dim, divisor: Dim, message: str, argument: str | None = None) -> None: ...

    def quotient(self, value: Dim, divisor: Dim, message: str, argument: str | None = None) -> Dim:
        """`value / divisor`, which must leave no remainder. Unlike `//` it takes any divisor."""

    def proves(self, value: Dim, bound: Dim) -> bool:
        """Whether the requirements so far show that `value >= bound`. It adds none."""

    def unknown(self, what: str) -> Dim:
        """A new dimension of at least 1, for the rest of the program to decide."""

    def prefer(self, dim: Dim, value: Dim) -> None:
        """Gives `dim` this value if the rest of the program leaves it open."""

    def known(self, dim: Dim, what: str) -> int:
        """The dimension as an int. It is an error if it is still open, or depends on a free dimension."""

    def rank(self, port: Port, *ranks: int) -> None:
        """Requires one of these ranks. A `reshape` that left its rank open takes the first."""

    def offer_rank(self, port: Port, rank: int) -> None:
        """To be called before refusing a rank: a `reshape` that left its own open takes this one instead."""

    def open_rank(self, listed: int) -> int:
        """The rank of this layer's result: `listed`, unless what follows requires a higher one."""

    def axis(self, port: Port, argument: str, value: int | None = None, *, batch: bool = False) -> int:
        """An axis argument (or `value`, an item of it) counted from 0. The batch needs `batch=True`."""

    def is_batch(self, size: Dim) -> bool:
        """Whether it is the size of an input's batch."""

    def extremes(self, port: Port) -> tuple[Dim, ...] | None:
        """The elements of an int tensor that may be its least or greatest, if known at compile time."""

    def table(self, port: Port) -> object:
        """The `out_table` of the layer that gave this tensor."""

    def index_within(self, port: Port, size: Dim, *, from_end: bool = False, but: int | None = None) -> None:
        """Requires the `extremes` of indices to be below `size`, or to be `but`. Others are left to torch."""

    def constant(self, port: Port) -> None:
        """Requires a tensor that reads no input, weight or free dimension."""

    def per_axis(self, argument: str, axes: int) -> tuple[int, ...]:
        """A `Spatial` argument as a tuple with one item for each of `axes` axes."""

    def infer(self, argument: str, value: object) -> None:
        """Records the value that says outright what an omitted or partial argument left to be inferred."""

    def given(self, argument: str) -> bool:
        """Whether the call passes this argument."""

    def refuse(
        self,
        message: str,
        *,
        code: str = "E_CONSTRAINT",
        argument: str | None = None,
        advice: Advice | str | None = None,
    ) -> NoReturn: ...

    def warn(self, code: str, message: str, advice: Advice | str | None = None) -> None: ...
