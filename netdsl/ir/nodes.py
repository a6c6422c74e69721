"""The nodes of the IR.

A block is a list of calls in single-assignment form: each value is a parameter of the block or the output of
one call, and is read only later in that block. Nodes are tuples, so they cannot change, and they compare by
identity, so they can be the keys of an analysis.
"""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Span
from netdsl.ir.names import labelled
from netdsl.operators.declaration import Operator
from netdsl.operators.record import Args
from netdsl.shapes.dims import Shape

Node: TypeAlias = "OpCall | BlockCall | Loop"
Body: TypeAlias = "tuple[Node, ...]"
_Class = TypeVar("_Class", bound=type)
_Target = TypeVar("_Target")

#: The dtype of a value whose rank an error has hidden. Only the graph of a failed check has such values.
UNKNOWN_DTYPE = "?"


def _compared_by_identity(node: _Class) -> _Class:
    for method in ("__eq__", "__ne__", "__hash__"):
        setattr(node, method, getattr(object, method))
    return node


class TensorType(NamedTuple):
    shape: Shape
    dtype: str
    #: The axis that holds the features, if that is known.
    features: int | None
    #: Whether axis 0 is the batch.
    has_batch: bool = True


@_compared_by_identity
class Value(NamedTuple):
    """A tensor inside one block."""

    type: TensorType
    #: The program's variable for it.
    name: str | None

    @property
    def shape(self) -> Shape:
        return self.type.shape


@_compared_by_identity
class Operation(NamedTuple):
    """An operator, solved for some arguments and input types. Many calls may share one."""

    operator: Operator
    #: What to write to make it again: the values that the call gave, and those that were inferred.
    arguments: Mapping[str, Any]
    #: How the call passed each argument: by its keyword, or by its position counted from the end.
    given: Mapping[str, int | str]
    #: The operator's own record, with defaults and all that it derived.
    args: Args
    #: The port of each input, and the name of each result.
    ports: tuple[str, ...]
    results: tuple[str, ...]
    input_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]
    weights: Mapping[str, Shape]
    buffers: Mapping[str, Shape]
    #: What a composite expands to. The paths inside it are relative to the composite.
    block: "Block | None"


class Instance(NamedTuple):
    """A module that several calls share."""

    name: str
    run: int | None
    path: str
    #: The name of its operator or block.
    kind: str


@_compared_by_identity
class _Call(NamedTuple, Generic[_Target]):
    target: _Target
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    name: str
    #: Inside loops, how many layers of this name came before it, or the number for the `RUN` in its name.
    run: int | None
    #: The prefix of its state-dict keys.
    path: str
    #: The shared instance that it calls, and whether an earlier call has brought in its weights.
    shared: Instance | None
    is_reuse: bool
    site: Site
    #: Equal for the calls that one run of a statement made.
    statement: int

    @property
    def label(self) -> str:
        return labelled(self.name, self.run)

    @property
    def span(self) -> Span:
        return self.site.span


class OpCall(_Call[Operation]):
    __slots__ = ()

    @property
    def operation(self) -> Operation:
        return self.target

    @property
    def kind(self) -> str:
        return self.target.operator.name

    @property
    def block(self) -> "Block | None":
        """The layers inside a composite."""
        return self.target.block


class BlockCall(_Call["Block"]):
    __slots__ = ()

    @property
    def kind(self) -> str:
        return self.target.name

    @property
    def block(self) -> "Block":
        return self.target


Call: TypeAlias = OpCall | BlockCall


def runs_label(first: Call, last: Call) -> str:
    """`h.0-11`, for the runs of one layer."""
    return first.label if first.run == last.run else labelled(first.name, f"{first.run}-{last.run}")


@_compared_by_identity
class Loop(NamedTuple):
    """What a loop ran, iteration by iteration. `analysis.repeats` finds those that one body can stand for."""

    iterations: tuple[Body, ...]


@_compared_by_identity
class Arm(NamedTuple):
    """What a block runs and gives in some variants."""

    body: Body
    results: tuple[Value, ...]


class Branch(NamedTuple):
    """Chooses by whether a parameter is None."""

    tested: Value
    absent: "Arm | Branch"
    given: "Arm | Branch"


@_compared_by_identity
class Block(NamedTuple):
    """One call of a block, or the whole network."""

    name: str
    #: What the paths of its members start with.
    prefix: str
    #: The plain compile-time values that it was called with.
    arguments: Mapping[str, Any]
    parameters: tuple[Value, ...]
    body: Body
    results: tuple[Value, ...]
    #: The calls whose modules it owns: its own, and the first call of each shared instance made in it.
    members: tuple[Call, ...]
    #: The shared instances of outer blocks that it calls.
    borrowed: tuple[Instance, ...]
    #: Only in the result of `analysis.merging`, for a block that differs between variants.
    branch: Branch | None = None
