"""Tensors without a batch, and programs that fold, cross or reduce it, against plain torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import netdsl
from netdsl.printer.program import print_net
from netdsl.testing import check_network
from netdsl.tools.cli import main
from tests.support import codes

HEAD = "input x: [B, T, 4]\n"


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


#: Each program, and what it computes from `x` and the state dict.
PROGRAMS = {
    "mean()": lambda x, w: x.mean(),
    "output: []\nsum(x * x) / 2": lambda x, w: (x * x).sum() / 2,
    "x - amax(x, 0)": lambda x, w: x - x.amax(0),
    "x - mean(x, (0, 1), keepdim=True)": lambda x, w: x - x.mean((0, 1)),
    "linear(mean(x, (0, 1)), 3, name='f')": lambda x, w: F.linear(x.mean((0, 1)), w["f.weight"], w["f.bias"]),
    "reshape(permute(mean(x, 0), 1, 0), 2, -1)": lambda x, w: x.mean(0).T.reshape(2, -1),
    "prelu(mean(x, (0, 1)), 4)": lambda x, w: F.leaky_relu(x.mean((0, 1)), 0.25),
    "flatten(mean(x, 0))[1:]": lambda x, w: x.mean(0).flatten()[1:],
    "(x - tensor([0.4, 0.5, 0.6, 1])) * weight(4, name='g')": (
        lambda x, w: (x - torch.tensor([0.4, 0.5, 0.6, 1])) * w["g"]
    ),
    "x[..., :1] * cast(arange(9, 2, -3))": lambda x, w: x[..., :1] * torch.tensor([9.0, 6, 3]),
    "x + embedding(arange(T), 8, 4, name='p')": lambda x, w: x + w["p.weight"][:3],
    "x + weight(8, 4, name='p')[:T]": lambda x, w: x + w["p"][:3],
    "x @ transpose(weight(5, 4, name='w'), 0, 1)": lambda x, w: x @ w["w"].T,
    "x @ weight(4, name='v') * weight(name='s')": lambda x, w: x @ w["v"] * w["s"],
    "weight(5, 4, name='w') @ transpose(x, 1, 2)": lambda x, w: w["w"] @ x.mT,
    "linear(x, tanh(weight(5, 4, name='w')), weight(5, name='b'))": (
        lambda x, w: F.linear(x, w["w"].tanh(), w["b"])
    ),
    "linear(x[:, 0], weight=x[:, -1])": lambda x, w: x[:, 0] @ x[:, -1].T,
    "conv1d(transpose(1, 2), weight(6, 2, 2, name='k'), padding='same', groups=2)": (
        lambda x, w: F.conv1d(F.pad(x.mT, (0, 1)), w["k"], groups=2)
    ),
    "conv(unsqueeze(1), weight(3, 1, 1, 2, name='k'), None, 2, 1)": (
        lambda x, w: F.conv2d(x[:, None], w["k"], None, 2, 1)
    ),
    "deconv(unsqueeze(1), weight(1, 2, 3, 3, name='k'), bias=weight(2, name='b'), stride=2)": (
        lambda x, w: F.conv_transpose2d(x[:, None], w["k"], w["b"], 2)
    ),
    "x * buffer([1, 2, 3, 0.5], name='b')": lambda x, w: x * torch.tensor([1, 2, 3, 0.5]),
    "x * buffer(1 / cast(arange(1, 5)), name='b')": lambda x, w: x / torch.arange(1, 5),
    "rearrange('b t d -> (b t) d')\nsoftmax()\nrearrange('(b t) d -> b d t', t=T)": (
        lambda x, w: x.softmax(-1).mT
    ),
    "rearrange('b t d -> (t b) d')\nflatten()": lambda x, w: x.transpose(0, 1).flatten(0, 1),
    "repeat('b t d -> (b n) t d', n=2)": lambda x, w: x.repeat_interleave(2, 0),
    "repeat(2, dim=0)": lambda x, w: torch.cat([x, x]),
    "concat(repeat(weight(4, name='c'), 'd -> b 1 d', b=B), x)": (
        lambda x, w: torch.cat([w["c"].expand(2, 1, 4), x], 1)
    ),
    "einsum(x, x, 'i t d, j t d -> i j')": lambda x, w: x.flatten(1) @ x.flatten(1).T,
    "x @ einsum(x, x, 'b t i, b t j -> i j')": lambda x, w: x @ (x.mT @ x).sum(0),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_values(program):
    network = netdsl.loads(HEAD + program)
    check_network(network, macs="@ weight(4," not in program)
    model, x = network.build(), torch.randn(2, 3, 4)
    close(model(x), PROGRAMS[program](x, model.state_dict()))
    printed = netdsl.loads(print_net(network.graph)).build(weights=model.state_dict())
    close(printed(x), model(x))


@pytest.mark.parametrize(
    ("program", "code"),
    [
        ("x[]", "E_SYNTAX"),
        ("x + weight(3)", "E_CONSTRAINT"),
        ("x + weight(1, 1, 1, 4)", "E_CONSTRAINT"),
        ("x + x[:, 0]", "E_CONSTRAINT"),
        ("x + weight(T, 4)", "E_CONSTRAINT"),
        ("x + arange(4)", "E_DTYPE"),
        ("x + cast(arange(4, 4))", "E_CONSTRAINT"),
        ("x + cast(arange(0, 4, 0))", "E_ARGUMENT"),
        ("x + tensor([[1.0], [2.0, 3.0]])", "E_ARGUMENT"),
        ("x + tensor([])", "E_ARGUMENT"),
        ("x + tensor(1e39)", "E_ARGUMENT"),
        ("x + embedding(tensor([5]), 5, 4)", "E_CONSTRAINT"),
        ("x + embedding(unsqueeze(arange(-1, 0), 0), 5, 4)", "E_CONSTRAINT"),
        ("x + buffer(mean(x))", "E_CONSTRAINT"),
        ("x + buffer(weight(4) * 2)", "E_CONSTRAINT"),
        ("x + linear(cast(arange(T)), 4)", "E_CONSTRAINT"),
        ("x + constant(weight(4), 4)", "E_CONSTRAINT"),
        ("linear(x, weight(5, 3))", "E_CONSTRAINT"),
        ("linear(x, weight(5, 4), weight(4))", "E_CONSTRAINT"),
        ("linear(x, weight(5, 4), 7)", "E_ARGUMENT"),
        ("x @ weight()", "E_CONSTRAINT"),
        ("x[:, 0] @ weight(2, 4, 4)", "E_CONSTRAINT"),
        ("repeat('b t d -> b n t d')", "E_ARGUMENT"),
        ("transpose(0, 1)", "E_ARGUMENT"),
        ("x * weight(4, name='a') * weight(4, tie='a')", "E_ARGUMENT"),
    ],
)
def test_refusals(program, code):
    assert codes(HEAD + program) == [code]


def test_positions_must_fit_their_table():
    network = netdsl.loads(HEAD + "x + embedding(arange(2, T + 2), 8, 4)")
    assert list(map(str, network.graph.requirements)) == ["T <= 6"]


def test_a_scalar_input():
    model = netdsl.loads(HEAD + "input scale: int64[]\nx * exp(cast(scale))").build()
    close(model(torch.ones(1, 1, 4), torch.tensor(0)), torch.ones(1, 1, 4))
    with pytest.raises(ValueError, match=r"scale must have the shape \[\]"):
        model(torch.ones(1, 1, 4), torch.tensor([0]))


HOLDER = """
input ids: int64[B, T]
def layer(x, step):
    return x * weight(4, name="gain", init=step) + buffer([0.1, 0.2, 0.3, 0.4], name="shift")
