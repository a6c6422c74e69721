import json
import random
import re

import pytest
import torch

import netdsl
from netdsl.tools.sizing import diff
from tests.sizing.cases import DECODER, GPT2, gpt2_parameters, small


def changes(before, after):
    networks = (netdsl.loads(f"input: [B, 8]\n{body}") for body in (before, after))
    return [(layer.kind, layer.path, layer.operation, *layer.details) for layer in diff(*networks).layers]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("linear(4)", "linear(4, bias=True)  # the same", []),
        ("relu()", "gelu()", [("changed", "n0", "relu -> gelu")]),
        ("dropout(0.1)", "dropout(0.2)", [("changed", "n0", "dropout", "p: 0.1 -> 0.2")]),
        ("linear(8)\nrelu()", "linear(8)", [("removed", "n1", "relu")]),
        (
            "linear(8)\nlinear(3)",
            "linear(8)\ntanh()\nlinear(3)",
            [("added", "n1", "tanh"), ("changed", "n2", "linear", "was n1")],
        ),
        ("linear(3)", 'linear(3, name="head")', [("changed", "head", "linear", "was n0")]),
        (
            "linear(3)",
            'linear(3, trainable={"bias": False})',
            [("changed", "n0", "linear", "bias trainable: True -> False")],
        ),
        (
            "h = linear(8)\nrelu(h) + x",
            "h = linear(8)\nrelu(h) + h",
            [("changed", "n2", "add", "reads: x -> n0")],
        ),
        ("1 - x", "x - 1", [("changed", "n0", "sub", "number - tensor -> tensor - number")]),
        ("concat(x, x)", "concat(x, x, x)", [("changed", "n0", "concat", "reads: (x, x) -> (x, x, x)")]),
        ("relu()", "dtype: float64\nrelu()", [("changed", "network", "", "dtype: float32 -> float64")]),
        ("relu()", "output y\ny = relu()", [("changed", "network", "", "outputs: out -> y")]),
        (
            "input y: [B, 8]\nconcat(x, relu(y))",
            "input y: [B, 8]\nconcat(tanh(y), relu(x))",
            [
                ("added", "n0", "tanh"),
                ("changed", "n1", "relu", "reads: y -> x"),
                ("changed", "n2", "concat", "reads: x -> n0"),
            ],
        ),
    ],
)
def test_each_change_is_named_once(before, after, expected):
    assert changes(before, after) == expected


CHOICES = """
dtype: <float32|float64>
<input a: [B, 4, 6]; input b: [B, 4, 6]|input b: [B, 4, 6]; input a: [B, 4, 6]>
input keep: bool[B, 4]
input other: bool[B, 4]
output <first|renamed>
output second
def both(u, v):
    return <u - v, v|v - u, v|v, u - v|u - v, u>
f = shared(linear, 6, name="f")
g = shared(linear, 6, name="g")
h = f(a) + g(b) + <f|g>(<a|b>)
h = <1 - h|h - 1|h - 2|h * h|h * 2|2 / h|h / 2|-h|h - a|a - h|h * 0.5|h * 0.5000001>
p, q = both(<h, a|a, h|h, h>)
h = attention(p, <2|3>, causal=<True|False>, mask=keep, name="one") + attention(q, 2, mask=other, name="two")
h = attention(h, 2<|, mask=keep|, mask=other>, name="three")
l, r = <chunk(h, 2, axis=2)|split(h, 3, axis=2)>
h = concat(<l, r|r, l|l, l>, axis=2) + l[..., :1] + r[..., :1]
h = linear(h, 6, name="k"<|, tie="f"|, tie="g"|, trainable=False|, init={"weight": 0}>)
<first|renamed> = h[<:, 0|:, 1|:, -1|..., 0|:, :2|:, 2:|:, ::2|:, None|..., None>]
second = <h|q|concat(h, q)|concat(h, q, h)|stack(h, q)|mean(h, 1)|mean(h, 2)|softmax(h, 1)|softmax(h, 2)>
"""


def behaviour(network):
    """What a user sees of a model: its results from one seed, and which weights learn."""
    torch.manual_seed(0)
    model, dtype = network.build(), getattr(torch, network.graph.dtype)
    masks = torch.tensor([[[True, True, False, True]], [[True, False, True, True]]])
    results = model(*torch.randn(2, 1, 4, 6, dtype=dtype), *masks)
    learning = [key for key, weight in model.named_parameters() if weight.requires_grad]
    return [(name, y.tolist()) for name, y in results.items()], learning


