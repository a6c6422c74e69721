"""Operators that join tensors, cut them apart, or reduce an axis."""

from typing import TypeVar

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, REQUIRED, Extent, Flag, Int
from netdsl.operators.axes import reduce_axes
from netdsl.operators.lowering import Lowering, Port, call, method, unless
from netdsl.operators.pattern import FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Shape

from ._axes import Axes, Axis, distinct_axes, inserted, inserted_axis, replaced, take_axes
from ._base import BuiltIn
from ._dtypes import require_one_dtype
from ._extremes import joined


class JoinArgs(Args):
    xs: tuple[Port, ...]


JoinRecord = TypeVar("JoinRecord", bound=JoinArgs)


class Join(BuiltIn[JoinRecord]):
    ports = "*xs[*]:any -> out[*]"
    mixes = ()
    keeps = "nothing"

    def first_input(self, a: JoinRecord, rules: Rules) -> Port:
        """The first tensor, once all are known to have its rank and dtype."""
        first = next((x for x in a.xs if x.has_batch), a.xs[0])
        rank = max([len(x.shape) for x in a.xs])
        for x in a.xs:
            if len(x.shape) != rank:
                rules.rank(x, rank)
        require_one_dtype(rules, a.xs)
        if first.dtype not in FLOATS:
            a.out_extremes = joined(rules, a.xs)
        return first

    def match_sizes(self, a: JoinRecord, rules: Rules, *, but: int | None = None) -> None:
        first, *others = dict.fromkeys([x.shape for x in a.xs])
        for shape in others:
            for axis, (wanted, found) in enumerate(zip(first, shape, strict=True)):
                if axis != but and wanted is not found:
                    rules.equal(wanted, found, f"the tensors differ on axis {axis}: {{0}} and {{1}}")


class ConcatArgs(JoinArgs):
    _ = KEYWORD_ONLY
    axis = Axis.field(1, "The axis to join along.", alias="dim")


class Concat(Join[ConcatArgs]):
    """Joins tensors end to end along one axis.

    Their other axes and their dtypes must be equal. On axis 0 the batches add up.
    """

    identity = "concat@1"
    examples = (
        "input: [B, 7]\nconcat(x, linear(5))",
        "input a: [B, T, 7]\ninput b: [B, S, 7]\nconcat(a, b)",
        "input a: [B, 7]\ninput b: [B, 7]\nconcat(a, b, axis=0)",
    )

    def solve(self, a: ConcatArgs, rules: Rules) -> None:
        first = self.first_input(a, rules)
        axis = rules.axis(first, "axis", batch=True)
        self.match_sizes(a, rules, but=axis)
        a.out = replaced(first.shape, axis, sum(x.shape[axis] for x in a.xs))

    def torch(self, a: ConcatArgs) -> Lowering:
        return call("torch.cat", list(a.xs), dim=a.axis)


class StackArgs(JoinArgs):
    _ = KEYWORD_ONLY
    axis = Axis.field(1, "The place of the new axis.", alias="dim", sample=(-1,))


class Stack(Join[StackArgs]):
    """Joins tensors of one shape along a new axis.

    Three tensors `[B, D]` become `[B, 3, D]`.
    """

    identity = "stack@1"
    examples = ("input: [B, 7]\nstack(linear(5), linear(), linear())",)

    def solve(self, a: StackArgs, rules: Rules) -> None:
        first = self.first_input(a, rules)
        axis = inserted_axis(rules, first, "axis", a.axis)
        self.match_sizes(a, rules)
        informed = next((x for x in a.xs if x.features is not None), first)
        take_axes(a, informed, inserted(range(first.rank), axis, None))
        a.out = replaced(a.out, axis, len(a.xs))

    def torch(self, a: StackArgs) -> Lowering:
        return call("torch.stack", list(a.xs), dim=a.axis)


class SplitArgs(Args):
    size = Extent.field(INFERRED, "Size of the first part.")
    _ = KEYWORD_ONLY
    dim = Axis.field(1, "The axis to cut.", alias="axis")
    sizes: Shape
    first: Shape
    rest: Shape


class Split(BuiltIn[SplitArgs]):
    """Cuts an axis in two.

    `first` has the leading `size` entries, and `rest` has the others, of which there is at least one.
    """

    identity = "split@1"
    ports = "x[B, ...]:any -> first[*], rest[*]"
    examples = (
        "input: [B, 7]\na, b = split(2)\nconcat(b, a)",
        "input: [B, T, 7]\noutput: [B, T, 3]\na, b = split(dim=-1)\nlinear(a, 3) + b",
    )
    mixes = ()
    returns_view = True

    def solve(self, a: SplitArgs, rules: Rules) -> None:
        axis = rules.axis(a.x, "dim")
        total = a.x.shape[axis]
        rules.at_least(a.size, 1, "the first part would have size {0}", "size")
        message = (
            f"axis {axis} has size {{0}}, but needs at least {{1}} to leave something for the second part"
        )
        rules.at_least(total, a.size + 1, message, "size")
        a.sizes = (a.size, total - a.size)
        a.first, a.rest = (replaced(a.x.shape, axis, size) for size in a.sizes)

    def torch(self, a: SplitArgs) -> Lowering:
        return call("torch.split", a.x, list(a.sizes), dim=a.dim)


