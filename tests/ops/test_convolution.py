from functools import partial
from itertools import product
from math import ceil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netdsl
from tests.ops.sizes import assert_sizes_agree
from tests.support import assert_same, build, codes, diagnostics


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def report(source):
    with pytest.raises(netdsl.CheckError) as error:
        netdsl.loads(source)
    return str(error.value)


@pytest.mark.parametrize(
    ("layer", "stock"),
    [
        ("conv(6, 3)", nn.Conv2d(4, 6, 3)),
        (
            "conv(6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2, bias=False)",
            nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2, False),
        ),
        ('conv(6, policy="down2")', nn.Conv2d(4, 6, 4, 2, 1)),
        (
            'conv(6, 3, policy="same3", padding_mode="reflect")',
            nn.Conv2d(4, 6, 3, 1, 1, padding_mode="reflect"),
        ),
        ('conv(kernel_size=3, groups="depthwise", padding="valid")', nn.Conv2d(4, 4, 3, groups=4)),
        ('conv(8, 3, groups="depthwise")', nn.Conv2d(4, 8, 3, groups=4)),
        ('conv1d(6, policy="down2")', nn.Conv1d(4, 6, 4, 2, 1)),
        (
            'conv3d(6, (1, 2, 3), padding=1, padding_mode="circular")',
            nn.Conv3d(4, 6, (1, 2, 3), 1, 1, padding_mode="circular"),
        ),
        ('deconv(6, policy="up2")', nn.ConvTranspose2d(4, 6, 4, 2, 1)),
        (
            "deconv(6, 3, stride=2, output_padding=(1, 0), groups=2)",
            nn.ConvTranspose2d(4, 6, 3, 2, 0, (1, 0), 2),
        ),
        ('deconv1d(8, 3, dilation=2, groups="depthwise")', nn.ConvTranspose1d(4, 8, 3, groups=4, dilation=2)),
        ("deconv3d(6, 2, stride=2, bias=False)", nn.ConvTranspose3d(4, 6, 2, 2, bias=False)),
    ],
)
def test_convolutions_agree_with_torch(layer, stock):
    axes = stock.weight.dim() - 2
    model = build(f"input: [B, 4, {', '.join('DHW'[:axes])}]\n{layer}")
    stock.double().load_state_dict(model.n0.state_dict())
    assert_same(model, stock, sample(2, 4, *(5, 6, 7)[:axes]))


@pytest.mark.parametrize(("kernel", "stride", "dilation"), list(product((1, 2, 3), (1, 2, 3), (1, 2))))
def test_sizes_and_refusals_agree_with_torch(kernel, stride, dilation):
    weight = torch.zeros(1, 1, kernel)
    for padding in range(4):
        arguments = f"1, {kernel}, stride={stride}, padding={padding}, dilation={dilation}"
        options = {"weight": weight, "stride": stride, "padding": padding, "dilation": dilation}
        assert_sizes_agree(f"conv1d({arguments})", partial(F.conv1d, **options))
        for extra in range(3):
            stock = partial(F.conv_transpose1d, output_padding=extra, **options)
            assert_sizes_agree(f"deconv1d({arguments}, output_padding={extra})", stock, range(1, 5))


@pytest.mark.parametrize(("mode", "padding"), list(product(("reflect", "replicate", "circular"), (1, 3))))
def test_padding_modes_need_the_sizes_that_torch_needs(mode, padding):
    stock = nn.Conv1d(1, 1, 3, padding=padding, padding_mode=mode)
    assert_sizes_agree(f'conv1d(1, 3, padding={padding}, padding_mode="{mode}")', stock)


