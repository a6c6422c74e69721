"""Changes of spatial size, and sampling at given positions."""

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Extent, Extents, Flag, Int, Spatial
from netdsl.operators.declaration import Memory, Record
from netdsl.operators.lowering import Lowering, Port, call, method, new, subscript, unless
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape

from ._axes import require_sizes
from ._base import BuiltIn, ChannelArgs
from ._spatial import AXIS_NAMES, compact, spatial_sizes

#: torch's name for linear interpolation on 1, 2 and 3 axes.
LINEAR_MODES = ("linear", "bilinear", "trilinear")
ALIGN_CORNERS_HELP = "Line up the centres of the corner pixels, in place of their outer edges."
_IS_SMOOTH = ("a linear or bicubic mode", lambda a: a.mode in (*LINEAR_MODES, "bicubic"))


class InterpolationArgs(ChannelArgs):
    _ = KEYWORD_ONLY
    mode = Choice.field(
        "nearest",
        "How to interpolate. The three linear modes each mean linear on every axis; bicubic is for images.",
        ("nearest", "nearest-exact", *LINEAR_MODES, "bicubic", "area"),
    )
    align_corners = Flag.field(False, ALIGN_CORNERS_HELP, needs=_IS_SMOOTH)
    antialias = Flag.field(False, "Filter an image before shrinking it, as Pillow does.", needs=_IS_SMOOTH)


class Interpolation(BuiltIn[Record]):
    ports = "x[B, C, ...] -> out[*]"
    passes = "averaged"
    works_on = "channels"
    keeps = "nothing"


def check_mode(a: InterpolationArgs, rules: Rules) -> None:
    axes = a.x.rank - 2
    if a.antialias and axes != 2:
        rules.refuse(f"`antialias` needs 2 spatial axes, not {axes}", argument="antialias")
    if a.mode == "bicubic" and axes != 2:
        advice = f'use mode="{LINEAR_MODES[axes - 1]}"'
        rules.refuse(
            f"bicubic interpolation needs 2 spatial axes, not {axes}", argument="mode", advice=advice
        )


def torch_mode(a: InterpolationArgs) -> str:
    return LINEAR_MODES[a.x.rank - 3] if a.mode in LINEAR_MODES else a.mode


def interpolate(a: InterpolationArgs, **target: object) -> Lowering:
    mode = unless(torch_mode(a), "nearest")
    function = "impl/resampling.py:antialiased" if a.antialias else "F.interpolate"
    return call(function, a.x, **target, mode=mode, align_corners=unless(a.align_corners, False))


class LikeArgs(ChannelArgs):
    like: Port


def sizes_of_like(a: LikeArgs, rules: Rules) -> Shape:
    spatial_sizes(a.x, rules, a.like.shape[2:])
    rules.rank(a.like, a.x.rank)
    return a.like.shape[2:]


class Factors(Spatial):
    type = "number, or tuple of numbers"

    @property
    def constraints(self) -> str:
        return f"above 0 and at most {self.high:,}"

    def accepts_number(self, value: object) -> bool:
        return 0 < value <= self.high if isinstance(value, float) else super().accepts_number(value)


def _scaled(rules: Rules, size: Dim, factor: float) -> Dim:
    """torch rounds the product down, after working it out in floats."""
    if isinstance(factor, int):
        return size * factor
    if isinstance(size, int):
        return int(size * factor)
    from fractions import Fraction

    ratio = Fraction(factor).limit_denominator(1024)
    # A float that is any further below the ratio makes some whole products come out too small.
    if float(ratio) != factor or Fraction(factor) < ratio * (1 - Fraction(1, 2**54)):
        return int(
            rules.known(size, f"a size that is scaled by {factor}, which a float does not hold exactly,")
            * factor
        )
    return size * ratio.numerator // ratio.denominator


class UpsampleArgs(InterpolationArgs):
    scale_factor = Factors.field(2, "How many times larger each axis becomes.", sample=(3, 1.5))
    factors: tuple[float, ...]


class Upsample(Interpolation[UpsampleArgs]):
    """Scales 1 to 3 spatial axes by a factor.

    A size `n` becomes `n * scale_factor`, rounded down. It has no parameters.
    """

    identity = "upsample@1"
    examples = ("input: [B, 3, H, W]\nupsample(2)", 'input: [B, 5, 7]\nupsample(3, mode="linear")')

    def solve(self, a: UpsampleArgs, rules: Rules) -> None:
        sizes = spatial_sizes(a.x, rules, a.scale_factor)
        check_mode(a, rules)
        a.factors = rules.per_axis("scale_factor", len(sizes))
        a.out = (a.B, a.C, *[_scaled(rules, *pair) for pair in zip(sizes, a.factors, strict=True)])
        if min(a.factors) < 1:
            require_sizes(rules, a.out[2:])

    def effective_arguments(self, a: UpsampleArgs) -> dict[str, object]:
        return {"scale_factor": compact(a.factors), "mode": torch_mode(a)}

    def torch(self, a: UpsampleArgs) -> Lowering:
        return interpolate(a, scale_factor=compact(a.factors))


