"""Loading trained weights into a network that has been resized or edited."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import netdsl
from tests.checkpoints.test_configs import refusal
from tests.checkpoints.test_saved_programs import path, saved  # noqa: F401

# ruff: noqa: F811

VIT = Path(__file__).parents[2] / "examples/vit.net"
WORDS = """
param vocab = 7
param tied = True
input: int64[B, T]
embedding(vocab, 4, name="embed")
pos_embed(5, name="table")
linear(vocab, bias=False, tie="embed" if tied else None, name="head")
"""


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize(
    ("tied", "resize"), [(True, ["embed"]), (True, ["head"]), (False, ["embed", "head"])]
)
@pytest.mark.parametrize("vocab", [10, 6])
def test_a_vocabulary_keeps_its_rows(tied, resize, vocab, as_file, path, caplog):
    old, ids = saved(WORDS.replace("True", str(tied)), path), torch.tensor([[1, 5, 2]])
    net = netdsl.loads(WORDS, params={"vocab": vocab, "tied": tied})
    new = net.build(weights=path if as_file else old, resize=resize)
    logits = old(ids)
    expected = torch.cat([logits, logits.mean(-1, keepdim=True).expand(1, 3, 3)], -1)[..., :vocab]
    torch.testing.assert_close(new(ids), expected)
    assert (new.head.weight is new.embed.weight) == tied
    assert f"kept: 1 weight\n  adapted: embed.weight ([7, 4] -> [{vocab}, 4], rows kept)" in caplog.text


def test_a_table_of_positions_is_interpolated(path):
    rows = saved(WORDS, path).table.weight
    new = netdsl.loads(WORDS.replace("(5,", "(9,")).build(weights=path, resize=["table"]).table.weight
    torch.testing.assert_close(new[::2], rows)
    torch.testing.assert_close(new[1::2], (rows[1:] + rows[:-1]) / 2)


@pytest.fixture(scope="module")
def vit():
    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=48, patch_size=16, num_labels=3, **sizes)
    return transformers.ViTForImageClassification(config).eval()


def vit_net(size):
    params = {"size": size, "width": 8, "hidden": 32, "layers": 1, "heads": 2, "classes": 3}
    known = netdsl.load(VIT).params
    return netdsl.load(VIT, params={name: params[name] for name in params if name in known})


@pytest.mark.parametrize("size", [32, 80])
def test_patch_positions_are_interpolated_as_transformers_does(vit, size):
    model, x = (
        vit_net(size).build(weights=vit.state_dict(), resize=["positions"]),
        torch.randn(1, 3, size, size),
    )
    torch.testing.assert_close(model.eval()(x), vit(x, interpolate_pos_encoding=True).logits)
    assert (1, 1 + (size // 16) ** 2, 8) in [t.shape for t in netdsl.to_checkpoint(model).values()]


@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3), (3, 6)])
def test_a_first_convolution_gives_the_same_for_a_grey_image(before, after, path):
    source, grey = 'input: [B, {}, 5, 5]\nconv(4, 3, name="stem")', torch.randn(2, 1, 5, 5)
    old = saved(source.format(before), path)
    new = netdsl.loads(source.format(after)).build(weights=path, resize=["stem"])
    torch.testing.assert_close(new(grey.repeat(1, after, 1, 1)), old(grey.repeat(1, before, 1, 1)))


@pytest.mark.parametrize(
    "layers",
    [
        "flatten()\nlinear(n)\ntanh()\nlinear(n)\ntanh()\nlinear(2)",
        "conv(n, 3)\nbatch_norm()\ndeconv(n, 3)\nflatten()\nlinear(2)",
        "flatten()\nswiglu(n)",
    ],
)
def test_a_widened_layer_computes_what_it_did_and_can_learn_more(layers, path):
    source, x = f"param n = 3\ninput: [B, 4, 4, 4]\n{layers}", torch.randn(2, 4, 4, 4)
    old = saved(source, path)
    new = netdsl.loads(source, params={"n": 5}).build(weights=path, resize=["*"]).eval()
    torch.testing.assert_close(new(x), old(x))
    new(x).square().sum().backward()
    last = [weight for weight in new.parameters() if weight.ndim > 1][-1]
    assert last.grad[:, -2:].any()


def test_a_fused_tensor_is_widened_part_by_part():
    source = 'input: [B, 2]\nconcat(linear(3, bias=False, name="a"), linear(3, bias=False, name="b"))\n'
    fused = torch.randn(4, 2)
    net = netdsl.loads(source + 'weights: {"ab": split("a", "b")}')
    model = net.build(weights={"ab.weight": fused}, resize=["a", "b"])
    assert torch.equal(torch.cat([model.a.weight[:2], model.b.weight[:2]]), fused)


def test_what_cannot_be_resized_is_an_error(path):
    saved('input: [B, 3, 8, 8]\nconv(4, 3, name="stem")', path)
    net = netdsl.loads('input: [B, 3, 8, 8]\nconv(4, 5, name="stem")')
    assert "`resize` cannot adapt" in refusal(net, path, resize=["stem"])
    assert "`stme` is to be resized" in refusal(net, path, resize=["stme"])


def test_the_error_gives_the_params_that_fit(vit, path):
    assert "`--set size=48`" in refusal(vit_net(224), vit.state_dict())
    source = """