def pad_same(x, spans, strides, mode="constant"):
    """TensorFlow's definition."""
    padding = []
    for size, span, stride in zip(x.shape[2:], spans, strides, strict=True):
        total = max((ceil(size / stride) - 1) * stride + span - size, 0)
        padding = [total // 2, total - total // 2, *padding]
    return F.pad(x, padding, mode)


@pytest.mark.parametrize(("kernel", "stride"), list(product((1, 2, 3, 4), (1, 2, 3))))
@pytest.mark.parametrize("sizes", ["H, W", "7, 8"])
def test_same_padding_works_at_any_stride(kernel, stride, sizes):
    model = build(
        f'input: [B, 2, {sizes}]\nconv(3, {kernel}, stride={stride}, dilation=(1, 2), padding="same")'
    )

    def oracle(x):
        x = pad_same(x, (kernel, 2 * kernel - 1), (stride, stride))
        return F.conv2d(x, model.n0.weight, model.n0.bias, stride, dilation=(1, 2))

    assert_same(model, oracle, sample(2, 2, 7, 8))


@pytest.mark.parametrize(("mode", "stride"), list(product(("reflect", "circular"), (1, 2, 3))))
def test_same_padding_is_refused_where_its_mode_lacks_room(mode, stride):
    def stock(x):
        return F.conv1d(pad_same(x, [6], [stride], mode), torch.zeros(1, 1, 6), stride=stride)

    assert_sizes_agree(f'conv1d(1, 6, stride={stride}, padding="same", padding_mode="{mode}")', stock)


@pytest.mark.parametrize(("kernel", "stride"), list(product((1, 2, 3, 4), (1, 2, 3))))
def test_a_same_deconvolution_is_the_transpose_of_a_same_convolution(kernel, stride):
    model = build(f'input: [B, 2, L]\ndeconv1d(3, {kernel}, stride={stride}, padding="same", bias=False)')

    def convolve(y):
        return F.conv1d(pad_same(y, [kernel], [stride]), model.n0.weight, stride=stride)

    _, transpose = torch.func.vjp(convolve, sample(2, 3, 5 * stride))
    assert_same(model, lambda x: transpose(x)[0], sample(2, 2, 5))


@pytest.mark.parametrize("stride", [1, 2])
def test_causal_conv1d_pads_on_the_left(stride):
    model = build(f"input: [B, 2, L]\nconv1d(3, 3, stride={stride}, dilation=2, causal=True)")
    layer = model.n0
    assert_same(
        model, lambda x: F.conv1d(F.pad(x, (4, 0)), layer.weight, layer.bias, stride, 0, 2), sample(2, 2, 7)
    )


@pytest.mark.parametrize(("kernel", "stride"), [(4, 2), (3, 1), (2, 2), (1, 3)])
def test_causal_deconv1d_spreads_each_position_forwards(kernel, stride):
    model = build(
        f"input: [B, 2, L]\noutput: [B, 3, {stride} * L]\ndeconv1d(3, {kernel}, stride={stride}, causal=True)"
    )

    def oracle(x):
        out = model.n0.bias[:, None].repeat(2, 1, 5 * stride)
        for position, tap in product(range(5), range(kernel)):
            if position * stride + tap < 5 * stride:
                out[:, :, position * stride + tap] += x[:, :, position] @ model.n0.weight[:, :, tap]
        return out

    assert_same(model, oracle, sample(2, 2, 5))


@pytest.mark.parametrize(("name", "function"), [("conv1d", F.conv1d), ("deconv1d", F.conv_transpose1d)])
def test_channels_last_slides_over_the_tokens(name, function):
    model = build(f"input: [B, T, 4]\n{name}(6, 3, stride=2, padding=1, groups=2, channels_last=True)")
    layer = model.n0
    assert_same(model, lambda x: function(x.mT, layer.weight, layer.bias, 2, 1, groups=2).mT, sample(2, 7, 4))


@pytest.mark.parametrize(("name", "stock"), [("conv1d", nn.Conv1d), ("deconv1d", nn.ConvTranspose1d)])
def test_every_form_starts_from_torchs_distribution(name, stock):
    torch.manual_seed(0)
    layer = netdsl.loads(f"input: [B, 16, L]\n{name}(64, 3, causal=True)").build().n0
    assert layer.weight.max().item() == pytest.approx(stock(16, 64, 3).weight.max().item(), rel=0.01)


def test_sizes_and_channels_are_inferred_backwards():
    model = build(
        'input: [B, 5]\noutput: [B, 3, 10, 14]\nlinear()\nreshape(4)\nconv(6, 3)\ndeconv(policy="up2")'
    )
    assert model.n0.weight.shape == (4 * 7 * 9, 5)
    assert model.n3.weight.shape == (6, 3, 4, 4)


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        ("conv(8)", "E_ARGUMENT"),
        ('conv(8, 3, padding_mode="reflect")', "E_ARGUMENT"),
        ("conv(8, (3, 3, 3))", "E_ARGUMENT"),
        ('conv(8, 3, policy="down2")', "E_ARGUMENT"),
        ('conv(8, policy="up2")', "E_ARGUMENT"),
        ('deconv(8, 3, stride=2, padding="same", output_padding=1)', "E_ARGUMENT"),
        ("deconv(8, 3, stride=2, output_padding=2)", "E_ARGUMENT"),
        ("reshape(6, 64)\nconv1d(8, 3, padding=1, causal=True)", "E_ARGUMENT"),
        ("conv(8, 3, groups=4)", "E_CONSTRAINT"),
        ("conv(8, 3, groups=3)", "E_CONSTRAINT"),
        ('conv(8, 3, groups="depthwise")', "E_CONSTRAINT"),
        ("conv(8, 3, in_channels=3)", "E_CONSTRAINT"),
        ("conv3d(8, 3)", "E_CONSTRAINT"),
    ],
)
def test_mistakes_are_refused(layer, code):
    assert codes(f"input: [B, 6, 8, 8]\n{layer}") == [code]


