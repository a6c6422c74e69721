"""Maxima and averages over 1 to 3 spatial axes."""

from typing import TypeVar

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Flag, Spatial
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, call, method, new, unless
from netdsl.operators.meanings import Passes
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Dim, Shape, product

from ._axes import require_sizes
from ._base import BuiltIn, ChannelArgs
from ._spatial import (
    AXIS_NAMES,
    SpatialExtents,
    Window,
    compact,
    pad_module,
    same_margins,
    spatial_sizes,
    symmetric,
)

_IS_EXPLICIT = ("a numeric padding", lambda a: a.padding != "same")


def overhang(window: Window, padding: int, ceil_mode: bool) -> int:
    """How far the windows may reach beyond the input, at its two ends together."""
    if not ceil_mode:
        return 2 * padding
    # Rounding up allows stride - 1 more, unless that window would start past the input.
    return 2 * padding + min(window.stride - 1, window.span - 1 - padding)


class PoolArgs(ChannelArgs):
    kernel_size = Spatial.field(REQUIRED, "Size of the window.")
    _ = KEYWORD_ONLY
    stride = Spatial.field(None, "The step between windows. It defaults to the kernel size.", sample=(1,))
    padding = Spatial.field(
        0,
        'Padding at both ends, at most half the kernel. "same" gives `ceil(n / stride)`; "valid" is 0.',
        low=0,
        words=("same", "valid"),
        sample=(1, "same"),
    )
    ceil_mode = Flag.field(
        False,
        "Keep a last, partial window if it starts inside the input.",
        needs=_IS_EXPLICIT,
    )
    windows: tuple[Window, ...]
    #: The padding of each axis, unless it is "same".
    pads: tuple[int, ...]


PoolRecord = TypeVar("PoolRecord", bound=PoolArgs)


class Pool(BuiltIn[PoolRecord]):
    ports = "x[B, C, ...] -> out[*]"
    works_on = "channels"
    #: The module for 1, 2 and 3 axes.
    modules: tuple[str, str, str]

    def solve(self, a: PoolRecord, rules: Rules) -> None:
        sizes = spatial_sizes(a.x, rules, a.kernel_size, a.stride, a.padding)
        kernels = rules.per_axis("kernel_size", len(sizes))
        strides = kernels if a.stride is None else rules.per_axis("stride", len(sizes))
        a.windows = tuple(map(Window, kernels, strides, self.dilations(a, rules, len(sizes))))
        if a.padding == "same":
            a.out = (a.B, a.C, *map(Window.same_positions, a.windows, sizes))
            return
        a.pads = (0,) * len(sizes) if a.padding == "valid" else rules.per_axis("padding", len(sizes))
        axes = zip(AXIS_NAMES[len(sizes)], sizes, a.windows, a.pads, strict=True)
        a.out = (a.B, a.C, *[self.solve_axis(a, rules, *axis) for axis in axes])

    def dilations(self, a: PoolRecord, rules: Rules, axes: int) -> tuple[int, ...]:
        return (1,) * axes

    def solve_axis(
        self, a: PoolRecord, rules: Rules, name: str, size: Dim, window: Window, padding: int
    ) -> Dim:
        if 2 * padding > window.kernel:
            message = f"padding is {padding}, more than half the window of {window.kernel}"
            rules.refuse(message, code="E_ARGUMENT", argument="padding")
        beyond = overhang(window, padding, a.ceil_mode)
        least = window.span if self.needs_whole_window(a) else window.span - beyond
        message = f"a window of {window.span} needs a {name} of at least {{1}}, not {{0}}"
        rules.at_least(size, least, message, "kernel_size")
        return window.positions(size + beyond)

    def effective_arguments(self, a: PoolRecord) -> dict[str, object]:
        kernel, stride, _ = map(compact, zip(*a.windows, strict=True))
        padding = "same" if a.padding == "same" else compact(a.pads)
        return {"kernel_size": kernel, "stride": stride, "padding": padding}

    def needs_whole_window(self, a: PoolRecord) -> bool:
        """Whether torch refuses an input smaller than the window, however it is padded."""
        return False

    def margins(self, a: PoolArgs) -> list[tuple[int, int]] | None:
        return None if a.for_any_input else same_margins(a.windows, a.x.shape[2:])

    def module(self, a: PoolRecord, padding: object, **extras: object) -> Lowering:
        kernel, stride, dilation = map(compact, zip(*a.windows, strict=True))
        return new(
            self.modules[len(a.windows) - 1],
            kernel,
            stride=unless(stride, kernel),
            padding=unless(padding, 0),
            ceil_mode=unless(a.ceil_mode, False),
            **({} if dilation == 1 else {"dilation": dilation}),
            **extras,
        )

    def advise(self, a: PoolRecord, axis: int, found: int, wanted: int) -> Advice | None:
        if axis < 2 or a.padding == "same":
            return None
        window, size = a.windows[axis - 2], a.x.shape[axis]
        if window.positions(size + overhang(window, a.pads[axis - 2], not a.ceil_mode)) != wanted:
            return None
        return Advice(f"ceil_mode={not a.ceil_mode} gives {wanted}", {"ceil_mode": not a.ceil_mode})


