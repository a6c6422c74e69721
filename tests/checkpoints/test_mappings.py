"""What each kind of rule does, against the same steps in plain torch, and the mistakes that `check` finds."""

import pytest
import torch
from safetensors.torch import save_file

import netdsl
from netdsl.diagnostics.diagnostic import apply_edits
from netdsl.runtime.weights import reading
from tests.support import diagnostics

THREE = """
param heads = 2
input: [B, 5]
concat(linear(6, name="q"), linear(2, name="k"), linear(4, name="v"))
"""
HEAD = 'input: [B, 4]\nlinear(2, name="head")\n'


@pytest.fixture(params=["file", "file in small chunks", "pickle", "dict"])
def load(request, tmp_path, monkeypatch):
    """Gives the state dict that a program has after loading some tensors."""
    if "chunks" in request.param:
        monkeypatch.setattr(reading, "_CHUNK_BYTES", 100)

    def load(source, tensors, **options):
        weights = tensors if request.param == "dict" else tmp_path / "weights"
        if request.param != "dict":
            write = torch.save if request.param == "pickle" else save_file
            write({key: value.contiguous() for key, value in tensors.items()}, weights)
        return netdsl.loads(source).build(weights=weights, **options).state_dict()

    return load


def layers(weights, biases, names="qkv"):
    pairs = {"weight": weights, "bias": biases}
    return {f"{name}.{kind}": part for kind in pairs for name, part in zip(names, pairs[kind], strict=True)}


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


def test_a_fused_matrix_splits_at_the_sizes_of_the_network(load):
    weight, bias = torch.randn(12, 5), torch.randn(12)
    found = load(THREE + 'weights: {"qkv": split("q", "k", "v")}', {"qkv.weight": weight, "qkv.bias": bias})
    assert_equal(found, layers(weight.split([6, 2, 4]), bias.split([6, 2, 4])))


def test_transposing_comes_before_splitting_and_passes_over_biases(load):
    weight, bias = torch.randn(5, 12), torch.randn(12)
    rules = 'weights: {"c_*": transpose(), "c_attn": split("v", "q", "k")}'
    found = load(THREE + rules, {"c_attn.weight": weight, "c_attn.bias": bias})
    assert_equal(found, layers(weight.T.split([4, 6, 2]), bias.split([4, 6, 2]), "vqk"))


@pytest.mark.parametrize("transposed", [False, True])
def test_parts_that_alternate_head_by_head(load, transposed):
    weight, bias = torch.randn(12, 5), torch.randn(12)
    rules = '"qkv": transpose(), ' * transposed + '"qkv": split("q", "k", "v", groups=heads)'
    stored = {"qkv.weight": weight.T if transposed else weight, "qkv.bias": bias}
    parts = (
        [part.flatten(0, 1) for part in t.unflatten(0, (2, 6)).split([3, 1, 2], 1)] for t in (weight, bias)
    )
    assert_equal(load(THREE + f"weights: {{{rules}}}", stored), layers(*parts))


def test_a_part_can_be_ignored_on_any_axis(load):
    weight = torch.randn(2, 11)
    source = 'input: [B, 4]\nlinear(2, bias=False, name="a")\nweights: {"w": split(None, "a.weight", axis=1)}'
    assert_equal(load(source, {"w": weight}), {"a.weight": weight[:, 7:]})


def test_a_skipped_part_may_have_another_size(load):
    weight, bias = torch.randn(15, 5), torch.randn(15)
    rules = 'weights: {"qkv": split("q", "k", "v")}'
    found = load(THREE + rules, {"qkv.weight": weight, "qkv.bias": bias}, skip=["k"])
    assert torch.equal(found["v.weight"], weight[11:])


def test_kernels_in_another_order_and_flat_vectors(load):
    kernel, bias = torch.randn(3, 2, 4, 5), torch.randn(1, 1, 5)
    source = """
input: [B, 4, 8, 8]
conv(5, (3, 2), name="conv")
weights: {"kernel": transpose("conv.weight", axes=(3, 2, 0, 1)), "offset": reshape("conv.bias")}
"""
    expected = {"conv.weight": kernel.permute(3, 2, 0, 1), "conv.bias": bias.flatten()}
    assert_equal(load(source, {"kernel": kernel, "offset": bias}), expected)


def test_splitting_then_reshaping(load):
    stacked = torch.randn(3, 2, 5).half()
    source = """
input: [B, 5]
concat(linear(4, bias=False, name="a"), linear(2, bias=False, name="b"))
weights: {"w": split("a.weight", "b.weight"), "weight": reshape()}
"""
    expected = {"a.weight": stacked[:2].reshape(4, 5).float(), "b.weight": stacked[2].float()}
    assert_equal(load(source, {"w": stacked}), expected)


def test_patterns_match_whole_names_in_order(load):
    source = """
input: [B, 1]
linear(1, bias=False, name="stem")
for _ in range(12):
    linear(1, bias=False, name="blocks")
weights: {"net": "", "^fc": "stem", "stage*.*.fc": "blocks.#", ("st", "junk*"): None}
"""
    keys = ["net.fc", "stage1.0.fc", *(f"net.stage2.{index}.fc" for index in range(11))]
    stored = {f"{key}.weight": torch.full((1, 1), float(number)) for number, key in enumerate(keys)}
    found = load(source, dict(reversed(stored.items())) | {"a.junk_1.b": torch.ones(3)})
    assert [value.item() for value in found.values()] == list(range(13))


