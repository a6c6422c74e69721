"""Reading and writing elements by their positions."""

from typing import TypeVar

from netdsl import limits
from netdsl.operators.arguments import REQUIRED, Int, Ints, Size
from netdsl.operators.axes import BATCH
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, Port, call, method, unless
from netdsl.operators.pattern import FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, product

from ._axes import Axis, distinct_axes, mixed_axis, replaced
from ._base import BuiltIn, declare
from ._dtypes import require_one_dtype


def as_int64(index: Port) -> Port | Lowering:
    return index if index.dtype == "int64" else method(index, "long")


class IndexedArgs(Args):
    dim = Axis.field(REQUIRED, "The axis along which `index` holds positions.", alias="axis")
    index: Port
    axis: int


class WrittenArgs(IndexedArgs):
    src: Port


class AddedArgs(IndexedArgs):
    source: Port


IndexedRecord = TypeVar("IndexedRecord", bound=IndexedArgs)


class Indexed(BuiltIn[IndexedRecord]):
    def signature(self, most: int | None = None) -> str:
        first, *others = [port.name for port in self.declared.inputs]
        return f"{self.name}({first}, dim, {', '.join(others)})"

    def solve(self, a: IndexedRecord, rules: Rules) -> None:
        a.axis = mixed_axis(a, rules, "dim")
        rules.index_within(a.index, a.x.shape[a.axis])

    def fit_index(self, a: IndexedRecord, rules: Rules) -> None:
        """As in torch, `index` may be shorter than `x` on the other axes. It must cover the whole batch."""
        rules.rank(a.index, a.x.rank)
        for axis, (size, most) in enumerate(zip(a.index.shape, a.x.shape, strict=True)):
            if axis == BATCH != a.axis and (a.x.has_batch or a.index.has_batch):
                rules.equal(size, most, "`index` has {0} rows, but `x` has {1}")
            elif axis != a.axis:
                rules.at_least(most, size, f"`x` has size {{0}} on axis {axis}, but `index` has {{1}}")
                rules.prefer(most, size)

    def causal(self, a: IndexedRecord, time: Dim) -> bool:
        if a.x.shape[a.axis] == time:
            return False
        if a.index.rank != a.x.rank:
            return time not in a.index.shape
        return all(
            (size == time) == (own == time) for size, own in zip(a.index.shape, a.x.shape, strict=True)
        )


def source_for(x: Port, source: Port) -> Port | Lowering:
    """Under autocast, one of two floats may have 16 bits. A model also takes int32 for an int64 input."""
    return method(source, "type_as", x) if x.dtype in (*FLOATS, "int64", "int32") else source


class Gather(Indexed[IndexedArgs]):
    """Picks an element along one axis for each element of `index`.

    With `dim=1`, `out[b, i, d] = x[b, index[b, i, d], d]`. The result has the shape of `index`, which has the
    rank of `x` and never stretches.
    """

    identity = "gather@1"
    passes = "all"
    ports = "x[*]:any, index[*]:index -> out[*]"
    examples = (
        "input: [B, T, 7]\ninput index: int64[B, T, 2]\ngather(x, -1, index)",
        "input: [B, T]\ninput index: int32[B, K]\ngather(x, 1, index)",
    )

    def solve(self, a: IndexedArgs, rules: Rules) -> None:
        super().solve(a, rules)
        self.fit_index(a, rules)
        a.out = a.index.shape
        if a.axis == BATCH:
            a.has_batch = a.index.has_batch

    def torch(self, a: IndexedArgs) -> Lowering:
        return method(a.x, "gather", a.dim, as_int64(a.index))


