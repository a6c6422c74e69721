import json

import pytest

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
    ],
)
def test_each_change_is_named_once(before, after, expected):
    assert changes(before, after) == expected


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
