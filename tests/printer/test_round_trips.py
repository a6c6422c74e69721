"""A printed network checks to the same network, and computes the same."""

import random
from pathlib import Path
from types import ModuleType

import pytest
import torch

from netdsl.operators import Operator
from netdsl.operators.registry import Registry
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.sampling import sample_sizes
from tests.printer.round_trip import checked, round_trip
from tests.soundness import programs, test_wiring

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.net"))
VECTOR = "input x: [B, 4]\n"

PROGRAMS = {
    "notation": VECTOR
    + "a = -(x - (x - 2)) * (3 / (x + 1)) / -2.5\n(1 - a)[:, None, ::2] @ (-a)[..., :2, None]",
    "free sizes": "input x: [B, T, 4]\nassert T % 3 != 1 and T >= 4\nh = x[:, 1 : T - 1] * (T + 1)\n"
    "reshape(h, 2 * T - 4, 2)",
    "sizes in a block": "input x: [B, T, 4]\ndef f(x, n):\n    reshape(n, -1)\nf(T)\nf(2 * T)",
    "joint requirement": "input x: [B, T, 4]\ninput y: [B, S, 4]\nassert S <= T\nconcat(x, y)",
    "size that only simplifies": "input: [B, 3, H, W]\nh = patch_embed(4, 2)\nh[:, h.shape[1] - 1]",
    "size from the end": "input: [B, T, 7]\nh = pixel_shuffle(3)\nh[:, -h.shape[1] - 2 :]",
    "outer tensor with a parameter's name": VECTOR + "c = x\ndef f(x):\n    linear(x * c, 4)\nf()\nf()",
    "open rank": "input: [B, 5]\noutput: [B, 2, 3, 3]\nlinear()\nreshape(2)\nconv(kernel_size=1)",
    "width from an annotation": VECTOR + "def f(x: [B, 7]):\n    linear(2)\nlinear()\nf()",
    "ports out of order": "input m: bool[B, 4]\ninput x: [B, 4]\nwhere(b=linear(x, 4), cond=m, a=tanh(x))",
    "axes to sum": "input x: [B, 2, 3, 4]\nfor axes in ((2, 3), (1, 3)):\n"
    "    tanh(sum(dim=axes, keepdim=True))",
    "one chunk": VECTOR + "(a,) = chunk(1)\nb, _ = split(a, 1)\nrelu(b)",
    "long expression": VECTOR + "add(linear(4), relu(tanh(linear(silu(linear(exp(linear(4)), 4)), 4))))",
    "dtype": "dtype: float64\ninput x: float32[B, 4]\noutput x\noutput y\noutput z\nz = y = cast()",
    "results": VECTOR + "def f(x):\n    return {'a': tanh(x), 'b': [relu(x)]}\nr = f()\nr['a'] - r['b'][0]",
    "blocks that only check": VECTOR
    + "def f(x):\n    return None\ndef g(x):\n    pass\nf()\ng(x)\nlinear(x, 2)",
    "optional tensor": VECTOR
    + "def f(x, n, y=None):\n    linear(x if y is None else x + y, n)\nf(f(4), 2, x)",
    "recursion": VECTOR + "def f(x, n):\n    linear(4)\n    if n:\n        return x + f(n - 1)\nf(3)",
    "outer tensor": VECTOR + "c = tanh()\ndef f(h):\n    linear(h * c, 4)\nf()\nf()",
    "branches share a name": VECTOR + "for i in range(5):\n    if i % 2:\n        linear(4, name='a')\n"
    "    else:\n        layer_norm(name='a')\n    relu()\nlinear(2)",
    "borrowed": VECTOR + "def g(x, f):\n    f(tanh(f(x)))\ndef outer(x, n):\n    fs = []\n"
    "    for i in range(2):\n        fs.append(shared(linear, 4, bias=i > 0, name='fc'))\n"
    "    one = shared(linear, 4)\n    for i in range(n):\n        g(fs[i % 2])\n    g(one)\n"
    "outer(3)\nouter(2)",
    "unnamed instance": VECTOR
    + "fs = [shared(linear, 4)]\ndef g(x):\n    fs[0]()\nrelu()\ng()\ng()\nlinear(2)",
    "shared at two sizes": "input x: [B, T, 4]\ndef f(x):\n    reshape(2 * x.shape[1], 2)\n    linear(4)\n"
    "g = shared(f)\ng()\ng()",
    "settings": VECTOR
    + "def f(x):\n    linear(4, name='a', init={'weight': truncated_normal(std=0.1), 'bias': 0.5})\n"
    "    linear(4, tie='a')\n    batch_norm(trainable={'bias': False})\n    batch_norm(trainable=False)\n"
    "for _ in range(3):\n    f(name='h', init={'*.bias': 1})\n"
    "    linear(4, name='t', tie={'bias': 't.0.bias'})",
    "hidden operator": VECTOR + "act = relu\ndef relu(x):\n    act(linear(4))\nrelu()\nact()",
    "hidden built-in": VECTOR + "for _ in range(2):\n    tanh()\ndef range(x):\n    linear(4)\nrange()",
    "hidden dimension": "input x: [B, T, 4]\nn = T\ndef T(x):\n    linear(4)\nT()\nreshape(2 * n, 2)",
    "hostile variables": "input range: [B, 4]\ninput größe: [B, 4]\noutput linear\ndef out(self, i):\n"
    "    tanh(self * i)\nfor k in (1, 2, 3):\n    i = out(range + größe, k)\n"
    "    range = linear(i, 4)\nlinear = range",
    "mappings": VECTOR
    + "linear(2, name='fc')\nweights a: {('p', 'q\\\"\\n'): 'fc', 'r': None, 's': transpose(),"
    " 't': transpose('fc', axes=(1, 0)), 'u': split('fc', None, axis=1, groups=2), 'v': reshape()}\n"
    "weights: {}",
}


