"""An error names its cause, comes once, and suggests only what was likely meant."""

import pytest

from netdsl.diagnostics.codes import explanations, page
from tests.support import codes, diagnostics

INPUT = "input x: [B, 4, 4]\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x[:, ::1.5]", "step of a tensor's slice is a fixed int other than 0, not 1.5"),
        ("x[:, ::0]", "not 0"),
        ("x[:, 0.5]", "not 0.5"),
        ("x[:, :2.0]", "not at 2.0"),
        ("x[:, x]", "not float32"),
        ("x[:, [0, 1.5]]", "not [0, 1.5]"),
        ("reshape((4, (2, 2)))", "a tuple that holds a tuple"),
        ("conv1d(4, (3, x))", "a tuple that holds a tensor"),
    ],
)
def test_the_item_at_fault_is_named(line, cause):
    (error,) = diagnostics(f"{INPUT}{line}\nlinear(2)")
    assert cause in error.message


@pytest.mark.parametrize(
    "form", ["{} @ x", "x @ {}", "x ** {}", "{} // x", "x[:, {}]", "x[:, ::{}]", "[1][{}, 0]"]
)
def test_an_unknown_operator_is_the_only_error(form):
    assert codes(f"{INPUT}{form.format('nosuch(x)')}\nlinear(2)") == ["E_OPERATOR"]


@pytest.mark.parametrize(
    "name",
    [
        "focal_loss",
        "randint",
        "list",
        "asinh",
        "acosh",
        "fft",
        "cummax",
        "rrelu",
        "glu",
        "logit",
        "map",
        "hinge_loss",
    ],
)
def test_another_function_is_not_corrected_to_one_of_ours(name):
    (error,) = diagnostics(f"{INPUT}{name}(x)")
    assert not any(fix.edits or "did you mean" in fix.text for fix in error.fixes)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("lineer", "linear"),
        ("rleu", "relu"),
        ("embed", "embedding"),
        ("layernrom", "layer_norm"),
        ("atention", "attention"),
    ],
)
def test_a_slip_is_corrected(name, meant):
    (error,) = diagnostics(f"{INPUT}{name}(x)")
    assert f"`{meant}`" in error.fixes[0].text


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("B // 0", "division by zero"),
        ("B % 0", "division by zero"),
        ("exp(1000)", "a number grows too large for a float"),
        ("2.0 ** 5000", "a number grows too large for a float"),
    ],
)
def test_failed_arithmetic_names_its_cause(value, message):
    (error,) = diagnostics(f"input x: [B, 8]\nv = {value}\nrelu()")
    assert error.message == message


def test_no_explanation_hides_another_of_the_same_code():
    assert len(explanations()) == page().count("\n## ")


@pytest.mark.parametrize(
    "lines",
    ["output: {}\nrelu()", "def f(x: {}):\n    relu()\nf()", "extern f(x: {}) -> [B, 2]\nf()"],
)
def test_a_shape_has_one_ellipsis(lines):
    (error,) = diagnostics(INPUT + lines.format("[B, ..., ...]"))
    assert error.message == "a shape has at most one `...`"
