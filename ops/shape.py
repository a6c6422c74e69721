"""Operators that rearrange or extend one tensor. The batch, if it has one, stays on axis 0."""

from collections.abc import Iterable
from functools import cached_property

from netdsl import limits
from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Extents, Float, Ints, Spatial, when
from netdsl.operators.axes import batch_of, example_axes, example_of, keep_batch
from netdsl.operators.declaration import Memory, Operator, Record
from netdsl.operators.lowering import Lowering, Port, call, method, unless
from netdsl.operators.meanings import Mistake
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import CACHE, axes_of, mentions
from netdsl.shapes.dims import Dim, Shape, product

from ._axes import (
    Axes,
    Axis,
    distinct_axes,
    inserted,
    inserted_axis,
    open_shape,
    replaced,
    require_sizes,
    take_axes,
)
from ._base import BuiltIn
from ._dtypes import scalar
from ._extremes import among
from ._scrambling import scrambled


class Reshaping(BuiltIn[Record]):
    ports = "x[B, ...]:any -> out[*]"


class Reordering(Reshaping[Record]):
    def causal(self, a: Record, time: Dim) -> bool:
        return len(axes_of(a.x, time)) == 1


def surviving_features(x: Port, shape: Shape) -> int | None:
    """Where the features of `x` are after a reshape, if their axis is neither split nor merged."""
    if x.features is None:
        return None
    first = example_axes(x).start
    before, after = product(x.shape[first : x.features]), product(x.shape[x.features + 1 :])
    for axis in range(first, len(shape)):
        if product(shape[first:axis]) == before and product(shape[axis + 1 :]) == after:
            return axis
    return None


def has_free_dimension(dim: Dim) -> bool:
    return not isinstance(dim, int) and dim.symbols != dim.unknowns


class Flatten(Reshaping[Args]):
    """Merges all axes after the batch into one.

    `[B, C, H, W]` becomes `[B, C * H * W]`.
    """

    identity = "flatten@1"
    examples = ("input: [B, 3, 5, 7]\nflatten()", "input: [B, T, 7]\nflatten()")
    mixes = ()
    returns_view = True

    def solve(self, a: Args, rules: Rules) -> None:
        a.out = (*batch_of(a.x), product(example_of(a.x)))
        a.features = surviving_features(a.x, a.out)

    def torch(self, a: Args) -> Lowering:
        if not a.x.has_batch:
            return method(a.x, "flatten")
        return method(a.x, "flatten" if a.x.rank > 1 else "unsqueeze", 1)


class ReshapeArgs(Args):
    shape = Extents.field((), "Sizes of the axes after the batch.", low=-1)


class Reshape(Reshaping[ReshapeArgs]):
    """Gives each example a new shape with the same elements in the same order.

    The batch is not listed. One size may be -1, for whatever is left. The result has exactly the listed
    axes, unless a later layer or the output requires a higher rank: then they are the leading ones, and
    the others are inferred.
    """

    identity = "reshape@1"
    examples = (
        "input: [B, 105]\nreshape(3, 5, 7)",
        "input: [B, T, 6]\nreshape(-1, 2)",
        "input: [B, 11]\noutput: [B, 3, 5, 7]\nlinear()\nreshape(3)",
    )
    returns_view = True

    def solve(self, a: ReshapeArgs, rules: Rules) -> None:
        count = product(example_of(a.x))
        if 0 in a.shape or a.shape.count(-1) > 1:
            rules.refuse("sizes are at least 1, and only one may be -1", code="E_ARGUMENT", argument="shape")
        if a.x.has_batch and a.shape[:1] == (a.B,) and has_free_dimension(a.B) and a.B not in example_of(a.x):
            advice = Advice(f"leave out `{a.B}`", {"shape": a.shape[1:]})
            rules.refuse("`reshape` lists only the axes after the batch", advice=advice)
        if -1 in a.shape:
            a.out = (*batch_of(a.x), *replaced(a.shape, a.shape.index(-1), self.remainder(a, rules, count)))
        else:
            a.out = open_shape(rules, a.x, a.shape)
            message = "each example has {0} elements, but the new shape holds {1}"
            rules.equal(count, product(a.out[example_axes(a.x).start :]), message, "shape")
        is_image = a.x.has_batch and a.x.rank == 2 and len(a.out) == 4
        a.features = 1 if is_image else surviving_features(a.x, a.out)

    def remainder(self, a: ReshapeArgs, rules: Rules, count: Dim) -> Dim:
        """The size that -1 stands for."""
        listed = product(size for size in a.shape if size != -1)
        message = (
            "each example has {0} elements, which is not a multiple of the {1} that the other sizes hold"
        )
        size = rules.quotient(count, listed, message, "shape")
        if a.x.has_batch and a.shape[0] == -1 and not has_free_dimension(count):
            message = "the leading -1 comes to 1, as `reshape` does not list the batch: use `flatten()`"
            rules.at_least(size, 2, message + (", or leave the -1 out" if len(a.shape) > 1 else ""))
        return size

    def mistakes(self, a: ReshapeArgs) -> Iterable[Mistake]:
        return scrambled(a.x, a.out, a.shape)

    def torch(self, a: ReshapeArgs) -> Lowering:
        return method(a.x, "reshape", *a.out)

    def causal(self, a: ReshapeArgs, time: Dim) -> bool:
        shapes = (a.x.shape, a.out)
        return len({product(shape[: shape.index(time)]) if time in shape else None for shape in shapes}) == 1


