"""The operator behind an `extern` declaration: a torch module that the caller supplies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Lowering, Port, new
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Poly, Shape, substitute

#: Among the sizes of a `Signature`: any one size, and any run of axes.
ANY_SIZE, ANY_AXES = "_", "..."


class Signature(NamedTuple):
    """The type of one tensor. The symbols in its sizes are bound afresh by each call."""

    #: None is the compute dtype.
    dtype: str | None
    sizes: tuple[Dim | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype or ''}[{', '.join(map(str, self.sizes))}]"


class Extern(Operator[Args]):
    """Its shapes are taken on trust. It declares no weights, costs or causality, so those are unknown."""

    def __init__(self, name: str, inputs: Mapping[str, Signature], outputs: Sequence[Signature]) -> None:
        """Each symbol must be a size by itself in some input, and `ANY_AXES` in an output needs it in one."""
        self.identity, self.inputs = f"{name}@1", inputs
        names = [f"out{at}" for at in range(len(outputs))] if len(outputs) > 1 else ["out"]
        self.outputs = dict(zip(names, outputs, strict=True))
        # A port is an attribute of the layer's record, where some names have a meaning.
        taken = {*dir(Args), *Args.__annotations__, *names} - {"x", "B"}
        self._ports = {f"{name}_" if name in taken else name: each for name, each in inputs.items()}
        sides = (
            ", ".join(f"{name}[*]:{each.dtype or 'compute'}" for name, each in side.items())
            for side in (self._ports, self.outputs)
        )
        self.ports = " -> ".join(sides)

    @property
    def declaration(self) -> str:
        inputs = ", ".join(f"{name}: {signature}" for name, signature in self.inputs.items())
        return f"extern {self.name}({inputs}) -> {', '.join(map(str, self.outputs.values()))}"

    def solve(self, a: Args, rules: Rules) -> None:
        bound: dict[str, Dim] = {}
        between: Shape | None = None
        sized: list[tuple[str, Port, dict[int, Dim]]] = []
        for name, signature in self._ports.items():
            port, sizes = vars(a)[name], list(signature.sizes)
            if ANY_AXES in sizes:
                at, spare = sizes.index(ANY_AXES), max(0, port.rank - len(sizes) + 1)
                between = port.shape[at : at + spare] if between is None else between
                sizes[at : at + 1] = [ANY_SIZE] * len(between)
            what = f"`{self.name}` declares `{name}` as {signature}"
            if port.rank != len(sizes):
                rules.offer_rank(port, len(sizes))
                rules.refuse(f"{what}, but it has {port.rank} axes")
            for axis, size in enumerate(between if between and ANY_AXES in signature.sizes else ()):
                rules.equal(port.shape[at + axis], size, f"{what}, but axis {at + axis} is {{0}}, not {{1}}")
            wanted = {axis: size for axis, size in enumerate(sizes) if not isinstance(size, str)}
            sized.append((what, port, wanted))
            for axis, size in wanted.items():
                if isinstance(size, Poly) and size.lone_symbol:
                    bound.setdefault(size.lone_symbol, port.shape[axis])
        for what, port, wanted in sized:
            for axis, size in wanted.items():
                message = f"{what}, but axis {axis} is {{0}}, not {{1}}"
                rules.equal(port.shape[axis], substitute(size, bound), message)
        shapes = [self._shape(signature, bound, between or (), rules) for signature in self.outputs.values()]
        vars(a).update(zip(self.outputs, shapes, strict=True))
        batches = [port.shape[:1] for _, port, _ in sized if port.has_batch]
        a.features = None
        a.has_batch = bool(batches) and all(shape[:1] in batches for shape in shapes if shape)

    def _shape(self, signature: Signature, bound: dict[str, Dim], between: Shape, rules: Rules) -> Shape:
        shape: list[Dim] = []
        for size in signature.sizes:
            if isinstance(size, str):
                shape += between
            else:
                shape.append(substitute(size, bound))
                rules.at_least(shape[-1], 1, f"`{self.name}` would give an axis of size {{0}}")
        return tuple(shape)

    def torch(self, a: Args) -> Lowering:
        """The generated model holds the supplied module in this one's place."""
        return new("nn.Identity")
