"""The base of the built-in operators, and records of the usual patterns' names."""

from functools import cached_property

from netdsl.operators.declaration import Keeps, Operator, Record
from netdsl.operators.record import Args
from netdsl.shapes.dims import Dim


class BuiltIn(Operator[Record]):
    """Declares the most common traits. The tests measure each operator against what it inherits here."""

    keeps: Keeps | None = "inputs"

    def macs(self, a: Record) -> Dim:
        return 0

    @cached_property
    def ignores_sizes(self) -> bool:  # type: ignore[override]
        """No elementwise operator here reads a size. A plugin's subclass may."""
        return self.is_built_in and self.mixes == ()


def declare(module: str, base: type, name: str, doc: str = "", **attributes: object) -> type:
    """One member of a family of operators, without a class statement."""
    return type(name, (base,), {"__module__": module, "__doc__": doc, "identity": f"{name}@1", **attributes})


class WidthArgs(Args):
    D: Dim


class TokenArgs(WidthArgs):
    T: Dim


class ChannelArgs(Args):
    C: Dim


class ImageArgs(ChannelArgs):
    H: Dim
    W: Dim
