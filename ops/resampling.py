"""Changes of spatial size, and sampling at given positions."""

from netdsl.operators import (
    KEYWORD_ONLY,
    REQUIRED,
    Args,
    Choice,
    Extent,
    Flag,
    Int,
    Lowering,
    Operator,
    Rules,
    Shape,
    Spatial,
    call,
    method,
    reference,
    subscript,
    unless,
)
from netdsl.operators.declaration import Memory

from ._spatial import AXIS_NAMES, compact, spatial_sizes

#: torch's name for linear interpolation on 1, 2 and 3 axes.
LINEAR_MODES = ("linear", "bilinear", "trilinear")
ALIGN_CORNERS_HELP = "Line up the centres of the corner pixels, in place of their outer edges."
INTERPOLATION = (
    Choice(
        "mode",
        "nearest",
        "How to interpolate. The three linear modes each mean linear on every axis; bicubic is for images.",
        ("nearest", "nearest-exact", *LINEAR_MODES, "bicubic", "area"),
    ),
    Flag(
        "align_corners",
        False,
        ALIGN_CORNERS_HELP,
        needs=("a linear or bicubic mode", lambda a: a.mode in (*LINEAR_MODES, "bicubic")),
    ),
)


def choose_mode(a: Args, rules: Rules) -> None:
    axes = a.x.rank - 2
    if a.mode in LINEAR_MODES:
        a.mode = LINEAR_MODES[axes - 1]
    elif a.mode == "bicubic" and axes != 2:
        advice = f'use mode="{LINEAR_MODES[axes - 1]}"'
        rules.refuse(
            f"bicubic interpolation needs 2 spatial axes, not {axes}", argument="mode", advice=advice
        )


def interpolate(a: Args, **target: object) -> Lowering:
    mode, align_corners = unless(a.mode, "nearest"), unless(a.align_corners, False)
    return call("F.interpolate", a.x, **target, mode=mode, align_corners=align_corners)


def sizes_of_like(a: Args, rules: Rules) -> Shape:
    spatial_sizes(a.x, rules, a.like.shape[2:])
    rules.rank(a.like, a.x.rank)
    return tuple(a.like.shape[2:])


class Upsample(Operator):
    """Enlarges 1 to 3 spatial axes by a whole factor.

    A size `n` becomes `n * scale_factor`. It has no parameters.
    """

    identity = "upsample@1"
    ports = "x[B, C, ...] -> out[*]"
    arguments = (
        Spatial("scale_factor", 2, "How many times larger each axis becomes.", sample=(3,)),
        KEYWORD_ONLY,
        *INTERPOLATION,
    )
    examples = ("input: [B, 3, H, W]\nupsample(2)", 'input: [B, 5, 7]\nupsample(3, mode="linear")')
    works_on = "channels"
    keeps = "nothing"

    def solve(self, a: Args, rules: Rules) -> None:
        sizes = spatial_sizes(a.x, rules, a.scale_factor)
        choose_mode(a, rules)
        a.factors = rules.per_axis("scale_factor", len(sizes))
        a.out = (a.B, a.C, *[size * factor for size, factor in zip(sizes, a.factors, strict=True)])

    def torch(self, a: Args) -> Lowering:
        return interpolate(a, scale_factor=compact(a.factors))


class Resize(Operator):
    """Interpolates to the spatial size of another tensor, on 1 to 3 axes.

    Only the size of `like` is read. It has no parameters.
    """

    identity = "resize@1"
    ports = "x[B, C, ...], like[*]:any -> out[*]"
    arguments = (KEYWORD_ONLY, *INTERPOLATION)
    examples = ('input x: [B, 3, H, W]\nresize(max_pool(2), x, mode="bilinear")',)
    works_on = "channels"
    keeps = "nothing"

    def solve(self, a: Args, rules: Rules) -> None:
        a.out = (a.B, a.C, *sizes_of_like(a, rules))
        choose_mode(a, rules)

    def torch(self, a: Args) -> Lowering:
        return interpolate(a, size=subscript(method(a.like, "size"), slice(2, None)))


class Crop(Operator):
    """Cuts out the middle, at the spatial size of another tensor, on 1 to 3 axes.

    The far end loses the larger half of an odd difference. Only the size of `like` is read. It has no
    parameters.
    """

    identity = "crop@1"
    ports = "x[B, C, ...]:any, like[*]:any -> out[*]"
    examples = ("input x: [B, 3, H, W]\nh = conv(3, 3)\nh + crop(x, h)",)
    works_on = "channels"
    returns_view = True

    def solve(self, a: Args, rules: Rules) -> None:
        sizes = sizes_of_like(a, rules)
        for name, size, wanted in zip(AXIS_NAMES[len(sizes)], a.x.shape[2:], sizes, strict=True):
            rules.at_least(size, wanted, f"a {name} of {{0}} cannot be cropped to {{1}}")
        a.out = (a.B, a.C, *sizes)

    def torch(self, a: Args) -> Lowering:
        return call("impl/resampling.py:center_crop", a.x, a.like, axes=a.x.rank - 2)