def assert_same_function(network, again):
    graph, results = network.graph, []
    first, second = network.build(), again.build()
    second.load_state_dict(first.state_dict())
    inputs = example_inputs(network, sample_sizes(graph.free, graph.requirements, 6))
    for model in (first, second):
        results.append(model.eval()(*inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_prints_about_as_short_as_it_was_written(path):
    text, _ = round_trip(checked(path.read_text()).variant())
    # Swin's stages work out their sizes from their inputs, which the printed program lists call by call.
    allowance = 2.5 if path.stem == "swin" else 1.25
    assert len(text.splitlines()) <= allowance * len(path.read_text().splitlines())


def test_the_examples_of_every_operator():
    for operator in Registry().operators():
        for example in operator.examples:
            round_trip(checked(example))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_construct(name):
    network = checked(PROGRAMS[name])
    assert_same_function(network, round_trip(network)[1])


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program(seed):
    round_trip(checked(programs.write_program(random.Random(seed))))


@pytest.mark.parametrize("seed", [4, 15, 19, 24, 170])
def test_random_wiring(seed):
    source = test_wiring.write_program(random.Random(seed))
    network = checked(source, input_shape={"x": ("B", 3), "y": ("B", 3)}, dtype="float64")
    assert_same_function(network, round_trip(network)[1])


def test_a_warning_stays_allowed_only_where_it_was():
    network = checked("input: [B, 2, 15, 15]\nconv(2, 2, stride=2)  # allow: W_DROPPED\nconv(2, 2, stride=2)")
    text, again = round_trip(network)
    assert text.count("allow: W_DROPPED") == 1
    assert len(again.diagnostics) == len(network.diagnostics) == 1


def test_an_older_version_stays_pinned():
    class Old(Operator):
        """Gives its input."""

        identity = "same@1"
        ports = "x[B, D] -> out[B, D]"
        examples = ("input: [B, 3]\nsame()",)

        def torch(self, a):
            return a.x

    class New(Old):
        """Gives its input."""

        identity = "same@2"

    plugin = ModuleType("plugin")
    plugin.Old, plugin.New = Old, New
    text, _ = round_trip(checked(VECTOR + "same@1()", plugins=plugin), plugins=plugin)
    assert "same@1()" in text
