"""Comparisons, logic, powers and whole division mean what the same text does in Python."""

import pytest
import torch

import netdsl
from netdsl.diagnostics.source import Source
from netdsl.formatter.program import formatted
from netdsl.printer.program import print_net
from tests.support import assert_same, build, diagnostics

INPUTS = {"x": "[B, T, 3]", "y": "[B, T, 1]", "i": "int64[B, T]", "j": "int64[B, T]", "m": "bool[B, T]"}


def program(expression):
    names = [name for name in INPUTS if name in compile(expression, "", "eval").co_names]
    return names, "".join(f"input {name}: {INPUTS[name]}\n" for name in names) + f"out = {expression}\n"


@pytest.mark.parametrize(
    "expression",
    [
        *(
            f"(i {sign} j) ^ (2 {sign} i) | (i {sign} T) & ~(j {sign} 3)"
            for sign in ("==", "!=", "<", "<=", ">", ">=")
        ),
        "(x > y) == (x < 0.5)",
        "i[:, :, None] == j[:, None, :]",
        "~m | (m == False) & True",
        "1 & m ^ (m != 0)",
        "i & 3 | ~j ^ 1 + i",
        "i & 6 | ~1 ^ 5 & 3",
        "i // j + i % j + -7 // i + -7 % i + i // -2 + i % T",
        "i ** j ** 0 + 2 ** i + (-2) ** i + (i ** 2) ** 3 + i ** (T - 1)",
        "-x ** 2 + (-x) ** 3 + x ** -y + 2 ** -x + x ** 0.5",
        "x // 0.3 + x % 0.3 + 2 % x + x % y + x // y + 2 // x",
        "i * 3 ** 30 + 1 > 3 ** 30 * j",
    ],
)
def test_it_is_what_python_makes_of_the_same_text(expression):
    names, source = program(expression)
    torch.manual_seed(0)
    tensors = {"x": torch.rand(2, 5, 3).double() + 0.1, "y": torch.rand(2, 5, 1).double() + 0.1}
    tensors |= {
        "i": torch.randint(1, 6, (2, 5)),
        "j": torch.randint(1, 6, (2, 5)),
        "m": torch.rand(2, 5) > 0.5,
    }
    expected = eval(expression, {"T": 5}, tensors)
    expected = expected.bool() if "m" in names else expected
    printed = print_net(netdsl.loads(source).graph)
    for text in (source, printed, formatted(Source(source))):
        torch.testing.assert_close(build(text)(*[tensors[name] for name in names]), expected)


def test_gradients():
    x = torch.rand(2, 5, 3).double() + 0.1
    assert_same(build(program("x ** x + x % 0.3 + x // 2")[1]), lambda x: x**x + x % 0.3 + (x / 2).floor(), x)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 < x < 1", "do not chain"),
        ("x > 0 & x < 1", "do not chain"),
        ("~x", "takes bools or ints"),
        ("x if x > 0 else -x", "neither true nor false"),
        ("m and m", "neither true nor false"),
        ("not m", "neither true nor false"),
        ("x == 'a'", "must be a number"),
        ("x[..., 0] < i", "one dtype"),
        ("i > 0.5", "not a whole number"),
        ("i ** -1", "no negative power"),
        ("i ** 0.5", "needs a float"),
        ("i % 0", "division by zero"),
        ("m ** 2", "needs a float"),
        ("m == 2", "outside the range"),
        ("m & T", "True or False"),
        ("m & ~True", "takes a tensor or an int"),
        ("i < 'inf'", "no infinity"),
        ("i + (1.5 & 1)", "cannot combine"),
    ],
)
def test_mistakes(expression, message):
    assert message in diagnostics(program(expression)[1])[0].message


def test_a_divisor_or_a_small_dtype_bounds_a_free_dimension():
    assert netdsl.loads(program("i // (T - 1)")[1]).requires == ["T >= 2"]
    assert netdsl.loads("input: uint8[B, T]\nx < T").requires == ["T <= 255"]
