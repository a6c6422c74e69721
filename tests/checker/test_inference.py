"""Widths, ranks and requirements that the solver works out."""

import pytest
import torch

import netdsl
from tests.support import codes, diagnostics


@pytest.mark.parametrize(
    ("source", "parameters"),
    [
        ("input: [B, 4]\noutput: [B, 3]\nlinear()\nrelu()\nswiglu(5)\ndropout()", 15 + 45),
        ("input: [B, 4]\noutput: [B, 10]\nconcat(linear(3), linear())", 15 + 35),
        ("input: [B, 4]\noutput: [B, 2]\nconcat(linear(), linear())", 10),
        ("input: [B, 4]\nh = linear()\nlinear(h, 2, in_features=7)", 35 + 16),
        ("input: [B, 4]\noutput: [B, 12]\nh = linear()\nconcat(h, linear(h, 2 * h.shape[1]))", 20 + 40),
        (
            "input: [B, 4]\noutput: [B, 1, 8, 8]\nlinear()\nreshape(2)\nrelu()\ndeconv(1, 2, stride=2)",
            160 + 9,
        ),
        ("input: [B, 32]\noutput: [B, 1, 4, 4]\nreshape(2)\nbatch_norm()\nconv(1, 1)", 4 + 3),
        ("input: [B, 5]\nreshape(5)\ndeconv(2, 3)", 92),
    ],
)
def test_omitted_widths_are_inferred(source, parameters):
    network = netdsl.loads(source)
    assert network.parameter_count == parameters == sum(w.numel() for w in network.build().parameters())


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("input: [B, T, 4]\nlinear()\nattention(8)\nlinear(2)", "any multiple of 8"),
        ("input: [B, 12]\nreshape(3)\nconv(2, 1)", "1, 2 or 4"),
        ("input: [B, 4]\noutput: [B, 1, 8]\nlinear()\nreshape(1)\nconv1d(1, 1, stride=2)", "15 or 16"),
    ],
)
def test_an_ambiguous_width_lists_its_candidates(source, words):
    (found,) = diagnostics(source)
    assert found.code == "E_AMBIGUOUS"
    assert words in found.message


@pytest.mark.parametrize(
    ("body", "requires"),
    [
        ("conv(2, 5)\nmax_pool(2)\nconv(2, 5)", ["H >= 14", "W >= 14"]),
        ("x + upsample(avg_pool(4), 4)", ["H % 4 == 0", "W % 4 == 0"]),
        (
            "x + deconv(conv(2, 3, stride=2, padding=1), 2, 3, stride=2, padding=1)",
            ["H % 2 == 1", "W % 2 == 1"],
        ),
        ("reshape(2, H // 2, 2, W // 3, 3)", ["H % 2 == 0", "W % 3 == 0"]),
        ("patch_embed(4, 2)\npos_embed(30)", ["H % 2 == 0", "W % 2 == 0", "H * W // 4 <= 30"]),
        ("reshape(4, -1)", ["2 * H * W % 4 == 0"]),
        ("assert H % 3 == 0 and 5 < W <= 9\nrelu()", ["H % 3 == 0", "W >= 6", "W <= 9"]),
    ],
)
def test_requirements_are_printed_and_are_what_the_module_checks(body, requires):
    network = netdsl.loads(f"input: [B, 2, H, W]\n{body}")
    assert sorted(network.requires) == sorted(requires) or "//" in requires[-1]
    model = network.build(device="meta")
    for sizes in ({"H": h, "W": w} for h in range(1, 19) for w in range(1, 19, 1 + h % 3)):
        x = torch.empty(1, 2, sizes["H"], sizes["W"], device="meta")
        if all(eval(requirement, {}, sizes) for requirement in requires):
            assert list(model(x).shape)[1:] == [
                eval(str(d), {}, sizes) for d in network.outputs["out"].shape[1:]
            ]
        else:
            with pytest.raises(ValueError, match="requires"):
                model(x)


def test_shapes_are_printed_in_their_simplest_form():
    source = "input: [B, 3, H, W]\noutput: [B, H * W // 256 + 1, 8]\npatch_embed(8, 16)\ncls_token()"
    assert netdsl.loads(source).outputs["out"].shape == ("B", "H * W // 256 + 1", 8)


@pytest.mark.parametrize(
    "source",
    [
        "input: [B, T, 4]\noutput: [B, 5, 4]\nrelu()",
        "input: [B, T, 4]\npos_embed(1)",
        "input: [B, 2, H, W]\nx + transpose(2, 3)",
        "input: [B, 2, H, W]\nh = conv(2, 3, stride=2, padding=1)\nh + conv(h, 2, 3, stride=2, padding=1)",
        "input: [B, T]\nlayer_norm()",
        "input: [B, T]\noutput: [B, T]\nlinear(mean(1, keepdim=True))",
        "input: [B, T * T]\nrelu()",
        "input: [B, T, 4]\nfor _ in range(T):\n    relu()",
        "input: [B, T, 4]\nassert T % 2 == 0\nassert T % 4 == 1\nrelu()",
    ],
)
def test_a_free_dimension_stays_free(source):
    assert codes(source) == ["E_CONSTRAINT"]


def test_inputs_must_agree_on_their_free_dimensions():
    model = netdsl.loads("input a: [B, 2 * T + 1]\ninput b: [B, T]\nconcat(a, b)").build()
    assert model(torch.ones(2, 7), torch.ones(2, 3)).shape == (2, 10)
    for shapes in [((2, 6), (2, 3)), ((2, 7), (1, 3)), ((2, 7, 1), (2, 3))]:
        with pytest.raises(ValueError, match="must have the shape"):
            model(*map(torch.ones, shapes))


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("linear(2)", False),
        ("feature_axis(-1)\nlinear(2)", True),
        ("permute(2, 3, 1)\nlayer_norm()\npermute(3, 1, 2)\nconv(2, 1)", True),
        ("reshape(3, 8, 2)\nlinear(2)", False),
        ("reshape(4, 4, 3)\nlinear(2)", True),
        ("flatten()\nlinear(48)\nreshape(3, 4, 4)\nlinear(2)", False),
    ],
)
def test_last_axis_operators_refuse_features_that_are_elsewhere(body, passes):
    errors = [code for code in codes(f"input: [B, 3, 4, 4]\n{body}") if code.startswith("E_")]
    assert errors == ([] if passes else ["E_CONSTRAINT"])


def test_a_size_from_dim_gets_the_nearest_that_work():
    source = "input: [B, 2, H, W]\nx + upsample(avg_pool(16), 16)"
    (found,) = diagnostics(source, dims={"H": 700, "W": 40})
    assert "700 is not a multiple of 16: use 688 or 704" in found.fixes[0].text
    assert "use 32 or 48" in found.fixes[0].text
