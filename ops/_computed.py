"""`linear` and the convolutions with a weight that the program computes, as in `torch.nn.functional`."""

from typing import TypeVar

from netdsl.operators.arguments import Extent, Spatial
from netdsl.operators.lowering import Lowering, Port, call, unless
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import mentions
from netdsl.shapes.dims import Dim, product

from ._base import BuiltIn
from ._dtypes import require_one_dtype
from ._spatial import AXIS_NAMES, Window, compact, halves, transposed_size

_CONVOLUTIONS = {1: "F.conv1d", 2: "F.conv2d", 3: "F.conv3d"}
_TRANSPOSED = {1: "F.conv_transpose1d", 2: "F.conv_transpose2d", 3: "F.conv_transpose3d"}


class ComputedArgs(Args):
    weight: Port
    bias: Port | None


Computed = TypeVar("Computed", bound=ComputedArgs)


class WithComputedWeight(BuiltIn[Computed]):
    ports = "x[*], weight[*], bias?[*] -> out[*]"
    keeps = "factors"

    def solve_channels(self, a: Computed, rules: Rules, outputs: Dim) -> None:
        given = [port for port in (a.weight, a.bias) if port is not None]
        require_one_dtype(rules, [a.x, *given])
        if a.bias is not None:
            rules.rank(a.bias, 1)
            rules.equal(a.bias.shape[0], outputs, "`bias` has {0} entries, but `weight` gives {1} features")
        a.has_batch, a.crosses_batch = a.x.has_batch, any(port.has_batch for port in given)

    def tensors(self, a: Computed) -> tuple[Port, ...]:
        return (a.x, a.weight) if a.bias is None else (a.x, a.weight, a.bias)


class ComputedLinear(WithComputedWeight[ComputedArgs]):
    """`x @ weight.T + bias`, with a `weight` of `[D_out, D_in]`."""

    identity = "linear@1"
    ports = "x[..., D_in], weight[*], bias?[*] -> out[*]"
    works_on = "last"
    features = -1
    mixes = (-1,)

    def solve(self, a: ComputedArgs, rules: Rules) -> None:
        if a.x.has_batch and a.x.rank == 1:
            rules.rank(a.x, 2)
        rules.rank(a.weight, 2)
        outputs, inputs = a.weight.shape
        rules.equal(a.x.shape[-1], inputs, "the input has {0} features, but `weight` takes {1}")
        self.solve_channels(a, rules, outputs)
        a.out = (*a.x.shape[:-1], outputs)

    def macs(self, a: ComputedArgs) -> Dim:
        return product((*a.out, a.x.shape[-1]))

    def torch(self, a: ComputedArgs) -> Lowering:
        return call("F.linear", *self.tensors(a))


class ComputedConvolutionArgs(ComputedArgs):
    stride = Spatial.field(1, "The step between the kernel's positions.")
    padding = Spatial.field(0, "Padding at both ends.", low=0, words=("same", "valid"))
    dilation = Spatial.field(1, "The distance between the kernel's taps.")
    groups = Extent.field(1, "Separately convolved groups of channels.", words=("depthwise",))
    windows: tuple[Window, ...]
    #: The padding before and after each axis.
    margins: tuple[tuple[Dim, Dim], ...]
    group_count: Dim


class ComputedTransposedArgs(ComputedArgs):
    stride = Spatial.field(1, "The factor by which it enlarges.")
    padding = Spatial.field(0, "What is trimmed from both ends.", low=0)
    output_padding = Spatial.field(0, "What is added at the far end.", low=0)
    groups = Extent.field(1, "Separately convolved groups of channels.", words=("depthwise",))
    dilation = Spatial.field(1, "The distance between the kernel's taps.")
    windows: tuple[Window, ...]
    group_count: Dim


Convolved = TypeVar("Convolved", ComputedConvolutionArgs, ComputedTransposedArgs)


