"""The network while it is being built: widths may be open, and blocks still grow. `to_ir` freezes it."""

from typing import Any, NamedTuple, TypeAlias

from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Span
from netdsl.ir.names import labelled
from netdsl.operators.declaration import Operator, Weights
from netdsl.operators.record import Args
from netdsl.shapes.dims import Dim, Shape

DraftNode: TypeAlias = "OpStep | BlockStep | DraftLoop"


class DraftType:
    """Interned, so that comparing and hashing go by identity."""

    __slots__ = (
        "dtype",
        "extremes",
        "features",
        "form",
        "has_batch",
        "is_fixed",
        "is_unknown",
        "rank_choice",
        "shape",
        "unknowns",
    )

    def __init__(
        self,
        shape: Shape,
        dtype: str,
        features: int | None,
        has_batch: bool,
        rank_choice: int | None,
        is_unknown: bool,
    ) -> None:
        self.shape, self.dtype, self.features, self.has_batch = shape, dtype, features, has_batch
        #: Numbers the layer that left this rank open, if one did.
        self.rank_choice = rank_choice
        #: After an error the rank and dtype may be unknown. `shape` is then the batch and the last axis.
        self.is_unknown = is_unknown
        #: The least and greatest element, if those are known. Such a type is one tensor's, and not interned.
        self.extremes: tuple[Dim, ...] | None = None
        #: All of it but its sizes.
        self.form = len(shape), dtype, features, has_batch, rank_choice, is_unknown
        #: The names of the open widths in it.
        self.unknowns: tuple[str, ...] = ()
        #: Whether every size is a number, apart from a batch that is one free dimension.
        self.is_fixed = True
        for axis, dim in enumerate(shape):
            if not isinstance(dim, int) and (axis or not has_batch or dim.unknowns or not dim.lone_symbol):
                self.unknowns, self.is_fixed = (*self.unknowns, *dim.unknowns), False


class Tensor:
    """A value inside one block call. It crosses into or out of a block as a new Tensor with a `source`."""

    __slots__ = ("block", "name", "source", "step", "type", "used")

    def __init__(
        self, type: DraftType, block: "DraftBlock", step: "Step | None" = None, source: "Tensor | None" = None
    ) -> None:
        self.type, self.block, self.step, self.source = type, block, step, source
        #: The user's variable for it.
        self.name: str | None = None
        self.used = False

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def original(self) -> "Tensor":
        """The input, or the result of an operator, that it is on the other side of any blocks' edges."""
        tensor = self
        while tensor.source:
            tensor = tensor.source
        return tensor


class DraftOperation:
    """See `ir.nodes.Operation`. One that could not be solved may have no results."""

    __slots__ = (
        "args",
        "arguments",
        "block",
        "buffers",
        "given",
        "is_closed",
        "is_fixed",
        "merged_into",
        "operator",
        "ports",
        "results",
        "types",
        "weights",
    )

    def __init__(self, operator: Operator, args: Args, given: dict[str, int | str], ports: list[str]) -> None:
        self.operator, self.args, self.given, self.ports = operator, args, given, ports
        values = vars(args)
        self.arguments: dict[str, Any] = {name: values[name] for name in given if name in values}
        #: Whether it has no open width and no symbolic argument, and whether its types are fixed as well.
        self.is_closed = self.is_fixed = False
        self.results: list[str] = []
        self.types: list[DraftType] = []
        self.weights: Weights = {}
        self.buffers: Weights = {}
        self.block: DraftBlock | None = None
        #: An earlier operation that turned out to be the same, and stands for this one in the IR.
        self.merged_into: DraftOperation | None = None


class Frame(NamedTuple):
    """A block call or a loop iteration that was under way, for the notes of a diagnostic."""

    outer: "Frame | None"
    span: Span
    #: For a loop: the number of the iteration, and the loop's variable with its value.
    iteration: int | None = None
    variable: Span | None = None
    item: Any = None


class _Step:
    """One run of a layer; see `ir.nodes` for the fields."""

    __slots__ = ("frame", "inputs", "name", "outputs", "parent", "run", "shared", "site", "statement")

    def __init__(
        self, site: Site, parent: "DraftBlock", inputs: list[Tensor], statement: int, frame: Frame | None
    ) -> None:
        self.site, self.parent, self.statement, self.frame = site, parent, statement, frame
        self.inputs = inputs
        self.outputs: list[Tensor] = []
        self.name = ""
        self.run: int | None = None
        self.shared: Shared | None = None

    @property
    def span(self) -> Span:
        return self.site.span

    @property
    def path(self) -> str:
        prefix = (self.shared.owner if self.shared else self.parent).prefix
        return prefix + self.name if self.run is None else prefix + labelled(self.name, self.run)

    @property
    def is_reuse(self) -> bool:
        return self.shared is not None and self.shared.first is not self


class OpStep(_Step):
    __slots__ = ("operation",)
    operation: DraftOperation


class BlockStep(_Step):
    __slots__ = ("block",)
    block: "DraftBlock"


Step: TypeAlias = OpStep | BlockStep


class Shared(NamedTuple):
    """An instance that several steps call."""

    owner: "DraftBlock"
    first: Step


class DraftLoop(NamedTuple):
    iterations: list[list[DraftNode]]


class DraftBlock:
    """See `ir.nodes.Block`."""

    __slots__ = ("arguments", "body", "borrowed", "members", "name", "parameters", "prefix", "results")

    def __init__(self, name: str, prefix: str, arguments: dict[str, Any]) -> None:
        self.name, self.prefix, self.arguments = name, prefix, arguments
        self.parameters: list[Tensor] = []
        self.body: list[DraftNode] = []
        self.results: list[Tensor] = []
        self.members: list[Step] = []
        self.borrowed: list[Shared] = []