def test_an_ignored_edge_names_the_size_covered_and_the_next_that_fits():
    (warning,) = diagnostics("input: [B, 3, 384, 384]\nconv(8, 14, stride=14)")
    assert warning.code == "W_DROPPED"
    assert "378" in warning.message
    assert "392" in warning.message


@pytest.mark.parametrize(
    ("sizes", "arguments"),
    [("H, W", ""), ("8, 12", ""), ("9, 9", ', padding="same"'), ("7, 7", ", padding=1")],
)
def test_an_edge_that_is_covered_or_unknown_gives_no_warning(sizes, arguments):
    assert codes(f"input: [B, 3, {sizes}]\nconv(8, 4, stride=4{arguments})") == []


@pytest.mark.parametrize(
    ("layer", "size", "advice"),
    [
        ("deconv(1, 3, stride=2, padding=1)", 16, "output_padding=1"),
        ("deconv(1, 4, stride=2)", 16, "padding=1"),
        ("conv(1, 5)", 8, "padding=2"),
        ("conv(1, 4)", 8, 'padding="same"'),
    ],
)
def test_a_missed_size_is_advised_the_padding_that_reaches_it(layer, size, advice):
    assert advice in report(f"input: [B, 1, 8, 8]\noutput: [B, 1, {size}, {size}]\n{layer}")


def test_advice_leaves_alone_an_axis_that_already_fits():
    source = "input: [B, 1, 8, 9]\noutput: [B, 1, 16, 17]\ndeconv(1, 3, stride=2, padding=1)"
    assert "output_padding=(1, 0)" in report(source)


def test_a_later_layer_may_widen_a_depthwise_convolution():
    model = build('input: [B, 4, 5, 5]\noutput: [B, 8, 3, 3]\nconv(kernel_size=3, groups="depthwise")')
    assert model.n0.weight.shape == (8, 1, 3, 3)


def test_down2_is_solved_backwards_as_an_exact_halving():
    model = build('input: [B, 5]\noutput: [B, 3, 4, 6]\nlinear()\nreshape(2)\nconv(policy="down2")')
    assert model.n0.weight.shape == (2 * 8 * 12, 5)