class ResizeArgs(InterpolationArgs, LikeArgs):
    pass


class Resize(Interpolation[ResizeArgs]):
    """Interpolates to the spatial size of another tensor, on 1 to 3 axes.

    Only the size of `like` is read. It has no parameters.
    """

    identity = "resize@1"
    ports = "x[B, C, ...], like[*]:any -> out[*]"
    examples = ('input x: [B, 3, H, W]\nresize(max_pool(2), x, mode="bilinear")',)

    def solve(self, a: ResizeArgs, rules: Rules) -> None:
        a.out = (a.B, a.C, *sizes_of_like(a, rules))
        check_mode(a, rules)

    def effective_arguments(self, a: ResizeArgs) -> dict[str, object]:
        return {"mode": torch_mode(a)}

    def torch(self, a: ResizeArgs) -> Lowering:
        return interpolate(a, size=subscript(method(a.like, "size"), slice(2, None)))


class InterpolateArgs(InterpolationArgs):
    size = Extents.field(REQUIRED, "The new size of each spatial axis, or one for them all.")


class Interpolate(Interpolation[InterpolateArgs]):
    """Interpolates to a given size, on 1 to 3 spatial axes.

    The size may depend on free dimensions. For a factor there is `upsample`. It has no parameters.
    """

    identity = "interpolate@1"
    examples = (
        'input: [B, 3, H, W]\ninterpolate((5, 7), mode="bilinear")',
        "input: [B, 5, L]\ninterpolate(2 * L + 1)",
    )

    def solve(self, a: InterpolateArgs, rules: Rules) -> None:
        axes = len(spatial_sizes(a.x, rules, a.size if len(a.size) > 1 else None))
        check_mode(a, rules)
        if len(a.size) not in (1, axes):
            rules.refuse(f"`size` lists {len(a.size)} axes, not {axes}", code="E_ARGUMENT", argument="size")
        require_sizes(rules, a.size)
        a.out = (a.B, a.C, *(a.size if len(a.size) == axes else a.size * axes))

    def effective_arguments(self, a: InterpolateArgs) -> dict[str, object]:
        return {"size": a.out[2:], "mode": torch_mode(a)}

    def torch(self, a: InterpolateArgs) -> Lowering:
        return interpolate(a, size=a.out[2:])


class Crop(BuiltIn[LikeArgs]):
    """Cuts out the middle, at the spatial size of another tensor, on 1 to 3 axes.

    The far end loses the larger half of an odd difference. Only the size of `like` is read. It has no
    parameters.
    """

    identity = "crop@1"
    ports = "x[B, C, ...]:any, like[*]:any -> out[*]"
    examples = ("input x: [B, 3, H, W]\nh = conv(3, 3)\nh + crop(x, h)",)
    works_on = "channels"
    returns_view = True

    def solve(self, a: LikeArgs, rules: Rules) -> None:
        sizes = sizes_of_like(a, rules)
        for name, size, wanted in zip(AXIS_NAMES[len(sizes)], a.x.shape[2:], sizes, strict=True):
            rules.at_least(size, wanted, f"a {name} of {{0}} cannot be cropped to {{1}}")
        a.out = (a.B, a.C, *sizes)

    def torch(self, a: LikeArgs) -> Lowering:
        return call("impl/resampling.py:center_crop", a.x, a.like, axes=a.x.rank - 2)


class PixelShuffleArgs(ChannelArgs):
    upscale_factor = Int.field(REQUIRED, "How many times larger each axis becomes.")


class PixelShuffle(BuiltIn[PixelShuffleArgs]):
    """Moves channels into space, on 1 to 3 spatial axes.

    With the factor `r`, an image `[B, C * r * r, H, W]` becomes `[B, C, H * r, W * r]`. It has no parameters.
    """

    identity = "pixel_shuffle@1"
    ports = "x[B, C, ...]:any -> out[*]"
    examples = ("input: [B, 12, H, W]\npixel_shuffle(2)", "input: [B, 15, 7]\npixel_shuffle(3)")
    works_on = "channels"
    keeps = "nothing"

    def solve(self, a: PixelShuffleArgs, rules: Rules) -> None:
        sizes, factor = spatial_sizes(a.x, rules), a.upscale_factor
        message = "{0} channels do not split into blocks of {1}, one for each pixel of the result"
        channels = rules.quotient(a.C, factor ** len(sizes), message, "upscale_factor")
        a.out = (a.B, channels, *[size * factor for size in sizes])

    def torch(self, a: PixelShuffleArgs) -> Lowering:
        if a.x.rank == 4:
            return call("F.pixel_shuffle", a.x, a.upscale_factor)
        return call("impl/resampling.py:channels_to_space", a.x, a.upscale_factor, axes=a.x.rank - 2)