@pytest.mark.parametrize("seed", range(3))
def test_every_mutation_that_changes_the_model_is_reported(seed):
    slots = list(dict.fromkeys(re.findall(r"<(.*?)>", CHOICES)))
    generator = random.Random(seed)
    picks = {slot: generator.choice(slot.split("|")) for slot in slots}

    def network(picks):
        return netdsl.loads(re.sub(r"<(.*?)>", lambda found: picks[found[1]], CHOICES))

    before = network(picks)
    wanted, reported = behaviour(before), 0
    for slot in slots:
        for choice in slot.split("|"):
            after = network(picks | {slot: choice})
            if diff(before, after).layers:
                assert choice != picks[slot]
                reported += 1
            else:
                assert behaviour(after) == wanted, (picks[slot], choice)
    assert reported > 40


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("gpt2", {"layers": 3, "vocab": 50}),
        ("resnet18", {"depths": (1, 2, 3)}),
        ("ffn_ablation/decoder", {"ffn": "swiglu"}),
        ("bert", {"hidden": 8, "layers": 1}),
    ],
)
def test_the_keys_are_those_that_torch_refuses(name, params):
    before = small(name)
    after = netdsl.load(before.graph.source.path, params={**before.options.params, **params})
    keys, stored, model = diff(before, after).checkpoint, before.build().state_dict(), after.build()
    for key in keys.mismatched:
        with pytest.raises(RuntimeError, match="size mismatch"):
            model.load_state_dict({key: stored[key]}, strict=False)
        stored[key] = model.state_dict()[key]
    # Without a version in the metadata torch makes up missing counters, so the keys are compared directly.
    model.load_state_dict(stored, strict=False)
    assert keys.missing.keys() == model.state_dict().keys() - stored.keys()
    assert keys.unexpected.keys() == stored.keys() - model.state_dict().keys()
    assert keys.fitting == len(stored) - len(keys.unexpected) - len(keys.mismatched)
    assert not keys.fit


def test_one_file_is_compared_with_its_defaults(run):
    report = json.loads(run("diff", GPT2, "--set", "layers=14", "--format", "json").out)
    assert report["change"]["parameters"] == gpt2_parameters(layers=14) - gpt2_parameters()
    assert eval(report["change"]["macs"], {"B": 1, "T": 10}) == 2 * 10 * (12 * 768**2 + 2 * 10 * 768)
    assert [(layer["kind"], layer["path"]) for layer in report["layers"]] == [
        ("added", "h.12"),
        ("added", "h.13"),
    ]


def test_shared_settings_go_to_both_sides_of_one_file(run):
    words = ["--set", "layers=2", "--before", "width=24", "--after", "width=48", "--format", "json"]
    report = json.loads(run("diff", GPT2, *words).out)
    counts = [report[side]["parameters"] for side in ("before", "after")]
    assert counts == [gpt2_parameters(24, 2), gpt2_parameters(48, 2)]


def test_settings_go_to_the_files_that_declare_them(write):
    first = write("param a = 1\ninput: [B, T, 2]\nlinear(a)", "first.net")
    second = write("param b = 1\ninput: [B, 2]\nlinear(b)", "second.net")
    result = diff(first, second, params={"a": 3, "b": 5}, dims={"B": 2, "T": 7})
    assert (result.before.macs, result.after.macs) == (2 * 7 * 2 * 3, 2 * 2 * 5)
    with pytest.raises(netdsl.CheckError, match="no param `c`"):
        diff(first, second, params={"c": 1})


def test_repeats_are_folded_in_the_text(run):
    out = run("diff", DECODER, "--set", "ffn=swiglu").out
    assert "~ layers.0-1.mlp.ffn  feed_forward -> swiglu  hidden: 384 -> 256\n" in out
    assert "missing     layers.0-1.mlp.ffn.gate.weight  [256, 96]\n" in out


def test_equal_networks_are_said_to_be_equal(run):
    out = run("diff", GPT2, GPT2).out
    assert "Layers: no changes" in out
    assert "every key still fits" in out


@pytest.mark.parametrize("words", [[], ["--set", "depth=2"], ["--after", "layers=deep"]])
def test_bad_input_lists_what_the_file_accepts(run, words):
    status, _, err = run("diff", GPT2, *words)
    assert status
    assert "layers=12" in err