def _with_indices(result: Shape) -> Memory:
    return Memory(saved_bytes=8 * product(result), scratch_bytes=8 * product(result))


class MaxPoolArgs(PoolArgs):
    _ = KEYWORD_ONLY
    dilation = Spatial.field(
        1,
        "The distance between the positions of a window.",
        needs=_IS_EXPLICIT,
        sample=(2,),
    )


class MaxPool(Pool[MaxPoolArgs]):
    """The largest value in each window, on 1 to 3 spatial axes.

    A size `n` becomes `(n + 2 * padding - kernel_size) // stride + 1`. Padding is never the largest value.
    It has no parameters.
    """

    identity = "max_pool@1"
    modules = ("nn.MaxPool1d", "nn.MaxPool2d", "nn.MaxPool3d")
    examples = ("input: [B, 3, H, W]\nmax_pool(2)", "input: [B, 5, 13]\nmax_pool(3, stride=2, padding=1)")

    def dilations(self, a: MaxPoolArgs, rules: Rules, axes: int) -> tuple[int, ...]:
        return rules.per_axis("dilation", axes)

    def solve_axis(
        self, a: MaxPoolArgs, rules: Rules, name: str, size: Dim, window: Window, padding: int
    ) -> Dim:
        if padding:
            # Otherwise a window could straddle the input, and torch's backward pass writes out of bounds.
            message = f"a padded window with a dilation of {{1}} needs a {name} of at least that, not {{0}}"
            rules.at_least(size, window.dilation, message)
        return super().solve_axis(a, rules, name, size, window, padding)

    def memory(self, a: MaxPoolArgs) -> Memory:
        return _with_indices(a.out)

    def torch(self, a: MaxPoolArgs) -> Lowering:
        if a.padding != "same":
            return self.module(a, compact(a.pads))
        margins = self.margins(a)
        if (padding := symmetric(margins)) is not None:
            return self.module(a, padding)
        # A repeated edge changes no maximum.
        return new("nn.Sequential", pad_module(a.windows, margins, "replicate"), self.module(a, 0))


class AvgPoolArgs(PoolArgs):
    _ = KEYWORD_ONLY
    count_include_pad = Flag.field(True, "Count the padding's zeros in the mean.")


class AvgPool(Pool[AvgPoolArgs]):
    """The mean of each window, on 1 to 3 spatial axes.

    A size `n` becomes `(n + 2 * padding - kernel_size) // stride + 1`. It has no parameters.
    """

    identity = "avg_pool@1"
    passes = "averaged"
    modules = ("nn.AvgPool1d", "nn.AvgPool2d", "impl/pooling.py:WideAvgPool3d")
    examples = ("input: [B, 3, H, W]\navg_pool(2)", "input: [B, 5, 13]\navg_pool(3, stride=2, padding=1)")

    def needs_whole_window(self, a: AvgPoolArgs) -> bool:
        return len(a.windows) == 3

    def torch(self, a: AvgPoolArgs) -> Lowering:
        if a.padding != "same":
            return self.module(a, compact(a.pads), count_include_pad=unless(a.count_include_pad, True))
        pad = pad_module(a.windows, self.margins(a), "zeros")
        target = "nn.Sequential" if a.count_include_pad else "impl/pooling.py:InteriorAverage"
        return new(target, pad, self.module(a, 0))


