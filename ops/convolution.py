"""Plain and transposed convolutions on sequences, images and volumes."""

from netdsl.operators.arguments import KEYWORD_ONLY, Flag

from ._convolution import CHANNELS_LAST, Convolution, ConvolutionArgs, TransposedArgs, TransposedConvolution

SEQUENCE = "x[B, C_in, L] -> out[B, C_out, OL]"
IMAGE = "x[B, C_in, H, W] -> out[B, C_out, OH, OW]"
VOLUME = "x[B, C_in, D, H, W] -> out[B, C_out, OD, OH, OW]"


class Conv(Convolution[ConvolutionArgs]):
    """A convolution over an image.

    A size `n` becomes `(n + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`. With
    `padding="same"` it becomes `ceil(n / stride)`, and the far end takes the larger half of an odd padding.
    A depthwise convolution keeps its channels unless `out_channels` or a later layer says otherwise.

    `conv(x, weight, bias)` uses tensors that the program computes, as `torch.nn.functional.conv2d` does, and
    takes only `stride`, `padding`, `dilation` and `groups`. So do the other convolutions.

    Parameters: `C_out * C_in / groups` times the kernel's area, plus `C_out` with a bias.
    """

    identity = "conv@1"
    stock = "nn.Conv2d"
    ports = IMAGE
    axes = 2
    examples = (
        "input: [B, 3, H, W]\nconv(6, 3, padding=1)",
        'input: [B, 3, 14, 22]\nconv(5, policy="down2")',
        'input: [B, 5, H, W]\nconv(kernel_size=(2, 3), stride=2, padding="same", groups="depthwise")',
    )


class Conv1dArgs(ConvolutionArgs):
    _ = KEYWORD_ONLY
    causal = Flag.field(False, "Pad on the left only, in place of `padding`.")
    channels_last = CHANNELS_LAST


class Conv1d(Convolution[Conv1dArgs]):
    """A convolution along a sequence.

    Sizes are as for `conv`. A causal convolution pads `dilation * (kernel_size - 1)` on the left only, so
    that no position sees a later one, and gives `ceil(L / stride)` positions.

    Parameters: `C_out * C_in / groups * kernel_size`, plus `C_out` with a bias.
    """

    identity = "conv1d@1"
    stock = "nn.Conv1d"
    ports = SEQUENCE
    axes = 1
    examples = (
        "input: [B, 3, 13]\nconv1d(6, 5)",
        "input: [B, T, 7]\nconv1d(14, 3, dilation=2, causal=True, channels_last=True)",
    )


class Conv3d(Convolution[ConvolutionArgs]):
    """A convolution over a volume.

    Sizes are as for `conv`.

    Parameters: `C_out * C_in / groups` times the kernel's volume, plus `C_out` with a bias.
    """

    identity = "conv3d@1"
    stock = "nn.Conv3d"
    ports = VOLUME
    axes = 3
    examples = ("input: [B, 2, D, 7, 11]\nconv3d(4, (1, 3, 3), padding=(0, 1, 1))",)


class Deconv(TransposedConvolution[TransposedArgs]):
    """A transposed convolution over an image, which enlarges it by the stride.

    A size `n` becomes `(n - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1`.
    With `padding="same"` it becomes `n * stride`.

    Parameters: `C_in * C_out / groups` times the kernel's area, plus `C_out` with a bias.
    """

    identity = "deconv@1"
    stock = "nn.ConvTranspose2d"
    ports = IMAGE
    axes = 2
    examples = (
        "input: [B, 3, 5, 7]\ndeconv(6, 3, stride=2, padding=1)",
        'input: [B, 5, H, W]\ndeconv(3, policy="up2")',
    )


class Deconv1dArgs(TransposedArgs):
    _ = KEYWORD_ONLY
    causal = Flag.field(False, "Trim on the right only, in place of `padding`.")
    channels_last = CHANNELS_LAST


class Deconv1d(TransposedConvolution[Deconv1dArgs]):
    """A transposed convolution along a sequence.

    Sizes are as for `deconv`. A causal one trims on the right only, so that no position sees a later one,
    and gives `L * stride` positions.

    Parameters: `C_in * C_out / groups * kernel_size`, plus `C_out` with a bias.
    """

    identity = "deconv1d@1"
    stock = "nn.ConvTranspose1d"
    ports = SEQUENCE
    axes = 1
    examples = (
        "input: [B, 3, 7]\ndeconv1d(6, 5, stride=2)",
        "input: [B, T, 7]\ndeconv1d(5, 4, stride=2, causal=True, channels_last=True)",
    )


class Deconv3d(TransposedConvolution[TransposedArgs]):
    """A transposed convolution over a volume.

    Sizes are as for `deconv`.

    Parameters: `C_in * C_out / groups` times the kernel's volume, plus `C_out` with a bias.
    """

    identity = "deconv3d@1"
    stock = "nn.ConvTranspose3d"
    ports = VOLUME
    axes = 3
    examples = ("input: [B, 2, D, 3, 5]\ndeconv3d(4, 2, stride=2)",)
