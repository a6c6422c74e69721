"""What convolutions, pools and resizing share: spatial axes, and the geometry of a sliding window."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from netdsl.operators.arguments import Spatial
from netdsl.operators.lowering import Lowering, Port, new
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape

Number = TypeVar("Number", bound=float)
AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
#: The module for each of torch's padding modes, on 1, 2 and 3 axes.
PADDING_MODES = {
    "zeros": ("nn.ZeroPad1d", "nn.ZeroPad2d", "nn.ZeroPad3d"),
    "reflect": ("nn.ReflectionPad1d", "nn.ReflectionPad2d", "nn.ReflectionPad3d"),
    "replicate": ("nn.ReplicationPad1d", "nn.ReplicationPad2d", "nn.ReplicationPad3d"),
    "circular": ("nn.CircularPad1d", "nn.CircularPad2d", "nn.CircularPad3d"),
}


class SpatialExtents(Spatial):
    """Its sizes may depend on free dimensions."""

    symbolic = runtime = True


def spatial_sizes(port: Port, rules: Rules, *per_axis: object) -> Shape:
    """The sizes after the channels. An open rank follows a tuple among `per_axis`, or else is an image's."""
    hinted = [len(value) + 2 for value in per_axis if isinstance(value, tuple) and len(value) in AXIS_NAMES]
    rules.rank(port, *dict.fromkeys([*hinted, 4, 3, 5]))
    return port.shape[2:]


def compact(values: Sequence[Number]) -> Number | tuple[Number, ...]:
    """Per-axis values as a person writes them: one number if they are all the same."""
    return values[0] if len(set(values)) == 1 else tuple(values)


class Window(NamedTuple):
    """How a kernel slides along one axis."""

    kernel: int
    stride: int
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def positions(self, padded: Dim) -> Dim:
        return (padded - self.span) // self.stride + 1

    def same_positions(self, size: Dim) -> Dim:
        return (size - 1) // self.stride + 1

    def same_total(self, size: Dim) -> Dim:
        """The padding that gives `same_positions` windows. It is negative where the last one ends early."""
        return self.span - 1 - (size - 1) % self.stride


def transposed_size(rules: Rules, name: str, size: Dim, window: Window, padding: int, extra: int) -> Dim:
    """What a transposed convolution makes of one axis. `extra` is its `output_padding`."""
    if extra >= max(window.stride, window.dilation):
        message = (
            f"output_padding is {extra}, but must be less than the stride ({window.stride}) "
            f"or the dilation ({window.dilation})"
        )
        rules.refuse(message, code="E_ARGUMENT", argument="output_padding")
    result = (size - 1) * window.stride + window.span - 2 * padding + extra
    rules.at_least(result, 1, f"a padding of {padding} trims the {name} to {{0}}", "padding")
    return result


def halves(total: int) -> tuple[int, int]:
    """Padding for the two ends of an axis. As in torch and TensorFlow, the far end takes the odd one."""
    return total // 2, total - total // 2


def same_margins(windows: Sequence[Window], sizes: Shape) -> list[tuple[int, int]] | None:
    """The padding of each axis's two ends for `padding="same"`, unless it varies with a free dimension."""
    margins = []
    for window, size in zip(windows, sizes, strict=True):
        total = window.same_total(size) if window.span > 1 else 0
        if not isinstance(total, int):
            return None
        margins.append(halves(max(total, 0)))
    return margins


def symmetric(margins: Sequence[tuple[int, int]] | None) -> int | tuple[int, ...] | None:
    """The margins as the `padding` of one of torch's layers, or None if that cannot express them."""
    if margins is None or any(near != far for near, far in margins):
        return None
    return compact([near for near, _ in margins])


def pad_module(windows: Sequence[Window], margins: Sequence[tuple[int, int]] | None, mode: str) -> Lowering:
    """A module that pads by `margins`, or without them for `padding="same"` at whatever size it meets."""
    if margins is None:
        spans, strides = zip(*[(window.span, window.stride) for window in windows], strict=True)
        return new("impl/padding.py:SamePad", spans, strides, mode="constant" if mode == "zeros" else mode)
    return new(
        PADDING_MODES[mode][len(margins) - 1], tuple(end for ends in reversed(margins) for end in ends)
    )
