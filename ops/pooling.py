"""Maxima and averages over 1 to 3 spatial axes."""

from collections.abc import Sequence

from netdsl.operators import (
    KEYWORD_ONLY,
    REQUIRED,
    Advice,
    Args,
    Argument,
    Dim,
    Flag,
    Lowering,
    Operator,
    Rules,
    Spatial,
    call,
    method,
    new,
    product,
    unless,
)
from netdsl.operators.declaration import Memory

from ._spatial import AXIS_NAMES, Window, compact, pad_module, same_margins, spatial_sizes, symmetric


def overhang(window: Window, padding: int, ceil_mode: bool) -> int:
    """How far the windows may reach beyond the input, at its two ends together."""
    if not ceil_mode:
        return 2 * padding
    # Rounding up allows stride - 1 more, unless that window would start past the input.
    return 2 * padding + min(window.stride - 1, window.kernel - 1 - padding)


class Pool(Operator):
    ports = "x[B, C, ...] -> out[*]"
    arguments: Sequence[Argument] = (
        Spatial("kernel_size", REQUIRED, "Size of the window."),
        KEYWORD_ONLY,
        Spatial("stride", None, "The step between windows. It defaults to the kernel size.", sample=(1,)),
        Spatial(
            "padding",
            0,
            'Padding at both ends, at most half the kernel. "same" gives `ceil(n / stride)`; "valid" is 0.',
            low=0,
            words=("same", "valid"),
            sample=(1, "same"),
        ),
        Flag(
            "ceil_mode",
            False,
            "Keep a last, partial window if it starts inside the input.",
            needs=("a numeric padding", lambda a: a.padding != "same"),
        ),
    )
    works_on = "channels"
    #: The module for 1, 2 and 3 axes.
    modules: tuple[str, str, str]

    def solve(self, a: Args, rules: Rules) -> None:
        sizes = spatial_sizes(a.x, rules, a.kernel_size, a.stride, a.padding)
        kernels = rules.per_axis("kernel_size", len(sizes))
        strides = kernels if a.stride is None else rules.per_axis("stride", len(sizes))
        a.windows = tuple(map(Window, kernels, strides))
        if a.padding == "same":
            a.out = (a.B, a.C, *map(Window.same_positions, a.windows, sizes))
            return
        a.padding = (0,) * len(sizes) if a.padding == "valid" else rules.per_axis("padding", len(sizes))
        axes = zip(AXIS_NAMES[len(sizes)], sizes, a.windows, a.padding, strict=True)
        a.out = (a.B, a.C, *[self.solve_axis(a, rules, *axis) for axis in axes])

    def solve_axis(self, a: Args, rules: Rules, name: str, size: Dim, window: Window, padding: int) -> Dim:
        if 2 * padding > window.kernel:
            message = f"padding is {padding}, more than half the window of {window.kernel}"
            rules.refuse(message, code="E_ARGUMENT", argument="padding")
        beyond = overhang(window, padding, a.ceil_mode)
        least = window.kernel if self.needs_whole_window(a) else window.kernel - beyond
        message = f"a window of {window.kernel} needs a {name} of at least {{1}}, not {{0}}"
        rules.at_least(size, least, message, "kernel_size")
        return window.positions(size + beyond)

    def needs_whole_window(self, a: Args) -> bool:
        """Whether torch refuses an input smaller than the window, however it is padded."""
        return False

    def module(self, a: Args, padding: object, **extras: object) -> Lowering:
        kernel, stride, _ = map(compact, zip(*a.windows, strict=True))
        return new(
            self.modules[len(a.windows) - 1],
            kernel,
            stride=unless(stride, kernel),
            padding=unless(padding, 0),
            ceil_mode=unless(a.ceil_mode, False),
            **extras,
        )

    def advise(self, a: Args, axis: int, found: int, wanted: int) -> Advice | None:
        if axis < 2 or a.padding == "same":
            return None
        window, size = a.windows[axis - 2], a.x.shape[axis]
        if window.positions(size + overhang(window, a.padding[axis - 2], not a.ceil_mode)) != wanted:
            return None
        return Advice(f"ceil_mode={not a.ceil_mode} gives {wanted}", {"ceil_mode": not a.ceil_mode})