class SqueezeArgs(Args):
    dim = Axis.field(REQUIRED, "The axis to remove.")


class Squeeze(Reshaping[SqueezeArgs]):
    """Removes an axis of size 1.

    `squeeze(-1)` turns `[B, T, 1]` into `[B, T]`. Any other size is an error.
    """

    identity = "squeeze@1"
    examples = ("input: [B, T, 7]\nlinear(1)\nsqueeze(-1)",)
    mixes = ()
    returns_view = True

    def solve(self, a: SqueezeArgs, rules: Rules) -> None:
        axis = rules.axis(a.x, "dim")
        rules.equal(a.x.shape[axis], 1, f"axis {axis} has size {{0}}, and only an axis of 1 can be removed")
        take_axes(a, a.x, [kept for kept in range(a.x.rank) if kept != axis])

    def torch(self, a: SqueezeArgs) -> Lowering:
        return method(a.x, "squeeze", a.dim)


class UnsqueezeArgs(Args):
    dim = Axis.field(REQUIRED, "The place of the new axis in the result.", sample=(-1,))


class Unsqueeze(Reshaping[UnsqueezeArgs]):
    """Inserts an axis of size 1.

    `unsqueeze(1)` turns `[B, D]` into `[B, 1, D]`.
    """

    identity = "unsqueeze@1"
    examples = ("input: [B, T, 7]\nunsqueeze(1)",)
    mixes = ()
    returns_view = True

    def solve(self, a: UnsqueezeArgs, rules: Rules) -> None:
        take_axes(a, a.x, inserted(range(a.x.rank), inserted_axis(rules, a.x, "dim", a.dim), None))

    def torch(self, a: UnsqueezeArgs) -> Lowering:
        return method(a.x, "unsqueeze", a.dim)


class FeatureAxisArgs(Args):
    axis = Axis.field(REQUIRED, "The axis that holds the features.")


class FeatureAxis(BuiltIn[FeatureAxisArgs]):
    """States which axis holds the features.

    The tensor is unchanged. A rank-4 input counts as `[B, C, H, W]`, so a channels-last one needs
    `feature_axis(-1)` before a layer such as `linear`.
    """

    identity = "feature_axis@1"
    ports = "x[B, ...]:any -> out[B, ...]"
    examples = ("input: [B, H, W, 3]\nfeature_axis(-1)\nlinear(7)",)
    mixes = ()
    returns_view = True

    def solve(self, a: FeatureAxisArgs, rules: Rules) -> None:
        a.features = rules.axis(a.x, "axis")

    def torch(self, a: FeatureAxisArgs) -> Port:
        return a.x


class PermuteArgs(Args):
    dims = Ints.field(
        REQUIRED, "The input's axes in their new order.", low=-limits.RANK, high=limits.RANK - 1
    )
    order: tuple[int, ...]