class PixelShuffle(Operator):
    """Moves channels into space, on 1 to 3 spatial axes.

    With the factor `r`, an image `[B, C * r * r, H, W]` becomes `[B, C, H * r, W * r]`. It has no parameters.
    """

    identity = "pixel_shuffle@1"
    ports = "x[B, C, ...]:any -> out[*]"
    arguments = (Int("upscale_factor", REQUIRED, "How many times larger each axis becomes."),)
    examples = ("input: [B, 12, H, W]\npixel_shuffle(2)", "input: [B, 15, 7]\npixel_shuffle(3)")
    works_on = "channels"
    keeps = "nothing"

    def solve(self, a: Args, rules: Rules) -> None:
        sizes, factor = spatial_sizes(a.x, rules), a.upscale_factor
        message = "{0} channels do not split into blocks of {1}, one for each pixel of the result"
        channels = rules.quotient(a.C, factor ** len(sizes), message, "upscale_factor")
        a.out = (a.B, channels, *[size * factor for size in sizes])

    def torch(self, a: Args) -> Lowering:
        if a.x.rank == 4:
            return call("F.pixel_shuffle", a.x, a.upscale_factor)
        return call("impl/resampling.py:channels_to_space", a.x, a.upscale_factor, axes=a.x.rank - 2)


class PixelUnshuffle(Operator):
    """Moves space into channels, on 1 to 3 spatial axes. It undoes `pixel_shuffle`.

    With the factor `r`, an image `[B, C, H * r, W * r]` becomes `[B, C * r * r, H, W]`. It has no parameters.
    """

    identity = "pixel_unshuffle@1"
    ports = "x[B, C, ...]:any -> out[*]"
    arguments = (Int("downscale_factor", REQUIRED, "How many times smaller each axis becomes."),)
    examples = ("input: [B, 3, H, W]\npixel_unshuffle(2)", "input: [B, 5, 21]\npixel_unshuffle(3)")
    works_on = "channels"
    keeps = "nothing"

    def solve(self, a: Args, rules: Rules) -> None:
        sizes, factor = spatial_sizes(a.x, rules), a.downscale_factor
        smaller = [
            rules.quotient(size, factor, f"a {name} of {{0}} is not a multiple of {{1}}", "downscale_factor")
            for name, size in zip(AXIS_NAMES[len(sizes)], sizes, strict=True)
        ]
        a.out = (a.B, a.C * factor ** len(sizes), *smaller)

    def torch(self, a: Args) -> Lowering:
        if a.x.rank == 4:
            return call("F.pixel_unshuffle", a.x, a.downscale_factor)
        return call("impl/resampling.py:space_to_channels", a.x, a.downscale_factor, axes=a.x.rank - 2)


class GridSample(Operator):
    """Reads an image at given positions.

    `grid` holds an (x, y) pair for each pixel of the result, where -1 is the left or top of the image and 1
    its right or bottom. It has no parameters.
    """

    identity = "grid_sample@1"
    ports = "x[B, C, H, W], grid[B, OH, OW, 2] -> out[B, C, OH, OW]"
    arguments = (
        KEYWORD_ONLY,
        Choice("mode", "bilinear", "How to interpolate.", ("bilinear", "nearest", "bicubic")),
        Choice("padding_mode", "zeros", "What lies outside the image.", ("zeros", "border", "reflection")),
        Flag("align_corners", False, ALIGN_CORNERS_HELP),
    )
    examples = ("input x: [B, 3, H, W]\ninput grid: [B, 5, 7, 2]\ngrid_sample(x, grid)",)
    works_on = "channels"
    features = 1

    def torch(self, a: Args) -> Lowering:
        mode, padding_mode = unless(a.mode, "bilinear"), unless(a.padding_mode, "zeros")
        return call(
            "F.grid_sample", a.x, a.grid, mode=mode, padding_mode=padding_mode, align_corners=a.align_corners
        )


class CoordinateGrid(Operator):
    """The (x, y) of every position of an image, each from -1 to 1.

    The input gives only the batch size and the device. `grid_sample` with `align_corners=True` reads this
    grid as the identity. It has no parameters.
    """

    identity = "coordinate_grid@1"
    ports = "x[B, ...]:any -> out[B, H, W, 2]:compute"
    arguments = (
        Extent("height", REQUIRED, "Rows of the grid.", dim="H"),
        Extent("width", REQUIRED, "Columns of the grid.", dim="W"),
    )
    examples = ("input: [B, 3]\ncoordinate_grid(5, 7)", "input: int64[B, H, W]\ncoordinate_grid(H, W)")
    features = -1

    def solve(self, a: Args, rules: Rules) -> None:
        a.compute = rules.dtype

    def memory(self, a: Args) -> Memory:
        return Memory("nothing", differentiable=False)

    def torch(self, a: Args) -> Lowering:
        # Following the input's dtype, where it can, keeps the module working after `.half()`.
        dtype = {} if a.x.dtype == a.compute else {"dtype": reference(f"torch.{a.compute}")}
        return call("impl/resampling.py:coordinate_grid", a.x, a.H, a.W, **dtype)
