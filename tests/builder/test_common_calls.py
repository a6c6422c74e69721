"""A variant takes over block calls from an earlier one. Running each variant in full must give the same."""

from random import Random

import pytest

import netdsl
from netdsl.builder.variants import VariantBuilder
from netdsl.ir.verifier import verify
from netdsl.ir.walking import walk
from tests.soundness.test_optional_inputs import PRELUDE, SHAPES, Writer, program

HEAD = """\
input x: [B, T, 4]
input keep: bool[B, T] = None
input y: [B, T, 4] = None
seen, table, other = [x], {"a": x}, tanh(x)
once = shared(linear, 4)
def inner(x):
    x + linear()
def block(x, mask):
"""
#: Each does something that the rest of the program may notice.
BODIES = [
    "attention(2, mask=mask)",
    "attention(2, mask=keep)",
    "inner(inner())",
    "x = inner(x)\n    seen.append(x)",
    "x = inner(x) + seen.pop()\n    seen += [x]",
    "table['a'] = inner(table['a'])\n    x + table['a']",
    "assert T >= 3\n    inner()",
    "assert T % 2 == 0\n    inner()",
    "x * (2 * (T // 2))",
    "pos_embed(9)",
    "once()",
    "linear(4, trainable=False)",
    "transformer_block(2)",
    "return x",
    "return x + other",
    "unused(linear(3))\n    inner(x)",
    "linear()",
    "reshape(T, -1)",
    "x if mask is None else inner(x)",
    "softmax(linear(1)) * x",
    "linear(x, 3)\n    inner(x)",
]
TAILS = [
    "out = h if y is None else h - y",
    "if y is None:\n    assert T % 2 == 0\nelse:\n    h = h - y\nh + 1",
    "if y is not None:\n    assert T % 2 == 0\n    h = h - y\nh + 1",
    "if y is None:\n    h = inner(h)\nelse:\n    h = linear(h, 5) + y\nh + 1",
]


def outcome(text):
    try:
        network = netdsl.loads(text)
    except netdsl.CheckError as error:
        return str(error)
    verify(network.graph)
    return network.to_json(expand=True), network.to_python(), [found.message for found in network.diagnostics]


def programs():
    for number, body in enumerate(BODIES):
        for tail in TAILS if "T " in body else [TAILS[0], TAILS[number % 3 + 1]]:
            loop = "h = x\nfor _ in range(3):\n    h = block(h, keep)\n"
            rest = "h = once(attention(h + seen[-1] + table['a'] + other, 2, mask=keep))\n"
            yield f"{HEAD}    {body}\n{loop}{rest}{tail}\n"
    for seed in (11, 12, 13):
        writer = Writer(Random(seed))
        lines = writer.body(3, False)
        uses = "y = attention(x, 2, mask=keep, name='last') * (1 if gain is None or memory is None else 2)"
        yield program(
            dict.fromkeys(SHAPES, " = None"), "\n".join([PRELUDE, *writer.blocks, *lines, uses, ""])
        )


@pytest.mark.filterwarnings("ignore")
def test_taking_calls_over_changes_no_table_code_or_error(monkeypatch):
    texts = list(programs())
    found = list(map(outcome, texts))
    monkeypatch.setattr(VariantBuilder, "_pass_calls_on", lambda self: None)
    for text, with_common_calls in zip(texts, found, strict=True):
        assert outcome(text) == with_common_calls, text
    assert 3 < sum(isinstance(each, str) for each in found) < len(found) / 2


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_variants_of_a_language_model_have_its_layers_in_common(name):
    first, second = (each.graph.root for each in netdsl.load(f"examples/{name}.net").graph.variants)
    own = [call.path for call in set(walk(second)) - set(walk(first))]
    assert own and not any("attn" in path for path in own)