class Permute(Reordering[PermuteArgs]):
    """Reorders the axes after the batch.

    Axes keep their numbers, and the batch is not listed: `permute(2, 3, 1)` turns `[B, C, H, W]` into
    `[B, H, W, C]`.
    """

    identity = "permute@1"
    examples = ("input: [B, 3, H, W]\npermute(2, 3, 1)",)
    returns_view = True

    def solve(self, a: PermuteArgs, rules: Rules) -> None:
        advice = Advice("leave out the 0", {"dims": a.dims[1:]})
        message = "`permute` lists only the axes after the batch"
        keep_batch(rules, a.x, a.dims[:1], message, code="E_ARGUMENT", argument="dims", advice=advice)
        kept = range(example_axes(a.x).start)
        rules.rank(a.x, len(kept) + len(a.dims))
        a.order = (*kept, *distinct_axes(rules, a.x, "dims", a.dims))
        take_axes(a, a.x, a.order)

    def torch(self, a: PermuteArgs) -> Lowering:
        return method(a.x, "permute", *(a.order or [()]))


class TransposeArgs(Args):
    dim0 = Axis.field(REQUIRED, "One axis.")
    dim1 = Axis.field(REQUIRED, "The other axis.")


class Transpose(Reordering[TransposeArgs]):
    """Swaps two axes.

    `transpose(1, 2)` turns `[B, T, D]` into `[B, D, T]`. Neither axis can be the batch.
    """

    identity = "transpose@1"
    examples = ("input: [B, T, 7]\ntranspose(1, 2)", "input: [B, 3, T, 7]\ntranspose(-2, -1)")
    returns_view = True

    def solve(self, a: TransposeArgs, rules: Rules) -> None:
        first, second = rules.axis(a.x, "dim0"), rules.axis(a.x, "dim1")
        take_axes(a, a.x, [{first: second, second: first}.get(axis, axis) for axis in range(a.x.rank)])

    def torch(self, a: TransposeArgs) -> Lowering:
        return method(a.x, "transpose", a.dim0, a.dim1)


class PadArgs(Args):
    padding = Extents.field(
        REQUIRED, "Amounts before and after each axis, last axis first.", low=-limits.SIZE
    )
    _ = KEYWORD_ONLY
    value = Float.field(0.0, "The fill.", needs=when(mode="constant"))
    mode = Choice.field(
        "constant", "Where new values come from.", ("constant", "reflect", "replicate", "circular")
    )
    fill: float | None


