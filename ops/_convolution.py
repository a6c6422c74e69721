"""The one implementation behind the plain and transposed convolutions on 1 to 3 axes."""

from collections.abc import Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Literal, TypeVar

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, Choice, Field, Flag, Int, Size, Spatial, when
from netdsl.operators.declaration import Memory, Operator, Weights
from netdsl.operators.lowering import Lowering, call, new, unless
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import CACHE, axes_of, uncalled
from netdsl.shapes.dims import Dim, Shape, product

from ._base import BuiltIn
from ._spatial import (
    AXIS_NAMES,
    PADDING_MODES,
    Window,
    compact,
    halves,
    pad_module,
    same_margins,
    symmetric,
    transposed_size,
)
from .dense import SPECTRAL_NORM, WEIGHT_NORM, normed_weights, refuse_with_weight_norm

#: Each policy's kernel size, stride and padding.
POLICIES = {"down2": (4, 2, 1), "up2": (4, 2, 1), "same3": (3, 1, 1)}
CHANNELS_LAST = Flag.field(False, "Take and give `[B, L, C]`, as sequence layers do.")
#: The patterns' names for the result's sizes, by the number of axes.
_RESULT_NAMES = {1: ("OL",), 2: ("OH", "OW"), 3: ("OD", "OH", "OW")}


def policy_argument(*policies: str) -> Field[str | None]:
    presets = "; ".join(f'"{name}" is {", ".join(map(str, POLICIES[name]))}' for name in policies)
    return Choice.field(None, f"Sets the kernel size, stride and padding: {presets}.", policies)


class ConvolutionalArgs(Args):
    out_channels = Size.field(INFERRED, "Channels of the result.", dim="C_out")
    kernel_size = Spatial.field(None, "Size of the kernel. It is required unless a policy sets it.")
    _ = KEYWORD_ONLY
    in_channels = Size.field(INFERRED, "Channels of the input.", dim="C_in")
    stride = Spatial.field(1, "The step between the kernel's positions.", sample=(2,))
    padding = Spatial.field(
        0,
        'Padding at both ends. "same" makes the stride alone set the size; "valid" is 0.',
        low=0,
        words=("same", "valid"),
        sample=(1, "same"),
    )
    dilation = Spatial.field(1, "The distance between the kernel's taps.", sample=(2,))
    groups = Size.field(
        1,
        'Separately convolved groups of channels. "depthwise" is one for each input channel.',
        words=("depthwise",),
        sample=("depthwise",),
    )
    bias = Flag.field(True, "Add a learned bias to each output channel.")
    spectral_norm = SPECTRAL_NORM
    weight_norm = WEIGHT_NORM
    weight_norm_dim = Int.field(
        0, "The axis of the weight that has a length for each slice.", low=0, needs=when(weight_norm=True)
    )
    policy: Field[str | None]
    #: Only a convolution along a sequence has these as arguments.
    causal: bool = False
    channels_last: bool = False
    C_in: Dim
    C_out: Dim
    layout: Literal["explicit", "same", "causal"]
    #: For each axis: how the kernel slides, the explicit padding, and the size of the result.
    windows: tuple[Window, ...]
    pads: tuple[int, ...]
    out_sizes: Shape
    #: The number of groups, and the channels that each takes and gives.
    group_count: Dim
    group_in: Dim
    group_out: Dim


Convolved = TypeVar("Convolved", bound=ConvolutionalArgs)