param size = 32
param width = 4
param depth = 1
param biased = False
input: [B, 3, size, size]
for _ in range(depth):
    conv(2 * width, 1, bias=biased, name="convs")
conv(5, 3, name="last")
max_pool(2)
flatten()
linear(2, name="head")
"""
    params = {"size": 48, "width": 3, "depth": 2, "biased": True}
    model = netdsl.loads(source, params=params).build()
    netdsl.save(model, path)
    for weights in (path, model.state_dict()):
        text = refusal(netdsl.loads(source), weights)
        assert all(f"--set {name}={value}" in text for name, value in params.items())


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"kv_heads": 4}, "it fits with other params: use `--set kv_heads=4`"),
        (
            {"width": 12, "heads": 2, "vocab": 9},
            "match some of its sizes: use `--set vocab=9 --set width=12`",
        ),
    ],
)
def test_heads_are_not_guessed(theirs, words):
    ours = {"vocab": 7, "width": 16, "hidden": 5, "layers": 1, "heads": 4, "kv_heads": 2}
    nets = [netdsl.load(VIT.with_name("llama.net"), params=params) for params in (ours, ours | theirs)]
    assert words in refusal(nets[0], nets[1].build().state_dict())


SMALL = "input: [B, 4]\nlinear(6)\ntanh()\nlinear(5)\nrelu()\nlinear(3)\n"


@pytest.mark.parametrize("as_file", [True, False])
def test_weights_follow_their_layers(as_file, path, caplog):
    old = saved(SMALL, path)
    edited = SMALL.replace("tanh()", "dropout(0.1)\nlayer_norm()\ntanh()").replace("(3)", '(3, name="head")')
    new, x = netdsl.loads(edited).build(weights=path if as_file else old).eval(), torch.randn(2, 4)
    torch.testing.assert_close(new(x), old.n4(old.n2(F.layer_norm(old.n0(x), (6,)).tanh()).relu()))
    assert "kept: 6 weights" in caplog.text
    assert "n2.weight -> n4.weight" in caplog.text
    assert "new: n2.weight, n2.bias" in caplog.text


def test_weights_follow_inside_blocks_and_a_removed_layer_is_reported(path, caplog):
    source = "input: [B, 4]\ndef block(x):\n    x + linear(layer_norm(x), 4)\nblock()\nblock()\n"
    old = saved(source, path)
    new = netdsl.loads(source.replace("layer_norm(x)", "x")).build(weights=path)
    assert torch.equal(new.n1.n0.weight, old.n1.n1.weight)
    assert "dropped: " in caplog.text


def test_skip_says_which_of_two_like_layers_is_new(path):
    old = saved("input: [B, 8]\nlinear(8)\ntanh()\nlinear(8)", path)
    new = netdsl.loads("input: [B, 8]\nlinear(8)\ntanh()\nlinear(8)\ntanh()\nlinear(8)").build(
        weights=path, skip=["n2"]
    )
    assert torch.equal(new.n0.weight, old.n0.weight)
    assert torch.equal(new.n4.weight, old.n2.weight)


def test_a_layer_can_be_added_while_another_is_skipped(path):
    old = saved(SMALL.replace("(3)", '(3, name="head")'), path)
    net = netdsl.loads(SMALL.replace("linear(3)", 'linear(7, name="neck")\nlinear(2, name="head")'))
    assert torch.equal(net.build(weights=path, skip=["head"]).n2.weight, old.n2.weight)


def test_a_head_that_is_untied_starts_as_the_embedding(path):
    old = saved(WORDS, path)
    new = netdsl.loads(WORDS.replace("True", "False")).build(weights=path)
    assert torch.equal(new.head.weight, old.embed.weight)
    assert new.head.weight is not new.embed.weight


def test_an_edit_does_not_excuse_another_function(path):
    saved(SMALL, path)
    net = netdsl.loads(SMALL.replace("tanh()", "dropout(0.1)\nsigmoid()"))
    assert "follows `sigmoid(" in refusal(net, path)


@pytest.mark.parametrize("ending", ["x + linear(8)", "relu(x * linear(8))", "concat(linear(x, 8), x)"])
def test_a_new_path_around_the_last_layer_is_refused(ending, path):
    saved("input x: [B, 8]\nlinear(8)", path)
    assert "the output follows" in refusal(netdsl.loads(f"input x: [B, 8]\n{ending}"), path)
