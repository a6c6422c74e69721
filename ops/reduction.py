"""Statistics, running totals and rankings along axes."""

import operator

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Extent, Flag, Float, Int
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, call, method, unless
from netdsl.operators.pattern import FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import CACHE
from netdsl.shapes.dims import Dim, Shape, product

from ._axes import Axis, mixed_axis, replaced
from ._base import BuiltIn, declare
from ._extremes import follow_running
from .joining import Reduction, ReductionArgs

_FLOATS_ONLY = "x[B, ...] -> out[*]"


class SpreadArgs(ReductionArgs):
    _ = KEYWORD_ONLY
    correction = Int.field(
        1, "What to take from the number of values, before dividing by it.", low=0, sample=(0,)
    )


class Spread(Reduction[SpreadArgs]):
    ports = _FLOATS_ONLY

    def solve(self, a: SpreadArgs, rules: Rules) -> None:
        super().solve(a, rules)
        count = product(a.x.shape[axis] for axis in a.mixes or ())
        message = f"`{self.name}` with correction={a.correction} needs {{1}} values, but it gets {{0}}"
        rules.at_least(count, a.correction + 1, message)

    def torch(self, a: SpreadArgs) -> Lowering:
        dim, keepdim = unless(a.dim, None), unless(a.keepdim, False)
        return method(a.x, self.name, dim=dim, correction=unless(a.correction, 1), keepdim=keepdim)


class PowerArgs(Args):
    p = Float.field(2.0, "The power.", above=0, sample=(1.0,))


class NormArgs(PowerArgs, ReductionArgs):
    pass


class Norm(Reduction[NormArgs]):
    """The length of vectors.

    `out = sum(abs(x) ** p, dim) ** (1 / p)`. To divide by it, use `l2_norm`.
    """

    identity = "norm@1"
    ports = _FLOATS_ONLY
    examples = ("input: [B, T, 7]\nnorm(dim=-1)",)
    keeps = "both"

    def torch(self, a: NormArgs) -> Lowering:
        dim, keepdim = unless(a.dim, None), unless(a.keepdim, False)
        return call("torch.linalg.vector_norm", a.x, ord=unless(a.p, 2.0), dim=dim, keepdim=keepdim)


class LogSumExp(Reduction[ReductionArgs]):
    """A smooth maximum over axes.

    `out = log(sum(exp(x), dim))`, without overflow.
    """

    identity = "logsumexp@1"
    ports = _FLOATS_ONLY
    examples = ("input: [B, T, 7]\nlogsumexp(-1)",)
    keeps = "both"

    def torch(self, a: ReductionArgs) -> Lowering:
        return method(
            a.x, "logsumexp", dim=(a.mixes or 0) if a.dim is None else a.dim, keepdim=unless(a.keepdim, False)
        )


class OneAxisArgs(ReductionArgs):
    dim = Axis.field(REQUIRED, "The axis to reduce.", alias="axis")


class Prod(Reduction[OneAxisArgs]):
    """The product along an axis.

    Integers and bools multiply to int64.
    """

    identity = "prod@1"
    function = "prod"
    examples = ("input: [B, T, 3]\nprod(-1)", "input: int32[B, T]\nprod(1)")
    keeps = "both"

    def solve(self, a: OneAxisArgs, rules: Rules) -> None:
        super().solve(a, rules)
        a.out_dtype = None if a.x.dtype in FLOATS else "int64"


class Position(Reduction[OneAxisArgs]):
    ports = "x[B, ...]:number -> out[*]:int64"

    def memory(self, a: OneAxisArgs) -> Memory:
        return Memory("nothing", differentiable=False)


class Truth(Reduction[ReductionArgs]):
    ports = "x[B, ...]:bool -> out[*]:bool"
    keeps = "nothing"


_FIRST = "Of equal values it takes the first."
_REDUCTIONS = {
    "var": (
        Spread,
        "[B, T, 7]",
        "The variance over axes.\n\n`out = sum((x - mean(x)) ** 2) / (n - correction)`.",
    ),
    "std": (Spread, "[B, T, 7]", "The standard deviation over axes.\n\nIt is the square root of `var`."),
    "argmax": (Position, "[B, T, 7]", f"The position of the largest value along an axis.\n\n{_FIRST}"),
    "argmin": (Position, "[B, T, 7]", f"The position of the smallest value along an axis.\n\n{_FIRST}"),
    "any": (Truth, "bool[B, T, 7]", "Whether some element is True, over axes.\n\nIt takes bools."),
    "all": (Truth, "bool[B, T, 7]", "Whether every element is True, over axes.\n\nIt takes bools."),
}
REDUCTIONS = [
    declare(__name__, base, name, doc, function=name, examples=(f"input: {shape}\n{name}(-1)",))
    for name, (base, shape, doc) in _REDUCTIONS.items()
]


