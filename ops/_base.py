"""The base class of the built-in operators, and records for the dimensions that many patterns name."""

from functools import cached_property

from netdsl.operators import traits
from netdsl.operators.declaration import Keeps, Operator, Record
from netdsl.operators.lowering import Port
from netdsl.operators.positions import Keys, Reads, SamePosition
from netdsl.operators.record import Args
from netdsl.shapes.dims import Dim, Poly


class BuiltIn(Operator[Record]):
    """Declares the most common traits. The tests measure each operator against what it inherits here."""

    keeps: Keeps | None = "inputs"

    def macs(self, a: Record) -> Dim:
        return 0

    def reads(self, a: Record) -> Reads | None:
        """What follows from the traits for generation. Running state means that training reads more."""
        assert isinstance(a, Args)
        if not self.is_built_in or not self.reads_values or a.crosses_batch or self.buffers(a):
            return None
        values = [vars(a)[port.name] for port in self.declared.inputs]
        ports = [port for value in values for port in ([value] if isinstance(value, Port) else value or ())]
        if ports and self.declares("cached"):
            time = ports[0].shape[1] if ports[0].rank == 3 else None
            is_causal = isinstance(time, Poly) and traits.causal(self, a, time) is True
            return Keys(causal=True) if is_causal else None
        if (mixed := traits.mixes(self, a)) is None:
            return None
        is_local = all(axis % port.rank >= 2 for port in ports if port.has_batch for axis in mixed)
        return SamePosition() if is_local else None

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
