from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange

from tests.support import assert_same, build, codes


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


@pytest.mark.parametrize(
    ("sizes", "arguments", "options"),
    [
        ((4, 5), "", {"scale_factor": 2}),
        ((4, 5), '(2, 3), mode="bilinear"', {"scale_factor": (2, 3), "mode": "bilinear"}),
        (
            (4, 5),
            'mode="bicubic", align_corners=True',
            {"scale_factor": 2, "mode": "bicubic", "align_corners": True},
        ),
        ((5,), '3, mode="bilinear"', {"scale_factor": 3, "mode": "linear"}),
        ((2, 4, 5), 'mode="linear"', {"scale_factor": 2, "mode": "trilinear"}),
    ],
)
def test_upsample_agrees_with_torch(sizes, arguments, options):
    model = build(f"input: [B, 3, {', '.join('DHW'[: len(sizes)])}]\nupsample({arguments})")
    assert_same(model, partial(F.interpolate, **options), sample(2, 3, *sizes))


TWO_IMAGES = "input x: [B, 3, H, W]\ninput like: [B, 2, P, Q]\n"


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "area"])
def test_resize_takes_the_size_of_another_tensor(mode):
    model = build(TWO_IMAGES + f'output: [B, 3, P, Q]\nresize(x, like, mode="{mode}")')
    assert_same(
        model, lambda x, _: F.interpolate(x, (7, 3), mode=mode), sample(2, 3, 4, 5), sample(2, 2, 7, 3)
    )


def test_crop_keeps_the_middle_of_an_input_that_is_large_enough():
    model = build(TWO_IMAGES + "output: [B, 3, P, Q]\ncrop(x, like)")
    assert_same(model, lambda x, _: x[:, :, 1:4, 2:6], sample(2, 3, 6, 8), sample(2, 2, 3, 4))
    with pytest.raises(ValueError, match="P"):
        model(sample(2, 3, 6, 8), sample(2, 2, 7, 4))


@pytest.mark.parametrize(
    ("axes", "packed", "spread"),
    [
        (1, "b (c i) d", "b c (d i)"),
        (2, "b (c i j) d h", "b c (d i) (h j)"),
        (3, "b (c i j k) d h w", "b c (d i) (h j) (w k)"),
    ],
)
def test_pixel_shuffles_agree_with_einops(axes, packed, spread):
    factors, free = dict.fromkeys("ijk"[:axes], 2), ", ".join("DHW"[:axes])
    for layer, pattern in (("shuffle", f"{packed} -> {spread}"), ("unshuffle", f"{spread} -> {packed}")):
        model = build(f"input: [B, 24, {free}]\npixel_{layer}(2)")
        assert_same(model, partial(rearrange, pattern=pattern, **factors), sample(2, 24, *(4, 6, 2)[:axes]))


def test_sizes_and_channels_are_inferred_backwards():
    source = "input: [B, 5]\noutput: [B, 3, 12, 18]\nlinear()\nreshape(2)\nupsample(3)\nconv(kernel_size=1)"
    model = build(source + "\npixel_shuffle(2)")
    assert model.n0.weight.shape == (2 * 2 * 3, 5)
    assert model.n3.weight.shape == (12, 2, 1, 1)


@pytest.mark.parametrize(("mode", "padding_mode"), [("bilinear", "zeros"), ("bicubic", "border")])
def test_grid_sample_agrees_with_torch(mode, padding_mode):
    layer = f'grid_sample(x, grid, mode="{mode}", padding_mode="{padding_mode}")'
    model = build(f"input x: [B, 3, H, W]\ninput grid: [B, 6, 7, 2]\n{layer}")
    stock = partial(F.grid_sample, mode=mode, padding_mode=padding_mode, align_corners=False)
    assert_same(model, stock, sample(2, 3, 4, 5), sample(2, 6, 7, 2))


def test_coordinate_grid_holds_x_then_y_in_the_compute_dtype():
    grid = build("input: int64[B]\ncoordinate_grid(2, 3)")(torch.zeros(4, dtype=torch.int64))
    wanted = torch.tensor([(x, y) for y, x in product((-1, 1), (-1, 0, 1))], dtype=torch.float64)
    torch.testing.assert_close(grid, wanted.view(2, 3, 2).expand(4, 2, 3, 2))


def test_sampling_at_the_coordinate_grid_is_the_identity():
    model = build("input: [B, 3, H, W]\ngrid_sample(x, coordinate_grid(H, W), align_corners=True)")
    assert_same(model, lambda x: x, sample(2, 3, 4, 5))
    assert model.half()(sample(2, 3, 4, 5).half()).dtype == torch.float16


@pytest.mark.parametrize(
    ("shape", "layer", "code"),
    [
        ("B, 3", "upsample()", "E_CONSTRAINT"),
        ("B, 3, 8", 'upsample(mode="bicubic")', "E_CONSTRAINT"),
        ("B, 3, 8", "upsample(align_corners=True)", "E_ARGUMENT"),
        ("B, 6, 4, 4", "pixel_shuffle(2)", "E_CONSTRAINT"),
        ("B, 6, 4, 5", "pixel_unshuffle(2)", "E_CONSTRAINT"),
        ("B, 6, 4, 5", "crop(x, upsample())", "E_CONSTRAINT"),
        ("B, 6, 4, 5", "resize(x, mean(3))", "E_CONSTRAINT"),
        ("B, 6, 4, 5", "grid_sample(x, x)", "E_CONSTRAINT"),
        ("B, 6, 4, 2", 'grid_sample(x, cast("float64"))', "E_DTYPE"),
    ],
)
def test_mistakes_are_refused(shape, layer, code):
    assert codes(f"input: [{shape}]\n{layer}") == [code]
