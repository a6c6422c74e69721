from functools import partial
from itertools import product
from math import ceil

import pytest
import torch
import torch.nn.functional as F

import netdsl
from tests.ops.sizes import assert_sizes_agree
from tests.support import assert_same, build, codes


def on_axes(axes, layer):
    model = build(f"input: [B, 3, {', '.join('DHW'[:axes])}]\n{layer}")
    return model, torch.randn(2, 3, *(5, 6, 7)[:axes]).double()


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", {"kernel_size": 2}),
        ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool", {"kernel_size": 2, "ceil_mode": True}),
        ("avg_pool", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("avg_pool", {"kernel_size": 3, "stride": 1, "padding": 1, "count_include_pad": False}),
        ("adaptive_avg_pool", {"output_size": 4}),
    ],
)
def test_pools_agree_with_torch(name, options, axes):
    model, x = on_axes(axes, f"{name}({', '.join(f'{key}={value}' for key, value in options.items())})")
    assert_same(model, partial(getattr(F, f"{name}{axes}d"), **options), x)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_global_avg_pool_averages_every_position(axes):
    model, x = on_axes(axes, "global_avg_pool()")
    assert_same(model, lambda x: F.adaptive_avg_pool1d(x.flatten(2), 1)[..., 0], x)


@pytest.mark.parametrize(
    ("name", "axes"), [("max_pool", 1), ("max_pool", 3), ("avg_pool", 2), ("avg_pool", 3)]
)
@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
def test_sizes_and_refusals_agree_with_torch(name, axes, kernel):
    for stride, padding, ceil_mode in product((1, 2, 3, 5), (0, 1, 2), (False, True)):
        layer = f"{name}({kernel}, stride={stride}, padding={padding}, ceil_mode={ceil_mode})"
        stock = partial(
            getattr(F, f"{name}{axes}d"),
            kernel_size=kernel,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
        )
        assert_sizes_agree(layer, stock, others=(5,) * (axes - 1))


@pytest.mark.parametrize("length", ["L", "7"])
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (2, 1), (3, 2), (4, 2), (1, 3)])
@pytest.mark.parametrize("pool", ["max_pool(", "avg_pool(", "avg_pool(count_include_pad=False, "])
def test_same_padding_pools_every_position(pool, kernel, stride, length):
    model = build(f'input: [B, 3, {length}]\n{pool}kernel_size={kernel}, stride={stride}, padding="same")')
    count = ceil(7 / stride)
    left = max((count - 1) * stride + kernel - 7, 0) // 2

    def reduce(window):
        if pool == "max_pool(":
            return window.amax(-1)
        return window.sum(-1) / (kernel if pool == "avg_pool(" else window.size(-1))

    def oracle(x):
        starts = [index * stride - left for index in range(count)]
        return torch.stack([reduce(x[..., max(start, 0) : start + kernel]) for start in starts], -1)

    assert_same(model, oracle, torch.randn(2, 3, 7).double())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_volumes_are_averaged_in_half_precision(dtype):
    x = torch.randn(2, 3, 4, 4, 4).to(getattr(torch, dtype))
    out = build("input: [B, 3, 4, 4, 4]\navg_pool(2)", dtype=dtype)(x)
    torch.testing.assert_close(out, F.avg_pool3d(x.float(), 2).to(x.dtype))


@pytest.mark.parametrize(("sizes", "wanted"), [("2, 3", (2, 3)), ("H, 1", (6, 1))])
def test_an_adaptive_size_is_inferred_from_the_output(sizes, wanted):
    model, x = on_axes(2, f"output: [B, 3, {sizes}]\nadaptive_avg_pool()")
    assert_same(model, partial(F.adaptive_avg_pool2d, output_size=wanted), x)


def test_channels_are_inferred_through_pools():
    model = build("input: [B, 3, H, W]\noutput: [B, 7]\nconv(kernel_size=1)\nmax_pool(2)\nglobal_avg_pool()")
    assert model.n0.weight.shape == (7, 3, 1, 1)


def test_a_lost_edge_is_advised_ceil_mode():
    with pytest.raises(netdsl.CheckError, match="ceil_mode=True"):
        netdsl.loads("input: [B, 3, 7, 7]\noutput: [B, 3, 4, 4]\nmax_pool(2)")


@pytest.mark.parametrize(
    ("shape", "layer", "code"),
    [
        ("B, 3", "max_pool(2)", "E_CONSTRAINT"),
        ("B, 3", "global_avg_pool()", "E_CONSTRAINT"),
        ("B, 3, 8", "max_pool((2, 2))", "E_ARGUMENT"),
        ("B, 3, 8", 'avg_pool(2, padding="same", ceil_mode=True)', "E_ARGUMENT"),
        ("B, 3, 8", "adaptive_avg_pool()", "E_AMBIGUOUS"),
        ("B, 3, 8", "linear(4)\nmax_pool(2)", "W_AXIS"),
    ],
)
def test_mistakes_are_reported(shape, layer, code):
    assert codes(f"input: [{shape}]\n{layer}") == [code]


def test_an_adaptive_size_that_only_an_area_decides_is_square():
    model, x = on_axes(2, "output: [B, 48]\nadaptive_avg_pool()\nflatten()")
    assert_same(model, lambda x: F.adaptive_avg_pool2d(x, 4).flatten(1), x)
