"""Programs that parse but put values of every type everywhere. MUTATIONS=100000 makes it a long run."""

import os
import random

import netdsl
from netdsl.operators.registry import Registry

OPERATORS = Registry().operators()
HEAD = """\
input x: [B, T, 8]
def f(h, n=4):
    linear(n)
def g(h: [B, ..., D], k):
    return h, k
s = shared(f)
a = [1, 2]
b = linear()
"""
ATOMS = (
    *(
        "x",
        "x",
        "x",
        "b",
        "a",
        "c",
        "T",
        "B",
        "f",
        "s",
        "linear",
        "range",
        "normal()",
        "b.shape[-1]",
        "x.shape",
        "...",
    ),
    *(
        "0",
        "1",
        "-1",
        "2",
        "3",
        "8",
        "0.5",
        "2**40",
        "True",
        "None",
        "'a'",
        "'same'",
        "''",
        "[]",
        "()",
        "{}",
        "{'weight': 0}",
    ),
)
FUNCTIONS = (
    *(
        "f",
        "g",
        "s",
        "c",
        "shared",
        "range",
        "len",
        "enumerate",
        "zip",
        "reversed",
        "min",
        "max",
        "int",
        "round",
        "sqrt",
    ),
    *("list", "tuple", "dict", "str", "sorted", "any", "float", "ceil", "log2"),
    *("round_to", "glu_width", "uniform", "a.append", "a.pop", "linear", "reshape", "concat"),
)
FORMS = (
    *(
        f"({{}} {sign} {{}})"
        for sign in ("+", "-", "*", "/", "//", "%", "**", "@", "<", "==", "in", "is", "and", "or")
    ),
    *("(-{})", "(not {})", "[{}, {}]", "({}, *{})", "{{{}: {}}}", "({} if {} else {})"),
    *("({})[{}]", "({})[:, {}]", "({})[..., {}:{}]", "({})[:, ::{}]", "({}).shape"),
    *(
        "[{} for a in ({}) if ({})]",
        "{{{}: {} for b, c in ({})}}",
        'f"""{{ {} }}"""',
        'f"""{{a:{{ {} }}}}"""',
    ),
)
STATEMENTS = (
    *(
        "{}",
        "{}",
        "{}",
        "c = {}",
        "c = {}",
        "b = {}",
        "a, c = {}",
        "a[{}] = {}",
        "c += {}",
        "out = {}",
        "assert {}, {}",
    ),
    *("if {}:\n    {}", "for c in {}:\n    {}", "def f(h: [{}, {}, 8]):\n    return {}", "output: [{}, {}]"),
    *("input y: [B, {}]", "param p = {}", "weights: {}"),
)


def expression(rng, depth=0):
    def inner():
        return expression(rng, depth + 1)

    kind = rng.random()
    if kind < 0.1 + 0.4 * depth:
        return rng.choice(ATOMS)
    if rng.random() < 0.4:
        return rng.choice(FORMS).format(inner(), inner(), inner())
    operator = rng.choice(OPERATORS)
    name, keywords = (
        (operator.name, [*operator.by_name]) if rng.random() < 0.5 else (rng.choice(FUNCTIONS), ["n", "k"])
    )
    chosen = rng.sample([*keywords * 2, "x", "name", "init", "trainable", "tie"], rng.choice((0, 0, 1, 2)))
    arguments = [
        *(inner() for _ in range(rng.choice((0, 1, 1, 2)))),
        *(f"{key}={inner()}" for key in dict.fromkeys(chosen)),
    ]
    return f"{name}({', '.join(arguments)})"


def nonsense(rng):
    lines = [
        rng.choice(STATEMENTS).format(*(expression(rng) for _ in range(3))) for _ in range(rng.randint(1, 3))
    ]
    return HEAD + "\n".join(lines) + rng.choice(("", "\nout = x + b", "\nx + linear()"))


def test_every_outcome_is_a_network_or_a_check_error():
    rng, passed = random.Random(0), 0
    for _ in range(int(os.environ.get("MUTATIONS", "1000"))):
        source = nonsense(rng)
        try:
            compile(netdsl.loads(source).to_python(), "model.py", "exec")
            passed += 1
        except netdsl.CheckError as error:
            assert "is broken" not in str(error) and "network of an imported file" not in str(error), source
    assert passed