class ChunkArgs(Args):
    chunks = Int.field(REQUIRED, "Number of parts.", high=65_536)
    _ = KEYWORD_ONLY
    dim = Axis.field(1, "The axis to cut.", alias="axis")
    out: list[Shape]  # type: ignore[assignment]


class Chunk(BuiltIn[ChunkArgs]):
    """Cuts an axis into equal parts.

    `chunks` must divide the axis. On axis 0 it undoes a `concat` of batches.
    """

    identity = "chunk@1"
    ports = "x[B, ...]:any -> *out[*]"
    examples = ("input: [B, T, 7]\nvalue, gate = chunk(linear(10), 2, dim=-1)\nvalue * sigmoid(gate)",)
    mixes = ()
    returns_view = True

    def solve(self, a: ChunkArgs, rules: Rules) -> None:
        axis = rules.axis(a.x, "dim", batch=True)
        message = f"axis {axis} has size {{0}}, which does not divide into {{1}} equal parts"
        size = rules.quotient(a.x.shape[axis], a.chunks, message, "chunks")
        a.out = [replaced(a.x.shape, axis, size)] * a.chunks

    def torch(self, a: ChunkArgs) -> Lowering:
        return method(a.x, "chunk", a.chunks, dim=a.dim)


class ReductionArgs(Args):
    dim = Axes.field(
        None, "The axis or axes to reduce. By default all of them, with the batch.", alias="axis"
    )
    _ = KEYWORD_ONLY
    keepdim = Flag.field(False, "Keep each reduced axis, with size 1.")


ReductionRecord = TypeVar("ReductionRecord", bound=ReductionArgs)


class Reduction(BuiltIn[ReductionRecord]):
    ports = "x[B, ...]:any -> out[*]"
    #: The tensor's method.
    function: str

    def solve(self, a: ReductionRecord, rules: Rules) -> None:
        axes = list(range(a.x.rank)) if a.dim is None else distinct_axes(rules, a.x, "dim", a.dim, batch=True)
        reduce_axes(a, a.x, axes)
        if a.keepdim:
            a.out = tuple(1 if axis in axes else size for axis, size in enumerate(a.x.shape))
        else:
            take_axes(a, a.x, [axis for axis in range(a.x.rank) if axis not in axes])

    def torch(self, a: ReductionRecord) -> Lowering:
        if a.dim is None and not (a.keepdim and a.x.rank):
            # ONNX has no `amax` or `amin` without axes.
            return method(a.x, {"amax": "max", "amin": "min"}.get(self.function, self.function))
        dim = a.mixes if a.dim is None else a.dim
        return method(a.x, self.function, dim=dim, keepdim=unless(a.keepdim, False))


class Mean(Reduction[ReductionArgs]):
    """The average over axes.

    `mean(1)` turns `[B, T, D]` into `[B, D]`.
    """

    identity = "mean@1"
    passes = "averaged"
    function = "mean"
    ports = "x[B, ...] -> out[*]"
    examples = ("input: [B, T, 7]\nmean(1)", "input: [B, 3, H, W]\nmean((2, 3))")
    keeps = "nothing"


class Sum(Reduction[ReductionArgs]):
    """The total over axes.

    `sum(1)` turns `[B, T, D]` into `[B, D]`. Integers and bools add up to int64.
    """

    identity = "sum@1"
    passes = "scaled"
    function = "sum"
    examples = ("input: [B, T, 7]\nsum(-1)", "input: bool[B, T]\nsum(1)")
    keeps = "nothing"

    def solve(self, a: ReductionArgs, rules: Rules) -> None:
        super().solve(a, rules)
        if a.x.dtype not in FLOATS:
            a.out_dtype = "int64"


class Amax(Reduction[ReductionArgs]):
    """The largest value over axes.

    `amax(1)` turns `[B, T, D]` into `[B, D]`. Equal values share the gradient.
    """

    identity = "amax@1"
    passes = "scaled"
    function = "amax"
    examples = ("input: [B, T, 7]\namax(1)",)
    keeps = "both"


class Amin(Reduction[ReductionArgs]):
    """The smallest value over axes.

    `amin(1)` turns `[B, T, D]` into `[B, D]`. Equal values share the gradient.
    """

    identity = "amin@1"
    function = "amin"
    examples = ("input: [B, T, 7]\namin(1)",)
    keeps = "both"