class Pad(Reshaping[PadArgs]):
    """Extends the last axes at both ends.

    The amounts come in pairs, last axis first, as in torch: `pad(left, right, top, bottom)` for an image.
    A negative amount crops. Modes other than `"constant"` cover at most the last three axes, of a tensor of
    rank 5 or less.
    """

    identity = "pad@1"
    examples = ("input: [B, 3, H, W]\npad(1, 2, 0, 3)", "input: [B, 3, 5, 7]\npad(2, 0)")

    def solve(self, a: PadArgs, rules: Rules) -> None:
        if not a.padding or len(a.padding) % 2:
            message = f"the amounts come in pairs, but there are {len(a.padding)}"
            rules.refuse(message, code="E_ARGUMENT", argument="padding")
        pairs = list(zip(a.padding[::2], a.padding[1::2], strict=True))
        if len(pairs) > len(example_axes(a.x)):
            rules.offer_rank(a.x, len(pairs) + len(batch_of(a.x)))
            problem = "which would include the batch" if a.x.has_batch else f"but the tensor has {a.x.rank}"
            rules.refuse(f"`pad` has amounts for {len(pairs)} axes, {problem}")
        if a.mode != "constant" and len(pairs) == a.x.rank:
            rules.refuse(f'mode="{a.mode}" cannot pad axis 0', advice="add an axis with `unsqueeze(0)`")
        if a.mode != "constant" and (len(pairs) > 3 or a.x.rank > 5):
            rules.refuse(
                f'mode="{a.mode}" pads at most 3 axes, of a tensor of rank 5 or less', argument="mode"
            )
        if a.mode != "constant" and a.x.dtype == "bool":
            rules.refuse(f'mode="{a.mode}" cannot pad a bool tensor', code="E_DTYPE", argument="mode")
        a.fill = scalar(rules, "value", a.value, a.x.dtype)
        a.out = a.x.shape
        for axis, pair in zip(reversed(range(a.x.rank)), pairs, strict=False):
            self.check_amounts(a, rules, axis, pair)
            a.out = replaced(a.out, axis, a.out[axis] + sum(pair))
        if (kept := rules.extremes(a.x)) and all(rules.proves(amount, 0) for amount in a.padding):
            is_filled = a.mode == "constant" and rules.proves(sum(a.padding), 1)
            a.out_extremes = among(rules, [*kept, int(a.value) if is_filled else None])

    def check_amounts(self, a: PadArgs, rules: Rules, axis: int, pair: tuple[Dim, Dim]) -> None:
        size = a.x.shape[axis]
        cropped = -sum(amount for amount in pair if isinstance(amount, int) and amount < 0)
        rules.at_least(size, cropped + 1, f"cropping {cropped} leaves nothing of axis {axis}, of size {{0}}")
        for amount in pair:
            if not isinstance(amount, int):
                rules.at_least(amount, 0, "an amount that is a formula must not be negative, but it is {0}")
            if a.mode in ("reflect", "circular"):
                least = amount + 1 if a.mode == "reflect" else amount
                message = (
                    f"{a.mode} padding of {amount} needs a size of {{1}} or more, but axis {axis} has {{0}}"
                )
                rules.at_least(size - cropped, least, message, "padding")

    def memory(self, a: PadArgs) -> Memory:
        return Memory("inputs" if a.mode in ("reflect", "replicate") else "nothing")

    def torch(self, a: PadArgs) -> Lowering:
        if a.mode == "constant":
            return call("F.pad", a.x, a.padding, value=unless(a.fill, 0))
        # In these modes torch wants a pair for every axis after the channels.
        zeros = (0,) * (2 * (a.x.rank - 2) - len(a.padding))
        return call("F.pad", a.x, a.padding + zeros, mode=a.mode)

    def delay(self, a: PadArgs, time: Dim) -> Dim:
        """How many positions later the sequence starts."""
        starts = zip(reversed(a.x.shape), a.padding[::2], strict=False)
        return sum(start for size, start in starts if size == time)

    def causal(self, a: PadArgs, time: Dim) -> bool:
        if mentions(a.padding, time):
            return False
        delay = self.delay(a, time)
        is_shift = a.mode == "constant" and sum(amount != 0 for amount in a.padding) == 2
        return delay == 0 or (is_shift and isinstance(delay, int) and delay > 0)

    def state_shapes(self, a: PadArgs) -> dict[str, Shape]:
        """A shift keeps the positions that it pushes off the end."""
        pairs = zip(reversed(range(a.x.rank)), a.padding[::2], a.padding[1::2], strict=False)
        for axis, start, end in pairs:
            if isinstance(start, int) and start > 0 and end == -start:
                return {"recent": replaced(a.x.shape, axis, start)}
        return {}

    def cached(self, a: PadArgs, time: Dim) -> Lowering | None:
        if (delay := self.delay(a, time)) == 0:
            return None
        return call("impl/cached_recurrence.py:delayed", a.x, CACHE, axes_of(a.x, time)[0], delay, a.fill)


class RepeatArgs(Args):
    times = Extents.field(REQUIRED, "How many copies lie along each axis.")
    _ = KEYWORD_ONLY
    dim = Axis.field(None, "The only axis to repeat along.")
    counts: Shape


class Repeat(Reshaping[RepeatArgs]):
    """Tiles the tensor.

    It takes a count for every axis after the batch, or one count and `dim`. Both `repeat(3, 1)` and
    `repeat(3, dim=1)` turn `[B, T, D]` into `[B, 3 * T, D]`, and `dim=0` tiles the batch.

    With a pattern it is `rearrange` with new axes, as in einops: `repeat("b d -> (b n) d", n=3)`.
    """

    identity = "repeat@1"
    passes = "all"
    examples = ("input: [B, 5, 7]\nrepeat(2, 3)", "input: [B, T, 7]\nrepeat(x[:, :1], T, dim=1)")
    keeps = "nothing"
    second_form_with = "equation"

    @cached_property
    def second_form(self) -> Operator:
        from .einstein import RepeatByName

        return RepeatByName()

    def solve(self, a: RepeatArgs, rules: Rules) -> None:
        if a.dim is None:
            a.counts = (1, *a.times) if a.x.has_batch else a.times
            rules.rank(a.x, len(a.counts))
        elif len(a.times) == 1:
            axis = rules.axis(a.x, "dim", batch=True)
            a.counts = replaced([1] * a.x.rank, axis, a.times[0])
            a.crosses_batch = axis not in example_axes(a.x)
        else:
            rules.refuse(f"`dim` goes with one count, not {len(a.times)}", code="E_ARGUMENT", argument="dim")
        for count in a.times:
            rules.at_least(count, 1, "a count must be at least 1, but one is {0}")
        a.out = tuple(size * count for size, count in zip(a.x.shape, a.counts, strict=True))
        a.out_extremes = rules.extremes(a.x)

    def torch(self, a: RepeatArgs) -> Lowering:
        return method(a.x, "repeat", *(a.counts or [()]))

    def causal(self, a: RepeatArgs, time: Dim) -> bool:
        return True