class PixelUnshuffleArgs(ChannelArgs):
    downscale_factor = Int.field(REQUIRED, "How many times smaller each axis becomes.")


class PixelUnshuffle(BuiltIn[PixelUnshuffleArgs]):
    """Moves space into channels, on 1 to 3 spatial axes. It undoes `pixel_shuffle`.

    With the factor `r`, an image `[B, C, H * r, W * r]` becomes `[B, C * r * r, H, W]`. It has no parameters.
    """

    identity = "pixel_unshuffle@1"
    ports = "x[B, C, ...]:any -> out[*]"
    examples = ("input: [B, 3, H, W]\npixel_unshuffle(2)", "input: [B, 5, 21]\npixel_unshuffle(3)")
    works_on = "channels"
    keeps = "nothing"

    def solve(self, a: PixelUnshuffleArgs, rules: Rules) -> None:
        sizes, factor = spatial_sizes(a.x, rules), a.downscale_factor
        smaller = [
            rules.quotient(size, factor, f"a {name} of {{0}} is not a multiple of {{1}}", "downscale_factor")
            for name, size in zip(AXIS_NAMES[len(sizes)], sizes, strict=True)
        ]
        a.out = (a.B, a.C * factor ** len(sizes), *smaller)

    def torch(self, a: PixelUnshuffleArgs) -> Lowering:
        if a.x.rank == 4:
            return call("F.pixel_unshuffle", a.x, a.downscale_factor)
        return call("impl/resampling.py:space_to_channels", a.x, a.downscale_factor, axes=a.x.rank - 2)


class GridSampleArgs(Args):
    _ = KEYWORD_ONLY
    mode = Choice.field("bilinear", "How to interpolate.", ("bilinear", "nearest", "bicubic"))
    padding_mode = Choice.field("zeros", "What lies outside the image.", ("zeros", "border", "reflection"))
    align_corners = Flag.field(False, ALIGN_CORNERS_HELP)
    grid: Port


class GridSample(BuiltIn[GridSampleArgs]):
    """Reads an image at given positions.

    `grid` holds an (x, y) pair for each pixel of the result, where -1 is the left or top of the image and 1
    its right or bottom. It has no parameters.
    """

    identity = "grid_sample@1"
    ports = "x[B, C, H, W], grid[B, OH, OW, 2] -> out[B, C, OH, OW]"
    examples = ("input x: [B, 3, H, W]\ninput grid: [B, 5, 7, 2]\ngrid_sample(x, grid)",)
    works_on = "channels"
    features = 1

    def torch(self, a: GridSampleArgs) -> Lowering:
        mode, padding_mode = unless(a.mode, "bilinear"), unless(a.padding_mode, "zeros")
        return call(
            "F.grid_sample", a.x, a.grid, mode=mode, padding_mode=padding_mode, align_corners=a.align_corners
        )


class CoordinateGridArgs(Args):
    height = Extent.field(REQUIRED, "Rows of the grid.", dim="H")
    width = Extent.field(REQUIRED, "Columns of the grid.", dim="W")


class CoordinateGrid(BuiltIn[CoordinateGridArgs]):
    """The (x, y) of every position of an image, each from -1 to 1.

    The input gives only the batch size and the device. `grid_sample` with `align_corners=True` reads this
    grid as the identity. It has no parameters.
    """

    identity = "coordinate_grid@1"
    ports = "x[B, ...]:any -> out[B, H, W, 2]:compute"
    examples = ("input: [B, 3]\ncoordinate_grid(5, 7)", "input: int64[B, H, W]\ncoordinate_grid(H, W)")
    features = -1

    def memory(self, a: CoordinateGridArgs) -> Memory:
        return Memory("nothing", differentiable=False)

    def torch(self, a: CoordinateGridArgs) -> Lowering:
        # The input may hold ints, so a module supplies a tensor with the batch size and the model's dtype.
        like = new("impl/constants.py:Constant", ())
        return call("impl/resampling.py:coordinate_grid", like, a.height, a.width)
