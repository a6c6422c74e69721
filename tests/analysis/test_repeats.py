"""Which iterations are alike, and rolling them."""

import random

import pytest

import netdsl
from netdsl.analysis.liveness import liveness
from netdsl.analysis.repeats import Repeat, roll
from netdsl.ir.nodes import BlockCall
from netdsl.ir.walking import calls_in, walk
from tests.soundness.test_wiring import write_program


def rolled(block):
    return list(roll(block.body, liveness(block), lambda call: call.kind))


def made_by(calls):
    return [value for call in calls for value in call.outputs]


def unroll(items):
    """The inverse of `roll`. It wires and numbers each iteration as the body, run again, would."""
    for item in items:
        if not isinstance(item, Repeat):
            yield item
            continue
        handed = {carried: carried.initial for carried in item.carried.values()}
        for number, iteration in enumerate(item.iterations):
            made = dict(zip(made_by(item.body), made_by(iteration), strict=True))
            for first, call in zip(item.body, iteration, strict=True):
                inputs = [
                    handed[item.carried[first, slot]] if (first, slot) in item.carried else made.get(x, x)
                    for slot, x in enumerate(first.inputs)
                ]
                run = None if first.run is None else first.run + number * item.strides[first][0]
                yield call._replace(inputs=tuple(inputs), name=first.name, run=run)
            handed = {carried: made[carried.next] for carried in handed}


def test_unrolling_gives_the_calls_back():
    repeats = 0
    for seed in range(150):
        source = write_program(random.Random(seed))
        root = netdsl.loads(source, input_shape={"x": ("B", 3), "y": ("B", 3)}).graph.root
        for block in [root, *(call.block for call in walk(root) if isinstance(call, BlockCall))]:
            items = rolled(block)
            repeats += sum(isinstance(item, Repeat) for item in items)
            wanted = liveness(block).live(calls_in(block.body))
            assert list(map(tuple, unroll(items))) == list(map(tuple, wanted)), source
    assert repeats > 50


def test_a_module_keeps_its_own_stride():
    source = """
        input x: [B, 4]
        layers = []
        for _ in range(3):
            layers.append(shared(linear, 4, name="fc"))
        for layer in layers:
            x = layer(x) + layers[0](x)
    """
    (repeat,) = rolled(netdsl.loads(source).graph.root)
    assert len(repeat.iterations) == 3
    assert list(repeat.strides.values()) == [(1,), (0,), (1,)]


def test_values_that_outlive_the_next_iteration_are_not_rolled():
    source = "input: [B, 4]\nkept = []\nfor _ in range(4):\n    kept.append(relu())\nconcat(*kept)"
    *singles, _ = rolled(netdsl.loads(source).graph.root)
    assert [item.label for item in singles] == ["n0.0", "n0.1", "n0.2", "n0.3"]


@pytest.mark.parametrize(
    ("layer", "folds"),
    [
        ("attention(2, window_size=4)", True),
        ("attention(2, window_size=4 + i)", False),
        ("dropout(0.1 * i)", True),
        ("x = x * (i + 2)", False),
        ("block(1)", True),
        ("block(i + 1)", False),
    ],
)
def test_the_table_folds_only_layers_that_compute_the_same(layer, folds):
    source = f"input: [B, T, 8]\ndef block(x, n):\n    roll(n, 1)\nfor i in range(4):\n    {layer}"
    assert (" x4 " in str(netdsl.loads(source))) == folds