class ScatterAdd(Indexed[WrittenArgs]):
    """Adds each element of `src` to a copy of `x`, where `index` says along one axis.

    With `dim=1`, `out[b, index[b, i, d], d] += src[b, i, d]`. `index` and `src` have one shape.
    """

    identity = "scatter_add@1"
    ports = "x[*]:number, index[*]:index, src[*]:number -> out[*]"
    examples = ("input: [B, T, 7]\ninput index: int64[B, T, 2]\nscatter_add(x, -1, index, linear(x, 2))",)

    def solve(self, a: WrittenArgs, rules: Rules) -> None:
        super().solve(a, rules)
        require_one_dtype(rules, [a.x, a.src])
        self.fit_index(a, rules)
        rules.rank(a.src, a.x.rank)
        for axis, (size, wanted) in enumerate(zip(a.src.shape, a.index.shape, strict=True)):
            rules.equal(size, wanted, f"`src` has size {{0}} on axis {axis}, but `index` has {{1}}")
        a.out = a.x.shape
        if a.axis == BATCH:
            a.has_batch = a.x.has_batch
            a.crosses_batch = any(port.has_batch for port in (a.x, a.index, a.src))

    def memory(self, a: WrittenArgs) -> Memory:
        return Memory("nothing", saved_bytes=8 * product(a.index.shape))

    def torch(self, a: WrittenArgs) -> Lowering:
        return method(a.x, self.name, a.dim, as_int64(a.index), source_for(a.x, a.src))


class Scatter(ScatterAdd):
    """Writes each element of `src` into a copy of `x`, where `index` says along one axis.

    With `dim=1`, `out[b, index[b, i, d], d] = src[b, i, d]`. If positions repeat, torch keeps any one.
    """

    identity = "scatter@1"
    examples = ("input: [B, T, 7]\nscatter(x, -1, argmax(-1, keepdim=True), constant(T, 1))",)


class IndexAdd(Indexed[AddedArgs]):
    """Adds the slices of `source` to a copy of `x`, at the positions that `index` lists along one axis.

    With `dim=0`, `out[index[i]] += source[i]`. That sums a graph's messages at the ends of its edges.
    """

    identity = "index_add@1"
    ports = "x[*]:number, index[*]:index, source[*]:number -> out[*]"
    examples = ("input: [N, 4]\ninput i: int64[E]\ninput j: int64[E]\nindex_add(x, 0, j, linear(x, 4)[i])",)

    def solve(self, a: AddedArgs, rules: Rules) -> None:
        super().solve(a, rules)
        require_one_dtype(rules, [a.x, a.source])
        rules.rank(a.index, 1)
        rules.rank(a.source, a.x.rank)
        for axis, (size, wanted) in enumerate(zip(a.source.shape, a.x.shape, strict=True)):
            if axis != a.axis:
                rules.equal(size, wanted, f"`source` has size {{0}} on axis {axis}, but `x` has {{1}}")
        message = f"`index` lists {{0}} positions, but `source` has {{1}} on axis {a.axis}"
        rules.equal(a.index.shape[0], a.source.shape[a.axis], message)
        a.out = a.x.shape
        a.has_batch = a.x.has_batch or (a.axis != BATCH and a.source.has_batch)
        a.crosses_batch |= a.index.has_batch or (a.axis == BATCH and a.source.has_batch)

    def memory(self, a: AddedArgs) -> Memory:
        return Memory("nothing", saved=product(a.source.shape), saved_bytes=8 * a.index.shape[0])

    def torch(self, a: AddedArgs) -> Lowering:
        return method(a.x, "index_add", a.dim, as_int64(a.index), source_for(a.x, a.source))


class OneHotArgs(Args):
    num_classes = Size.field(REQUIRED, "How many classes there are.", dim="C")


class OneHot(BuiltIn[OneHotArgs]):
    """Turns each id into a vector with a 1 at that position, and 0 elsewhere.

    The result is int64, so `cast()` it for a layer that takes floats.
    """

    identity = "one_hot@1"
    ports = "x[B, ...]:index -> out[B, ..., C]:int64"
    examples = ("input: int64[B, T]\none_hot(5)", "input: int32[B]\ncast(one_hot(5))")
    features = -1
    mixes = ()
    keeps = "nothing"

    def solve(self, a: OneHotArgs, rules: Rules) -> None:
        rules.index_within(a.x, a.num_classes)

    def torch(self, a: OneHotArgs) -> Lowering:
        return call("F.one_hot", method(a.x, "long"), a.num_classes)


