"""The printed text is what a person would write, and does not grow with a network's depth."""

import re

import pytest

from netdsl.builder.requests import Request
from netdsl.diagnostics.site import Site
from tests.builder.test_without_syntax import LINES, network
from tests.printer.round_trip import checked, round_trip

DEEP = {
    "blocks": "def f(x):\n    x + linear(4)\nfor _ in range(n):\n    f(name='h')",
    "nested": "for _ in range(n):\n    for _ in range(3):\n        linear(4)\n    relu()",
    "growing": "for i in range(n):\n    linear(8 + 2 * i)",
    "alternating": "for i in range(n):\n    linear(4)\n    if i % 3 == 1:\n        relu()",
    "all but the last": "for i in range(n):\n    linear(4)\n    if i < n - 1:\n        relu()",
    "stages": "for width in [4] * n + [6] * n:\n    linear(width)",
    "skips": "skips = []\nfor _ in range(n):\n    skips.append(linear(4))\n"
    "for _ in range(n):\n    tanh() + skips.pop()",
    "dense": "seen = [x]\nfor _ in range(n):\n    seen.append(linear(concat(*seen), 2))",
    "shared": "fs = []\nfor _ in range(n):\n    fs.append(shared(linear, 4, name='fc'))\n"
    "for f in fs:\n    f()\nfor f in reversed(fs):\n    f()",
    "two steps back": "a, b = x, tanh(x)\nfor _ in range(n):\n    a, b = b, linear(a + b, 4)",
}


@pytest.mark.parametrize("name", DEEP)
def test_only_numbers_change_with_the_depth(name):
    texts = [round_trip(checked(f"input x: [B, 4]\nn = {n}\n{DEEP[name]}"))[0] for n in (9, 30)]
    assert re.sub(r"\d+", "0", texts[0]) == re.sub(r"\d+", "0", texts[1])


def test_a_plain_program_prints_as_it_was_written():
    text = """\
input x: [B, T, 8]
output: [B, T, 3]
assert T <= 64

def layer(x, hidden, has_norm=False):
    h = feed_forward(x, hidden)
    if has_norm:
        h = layer_norm(h, name="norm")
    return x + h

for i, hidden in enumerate([16, 40, 24, 32]):
    layer(hidden, has_norm=i == 0, name="layers")
linear()
"""
    assert round_trip(checked(text))[0] == text


def test_a_network_from_the_builder_needs_no_program_or_names():
    call, fc, add = (Site(LINES[0]) for _ in range(3))

    def front_end(builder, x, layer):
        def residual(values):
            builder.scopes.statement += 1
            inner = layer(fc, "linear", values["x"], 5, in_features=5, options={"name": "fc"})
            return layer(add, "tensor + tensor", values["x"], inner)

        with builder.loop(LINES[0]) as begin_iteration:
            for number in range(3):
                begin_iteration(number)
                x = builder.call_block("residual", Request(call, [], {"x": x}), residual, {"name": "h"})
        return x

    assert round_trip(network(front_end, (5,)))[0].endswith(
        'def residual(x):\n    return x + linear(x, 5, name="fc")\n\n'
        'for _ in range(3):\n    residual(name="h")\n'
    )