class Convolutional(BuiltIn[Convolved]):
    axes: int
    #: torch's layer.
    stock: str
    transposed: bool
    works_on = "channels"
    features = 1
    second_form_with = "weight"

    @cached_property
    def second_form(self) -> Operator:
        from ._computed import ComputedConvolution, ComputedTransposed

        return (ComputedTransposed if self.transposed else ComputedConvolution)(self.identity, self.axes)

    def pattern(self, a: Convolved) -> str:
        return "x[B, L, C_in] -> out[B, OL, C_out]" if a.channels_last else self.ports

    def first_axis(self, a: Convolved) -> int:
        return 1 if a.channels_last else 2

    def sizes(self, a: Convolved) -> Shape:
        return a.x.shape[self.first_axis(a) :][: self.axes]

    def solve(self, a: Convolved, rules: Rules) -> None:
        if a.channels_last:
            a.works_on, a.features = "last", -1
        if a.weight_norm:
            if a.spectral_norm:
                refuse_with_weight_norm(rules, "spectral_norm")
            message = "the last axis of the weight is {0}, but `weight_norm_dim` is {1}"
            rules.at_least(self.axes + 1, a.weight_norm_dim, message, "weight_norm_dim")
        self.read_geometry(a, rules)
        self.split_channels(a, rules)
        a.out_sizes = self.solve_sizes(a, rules)
        vars(a).update(zip(_RESULT_NAMES[self.axes], a.out_sizes, strict=True))

    def solve_sizes(self, a: Convolved, rules: Rules) -> Shape:
        raise NotImplementedError

    def read_geometry(self, a: Convolved, rules: Rules) -> None:
        a.layout = "same" if a.padding == "same" else "explicit"
        if a.kernel_size is None and a.policy is None:
            rules.refuse(f"{self.name} needs kernel_size, or a policy that sets it", code="E_ARGUMENT")
        given = {
            "kernel_size": a.kernel_size,
            "stride": a.stride,
            "padding": a.padding,
            "dilation": a.dilation,
        }
        values = {
            name: rules.per_axis(name, self.axes) if isinstance(value, int | tuple) else (0,) * self.axes
            for name, value in given.items()
        }
        if a.causal:
            if a.layout == "same" or any(values["padding"]):
                message = "causal=True sets the padding itself"
                advice = Advice("remove padding", {"padding": None})
                rules.refuse(message, code="E_ARGUMENT", argument="padding", advice=advice)
            a.layout = "causal"
        for name, preset in zip(values, POLICIES[a.policy] if a.policy else (), strict=False):
            if rules.given(name) and set(values[name]) != {preset}:
                message = f'policy="{a.policy}" sets {name} to {preset}, not {given[name]!r}'
                advice = Advice(f"remove {name}", {name: None})
                rules.refuse(message, code="E_ARGUMENT", argument=name, advice=advice)
            values[name] = (preset,) * self.axes
        a.windows = tuple(map(Window, values["kernel_size"], values["stride"], values["dilation"]))
        a.pads = values["padding"]

    def split_channels(self, a: Convolved, rules: Rules) -> None:
        if isinstance(a.groups, str):  # Depthwise.
            a.group_count, a.group_in = a.C_in, 1
            rules.prefer(a.C_out, a.C_in)
            message = "a depthwise convolution needs a multiple of its {1} input channels, not {0}"
            a.group_out = rules.quotient(a.C_out, a.C_in, message, "out_channels")
        else:
            a.group_count, message = a.groups, "channels do not split into {1} groups"
            a.group_in = rules.quotient(a.C_in, a.groups, "{0} input " + message, "groups")
            a.group_out = rules.quotient(a.C_out, a.groups, "{0} output " + message, "groups")

    def effective_arguments(self, a: Convolved) -> dict[str, object]:
        kernel, stride, dilation = map(compact, zip(*a.windows, strict=True))
        padding = "same" if a.layout == "same" else compact(a.pads)
        geometry = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        return {**geometry, "groups": a.group_count}

    def weight_shape(self, a: Convolved) -> Shape:
        channels = (a.C_in, a.group_out) if self.transposed else (a.C_out, a.group_in)
        return (*channels, *[window.kernel for window in a.windows])

    def weights(self, a: Convolved) -> Weights:
        weight = self.weight_shape(a)
        weights = {"weight": weight, "bias": (a.C_out,)} if a.bias else {"weight": weight}
        return normed_weights(weights, a.weight_norm_dim) if a.weight_norm else weights

    def buffers(self, a: Convolved) -> Weights:
        return {"weight_u": (a.group_out if self.transposed else a.C_out,)} if a.spectral_norm else {}

    def macs(self, a: Convolved) -> Dim:
        positions = self.sizes(a) if self.transposed else a.out_sizes
        return product((a.B, *positions, *self.weight_shape(a)))

    def is_stock(self, a: Convolved, padding: object) -> bool:
        """Whether one of torch's own layers can do it all."""
        has_extras = a.spectral_norm or a.weight_norm or a.channels_last
        return padding is not None and not (has_extras or self.needs_channels_first(a))

    def needs_channels_first(self, a: Convolved) -> bool:
        """With one channel last in memory, oneDNN can get a result that is one column wide wrong."""
        if self.transposed or self.axes == 1:
            return False
        return a.C_in == 1 and a.windows[-2].stride == 1 and a.windows[-1].stride > 1

    def module(self, a: Convolved, padding: object, **extras: object) -> Lowering:
        kernel, stride, dilation = zip(*a.windows, strict=True)
        options = {
            "stride": unless(compact(stride), 1),
            "padding": unless(padding or 0, 0),
            **extras,
            "dilation": unless(compact(dilation), 1),
            "groups": unless(a.group_count, 1),
            "bias": unless(a.bias, True),
        }
        if self.is_stock(a, padding):
            return new(self.stock, a.C_in, a.C_out, compact(kernel), **options)
        options["transposed"] = unless(self.transposed, False)
        options["channels_last"] = unless(a.channels_last, False)
        options["reorders"] = unless(self.needs_channels_first(a), False)
        if a.weight_norm:
            target = "impl/weight_norm.py:WeightNormConv"
            return new(target, a.C_in, a.C_out, kernel, dim=a.weight_norm_dim, **options)
        target = "impl/convolution.py:SpectralConv" if a.spectral_norm else "impl/convolution.py:Conv"
        return new(target, a.C_in, a.C_out, kernel, **options)

    def advise(self, a: Convolved, axis: int, found: int, wanted: int) -> Advice | None:
        index = axis - self.first_axis(a)
        if not 0 <= index < self.axes or a.layout != "explicit":
            return None
        return self.advise_size(a, index, found, wanted)

    def advise_setting(
        self, a: Convolved, argument: str, values: tuple[int, ...], index: int, value: int, wanted: int
    ) -> Advice:
        """Advises a value for one axis of an argument, or for all if nothing tells the axes apart."""
        alike = len(set(zip(values, self.sizes(a), a.windows, strict=True))) == 1
        setting = value if alike else compact((*values[:index], value, *values[index + 1 :]))
        return Advice(f"{argument}={setting} gives {wanted}", {argument: setting})

    def advise_size(self, a: Convolved, index: int, found: int, wanted: int) -> Advice | None:
        raise NotImplementedError

    def window_along(self, a: Convolved, time: Dim) -> Window:
        return a.windows[self.sizes(a).index(time)]

    def causal(self, a: Convolved, time: Dim) -> bool | Advice:
        window = self.window_along(a, time)
        if window.stride > 1:
            return Advice("use a stride of 1", {"stride": None})
        if window.kernel == 1:
            return True
        if a.layout != "causal":
            return self.axes == 1 and Advice("pass `causal=True`", {"causal": True, "padding": None})
        return True

    def state_shapes(self, a: Convolved) -> dict[str, Shape]:
        return {"recent": (a.B, a.C_in, a.windows[0].span - 1)} if a.layout == "causal" else {}