class ExpandArgs(Args):
    sizes = Extents.field(REQUIRED, "The size of every axis, the batch too. -1 keeps one.", low=-1)


class Expand(Reshaping[ExpandArgs]):
    """Stretches axes of size 1, without a copy.

    As in torch, all axes are listed: `expand(B, T, -1)` turns `[B, 1, D]` into `[B, T, D]`. A tensor without
    a batch may gain leading axes, and has the batch if axis 0 is stretched to that of an input.
    """

    identity = "expand@1"
    takes_only_sizes = True
    passes = "all"
    examples = (
        "input: [B, T, 7]\nexpand(x[:, :1], -1, T, -1)",
        'input: [B, T, 7]\nconcat(expand(weight(7, name="cls"), B, 1, -1), x)',
    )
    returns_view = True

    def solve(self, a: ExpandArgs, rules: Rules) -> None:
        added = len(a.sizes) - a.x.rank
        if added < 0 or a.x.has_batch:
            rules.rank(a.x, len(a.sizes))
        if 0 in a.sizes or -1 in a.sizes[:added]:
            message = "sizes are at least 1, and only an axis that exists can be kept with -1"
            rules.refuse(message, code="E_ARGUMENT", argument="sizes")
        own = (1,) * added + a.x.shape
        a.out = tuple(old if size == -1 else size for old, size in zip(own, a.sizes, strict=True))
        require_sizes(rules, a.out)
        for axis, (old, size) in enumerate(zip(own, a.out, strict=True)):
            if old != 1:
                rules.equal(old, size, f"only a size of 1 stretches, but axis {axis} is {{0}}, not {{1}}")
        a.has_batch = a.x.has_batch or (own[:1] == (1,) and a.sizes[0] != -1 and rules.is_batch(a.out[0]))
        a.features = None if a.x.features is None else a.x.features + added
        a.out_extremes = rules.extremes(a.x)

    def torch(self, a: ExpandArgs) -> Lowering:
        return method(a.x, "expand", *(a.sizes or [()]))

    def causal(self, a: ExpandArgs, time: Dim) -> bool:
        return True


class RollArgs(Args):
    shifts = Spatial.field(REQUIRED, "One shift, or one for each axis.", low=-limits.SIZE, alias="shift")
    dims = Axes.field(1, "The axis or axes to shift along.", alias="dim")
    amounts: int | tuple[int, ...]


class Roll(BuiltIn[RollArgs]):
    """Shifts elements along axes, wrapping around.

    `out[i] = x[(i - shift) % size]` on each listed axis, as in Swin's shifted windows.
    """

    identity = "roll@1"
    passes = "all"
    ports = "x[B, ...]:any -> out[B, ...]"
    examples = ("input: [B, T, 7]\nroll(1)", "input: [B, 3, H, W]\nroll((-2, 1), (2, 3))")
    keeps = "nothing"

    def solve(self, a: RollArgs, rules: Rules) -> None:
        a.mixes = tuple(distinct_axes(rules, a.x, "dims", a.dims))
        shifts = rules.per_axis("shifts", len(a.mixes))
        a.amounts = shifts if isinstance(a.dims, tuple) else shifts[0]
        a.out_extremes = rules.extremes(a.x)

    def torch(self, a: RollArgs) -> Lowering:
        return method(a.x, "roll", a.amounts, dims=a.dims)