class AdaptivePoolArgs(ChannelArgs):
    output_size = SpatialExtents.field(
        None, "Size of the result. If omitted it is inferred, as a square where that is open."
    )
    sizes: Shape


class AdaptiveAvgPool(BuiltIn[AdaptivePoolArgs]):
    """Averages an input of any size down to a given one, on 1 to 3 spatial axes.

    Of `m` results along an axis of size `n`, result `i` is the mean of the positions from `floor(i * n / m)`
    up to `ceil((i + 1) * n / m)`. It has no parameters.
    """

    identity = "adaptive_avg_pool@1"
    passes: Passes | None = "averaged"
    modules = ("nn.AdaptiveAvgPool1d", "nn.AdaptiveAvgPool2d", "nn.AdaptiveAvgPool3d")
    functions = ("F.adaptive_avg_pool1d", "F.adaptive_avg_pool2d", "F.adaptive_avg_pool3d")
    ports = "x[B, C, ...] -> out[*]"
    examples = (
        "input: [B, 3, H, W]\nadaptive_avg_pool(2)",
        "input: [B, 3, 11, 13]\noutput: [B, 3, 5, 7]\nadaptive_avg_pool()",
    )
    works_on = "channels"

    def solve(self, a: AdaptivePoolArgs, rules: Rules) -> None:
        axes = len(spatial_sizes(a.x, rules, a.output_size))
        if a.output_size is None:
            a.sizes = tuple(rules.unknown(f"the pooled {name}") for name in AXIS_NAMES[axes])
            for size in a.sizes[1:]:
                rules.prefer(size, a.sizes[0])
            rules.infer("output_size", a.sizes)
        else:
            a.sizes = rules.per_axis("output_size", axes)
            require_sizes(rules, a.sizes)
        a.out = (a.B, a.C, *a.sizes)

    def torch(self, a: AdaptivePoolArgs) -> Lowering:
        fixed = [size for size in a.sizes if isinstance(size, int)]
        if len(fixed) == len(a.sizes):
            return new(self.modules[len(a.sizes) - 1], compact(fixed))
        return call(self.functions[len(a.sizes) - 1], a.x, a.sizes)


class AdaptiveMaxPool(AdaptiveAvgPool):
    """The largest value in each of the windows that `adaptive_avg_pool` averages.

    It has no parameters.
    """

    identity = "adaptive_max_pool@1"
    passes = None
    modules = ("nn.AdaptiveMaxPool1d", "nn.AdaptiveMaxPool2d", "nn.AdaptiveMaxPool3d")
    functions = ("F.adaptive_max_pool1d", "F.adaptive_max_pool2d", "F.adaptive_max_pool3d")
    examples = ("input: [B, 3, H, W]\nadaptive_max_pool(2)", "input: [B, 3, H, W]\nadaptive_max_pool((1, W))")

    def memory(self, a: AdaptivePoolArgs) -> Memory:
        return _with_indices(a.out)


class GlobalAvgPool(BuiltIn[Args]):
    """The mean of each channel over its 1 to 3 spatial axes.

    It has no parameters.
    """

    identity = "global_avg_pool@1"
    passes = "averaged"
    ports = "x[B, C, ...] -> out[B, C]"
    examples = ("input: [B, 3, H, W]\nglobal_avg_pool()", "input: [B, 5, L]\nglobal_avg_pool()")
    works_on = "channels"
    features = 1
    keeps = "nothing"

    def solve(self, a: Args, rules: Rules) -> None:
        spatial_sizes(a.x, rules)

    def torch(self, a: Args) -> Lowering:
        return method(a.x, "mean", compact(range(2, a.x.rank)))
