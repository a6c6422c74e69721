"""Comprehensions with layers in them, and what f-strings refuse."""

import pytest
import torch

from netdsl.diagnostics.source import Source
from netdsl.formatter.program import formatted
from tests.support import assert_same, build, codes, diagnostics


def test_the_layers_of_a_comprehension_are_parallel_and_numbered():
    model = build('input: [B, 4]\nrelu()\nconcat([tanh(linear(w, name="head")) for w in (2, 3, 2)])')
    assert [head.out_features for head in model.head] == [2, 3, 2]
    x = torch.randn(5, 4, dtype=torch.float64)
    assert_same(model, lambda x: torch.cat([head(x.relu()).tanh() for head in model.head], 1), x)


def test_a_comprehension_makes_shared_instances():
    model = build(
        """
        input x: [B, 4]
        steps = {key: shared(linear, 4, name="step") for key in "ab"}
        for key in "aba":
            steps[key]()
        [relu() for _ in range(1)]
        """
    )
    a, b = model.step
    assert_same(model, lambda x: a(b(a(x))).relu(), torch.randn(5, 4, dtype=torch.float64))


def test_its_variables_stay_inside():
    assert codes("input: [B, 4]\nwidths = [w for w in (1, 2)]\nlinear(w)") == ["E_NAME"]


def test_a_failure_inside_is_reported_once():
    assert codes("input: [B, 4]\nconcat([linear(n) for w in (1, 2) for n in w])") == ["E_ARGUMENT"]


def test_the_message_of_an_assert_may_show_a_free_dimension():
    (found,) = diagnostics('input: [B, T]\nn = 3\nassert n > 4, f"{n=} for {x.shape} and {T}"\nrelu()')
    assert found.message.endswith("n=3 for (B, T) and T")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('f"{x}"', "E_ARGUMENT"),
        ('f"{[linear]}"', "E_ARGUMENT"),
        ("str(range)", "E_ARGUMENT"),
        ('f"{x.__class__}"', "E_NAME"),
        ('"{0.real}".format(1)', "E_NAME"),
        ('f"{1:{2}.real}"', "E_ARGUMENT"),
        ('f"{1:99999999999}"', "E_ARGUMENT"),
        ('f"{55296:c}"', "E_ARGUMENT"),
        ('f"{1.5:d}"', "E_ARGUMENT"),
        ('f"{B}"', "E_CONSTRAINT"),
        *[
            (f'f"{text}"', "E_SYNTAX")
            for text in ("{", "}", "{}", "{1", "{1:", "{1!", "{1!x}", "{1 2}", "{1;2}")
        ],
        *[
            (f'f"{text}"', "E_SYNTAX")
            for text in ("{a = 1}", "{pass}", "{1#}", "{1:{2:{3}}}", "{(1}", "{=}", "\\x")
        ],
        ("str([[0] * 1000] * 1000)", "E_LIMIT"),
        ('[f"{0:9999}" for _ in range(10**6)]', "E_LIMIT"),
        ("[0 for a in range(10**6) for b in range(10**6) if False]", "E_LIMIT"),
    ],
)
def test_what_is_refused(text, code):
    assert codes(f"input: [B, 4]\ntext = {text}\nrelu()") == [code]


def test_an_error_in_a_field_points_at_it():
    (found,) = diagnostics('input: [B, 4]\nlinear(4, name=f"layer{level}")')
    assert found.span.text == "level"


def test_fmt_spaces_and_wraps_them():
    long = "a" * 60
    text = f"y=[f'{{a}}'for a,b in zip(c,d)if -a]\nz={{{long}:b for a,b in {long}}}\nw=sum(a for(a,b)in[c])\n"
    wanted = (
        'y = [f"{a}" for a, b in zip(c, d) if -a]\n'
        f"z = {{\n    {long}: b\n    for a, b in {long}\n}}\n"
        "w = sum(a for (a, b) in [c])\n"
    )
    assert formatted(Source(text)) == wanted == formatted(Source(wanted))