h = embedding(ids, 9, 4, name="wte") + embedding(arange(T), 8, 4, name="wpe")
for i in range(2):
    h = layer(h, i + 1, name="layers", trainable=i == 0)
    h = h + weight(4, name="bias") * buffer(i + 0.5, name="step")
h = h * tensor([0.1, 0.2, 0.3, 0.4]) + cast(buffer(arange(4), name="order"))
linear(h, weight(9, 4, name="book", tie="wte")) * weight(name="scale", init=2.5)
"""
IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


def by_hand(w):
    fractions = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=w["scale"].dtype)
    h = w["wte.weight"][IDS] + w["wpe.weight"][:3]
    for i in range(2):
        h = h * (i + 1) + fractions + w[f"bias.{i}"] * (i + 0.5)
    return (h * fractions + torch.arange(4)) @ w["wte.weight"].T * 2.5


def test_keys_settings_and_dtypes():
    model = netdsl.loads(HOLDER).build()
    parameters = {
        "wte.weight",
        "wpe.weight",
        "book",
        "scale",
        "bias.0",
        "bias.1",
        "layers.0.gain",
        "layers.1.gain",
    }
    buffers = {"layers.0.shift", "layers.1.shift", "step.0", "step.1", "order"}
    assert set(model.state_dict()) == parameters | buffers
    assert set(dict(model.named_parameters(remove_duplicate=False))) == parameters
    assert [layer.gain.requires_grad for layer in model.layers] == [True, False]
    assert model.eval().train().layers[1].training
    close(model(IDS), by_hand(model.state_dict()))
    assert model.bfloat16()(IDS).dtype == torch.bfloat16
    assert model.order.dtype == torch.int64
    wide = netdsl.loads("dtype: float64" + HOLDER).build()
    torch.testing.assert_close(wide(IDS), by_hand(wide.state_dict()), rtol=1e-13, atol=1e-13)


def test_the_meta_device():
    network = netdsl.loads(HOLDER)
    model = network.build(device="meta")
    assert model(IDS.to("meta")).shape == (2, 3, 9)
    model.to_empty(device="cpu").reset_parameters()
    assert model.book is model.wte.weight
    close(model(IDS), by_hand(model.state_dict()))
    loaded = network.build(device="meta").to_empty(device="cpu")
    loaded.load_state_dict(model.state_dict())
    close(loaded(IDS), model(IDS))


def test_it_survives_the_tools(tmp_path):
    network = netdsl.loads(HOLDER)
    model = network.build().eval()
    netdsl.save(model, tmp_path / "model.safetensors")
    for other in (
        netdsl.restore(tmp_path / "model.safetensors"),
        network.build(weights=model.state_dict(), optimize=True),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        netdsl.freeze(model),
        torch.fx.symbolic_trace(model),
        torch.compile(model, backend="eager", fullgraph=True),
    ):
        close(other(IDS), model(IDS))
    model.order += 1
    netdsl.save(model.bfloat16(), tmp_path / "narrow.safetensors")
    assert netdsl.restore(tmp_path / "narrow.safetensors")(IDS).equal(model(IDS))


@pytest.mark.parametrize("positions", ["embedding(arange(1, 2 * T, 2), 40, 8)", "weight(20, 8)[:T]"])
def test_each_row_decodes_as_it_would_alone(positions):
    source = f"input ids: int64[B, T]\nembedding(ids, 11, 8) + {positions} * weight(8, init=3)\n"
    model = netdsl.loads(source + "attention(2, causal=True)\nlinear(11)").build(generate=True).eval()
    prompts = [torch.tensor([1, 2, 3, 4]), torch.tensor([5])]
    for prompt, found in zip(prompts, model.generate(prompts, 5), strict=True):
        for _ in range(5):
            prompt = torch.cat([prompt, model(prompt[None])[:, -1].argmax(-1)])
        assert found.tolist() == prompt.tolist()
    cache = model.new_cache()
    close(torch.cat([model.step(IDS[:, :2], cache), model.step(IDS[:, 2:], cache)], 1), model(IDS))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("x - mean(x, 0)", "read another"),
        ("rearrange('b t d -> (b d) t')\nrearrange('(b d) t -> b t d', d=4)", "read another"),
        ("x + reshape(cast(arange(B)), B, 1, 1)", "read another"),
        ("x / x.shape[0]", "size of the batch"),
        ("x + weight(9, 4)[B]", "size of the batch"),
        ("sum(repeat('b t d -> b t d n', n=B), -1)", "size of the batch"),
        ("x + cast(arange(T, 0, -1))[:, None]", "depends on later positions"),
        ("x + softmax(cast(arange(T)))[:, None]", "depends on later positions"),
        ("x + conv1d(weight(9, 2, 4)[:T], 1, 1)[:, 0]", "needs a batch"),
    ],
)
def test_generation_refuses_what_it_cannot_step(program, reason):
    with pytest.raises(netdsl.CheckError, match=reason):
        netdsl.loads(HEAD + program).build(generate=True)


@pytest.mark.parametrize(
    "layer",
    [
        "attention(x, 2, rope=True, causal=True, mask=keep, score_bias=bias, name='a')",
        "cross_attention(x, x * 2, 2, mask=keep, score_bias=bias, name='a')",
        "latent_attention(x, 2, 3, mask=keep, score_bias=bias, name='a')",
        "transformer_block(x, 2, mask=keep, score_bias=bias, name='a')",
    ],
)
def test_attention_treats_leading_axes_as_a_batch(layer):
    flat = netdsl.loads(
        f"input x: [B, 5, 8]\ninput keep: bool[B, 5]\ninput bias: [B, 2, 5, 5]\n{layer}"
    ).build()
    network = netdsl.loads(
        "input windows: [B, 3, 5, 8]\ninput keep: bool[B, 1, 5]\nx = feature_axis(-1)\n"
        f"bias = weight(3, 2, 5, 5, name='bias')\n{layer}"
    )
    check_network(network)
    x, keep, bias = torch.randn(2, 3, 5, 8), torch.rand(2, 1, 5) > 0.3, torch.randn(3, 2, 5, 5)
    found = network.build(weights=flat.state_dict() | {"bias": bias})(x, keep)
    for at in range(3):
        close(found[:, at], flat(x[:, at], keep[:, 0], bias[at].expand(2, -1, -1, -1)))


@pytest.mark.parametrize(
    ("shape", "q"),
    [("[B, 3, 2, T, 4]", "x"), ("[B, 2, T, 4]", "x"), ("[B, T, 4]", "x"), ("[B, T, 4]", "sum(x, 0)")],
)
def test_masks_without_a_batch_broadcast_from_the_right(shape, q):
    source = f"input x: {shape}\nq = {q}\nscaled_dot_product(q, q, q, mask=arange(T)[:, None] >= arange(T))"
    x = torch.randn(eval(shape, {"B": 2, "T": 5}))
    q = x if q == "x" else x.sum(0)
    close(netdsl.loads(source).build()(x), F.scaled_dot_product_attention(q, q, q, is_causal=True))


def test_attention_across_another_axis_is_causal():
    model = netdsl.loads("input: [B, T, 3, 4]\nfeature_axis(-1)\nattention(2)").build(generate=True)
    x, cache = torch.randn(2, 3, 3, 4), model.new_cache()
    close(torch.cat([model.step(x[:, :2], cache), model.step(x[:, 2:], cache)], 1), model(x))


def test_freezing_changes_neither_constants_nor_the_model():
    source = "relu(tensor([1.0, -2, 3, 4])) + relu(weight(4)) + linear(cast(arange(4)), 4) + buffer(2.0) * x"
    model, x = netdsl.loads(HEAD + source).build().eval(), torch.randn(2, 3, 4)
    attributes, expected = set(vars(model)), model(x)
    frozen = netdsl.freeze(model)
    for each in (frozen, frozen, model):
        close(each(x), expected)
    assert set(vars(model)) == attributes


@pytest.mark.parametrize("suffix", ["dot", "mmd"])
def test_pictures_show_them(tmp_path, suffix):
    blocks = "def made(x):\n    return tensor(2.0) * weight(4)\ndef scaled(x):\n    return made(x) * x\n"
    (tmp_path / "a.net").write_text(HOLDER.replace("h = h * tensor", blocks + "h = scaled(h) * tensor"))
    assert main(["graph", str(tmp_path / "a.net"), "-o", str(tmp_path / f"a.{suffix}")]) == 0
    picture = (tmp_path / f"a.{suffix}").read_text(encoding="utf-8")
    assert all(word in picture for word in ("arange", "weight", "buffer", "tensor"))


@pytest.mark.parametrize("value", ["[k]", "tensor([1.0]) * k"])
def test_the_calls_of_a_shared_block_agree_on_its_buffer(value):
    source = f'input: [B, 4]\ndef f(a, k):\n    return a + buffer({value}, name="k")\ng = shared(f)\ng(2.0)\n'
    x = torch.randn(2, 4)
    torch.testing.assert_close(netdsl.loads(source + "g(2.0)").build()(x), x + 4)
    with pytest.raises(netdsl.CheckError, match=r"`g` needs other layers|`g\.k` is shared"):
        netdsl.loads(source + "g(3.0)")
