"""What a picture shows, against pictures written out by hand and against torch's counts."""

import random
from pathlib import Path

import pytest

import netdsl
from netdsl.ir.walking import walk
from netdsl.tools.pictures import labels
from netdsl.tools.pictures.drawing import draw
from netdsl.tools.pictures.picture import Cluster, boxes_in
from netdsl.tools.pictures.placement import layout
from tests.soundness.programs import write_program

EXAMPLES = Path(__file__).parents[2] / "examples"
VIEWS = [{}, {"expand": True}, {"depth": 0}, {"depth": 1}]
X = labels.TIMES


def drawn(source, shape="[B, 4]", **options):
    return draw(netdsl.loads(source, input_shape=shape).graph, **options)


def example(name, **options):
    return draw(netdsl.load(EXAMPLES / f"{name}.net").variant().graph, **options)


def title(box):
    return " / ".join(box.lines) or "."


def outline(items):
    return [
        (item.title, item.repeat, outline(item.items))
        if isinstance(item, Cluster)
        else title(item) + f" x{item.repeat}" * (item.repeat > 1)
        for item in items
    ]


def wires(picture):
    return [(title(arrow.source), title(arrow.target), arrow.label) for arrow in picture.arrows]


def total(items):
    return sum(i.repeat * (total(i.items) if isinstance(i, Cluster) else i.parameters) for i in items)


def assert_whole(picture, network):
    sources = tuple(call.kind for call in walk(network.graph.root) if not call.inputs)
    made = [box for box in boxes_in(picture.items) if "".join(box.lines).startswith(sources)]
    # An optional input that this variant does not read has no box.
    inputs = [item for item in picture.items[: len(network.inputs)] if not isinstance(item, Cluster)]
    reached = {*inputs, *made}
    for arrow in picture.arrows:
        assert arrow.source in reached
        reached.add(arrow.target)
    assert reached == set(boxes_in(picture.items))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.net")), ids=lambda path: path.stem)
def test_the_boxes_are_joined_and_add_up_to_torchs_count(path):
    network = netdsl.load(path)
    count = sum(weight.numel() for weight in network.build(device="meta").parameters())
    for view in VIEWS:
        picture = draw(network.graph, **view)
        assert total(picture.items) == count
        assert_whole(picture, network)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_is_drawn_whole(seed):
    network = netdsl.loads(write_program(random.Random(seed)))
    for view in VIEWS:
        assert_whole(draw(network.graph, **view), network)
    assert total(draw(network.graph, expand=True).items) == network.parameter_count


def test_gpt2_is_one_layer_twelve_times_with_two_skips():
    picture = example("gpt2")
    attention, mlp = "attention(heads=12, causal)", "feed_forward(hidden=3072, gelu_tanh)"
    layer = ("layer", 12, [".", "layer_norm", attention, "+", "layer_norm", mlp, "+"])
    ends = ["ids", "embedding(50257)", "pos_embed(max_len=1024)"], ["layer_norm", "linear", "logits"]
    assert outline(picture.items) == [*ends[0], layer, *ends[1]]
    assert [(title(a.source), title(a.target)) for a in picture.arrows if a.is_skip] == [
        (".", "+"),
        ("+", "+"),
    ]
    assert [a.shape for a in picture.arrows if a.shape] == ["[B, T]", "[B, T, 768]", "[B, T, 50257]"]
    assert [box.sharing for box in boxes_in(picture.items) if box.sharing] == ["tied", "tied to wte"]
    assert picture.caption == "gpt2.net · 124,439,808 parameters · T <= 1024"


def test_resnet_opens_each_form_of_its_block_once():
    picture = example("resnet50")
    blocks = picture.items[3:-3]
    assert [block.repeat for block in blocks] == [1, 2, 1, 3, 1, 5, 1, 2]
    assert [isinstance(block, Cluster) for block in blocks] == [True] * 2 + [False] * 6
    assert [block.notes[1] for block in blocks[2:]] == ["like blocks.0", "like blocks.1-2"] * 3
    skips = [(a.source.notes, a.target.notes) for a in picture.arrows if a.is_skip]
    assert skips == [([], ["shortcut"]), (["shortcut"], []), ([], [])]
    assert "[B, 64, ⌈H/4⌉, ⌈W/4⌉]" in [arrow.shape for arrow in picture.arrows]


def test_the_unet_bends_and_each_skip_meets_its_level():
    picture = example("unet")
    after = {arrow.source: arrow.target for arrow in picture.arrows if not arrow.is_skip}
    rungs = [arrow for arrow in layout(picture).rungs if arrow.is_skip]
    assert [(a.source.notes[0], after[a.target].notes[0]) for a in rungs] == [
        (f"down.{3 - level}", f"up.{level}") for level in range(4)
    ]
    assert "[B, 1024, H/16, W/16]" in [arrow.shape for arrow in picture.arrows]
    assert not layout(drawn("x = x + linear(x)\nx + linear(x)")).rungs


