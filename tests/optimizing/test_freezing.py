"""`freeze` on torch, against the model that it was made from."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
import tarfile
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import netdsl
from netdsl.runtime.freezing.int8 import Int8Linear

freeze = partial(netdsl.freeze, engine="torch")
EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_LLAMA = {"vocab": 64, "width": 32, "hidden": 88, "layers": 2, "heads": 4, "kv_heads": 2}
IMAGE = "input: [B, 4, H, W]\n"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
BODIES = [
    "conv(6, 3)\nbatch_norm()\nrelu6()\ndropout()\nconv(2, 1, bias=False) * 0.5\ngelu()",
    "relu(x + batch_norm(conv(4, 3, padding=1), affine=False))",
    "h = conv(4, 1)\nsilu(h + conv(h, 4, 3, padding=1))",
    "h = conv(4, 1)\nrelu(h + conv(relu(conv(h, 4, 1)), 4, 1)) * h",
    "h = conv(4, 1)\nview = h[:, :2]\nconcat(h + conv(x, 4, 1), view, tanh(h))",
    "h = conv(4, 1)\nconcat(batch_norm(h), leaky_relu(h), h + h)",
    "conv(x, 4, 1) + conv(adaptive_avg_pool(x, 1), 4, 1) + conv(x, 4, 1)",
    "f = shared(conv, 4, 1)\nbatch_norm(f(batch_norm(f(x))))\nsigmoid(f())",
    "a = batch_norm(conv(4, 1, name='c'))\nconv(4, 1, tie='c')\nhardswish()",
    "conv(4, 3, padding=1, padding_mode='reflect')\nbatch_norm(track_running_stats=False)",
    "h = conv(4, 1)\nc = conv(x, 4, 1)\nt = tanh(h)\n(h + c) * t",
    "relu(dropout(identity(x)))",
    "deconv(3, policy='up2', bias=False)\nrelu(batch_norm())\ndeconv(2, 2, stride=2) * 0.5\ntanh()",
    "h = deconv(3, (6, 2), stride=(3, 1), padding=(2, 0), output_padding=(1, 0))\nh + batch_norm(h)",
    "deconv(4, 3, stride=2)\nbatch_norm()\ndeconv(4, 2, stride=2, groups=2)",
    "deconv(2, 2, stride=2, output_padding=1)\ndeconv(2, 1)",
    "global_avg_pool()\nlinear(4)\nbatch_norm()\nrelu()\n"
    "unsqueeze(1)\nrepeat(4, 1)\nlinear(4)\nbatch_norm()  # allow: W_AXIS",
    "resblock(8, stride=2)\nreshape(8, -1)\nconv1d(4, 1)\nbatch_norm()\n"
    "transpose(1, 2)\ntransformer_block(2, layer_scale=True)",
    "a = conv(4, 1)\nb = relu(conv(a, 8, 3, padding=1))\nconv(4, 1)\nconcat(conv(4, 1) + a, b, x)",
    "a = relu(conv(4, 1))\nmax_pool(2)\nb = conv(8, 1)\nconv(4, 1) * mean(a, (2, 3), keepdim=True)",
    "conv(4, 1)\nreshape(4, H * W)\nh = relu()\nh[:, :, : H + W - 1]",
]


def trained(network, **options):
    """With running statistics and gains that are not the neutral ones."""
    torch.manual_seed(0)
    model = network.build(**options)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if "var" in name or "weight" in name else tensor.normal_(std=0.2)
    return model.eval()


@pytest.mark.parametrize("body", BODIES)
def test_the_results_are_the_same_at_every_size(body):
    model = trained(netdsl.loads(IMAGE + body))
    before, frozen = copy.deepcopy(model.state_dict()), freeze(model)
    for shape in [(2, 4, 9, 7), (1, 4, 3, 3), (3, 4, 16, 5), (2, 4, 9, 7)]:
        x = torch.randn(shape)
        given = x.clone()
        out = frozen(given)
        torch.testing.assert_close(out, model(x), **CLOSE)
        assert out.is_contiguous() and not out.requires_grad and torch.equal(given, x)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("body", BODIES)
def test_nan_and_infinity_reach_the_same_results(body, value):
    model, x = trained(netdsl.loads(IMAGE + body)), torch.randn(2, 4, 9, 7)
    x[0, 1, 4, 3] = value
    torch.testing.assert_close(freeze(model)(x), model(x), equal_nan=True, **CLOSE)


def test_a_factor_that_would_overflow_the_weights_is_not_folded():
    model = trained(netdsl.loads("input: [B, 4]\nlinear(4, bias=False) * 1000 * 1000", dtype="float16"))
    x = torch.full((2, 4), 1e-3, dtype=torch.float16)
    assert model(x).isfinite().all()
    torch.testing.assert_close(freeze(model)(x), model(x), atol=5, rtol=0.01)


@pytest.mark.parametrize("channels", [1, 3, 16])
@pytest.mark.parametrize("kernel", [1, 3, 7])
def test_narrow_images_in_either_layout(channels, kernel):
    source = f"input: [B, {channels}, H, W]\nrelu(conv(32, {kernel}, stride=(1, 2)))\nconv(8, 1)"
    model = trained(netdsl.loads(source))
    exact, lean = copy.deepcopy(model).double(), netdsl.loads(source).build(optimize=True, weights=model)
    frozen = freeze(model)
    for width in range(kernel, kernel + 7):
        x = torch.randn(2, 12, width, channels).permute(0, 3, 1, 2)
        for given in (x, x.clone(memory_format=torch.contiguous_format)):
            for each in (model, lean, frozen):
                torch.testing.assert_close(each(given), exact(x.double()).float(), **CLOSE)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = [], set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.names.append(func.__name__)
        self.dtypes.add(getattr(out, "dtype", None))
        return out


def calls_of(function, *args):
    with Calls() as calls:
        function(*args)
    return calls


def test_freezing_needs_no_float64():
    dtypes = calls_of(freeze, trained(netdsl.loads(IMAGE + BODIES[0]))).dtypes
    assert torch.float32 in dtypes and torch.float64 not in dtypes


def test_projections_of_one_tensor_are_one_product():
    model, x = trained(netdsl.loads("input: [B, T, 8]\nattention(2, k_bias=False)")), torch.randn(2, 3, 8)
    frozen = freeze(model)
    torch.testing.assert_close(frozen(x), model(x), **CLOSE)
    assert calls_of(frozen, x).names.count("linear") == 2


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_no_norm_is_left_in_a_real_network(name):
    model = trained(netdsl.load(EXAMPLES / f"{name}.net"), optimize=name == "resnet18")
    frozen, x = freeze(model), torch.randn(2, 3, 96, 70)
    torch.testing.assert_close(frozen(x), model(x), **CLOSE)
    assert not {"batch_norm", "dropout"} & set(calls_of(frozen, x).names)


def test_the_original_and_the_copy_are_independent():
    model = trained(netdsl.loads(IMAGE + BODIES[0])).train()
    frozen, x = freeze(model), torch.randn(2, 4, 5, 5)
    assert model.training and all(weight.requires_grad for weight in model.parameters())
    expected = frozen(x)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    torch.testing.assert_close(frozen(x=x), expected)
    with pytest.raises(RuntimeError, match="cannot be trained"):
        frozen.train()
    with pytest.raises(ValueError, match="H >= 3"):
        frozen(torch.randn(1, 4, 2, 9))


def test_replaced_layers_and_hooks_are_kept():
    model, x = (
        trained(netdsl.loads(IMAGE + "resblock(4)\nconv(6, 1)\nbatch_norm()\nrelu()")),
        torch.randn(2, 4, 5, 5),
    )
    changes = [
        lambda: model.n1.register_forward_hook(lambda module, inputs, out: out + 1),
        lambda: setattr(model, "n1", nn.Conv2d(4, 6, 3, padding=1)),
        lambda: setattr(model, "n2", nn.Sequential(nn.GroupNorm(2, 6), nn.Dropout())),
        lambda: model.n0.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0]),
        lambda: model.register_forward_hook(lambda module, inputs, out: -out),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(freeze(model)(x), model.eval()(x), **CLOSE)


class Flattening(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view_as(x)


def test_a_replaced_layer_gets_contiguous_tensors():
    model, x = trained(netdsl.loads(IMAGE + "conv(6, 1)\nbatch_norm()\nconv(2, 1)")), torch.randn(2, 4, 5, 5)
    model.n1 = Flattening()
    torch.testing.assert_close(freeze(model)(x), model(x), **CLOSE)


def test_a_layer_that_overwrites_its_input_keeps_its_place():
    source = "input: [B, 256]\nh = linear(256)\nconcat(linear(h, 256), layer_norm(h), linear(h, 256))"
    model, x = trained(netdsl.loads(source)), torch.randn(2, 256)
    model.n2 = nn.ReLU(inplace=True)
    with torch.no_grad():
        torch.testing.assert_close(freeze(model)(x), model(x), **CLOSE)


def test_folded_weights_follow_the_real_ones():
    network, x = netdsl.loads(IMAGE + BODIES[0]), torch.randn(2, 4, 5, 5)
    frozen, other = freeze(trained(network)), network.build().eval()
    frozen(x)
    frozen.load_state_dict(freeze(other).state_dict())
    torch.testing.assert_close(frozen(x), other(x), **CLOSE)
    torch.testing.assert_close(copy.deepcopy(frozen).double()(x.double()).float(), other(x), **CLOSE)
    with torch.autocast("cpu"):
        torch.testing.assert_close(frozen(x), other(x), atol=0.05, rtol=0.05)


def test_a_frozen_model_opens_in_another_process(tmp_path):
    model, x = trained(netdsl.loads(IMAGE + BODIES[5])), torch.randn(2, 4, 5, 5)
    frozen = freeze(model)
    torch.save((frozen, x, frozen(x)), tmp_path / "frozen.pt")
    script = (
        "import sys, torch; f, x, y = torch.load(sys.argv[1], weights_only=False); assert f(x).allclose(y)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "frozen.pt"], check=True)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_pickle_names_only_the_stable_entry_point(quantize):
    model = trained(netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA), generate=True)
    frozen, ids = freeze(model, quantize=quantize), torch.randint(64, (2, 4))
    expected, data = frozen(ids), pickle.dumps(frozen, protocol=2)
    names = {name for opcode, name, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    assert {name for name in names if name.startswith("netdsl.")} == {"netdsl.pickling revive"}
    assert torch.equal(pickle.loads(data)(ids), expected)


def test_the_format_that_reads_its_weights_last():
    model, x, file = trained(netdsl.loads(IMAGE + BODIES[0])), torch.randn(2, 4, 5, 5), io.BytesIO()
    torch.save(freeze(model), file, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x), **CLOSE
    )


@pytest.mark.parametrize("name", ["convolutions", "transformer", "int8", "generating"])
@pytest.mark.parametrize("suffix", ["pkl", "pt"])
@pytest.mark.parametrize("release", ["6063dfc", "e045ea0"])
def test_the_frozen_models_of_earlier_releases_open(release, suffix, name):
    with tarfile.open(Path(__file__).parent / f"released/{release}.tar.xz") as archive:
        file = io.BytesIO(archive.extractfile(f"{name}.{suffix}").read())
    stored = pickle.load(file) if suffix == "pkl" else torch.load(file, weights_only=False)
    x, tolerance = stored["input"], 2e-3 if name == "int8" else 1e-4
    for model in (stored["model"], pickle.loads(pickle.dumps(stored["model"]))):
        torch.testing.assert_close(model.eval()(x), stored["output"], atol=tolerance, rtol=tolerance)
        assert str(model).startswith("Frozen ")
        for tokens in stored["tokens"]:
            assert torch.equal(model.generate(x[: len(tokens)], 5), tokens)


def test_what_cannot_be_frozen_is_refused():
    network = netdsl.loads(IMAGE + "conv(2, 1)")
    with pytest.raises(TypeError, match="not a model that netdsl built"):
        freeze(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="meta device"):
        freeze(network.build(device="meta"))
    with pytest.raises(ValueError, match="int8"):
        freeze(network.build(), quantize="int4")
    with pytest.raises(AttributeError, match="generate=True"):
        _ = freeze(network.build()).generate


@pytest.mark.parametrize("shape", [(1, 64), (1, 1, 64), (5, 64), (2, 3, 64), (0, 64), (4, 20, 64)])
@pytest.mark.parametrize("bias", [True, False])
def test_int8_rounds_the_weights_and_hardly_the_activations(shape, bias):
    torch.manual_seed(0)
    linear, x = nn.Linear(64, 200, bias=bias).requires_grad_(False), torch.randn(shape)
    x[..., 0] *= 100
    layer = Int8Linear(linear)
    assert (layer.weight - linear.weight).abs().max() <= linear.weight.abs().max() / 253
    for given in (x, torch.zeros(shape)):
        torch.testing.assert_close(
            layer(given), F.linear(given, layer.weight, linear.bias), atol=0.02, rtol=1e-3
        )


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int8_makes_no_number_of_nan_or_infinity_and_warns_of_nothing(rows, value):
    layer, x = Int8Linear(nn.Linear(64, 8).requires_grad_(False)), torch.randn(rows, 64)
    x[0, 3] = value
    with warnings.catch_warnings(action="error"):
        out = layer(x)
    assert not out[0].isfinite().any() and out[1:].isfinite().all()


def test_int8_weights_turn_back_into_floats_a_slab_at_a_time():
    linear, x = nn.Linear(4096, 600).requires_grad_(False), torch.randn(2, 3, 4096)
    layer = Int8Linear(linear)
    torch.testing.assert_close(layer.in_floats(x), F.linear(x, layer.weight, linear.bias))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_quantised_model_generates_what_its_rounded_weights_would(batch):
    model = trained(netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA | {"tied": False}), generate=True)
    frozen, ids = freeze(model, quantize="int8"), torch.randint(64, (batch, 4))
    assert not any(type(layer) is nn.Linear for layer in frozen.modules())
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.copy_(Int8Linear(layer).weight)
    torch.testing.assert_close(frozen(ids), model(ids), atol=2e-3, rtol=0)
    assert torch.equal(frozen.generate(ids, 6), model.generate(ids, 6))


def test_what_is_computed_from_a_buffer_follows_it():
    network = netdsl.loads(IMAGE + "conv(4, 3, spectral_norm=True)")
    frozen, other = freeze(trained(network)), network.build().eval()
    frozen.load_state_dict(freeze(other).state_dict())
    x = torch.randn(2, 4, 5, 5).double()
    torch.testing.assert_close(frozen.double()(x), other.double()(x))


def test_later_layers_see_an_input_that_a_layer_has_overwritten():
    model = trained(netdsl.loads(IMAGE + "h = conv(4, 1)\nrelu(h, name='act') + h"))
    model.act, x = nn.ReLU(inplace=True), torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(freeze(model)(x), model(x), **CLOSE)


def test_a_shared_batch_norm_is_folded_only_where_its_axis_is_the_last():
    source = "input x: [B, 4]\ninput y: [B, 4, 4]\ndef f(x):\n    batch_norm(linear(x, 4))  # allow: W_AXIS\n"
    model = trained(netdsl.loads(f"{source}g = shared(f)\ng(x) + sum(g(y), 1)"))
    inputs = torch.randn(2, 4), torch.randn(2, 4, 4)
    torch.testing.assert_close(freeze(model)(*inputs), model(*inputs), **CLOSE)