class Convolutional(WithComputedWeight[Convolved]):
    works_on = "channels"
    features = 1

    def __init__(self, identity: str, axes: int) -> None:
        self.identity, self.axes = identity, axes

    def read_geometry(self, a: Convolved, rules: Rules) -> None:
        rules.rank(a.x, self.axes + 2)
        rules.rank(a.weight, self.axes + 2)
        kernel = [rules.known(size, "the kernel") for size in a.weight.shape[2:]]
        strides, dilations = (rules.per_axis(name, self.axes) for name in ("stride", "dilation"))
        a.windows = tuple(map(Window, kernel, strides, dilations))
        a.group_count = a.x.shape[1] if isinstance(a.groups, str) else a.groups
        rules.multiple(a.weight.shape[0], a.group_count, "{0} filters do not split into {1} groups", "groups")

    def options(self, a: Convolved, padding: tuple[Dim, ...]) -> dict[str, object]:
        _, stride, dilation = zip(*a.windows, strict=True)
        return {
            "stride": unless(compact(stride), 1),
            "padding": unless(padding[0] if len(set(padding)) == 1 else padding, 0),
            "dilation": unless(compact(dilation), 1),
            "groups": unless(a.group_count, 1),
        }

    def causal(self, a: Convolved, time: Dim) -> bool:
        if mentions((a.weight, a.bias, a.x.shape[1]), time):
            return False
        sides = zip(a.x.shape[2:], a.windows, strict=True)
        return all(window[:2] == (1, 1) for size, window in sides if size == time)


class ComputedConvolution(Convolutional[ComputedConvolutionArgs]):
    """A convolution with a `weight` of `[C_out, C_in / groups, *kernel]`."""

    def solve(self, a: ComputedConvolutionArgs, rules: Rules) -> None:
        self.read_geometry(a, rules)
        message = "the input has {0} channels, but `weight` and `groups` take {1}"
        rules.equal(a.x.shape[1], a.weight.shape[1] * a.group_count, message)
        self.solve_channels(a, rules, a.weight.shape[0])
        sizes, margins = list[Dim](), list[tuple[Dim, Dim]]()
        pads = (0,) * self.axes if isinstance(a.padding, str) else rules.per_axis("padding", self.axes)
        for name, size, window, pad in zip(
            AXIS_NAMES[self.axes], a.x.shape[2:], a.windows, pads, strict=True
        ):
            if a.padding == "same" and window.stride > 1:
                message = 'with a computed weight, padding="same" needs a stride of 1'
                rules.refuse(message, code="E_ARGUMENT", argument="padding", advice="give it as a number")
            margins.append(halves(window.span - 1) if a.padding == "same" else (pad, pad))
            padded = size + sum(margins[-1])
            rules.at_least(
                padded, window.span, f"the {name} is {{0}}, less than the {{1}} that the kernel spans"
            )
            sizes.append(window.positions(padded))
        a.margins, a.out = tuple(margins), (a.x.shape[0], a.weight.shape[0], *sizes)

    def macs(self, a: ComputedConvolutionArgs) -> Dim:
        return product((*a.out, *a.weight.shape[1:]))

    def torch(self, a: ComputedConvolutionArgs) -> Lowering:
        x, *others = self.tensors(a)
        function, (near, far) = _CONVOLUTIONS[self.axes], zip(*a.margins, strict=True)
        if near == far:
            return call(function, x, *others, **self.options(a, near))
        padded = call("F.pad", x, tuple(amount for pair in reversed(a.margins) for amount in pair))
        return call(function, padded, *others, **self.options(a, (0,)))


class ComputedTransposed(Convolutional[ComputedTransposedArgs]):
    """A transposed convolution with a `weight` of `[C_in, C_out / groups, *kernel]`."""

    def solve(self, a: ComputedTransposedArgs, rules: Rules) -> None:
        self.read_geometry(a, rules)
        rules.equal(a.x.shape[1], a.weight.shape[0], "the input has {0} channels, but `weight` takes {1}")
        self.solve_channels(a, rules, a.weight.shape[1] * a.group_count)
        pads, extras = (rules.per_axis(name, self.axes) for name in ("padding", "output_padding"))
        axes = zip(AXIS_NAMES[self.axes], a.x.shape[2:], a.windows, pads, extras, strict=True)
        sizes = [transposed_size(rules, *axis) for axis in axes]
        a.out = (a.x.shape[0], a.weight.shape[1] * a.group_count, *sizes)

    def macs(self, a: ComputedTransposedArgs) -> Dim:
        return product((*a.x.shape, *a.weight.shape[1:]))

    def torch(self, a: ComputedTransposedArgs) -> Lowering:
        options = self.options(a, (0,)) | {"padding": unless(a.padding, 0)}
        function = _TRANSPOSED[self.axes]
        return call(function, *self.tensors(a), **options, output_padding=unless(a.output_padding, 0))