def test_a_checkpoint_that_fits_in_two_ways_needs_a_choice(load):
    source = 'input: [B, 2]\nlinear(2, bias=False, name="a")\nweights: {"a": transpose()}'
    weight = torch.randn(2, 2)
    with pytest.raises(netdsl.CheckError, match='mapping="own"'):
        load(source, {"a.weight": weight})
    assert_equal(load(source, {"a.weight": weight}, mapping="own"), {"a.weight": weight})
    assert_equal(load(source, {"a.weight": weight}, mapping="weights"), {"a.weight": weight.T})


def test_the_mapping_that_fits_is_chosen(load):
    source = HEAD + 'weights one: {"fc": "head"}\nweights two: {"dense": transpose("head")}'
    weight, bias = torch.randn(4, 2), torch.randn(2)
    found = load(source, {"dense.weight": weight, "dense.bias": bias})
    assert_equal(found, {"head.weight": weight.T, "head.bias": bias})


@pytest.mark.parametrize(
    ("rules", "code", "place"),
    [
        ('["fc"]', "E_ARGUMENT", '["fc"]'),
        ('{fc: "head"}', "E_ARGUMENT", "fc"),
        ('{(): "head"}', "E_ARGUMENT", "()"),
        ('{"fc": 3}', "E_ARGUMENT", "3"),
        ('{"fc": head}', "E_ARGUMENT", "head"),
        ('{"model.": ""}', "E_ARGUMENT", '"model."'),
        ('{"": "head"}', "E_ARGUMENT", '""'),
        ('{"**.fc": "head"}', "E_ARGUMENT", '"**.fc"'),
        ('{"fc(1|2)": "head"}', "E_ARGUMENT", '"fc(1|2)"'),
        ('{"fc": "head.*"}', "E_ARGUMENT", '"head.*"'),
        ('{"fc": "head.#"}', "E_ARGUMENT", '"head.#"'),
        ('{"fc": "head", "fc": None}', "E_NAME", "None"),
        ('{"fc": transpos("head")}', "E_NAME", "transpos"),
        ('{"fc": transpose("head", "head")}', "E_ARGUMENT", 'transpose("head", "head")'),
        ('{"fc": transpose(axes=(0, 0))}', "E_ARGUMENT", "(0, 0)"),
        ('{"fc": transpose(split("a", "b"))}', "E_ARGUMENT", 'split("a", "b")'),
        ('{"fc": split("head")}', "E_ARGUMENT", 'split("head")'),
        ('{"fc": split("head", None, groups=0)}', "E_ARGUMENT", "0"),
        ('{"fc": split("head", None, dim=0)}', "E_ARGUMENT", "dim=0"),
        ('{"fc": reshape(2, 4)}', "E_ARGUMENT", "2"),
        ('{"fc": "haed"}', "W_WEIGHTS", '"haed"'),
        ("{}\nweights: {}", "E_NAME", "weights"),
    ],
)
def test_a_mistake_is_shown_where_it_stands(rules, code, place):
    assert [(found.code, found.span.text) for found in diagnostics(f"{HEAD}weights: {rules}")] == [
        (code, place)
    ]


def test_mistakes_are_reported_beside_those_of_the_network():
    source = 'input: [B, 4]\nlinaer(2)\nweights: {"a": 1, "b": 2}'
    assert [found.code for found in diagnostics(source)] == ["E_OPERATOR", "E_ARGUMENT", "E_ARGUMENT"]


def test_a_misspelt_name_has_a_fix_and_a_passing_name_has_no_warning():
    source = HEAD + 'weights: {"a": "stop_over", "stop_*": "fc", "fc": "head.wieght"}'
    (warning,) = diagnostics(source)
    assert apply_edits(source, warning.fixes[0].edits) == source.replace("wieght", "weight")


def test_params_may_leave_out_layers_that_a_mapping_names():
    source = (
        'param n = 1\ninput: [B, 4]\nrelu()\nfor _ in range(n):\n    linear(4, name="h")\nweights: {"l": "h"}'
    )
    assert diagnostics(source, params={"n": 0}) == []


def test_a_part_can_be_split_again(load):
    weight, bias = torch.randn(12, 5), torch.randn(12)
    source = THREE + 'weights: {"qkv": split("q", "kv"), "kv": split("k", "v")}'
    found = load(source, {"qkv.weight": weight, "qkv.bias": bias})
    assert_equal(found, layers(weight.split([6, 2, 4]), bias.split([6, 2, 4])))


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ('"ab": split("a", "x"), "x": split("b", None, axis=1)', "split again only along its axis"),
        ('"ab": split("a", "b"), "a": transpose()', "never in part"),
        ('"ab": transpose(), "ab*": transpose(), "ab": split("a", "b")', "transposes it already"),
        ('"ab": split("a", "b"), "ab": transpose()', "has renamed it"),
        ('"ab": transpose(axes=(2, 1, 0)), "ab": split("a", "b")', "it has 2 axes"),
    ],
)
def test_a_rule_that_cannot_be_carried_out_is_an_error(rules, words):
    source = 'input: [B, 2]\nlinear(2, bias=False, name="a")\nlinear(2, bias=False, name="b")\n'
    with pytest.raises(netdsl.CheckError, match=words):
        netdsl.loads(f"{source}weights: {{{rules}}}").build(weights={"ab.weight": torch.ones(4, 2)})