class RunningArgs(Args):
    dim = Axis.field(REQUIRED, "The axis to run along.", alias="axis", sample=(-1,))
    axis: int


class Running(BuiltIn[RunningArgs]):
    ports = "x[B, ...]:any -> out[B, ...]"
    is_product = False

    def solve(self, a: RunningArgs, rules: Rules) -> None:
        a.axis = mixed_axis(a, rules, "dim")
        a.out_dtype = None if a.x.dtype in FLOATS else "int64"
        follow_running(a, rules, a.axis, operator.mul if self.is_product else operator.add)

    def torch(self, a: RunningArgs) -> Lowering:
        return method(a.x, self.name, a.dim)

    def causal(self, a: RunningArgs, time: Dim) -> bool:
        return True

    def cached(self, a: RunningArgs, time: Dim) -> Lowering | None:
        if a.x.shape[a.axis] != time:
            return None
        is_product = unless(self.is_product, False)
        return call("impl/cached_recurrence.py:running_total", a.x, CACHE, a.axis, is_product=is_product)

    def state_shapes(self, a: RunningArgs) -> dict[str, Shape]:
        return {"total": replaced(a.x.shape, a.axis, 1)}


class Cumsum(Running):
    """The running total along an axis.

    `out[i] = x[0] + ... + x[i]`. Integers and bools add up to int64, exactly. It is causal.
    """

    identity = "cumsum@1"
    examples = ("input: [B, T, 7]\ncumsum(1)", "input ids: int64[B, T]\ncumsum(ids != 0, 1)")
    keeps = "nothing"


class Cumprod(Running):
    """The running product along an axis.

    `out[i] = x[0] * ... * x[i]`. Integers and bools give int64. It is causal.
    """

    identity = "cumprod@1"
    examples = ("input: [B, T, 7]\ncumprod(sigmoid(), 1)", "input ids: int64[B, T]\ncumprod(ids != 0, 1)")
    keeps = "both"
    is_product = True


class RankingArgs(Args):
    dim = Axis.field(-1, "The axis to rank along.", alias="axis", sample=(1,))
    values: Shape
    indices: Shape


class CountArgs(Args):
    k = Extent.field(REQUIRED, "How many to take.")


class TopKArgs(CountArgs, RankingArgs):
    largest = Flag.field(True, "Take the largest, and not the smallest.")


class TopK(BuiltIn[TopKArgs]):
    """The `k` largest values along an axis, in order, and their positions.

    Of equal values, the earlier one comes first, as in `sort`.
    """

    identity = "topk@1"
    ports = "x[B, ...]:number -> values[*], indices[*]:int64"
    examples = ("input: [B, T, 7]\nbest, _ = topk(3)\nout = best",)

    def solve(self, a: TopKArgs, rules: Rules) -> None:
        axis = mixed_axis(a, rules, "dim")
        rules.at_least(a.x.shape[axis], a.k, f"axis {axis} has {{0}} values, but `k` is {{1}}", "k")
        a.values = a.indices = replaced(a.x.shape, axis, a.k)

    def memory(self, a: TopKArgs) -> Memory:
        return Memory("inputs", saved_bytes=16 * product(a.indices), scratch_bytes=5 * product(a.x.shape))

    def torch(self, a: TopKArgs) -> Lowering:
        return call("impl/sorting.py:stable_topk", a.x, a.k, dim=a.dim, largest=a.largest)


class SortArgs(RankingArgs):
    descending = Flag.field(False, "Put the largest first.")


class Sort(BuiltIn[SortArgs]):
    """The values along an axis in order, and the positions that they came from.

    It is stable: equal values keep their order, also with `descending`.
    """

    identity = "sort@1"
    ports = "x[B, ...]:number -> values[*], indices[*]:int64"
    examples = ("input: [B, T, 7]\nordered, _ = sort()\nout = ordered",)

    def solve(self, a: SortArgs, rules: Rules) -> None:
        mixed_axis(a, rules, "dim")
        a.values = a.indices = a.x.shape

    def memory(self, a: SortArgs) -> Memory:
        return Memory("nothing", saved_bytes=8 * product(a.indices))

    def torch(self, a: SortArgs) -> Lowering:
        return method(a.x, self.name, dim=a.dim, descending=unless(a.descending, False), stable=True)


class Argsort(Sort):
    """The positions that would put the values along an axis in order.

    It is the second result of `sort`.
    """

    identity = "argsort@1"
    ports = "x[B, ...]:number -> indices[*]:int64"
    examples = ("input: [B, T, 7]\nargsort()",)

    def memory(self, a: SortArgs) -> Memory:
        return Memory("nothing", scratch=product(a.indices), differentiable=False)
