"""A block call may be copied from an earlier iteration or variant. Running it must give the same."""

from random import Random

import pytest

import netdsl
from netdsl.builder.scopes import Scopes
from netdsl.builder.variants import VariantBuilder
from netdsl.evaluator.statements import Interpreter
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


LOOPS = """\
input x: [B, T, 4]
input ids: int64[B, T]
scale, sizes, other = 1, [4], tanh(x)
def inner(x):
    x + linear() * scale
def sized(x, by=1):
    for size in sizes:
        x = x + linear(linear(x, size * by))
def given(x, value):
    if value in ("n0", "n1"):
        return linear(x, 4, name=value)
    return x * value
def calling(x, f):
    f(x)
def twice(x, y):
    return x + y + other
def stored(x, value):
    x + buffer(value)
def same(x, y):
    x * 2 if x is y else x + y
def odd(x):
    softmax(linear(1)) * x
def scores(x):
    softmax(inner())
"""
#: Loop bodies, most of which change something that a block depends on.
ITERATIONS = [
    "inner()",
    "scale = i\n    inner()",
    "inner()\n    scale += 1",
    "if i == 4:\n        scale = 2\n    calling(inner)",
    "sizes.append(2)\n    sized()",
    "if i == 4:\n        sizes[0] = 2\n    sized()",
    "sized(1 + i % 2)",
    "given([1, 1, 1.0, 0.0, -0.0, 1][i])",
    "given(f'n{i // 3}' if i % 3 == 1 else ['n0', 'n1'][i // 3])",
    "def inner(x, n=i):\n        x * n\n    calling(inner)",
    "if i == 4:\n        def linear(x):\n            relu()\n    inner()",
    "x = twice(x, x if i % 2 else other)",
    "other = twice(x, other)\n    x = x + other",
    "h = inner(x)\n    x = x + (1 if i == 4 else h)",
    "h = inner(x)\n    x = x + (1 if i == 1 else h)",
    "x = stored(x, tensor([1.0]) * 2 if i < 4 else weight(1))",
    "x = same(x, x if i < 4 else other)",
    "odd()",
    "x = scores(x)\n    if i == 4:\n        x = x + cross_entropy(x, ids)",
    "x = concat(inner(x), x, axis=1 + i % 2)\n    x = linear(x, 4)[:, :T]",
    "inner(name='each')\n    if i == 3:\n        linear(4, tie='each.2.n0')",
]


def outcome(text):
    try:
        network = netdsl.loads(text)
    except netdsl.CheckError as error:
        return str(error)
    verify(network.graph)
    return (
        network.to_json(expand=True),
        network.to_python(),
        [(d.message, d.notes) for d in network.diagnostics],
    )


def programs():
    for number, body in enumerate(BODIES):
        for tail in TAILS if "T " in body else [TAILS[0], TAILS[number % 3 + 1]]:
            loop = "h = x\nfor _ in range(3):\n    h = block(h, keep)\n"
            rest = "h = once(attention(h + seen[-1] + table['a'] + other, 2, mask=keep))\n"
            yield f"{HEAD}    {body}\n{loop}{rest}{tail}\n"
    for body in ITERATIONS:
        loop = f"x = identity(x)\nfor i in range(6):\n    {body}\n    x = identity()\n"
        yield f"{LOOPS}{loop}x + other + embedding(ids, 9, 4)\n"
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
    monkeypatch.setattr(Scopes, "may_copy", lambda self, step: False)
    for text, with_common_calls in zip(texts, found, strict=True):
        assert outcome(text) == with_common_calls, text
    assert 3 < sum(isinstance(each, str) for each in found) < len(found) / 2


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_variants_of_a_language_model_have_its_layers_in_common(name):
    first, second = (each.graph.root for each in netdsl.load(f"examples/{name}.net").graph.variants)
    own = [call.path for call in set(walk(second)) - set(walk(first))]
    assert own and not any("attn" in path for path in own)


def test_a_loop_runs_a_block_only_for_new_arguments(monkeypatch):
    runs, run = [], Interpreter._run_block
    monkeypatch.setattr(Interpreter, "_run_block", lambda *arguments: runs.append(0) or run(*arguments))
    text = "input: [B, 4]\ndef f(x, n):\n    x + linear(linear(n))\nfor i in range(50):\n    f(2 + i % 2)\n"
    assert netdsl.loads(text).parameter_count == 25 * (22 + 31)
    assert len(runs) == 3  # The first call differs too, as the input has no axis of features.