class FlipArgs(Args):
    dims = Ints.field(REQUIRED, "The axes to reverse.", low=-limits.RANK, high=limits.RANK - 1)


class Flip(BuiltIn[FlipArgs]):
    """Reverses the order along axes.

    `flip(1)` is `x[:, ::-1]`.
    """

    identity = "flip@1"
    passes = "all"
    ports = "x[B, ...]:any -> out[B, ...]"
    examples = ("input: [B, T, 7]\nflip(-1)", "input: [B, 3, H, W]\nflip(2, 3)")
    keeps = "nothing"

    def solve(self, a: FlipArgs, rules: Rules) -> None:
        a.mixes = tuple(distinct_axes(rules, a.x, "dims", a.dims, batch=True))
        a.crosses_batch = a.x.has_batch and BATCH in a.mixes
        a.out_extremes = rules.extremes(a.x)

    def torch(self, a: FlipArgs) -> Lowering:
        return method(a.x, "flip", a.dims)


class UnfoldArgs(Args):
    dimension = Axis.field(REQUIRED, "The axis to slide along.", alias="dim")
    size = Int.field(REQUIRED, "The length of a window.")
    step = Int.field(REQUIRED, "How far apart the windows start.")


class Unfold(BuiltIn[UnfoldArgs]):
    """Sliding windows along an axis, as `Tensor.unfold` gives them.

    An axis of size `n` becomes the `(n - size) // step + 1` windows, whose elements are on a new last axis.
    Call it once for each axis to cut an image into patches.
    """

    identity = "unfold@1"
    ports = "x[B, ...]:any -> out[*]"
    examples = ("input: [B, 3, 11]\nunfold(2, 4, 2)", "input: [B, T]\nunfold(1, 3, 2)")
    returns_view = True

    def solve(self, a: UnfoldArgs, rules: Rules) -> None:
        axis = rules.axis(a.x, "dimension")
        length = a.x.shape[axis]
        rules.at_least(length, a.size, f"axis {axis} has size {{0}}, but a window is {{1}} long", "size")
        a.out = (*replaced(a.x.shape, axis, (length - a.size) // a.step + 1), a.size)
        a.mixes, a.features = (axis,), None

    def torch(self, a: UnfoldArgs) -> Lowering:
        return method(a.x, "unfold", a.dimension, a.size, a.step)


class TriangleArgs(Args):
    diagonal = Int.field(
        0, "The diagonal at the edge: 1 is the one above the main one.", low=-limits.SIZE, sample=(-1, 2)
    )


class Triangle(BuiltIn[TriangleArgs]):
    ports = "x[..., N, M]:any -> out[..., N, M]"
    mixes = (-2, -1)
    keeps = "nothing"

    def solve(self, a: TriangleArgs, rules: Rules) -> None:
        # Where the rows are the batch, a row's result depends on its place in it.
        a.crosses_batch = a.x.has_batch and a.x.rank == 2

    def torch(self, a: TriangleArgs) -> Lowering:
        return method(a.x, self.name, diagonal=unless(a.diagonal, 0))


TRIANGLES = [
    declare(
        __name__,
        Triangle,
        name,
        f"Keeps the {half} triangle of the last two axes.\n\n"
        f"Row `i` keeps the columns {kept} `i + diagonal`. The rest is 0.",
        examples=(f"input: [B, T, 7]\n{name}()", f"input: bool[B, 5, 5]\n{name}()"),
    )
    for name, half, kept in (("tril", "lower", "up to"), ("triu", "upper", "from"))
]
