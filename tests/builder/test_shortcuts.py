"""A layer may take over the plan or the solution of an earlier one. Solving each alone must give the same."""

import random
from collections import Counter

import pytest

import netdsl
from netdsl import limits
from netdsl.builder import layers, patterns
from netdsl.builder.inferred_values import with_dims
from netdsl.ir.walking import layers_in
from netdsl.operators.registry import Registry
from netdsl.operators.templates import template_of
from tests.support import codes

USUAL = (
    "x = x + linear()",
    "h = add(linear(), h)",
    "g = g * relu(linear())",
    "x = linear(linear(4 + i)) + x",
)
LINES = (
    *("linear()", "h = linear()", "g = linear(h)"),
    *("linear(8)", "linear(8 + i)", "linear(8 - 4 * i)", "h = linear(in_features=8)", "relu()", "g = h * g"),
    *("layer_norm()", "attention(4)", "attention(2 + i)", "swiglu(16 + i)", "transformer_block(4)"),
    *("g = concat(h, linear(), axis=-1)", "concat([h, linear()], axis=-1)", "h, g = chunk(2, axis=-1)"),
    *("h = linear(g, h.shape[-1])", "linear(2 * h.shape[-1])", "h = g @ transpose(h, 1, 2)", "g = s(g)"),
    *("conv1d(kernel_size=1 + i, channels_last=True)", "attention(2, rope_base=10 + i, rope=i < 2)"),
    *("h = f(h)", "linear(bias=False, init=0)", "cast('int64')", "softmax(i - 1)", "reshape(-1, 2 + i)"),
)
HEAD = "def f(x):\n    x + linear()\ns = shared(linear)\ntotal = mean(x, -1)\nh = {}\ng = identity({})\n"
#: So that no layer is unused.
KEEP = "    total = total + mean(-1)\n    x = identity(x)\n"


def program(chance):
    text = f"input: [B, {chance.choice('T6')}, 8]\n"
    text += HEAD.format(chance.choice(["x", "linear(x)"]), chance.choice("xh"))
    for _ in range(chance.randint(1, 2)):
        text += "for i in range(3):\n"
        text += "".join(
            f"    {chance.choice(chance.choice([USUAL, USUAL, LINES]))}\n"
            for _ in range(chance.randint(1, 2))
        )
        text += chance.choice(["    x = x + linear()\n", "    h = h + linear()\n"]) + KEEP
    return text + "out = total + mean(x + h + g, -1)\n"


def outcome(text):
    try:
        network = netdsl.loads(text)
    except netdsl.CheckError as error:
        return str(error)
    return network.to_json(expand=True), network.to_python()


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


@pytest.fixture
def solved(monkeypatch):
    """Counts the layers that are solved, and those of them that are laid out without a plan."""
    counts, solve = Counter(), patterns.LayerMatch.solve

    def counting(match):
        counts.update(layers=1, unplanned=not match.layout.fits)
        solve(match)

    monkeypatch.setattr(patterns.LayerMatch, "solve", counting)
    return counts


@pytest.mark.filterwarnings("ignore")
def test_shortcuts_change_no_table_code_or_error(monkeypatch):
    chance = random.Random(0)
    programs = [program(chance) for _ in range(80)]
    with_shortcuts, start = list(map(outcome, programs)), layers.Layers.__init__

    def start_without_plans(self, state):
        start(self, state)
        self._plans = Forgetful()

    monkeypatch.setattr(layers.Layers, "__init__", start_without_plans)
    for text, expected in zip(programs, with_shortcuts, strict=True):
        assert outcome(text) == expected, text
    assert 10 < sum(isinstance(found, str) for found in with_shortcuts) < 70


def test_a_loop_of_inferred_widths_is_solved_once(solved):
    text = "input: [B, 8]\noutput: [B, 3]\nx = linear()\nfor _ in range(100):\n    x = x + linear()\n"
    assert netdsl.loads(text).parameter_count == 27 + 100 * 12
    assert solved["layers"] == 3


def test_layers_that_differ_in_sizes_share_a_plan(solved):
    netdsl.loads("input: [B, 8]\nfor width in range(1, 101):\n    linear(width)\n")
    assert solved == {"layers": 100, "unplanned": 2}


def test_no_built_in_module_is_built_for_the_batch_size():
    """`Completion` relies on it for layers of fixed sizes."""
    symbolic = []
    for operator in Registry().operators():
        for example in operator.examples:
            for _, layer in layers_in(netdsl.loads(example).graph.root):
                with_dims(template_of(layer.operator.torch(layer.args)).constructor_values, symbolic.append)
    assert symbolic == []


def test_a_negative_zero_does_not_take_over_the_layer_of_zero():
    graph = netdsl.loads("input x: [B, 1]\nconcat(x * 0.0, x * -0.0, axis=1)").graph
    operands = [repr(layer.arguments.get("operand")) for _, layer in layers_in(graph.root)]
    assert operands[:2] == ["0.0", "-0.0"]


def test_a_shared_layer_that_fails_before_its_widths_are_inferred():
    assert codes("input x: [B, 4]\ninput i: int64[B, 4]\nf = shared(batch_norm)\nf(x) + f(i)") == ["E_DTYPE"]


def test_an_endless_dense_loop_is_refused_after_few_layers(solved):
    text = "input: [B, 8]\nall = [x]\nfor _ in all:\n    all.append(linear(concat(*all, axis=-1), 4))\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "STEPS", 60_000)
        assert codes(text) == ["E_LIMIT"]
    assert solved["layers"] < 600  # Each input costs a step, so the steps bound the edges.