def test_loops_fold_as_they_nest():
    picture = drawn("for _ in range(2):\n    for _ in range(3):\n        linear(4)\n    tanh()")
    assert outline(picture.items) == ["x", ("", 2, ["linear x3", "tanh"]), "out"]
    assert wires(picture) == [("x", "linear", "[B, 4]"), ("linear", "tanh", ""), ("tanh", "out", "[B, 4]")]


def test_only_like_iterations_fold_and_empty_ones_vanish():
    source = "tanh()\nfor width in (8, 8, 0, 0, 8, 2):\n    if width:\n        linear(width)"
    assert outline(drawn(source).items) == ["x", "tanh", "linear", "linear x2", "linear", "out"]


def test_a_repeat_shows_the_range_of_a_setting_that_varies():
    source = (
        'def cell(x, d):\n    conv1d(4, 3, dilation=d, padding="same")\nfor i in range(5):\n    cell(2 ** i)'
    )
    [_, cell, _] = drawn(source, "[B, 4, T]").items
    assert (cell.repeat, cell.settings, outline(cell.items)) == (5, "d=1…16", ["conv1d(3, dilation=1…16)"])


def test_every_repeat_keeps_its_wires_to_the_outside():
    gathering = drawn("found = []\nfor _ in range(3):\n    found.append(tanh())\nconcat(found)")
    assert wires(gathering)[1:4] == [("tanh", "concat", "")] * 3
    scattering = drawn("parts = [tanh(x), exp(x)]\nfor part in parts:\n    x = x + part")
    assert {(a, b) for a, b, _ in wires(scattering)} >= {("tanh", "+"), ("exp", "+"), ("x", "+")}


def test_an_activation_joins_its_layer_only_if_nothing_else_reads_between():
    assert outline(drawn("linear(3)\nrelu()").items) == ["x", "linear · relu", "out"]
    assert outline(drawn("h = linear(3)\nrelu(h) * h").items) == ["x", "linear", "relu", X, "out"]
    assert outline(drawn('linear(3)\nrelu(name="act")').items) == ["x", "linear", "relu", "out"]
    assert outline(drawn("linear(3)\nrelu()", expand=True).items) == ["x", "linear", "relu", "out"]


def test_expand_and_depth_choose_the_detail():
    expanded = example("gpt2", expand=True)
    assert sum(isinstance(item, Cluster) for item in expanded.items) == 12
    assert all(arrow.shape for arrow in expanded.arrows)
    assert outline(example("gpt2", depth=0).items)[3] == "layer x12"


def test_shared_weights_are_marked_and_count_once():
    first, second = [item for item in example("siamese").items if item.sharing == "shared"]
    assert (first.title, second.lines, second.parameters) == ("tower", ["tower"], 0)
    source = "one = shared(linear)\ndef user(x):\n    one(4)\nuser()\nuser()"
    assert [total(drawn(source, **view).items) for view in VIEWS] == [4 * 4 + 4] * 4


def test_ports_are_named_where_they_could_be_mixed_up():
    picture = drawn("a, b = split(2)\nb / a")
    assert [label for *_, label in wires(picture)[1:3]] == ["rest: [B, 2]", "first → divisor"]
    assert {"mask", "context", "score_bias"} == {arrow.port for arrow in example("t5").arrows} - {""}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x[:, 0, ..., 1:3]", "x[:, 0, ..., 1:3]"),
        ("1 - x", "1 - x"),
        ("conv(2, (1, 3), stride=2, bias=False)", f"conv(1{X}3, stride=2)"),
        ("dropout(0.25)", "dropout(0.25)"),
        ("permute(2, 3, 1)", "permute(2, 3, 1)"),
        ('rearrange("b (g c) h w -> b g c h w", g=2)', 'rearrange("b (g c) h w -> b g c h w", g=2)'),
    ],
)
def test_a_title_has_the_telling_arguments(line, expected):
    assert outline(drawn(line, "[B, 4, 8, 8]").items)[1] == expected


def test_a_block_that_does_nothing_is_a_box():
    assert outline(drawn("def skip(x):\n    return x\nskip()").items) == ["x", "skip", "out"]


def test_counts_are_exact_or_have_three_digits():
    counts = (9_999, 10_000, 786_432, 999_999, 38_597_376, 6_738_415_616)
    assert list(map(labels.count, counts)) == ["9,999", "10K", "786K", "1M", "38.6M", "6.74B"]
