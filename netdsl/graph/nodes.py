"""The parts of a network. The checker fills them in; every later stage only reads them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from netdsl.diagnostics.source import Span
from netdsl.operators.declaration import Operator, Weights
from netdsl.operators.record import Args
from netdsl.shapes.dims import Shape, is_open
from netdsl.syntax import tree

Node: TypeAlias = "Step | Loop"


class TensorType:
    """Shared between tensors, so that comparing and hashing go by identity."""

    __slots__ = ("dtype", "features", "is_open", "rank_choice", "shape", "vague")

    def __init__(
        self, shape: Shape, dtype: str, features: int | None, rank_choice: int | None, vague: bool
    ) -> None:
        self.shape, self.dtype, self.features = shape, dtype, features
        #: Numbers the layer that left this rank open, if one did.
        self.rank_choice = rank_choice
        #: After an error the rank and dtype may be lost. `shape` is then the batch and the last axis.
        self.vague = vague
        self.is_open = any(map(is_open, shape))


class Tensor:
    """A value inside one block call. It crosses into or out of a block as a new Tensor with a `source`."""

    __slots__ = ("block", "name", "source", "step", "type", "used")

    def __init__(
        self, type: TensorType, block: "Block", step: "Step | None" = None, source: "Tensor | None" = None
    ) -> None:
        self.type, self.block, self.step, self.source = type, block, step, source
        #: The user's variable for it.
        self.name: str | None = None
        self.used = False

    @property
    def shape(self) -> Shape:
        return self.type.shape


class Operation:
    """An operator with its arguments and shapes. Layers that agree in all of those share one."""

    __slots__ = (
        "args",
        "arguments",
        "block",
        "buffers",
        "given",
        "operator",
        "ports",
        "results",
        "types",
        "weights",
    )

    def __init__(self, operator: Operator, args: Args, given: dict[str, int | str], ports: list[str]) -> None:
        self.operator, self.args = operator, args
        #: How the call passed each argument: by its keyword, or its position counted from the end.
        self.given = given
        #: What to write to make this layer again: the values that the call gave, and the inferred ones.
        #: Unlike `args`, it is out of the reach of the operator's `solve`.
        self.arguments: dict[str, Any] = {name: vars(args)[name] for name in given}
        #: The port of each input, and the name and type of each result.
        self.ports = ports
        self.results: list[str] = []
        self.types: list[TensorType] = []
        self.weights: Weights = {}
        self.buffers: Weights = {}
        #: What a composite expands to.
        self.block: Block | None = None


class Frame(NamedTuple):
    """A block call or a loop iteration that was under way."""

    outer: "Frame | None"
    span: Span
    loop: tree.For | None = None
    iteration: int = 0
    item: Any = None


class Step:
    """One run of a layer: an operator (`operation`) or a block (`callee`)."""

    __slots__ = (
        "callee",
        "frame",
        "inputs",
        "name",
        "node",
        "operation",
        "outputs",
        "parent",
        "run",
        "shared",
        "statement",
    )

    def __init__(
        self,
        name: str,
        run: int | None,
        node: "tree.Expression",
        parent: "Block",
        inputs: list[Tensor],
        statement: int,
        frame: Frame | None,
    ) -> None:
        self.name, self.node, self.parent, self.inputs, self.frame = name, node, parent, inputs, frame
        #: The run count of a layer inside loops.
        self.run = run
        #: Equal for the layers that one run of a statement made.
        self.statement = statement
        self.outputs: list[Tensor] = []
        self.operation: Operation | None = None
        self.callee: Block | None = None
        #: The shared instance that it calls, if it calls one.
        self.shared: Shared | None = None

    @property
    def span(self) -> Span:
        return self.node.span

    @property
    def label(self) -> str:
        return self.name if self.run is None else f"{self.name}.{self.run}"

    @property
    def path(self) -> str:
        """The prefix of its state-dict keys. Inside a composite it is relative to the composite."""
        return (self.shared.owner if self.shared else self.parent).prefix + self.label

    @property
    def block(self) -> "Block | None":
        """The steps inside it: those of the user's block, or of the composite."""
        return self.operation.block if self.operation else self.callee

    @property
    def is_repeat(self) -> bool:
        """Whether an earlier step brought in its weights already."""
        return self.shared is not None and self.shared.first is not self


class Shared(NamedTuple):
    """An instance that several steps call."""

    owner: "Block"
    first: Step


class Loop(NamedTuple):
    span: Span
    iterations: list[list[Node]]


class Block:
    """One call of a block, or the whole network. It is closed: all it reads is among its `parameters`."""

    __slots__ = ("arguments", "body", "borrowed", "members", "name", "parameters", "prefix", "results")

    def __init__(self, name: str, prefix: str, arguments: dict[str, Any]) -> None:
        self.name, self.prefix = name, prefix
        #: The compile-time values that it was called with.
        self.arguments = arguments
        self.parameters: list[Tensor] = []
        self.body: list[Node] = []
        self.results: list[Tensor] = []
        #: The steps whose modules it owns: its own, and the first call of each shared instance made in it.
        self.members: list[Step] = []
        #: The shared instances of outer blocks that it calls.
        self.borrowed: list[Shared] = []


def steps_in(body: Iterable[Node]) -> Iterator[Step]:
    """The steps of a body in order, with its loops unrolled."""
    for node in body:
        if isinstance(node, Step):
            yield node
        else:
            for iteration in node.iterations:
                yield from steps_in(iteration)


def layers_in(block: Block, prefix: str = "", *, repeats: bool = True) -> Iterator[tuple[str, Operation]]:
    """Every primitive layer under a block, with its path. `repeats=False` visits a shared one once."""
    for step in steps_in(block.body) if repeats else block.members:
        if step.callee:
            yield from layers_in(step.callee, prefix, repeats=repeats)
        elif step.block:
            yield from layers_in(step.block, f"{prefix}{step.path}.", repeats=repeats)
        elif step.operation:
            yield prefix + step.path, step.operation