class MaxPool(Pool):
    """The largest value in each window, on 1 to 3 spatial axes.

    A size `n` becomes `(n + 2 * padding - kernel_size) // stride + 1`. Padding is never the largest value.
    It has no parameters.
    """

    identity = "max_pool@1"
    modules = ("nn.MaxPool1d", "nn.MaxPool2d", "nn.MaxPool3d")
    examples = ("input: [B, 3, H, W]\nmax_pool(2)", "input: [B, 5, 13]\nmax_pool(3, stride=2, padding=1)")

    def memory(self, a: Args) -> Memory:
        indices = 8 * product(a.out)
        return Memory(saved_bytes=indices, scratch_bytes=indices)

    def torch(self, a: Args) -> Lowering:
        if a.padding != "same":
            return self.module(a, compact(a.padding))
        margins = same_margins(a.windows, a.x.shape[2:])
        if (padding := symmetric(margins)) is not None:
            return self.module(a, padding)
        # A repeated edge changes no maximum.
        return new("nn.Sequential", pad_module(a.windows, margins, "replicate"), self.module(a, 0))


class AvgPool(Pool):
    """The mean of each window, on 1 to 3 spatial axes.

    A size `n` becomes `(n + 2 * padding - kernel_size) // stride + 1`. It has no parameters.
    """

    identity = "avg_pool@1"
    modules = ("nn.AvgPool1d", "nn.AvgPool2d", "impl/pooling.py:WideAvgPool3d")
    arguments = (*Pool.arguments, Flag("count_include_pad", True, "Count the padding's zeros in the mean."))
    examples = ("input: [B, 3, H, W]\navg_pool(2)", "input: [B, 5, 13]\navg_pool(3, stride=2, padding=1)")

    def needs_whole_window(self, a: Args) -> bool:
        return len(a.windows) == 3

    def torch(self, a: Args) -> Lowering:
        if a.padding != "same":
            return self.module(a, compact(a.padding), count_include_pad=unless(a.count_include_pad, True))
        pad = pad_module(a.windows, same_margins(a.windows, a.x.shape[2:]), "zeros")
        target = "nn.Sequential" if a.count_include_pad else "impl/pooling.py:InteriorAverage"
        return new(target, pad, self.module(a, 0))


class AdaptiveAvgPool(Operator):
    """Averages an input of any size down to a given one, on 1 to 3 spatial axes.

    Of `m` results along an axis of size `n`, result `i` is the mean of the positions from `floor(i * n / m)`
    up to `ceil((i + 1) * n / m)`. It has no parameters.
    """

    identity = "adaptive_avg_pool@1"
    ports = "x[B, C, ...] -> out[*]"
    arguments = (
        Spatial(
            "output_size",
            None,
            "Size of the result. If omitted it is inferred, as a square where that is open.",
        ),
    )
    examples = (
        "input: [B, 3, H, W]\nadaptive_avg_pool(2)",
        "input: [B, 3, 11, 13]\noutput: [B, 3, 5, 7]\nadaptive_avg_pool()",
    )
    works_on = "channels"

    def solve(self, a: Args, rules: Rules) -> None:
        axes = len(spatial_sizes(a.x, rules, a.output_size))
        if a.output_size is None:
            a.sizes = tuple(rules.unknown(f"the pooled {name}") for name in AXIS_NAMES[axes])
            for size in a.sizes[1:]:
                rules.prefer(size, a.sizes[0])
        else:
            a.sizes = rules.per_axis("output_size", axes)
        a.out = (a.B, a.C, *a.sizes)

    def torch(self, a: Args) -> Lowering:
        if all(isinstance(size, int) for size in a.sizes):
            return new(f"nn.AdaptiveAvgPool{len(a.sizes)}d", compact(a.sizes))
        return call(f"F.adaptive_avg_pool{len(a.sizes)}d", a.x, a.sizes)


class GlobalAvgPool(Operator):
    """The mean of each channel over its 1 to 3 spatial axes.

    It has no parameters.
    """

    identity = "global_avg_pool@1"
    ports = "x[B, C, ...] -> out[B, C]"
    examples = ("input: [B, 3, H, W]\nglobal_avg_pool()", "input: [B, 5, L]\nglobal_avg_pool()")
    works_on = "channels"
    features = 1
    keeps = "nothing"

    def solve(self, a: Args, rules: Rules) -> None:
        spatial_sizes(a.x, rules)

    def torch(self, a: Args) -> Lowering:
        return method(a.x, "mean", compact(range(2, a.x.rank)))
