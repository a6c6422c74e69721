"""Programs past a limit, and text that is not a program: the outcome is always a network or a CheckError."""

import os
import random
import re
from pathlib import Path

import pytest

import netdsl
from netdsl import limits
from netdsl.diagnostics.diagnostic import Diagnostic
from tests.support import codes

VECTOR = "input: [B, 8]\n"
EXAMPLES = [path.read_text() for path in sorted(Path(__file__).parents[2].glob("examples/*.net"))]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("for _ in range(10**9):\n    relu()", id="range"),
        pytest.param("for _ in range(1000):\n    for _ in range(1000):\n        relu()", id="layers"),
        pytest.param("for _ in range(10**6):\n    for _ in range(10**6):\n        pass", id="steps"),
        pytest.param("a = 9**9**9", id="power"),
        pytest.param("a = " + "9" * 5000, id="digits"),
        pytest.param("a = 1e308 * 10", id="float"),
        pytest.param("a = [1] * 10**10", id="list"),
        pytest.param("a = 'x'\nfor _ in range(99):\n    a += a", id="string"),
        pytest.param("a = [1]\nfor _ in range(99):\n    a = [a, a]\nb = a == a", id="doubled list"),
        pytest.param("a = []\na.append(a)\nlinear(a)", id="list in itself"),
        pytest.param("def f(x):\n    f()\nf()", id="recursion"),
        pytest.param("a = " + "(" * 20_000 + "1" + ")" * 20_000, id="brackets"),
        pytest.param("a = " + "-" * 20_000 + "1", id="signs"),
        pytest.param(
            "".join(" " * depth + "if 1:\n" for depth in range(99)) + " " * 99 + "relu()", id="indents"
        ),
        pytest.param("a = B + 1\nfor _ in range(99):\n    a = a * a", id="formula"),
        pytest.param("for _ in range(99):\n    unsqueeze(1)", id="rank"),
        pytest.param("#" * limits.FILE_BYTES, id="file"),
    ],
)
def test_past_a_limit(body):
    assert codes(VECTOR + body) == ["E_LIMIT"]


def test_the_most_layers_pass():
    network = netdsl.loads(f"{VECTOR}for _ in range({limits.LAYERS}):\n    linear(8)")
    assert network.parameter_count == 72 * 200_000


def test_long_chains_need_no_recursion():
    source = "input: [B, 8]\noutput: [B, 3]\nx = linear()\nfor _ in range(1500):\n    x = x + linear()\n"
    assert netdsl.loads(source + "n = " + " + ".join("1" * 3000)).parameter_count == 27 + 1500 * 12


def test_imports_nest_only_so_deep(tmp_path):
    for depth in range(40):
        (tmp_path / f"{depth}.net").write_text(f'from "{depth + 1}.net" import n\n{VECTOR}linear(n)\n')
    with pytest.raises(netdsl.CheckError, match="imports nest"):
        netdsl.load(tmp_path / "0.net")


TOKENS = [
    *"( ) [ ] { } , : = + - * / // % ** @ . ... ; # \\ ' \" _ 0 -1 1.5 1e30 None True x T B out".split(),  # noqa: SIM905
    *"if else for in def return assert not and input output param".split(),  # noqa: SIM905
    *"shared range len zip name= tie= init=".split(),  # noqa: SIM905
    *(
        "\n",
        "\n    ",
        "\t",
        "\0",
        "é",
        "x.shape",
        "linear()",
        "[]",
        "()",
        "{}",
        "[x, x]",
        "x[:, 0]",
        "2**70",
        "relu",
    ),
]


def mutated(source, rng):
    pieces = re.findall(r"\w+|\s+|.", source)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at = rng.randrange(len(pieces))
        same_kind = [piece for piece in pieces if piece[0].isdigit() == pieces[at][0].isdigit()]
        pieces[at : at + rng.choice((0, 1, 1, 1, 3))] = [rng.choice(rng.choice((TOKENS, pieces, same_kind)))]
    return "".join(pieces)


def test_mutated_examples_give_a_network_or_a_check_error():
    """MUTATIONS=100000 makes it a long run."""
    rng, passed = random.Random(0), 0
    for _ in range(int(os.environ.get("MUTATIONS", "400"))):
        source = mutated(rng.choice(EXAMPLES), rng)
        try:
            compile(netdsl.loads(source).to_python(), "model.py", "exec")
            passed += 1
        except netdsl.CheckError as error:
            assert "is broken" not in str(error) and "network of an imported file" not in str(error), source
    assert passed


@pytest.mark.filterwarnings("ignore")
def test_warnings_take_work_in_proportion_to_their_number(monkeypatch):
    looks, severity = [], Diagnostic.severity.fget
    monkeypatch.setattr(Diagnostic, "severity", property(lambda self: looks.append(0) or severity(self)))
    network = netdsl.loads("input: [B, 1]\n" + "softmax(linear(1))\n" * 1000)
    assert len(network.diagnostics) == 1000
    assert len(looks) < 50 * 1000
