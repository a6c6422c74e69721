"""Fourier transforms of real tensors. A spectrum is two tensors: its real and its imaginary part."""

from netdsl.operators.arguments import Choice
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, Port, call
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape, product

from ._axes import Axes, Sizes, distinct_axes, replaced, require_sizes
from ._base import BuiltIn


class FourierArgs(Args):
    n = Sizes.field(
        None, "The length of the signal on each axis. Zeros are added, or the end is cut.", alias="s"
    )
    dim = Axes.field(-1, "The axis or axes to transform. The last of them has half a spectrum.")
    norm = Choice.field(
        "backward", "Which direction divides by the length.", ("backward", "forward", "ortho")
    )


def signal_shape(a: FourierArgs, rules: Rules, port: Port) -> tuple[list[Dim], int]:
    """The port's shape with the lengths `n`, and the axis that has half a spectrum."""
    axes, shape = distinct_axes(rules, port, "dim", a.dim), list(port.shape)
    if not 1 <= len(axes) <= 3:
        rules.refuse(f"a transform has 1 to 3 axes, not {len(axes)}", code="E_ARGUMENT", argument="dim")
    if a.n is not None:
        if len(a.n) != len(axes):
            rules.refuse("`n` needs one length for each axis in `dim`", code="E_ARGUMENT", argument="n")
        require_sizes(rules, a.n)
        for axis, length in zip(axes, a.n, strict=True):
            shape[axis] = length
    a.mixes = tuple(axes)
    return shape, axes[-1]


class ForwardArgs(FourierArgs):
    real: Shape
    imag: Shape


class RealFFT(BuiltIn[ForwardArgs]):
    """The Fourier transform of a real tensor along 1 to 3 axes, as its real and imaginary parts.

    It is `torch.fft.rfft` or, with several axes, `rfft2` and `rfftn`. The last axis in `dim` goes from `n` to
    `n // 2 + 1`. It computes in at least 32 bits.
    """

    identity = "rfft@1"
    ports = "x[B, ...] -> real[*], imag[*]"
    examples = (
        "input: [B, T, 6]\nreal, imag = rfft()\nreal + imag",
        "input: [B, 3, H, W]\nreal, imag = rfft(dim=(2, 3))\nreal * imag",
    )

    def solve(self, a: ForwardArgs, rules: Rules) -> None:
        shape, last = signal_shape(a, rules, a.x)
        shape[last] = shape[last] // 2 + 1
        a.real = a.imag = tuple(shape)

    def torch(self, a: ForwardArgs) -> Lowering:
        return call("impl/fourier.py:real_fft", a.x, a.mixes, lengths=a.n, norm=a.norm)


class InverseArgs(FourierArgs):
    real: Port
    imag: Port


class InverseRealFFT(BuiltIn[InverseArgs]):
    """The real tensor that has this spectrum. It undoes `rfft`.

    Pass the lengths `n`: without them, the last axis in `dim` goes from `m` to `2 * (m - 1)`, which is wrong
    for an odd length. High frequencies that are missing from that axis count as 0.
    """

    identity = "irfft@1"
    ports = "real[B, ...], imag[B, ...] -> out[*]"
    examples = (
        "input: [B, T, 7]\nreal, imag = rfft()\nirfft(real, imag, 7)",
        "input: [B, 3, H, W]\nreal, imag = rfft(dim=(2, 3))\nirfft(real, imag, (H, W), (2, 3))",
    )

    def solve(self, a: InverseArgs, rules: Rules) -> None:
        shape, last = signal_shape(a, rules, a.real)
        if a.n is None:
            rules.at_least(shape[last], 2, "without `n`, a spectrum needs {1} frequencies, but it has {0}")
            shape[last] = 2 * (shape[last] - 1)
        a.out = tuple(shape)

    def memory(self, a: InverseArgs) -> Memory:
        return Memory("inputs", scratch=2 * product(a.real.shape))

    def torch(self, a: InverseArgs) -> Lowering:
        assert a.mixes is not None
        wanted = replaced(a.out, a.mixes[-1], a.out[a.mixes[-1]] // 2 + 1)
        missing = [size - given for size, given in zip(wanted, a.real.shape, strict=True)]
        padding = tuple(amount for size in reversed(missing[min(a.mixes) :]) for amount in (0, size))
        options = {"padding": padding} if any(size != 0 for size in missing) else {}
        function = "impl/fourier.py:inverse_real_fft"
        return call(function, a.real, a.imag, a.mixes, lengths=a.n, norm=a.norm, **options)