class ConvolutionArgs(ConvolutionalArgs):
    _ = KEYWORD_ONLY
    policy = policy_argument("down2", "same3")
    padding_mode = Choice.field("zeros", "What the padding holds.", tuple(PADDING_MODES))


PlainRecord = TypeVar("PlainRecord", bound=ConvolutionArgs)


class Convolution(Convolutional[PlainRecord]):
    transposed = False
    optimized = MappingProxyType({"nn.Conv2d": "impl/channels_last.py:ChannelsLastConv2d"})

    def solve_sizes(self, a: PlainRecord, rules: Rules) -> Shape:
        if a.padding_mode != "zeros" and a.layout == "explicit" and not (a.policy or rules.given("padding")):
            advice = Advice('pass padding, such as padding="same"', {"padding": "same"})
            rules.refuse("padding_mode has no effect without padding", code="E_ARGUMENT", advice=advice)
        results = []
        axes = list(zip(AXIS_NAMES[self.axes], self.sizes(a), a.windows, a.pads, strict=True))
        for name, size, window, padding in axes:
            if a.layout == "explicit":
                widest: Dim = padding
                what = f"the padded {name}" if padding else f"the {name}"
                message = f"{what} is {{0}}, less than the {{1}} that the kernel spans"
                rules.at_least(size + 2 * padding, window.span, message, "kernel_size")
                results.append(window.positions(size + 2 * padding))
            else:
                widest = window.span - 1 if a.layout == "causal" else (window.same_total(size) + 1) // 2
                results.append(window.same_positions(size))
            if a.policy == "down2":
                rules.prefer(size, 2 * results[-1])
            if a.padding_mode in ("reflect", "circular"):
                message = f"this {a.padding_mode} padding needs a {name} of at least {{1}}, not {{0}}"
                rules.at_least(
                    size, widest + 1 if a.padding_mode == "reflect" else widest, message, "padding"
                )
        if a.layout == "explicit":
            warn_if_dropped(axes, rules)
        return tuple(results)

    def margins(self, a: PlainRecord) -> list[tuple[int, int]] | None:
        if a.layout == "same":
            return None if a.for_any_input else same_margins(a.windows, self.sizes(a))
        if a.layout == "causal":
            return [(window.span - 1, 0) for window in a.windows]
        return [(padding, padding) for padding in a.pads]

    def memory(self, a: PlainRecord) -> Memory:
        if a.padding_mode == "zeros" and symmetric(self.margins(a)) is not None:
            return Memory()
        # It convolves a padded copy.
        sizes = [size + window.span - 1 for size, window in zip(self.sizes(a), a.windows, strict=True)]
        padded = product((a.B, a.C_in, *sizes))
        return Memory("nothing" if a.padding_mode == "zeros" else "inputs", saved=padded, scratch=padded)

    def torch(self, a: PlainRecord) -> Lowering:
        margins = self.margins(a)
        padding = symmetric(margins)
        if padding is not None and a.padding_mode == "zeros":
            return self.module(a, padding)
        if self.is_stock(a, padding):
            return self.module(a, padding, padding_mode=a.padding_mode)
        return self.module(a, None, pad=pad_module(a.windows, margins, a.padding_mode))

    def causal(self, a: PlainRecord, time: Dim) -> bool | Advice:
        answer, wraps = super().causal(a, time), a.padding_mode in ("reflect", "circular")
        if answer is True and wraps and self.window_along(a, time).kernel > 1:
            message = f"{a.padding_mode} padding copies later positions: remove it"
            return Advice(message, {"padding_mode": None})
        return answer

    def cached(self, a: PlainRecord, time: Dim) -> Lowering | None:
        if not (reach := self.window_along(a, time).span - 1):
            return None
        target, replicate = "impl/cached_recurrence.py:resume_convolution", a.padding_mode == "replicate"
        return call(target, uncalled(self.torch(a)), a.x, CACHE, reach, replicate=replicate)

    def advise_size(self, a: PlainRecord, index: int, found: int, wanted: int) -> Advice | None:
        window, size = a.windows[index], self.sizes(a)[index]
        if a.policy or not isinstance(size, int):
            return None
        padding = max(0, ((wanted - 1) * window.stride + window.span - size + 1) // 2)
        if padding < window.span and window.positions(size + 2 * padding) == wanted:
            return self.advise_setting(a, "padding", a.pads, index, padding, wanted)
        if window.same_positions(size) == wanted:
            return Advice(f'padding="same" gives {wanted}', {"padding": "same"})
        return None


def warn_if_dropped(axes: Sequence[tuple[str, Dim, Window, int]], rules: Rules) -> None:
    """Warns once if the kernel tiles an axis of known size and leaves its far edge out."""
    for name, size, (kernel, stride, dilation), padding in axes:
        if not isinstance(size, int) or kernel != stride or dilation != 1:
            continue
        covered = (size + 2 * padding) // kernel * kernel - padding
        if 0 < covered < size:
            fitting = covered + kernel - padding
            message = f"patches of {kernel} cover only {covered} of the {name} of {size}"
            advice = f'pad or resize the input to {fitting}, or pass padding="same"'
            rules.warn("W_DROPPED", f"{message}; the next {name} that fits is {fitting}", advice)
            return


class TransposedArgs(ConvolutionalArgs):
    _ = KEYWORD_ONLY
    policy = policy_argument("up2", "same3")
    output_padding = Spatial.field(
        0,
        "Extra positions at the far end; less than the stride or the dilation.",
        low=0,
        needs=("a numeric padding", lambda a: a.padding != "same" and not a.causal),
        sample=(1,),
    )
    #: `output_padding` for each axis, or what the layout makes it.
    extras: tuple[int, ...]


TransposedRecord = TypeVar("TransposedRecord", bound=TransposedArgs)


class TransposedConvolution(Convolutional[TransposedRecord]):
    transposed = True

    def solve_sizes(self, a: TransposedRecord, rules: Rules) -> Shape:
        if a.layout != "explicit":
            # A kernel shorter than its stride leaves a gap at the end.
            a.extras = tuple(max(0, window.stride - window.span) for window in a.windows)
            return tuple(size * window.stride for size, window in zip(self.sizes(a), a.windows, strict=True))
        a.extras = rules.per_axis("output_padding", self.axes)
        axes = zip(AXIS_NAMES[self.axes], self.sizes(a), a.windows, a.pads, a.extras, strict=True)
        return tuple([transposed_size(rules, *axis) for axis in axes])

    def torch(self, a: TransposedRecord) -> Lowering:
        excess = [max(0, window.span - window.stride) for window in a.windows]
        margins = {
            "explicit": [(padding, padding) for padding in a.pads],
            "same": [halves(total) for total in excess],
            "causal": [(0, total) for total in excess],
        }[a.layout]
        padding, extra = symmetric(margins), unless(compact(a.extras), 0)
        if padding is not None:
            return self.module(a, padding, output_padding=extra)
        trim = pad_module(a.windows, [(-near, -far) for near, far in margins], "zeros")
        return self.module(a, None, output_padding=extra, trim=trim)

    def cached(self, a: TransposedRecord, time: Dim) -> Lowering | None:
        if not (reach := self.window_along(a, time).span - 1):
            return None
        module, axis = uncalled(self.torch(a)), axes_of(a.x, time)[0]
        return call("impl/cached_recurrence.py:rerun_recent", module, a.x, CACHE, reach, axis)

    def advise_size(self, a: TransposedRecord, index: int, found: int, wanted: int) -> Advice | None:
        window = a.windows[index]
        extra = a.extras[index] + wanted - found
        if 0 <= extra < max(window.stride, window.dilation):
            return self.advise_setting(a, "output_padding", a.extras, index, extra, wanted)
        padding, odd = divmod(2 * a.pads[index] + found - wanted, 2)
        if padding >= 0 and not odd and not a.policy:
            return self.advise_setting(a, "padding", a.pads, index, padding, wanted)
        return None
