"""Valid programs in less common forms are accepted, with exactly the requirements that they need."""

import itertools
import random

import pytest
import torch

import netdsl
from netdsl.diagnostics.diagnostic import apply_edits
from tests.support import assert_same, build, codes, diagnostics


def weight_paths(source):
    keys = netdsl.loads(source).build(device="meta").state_dict()
    return [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]


@pytest.mark.parametrize(
    ("body", "paths"),
    [
        ("for f in [L, L, L]:\n    f(f())", ["f", "f_1", "f_2"]),
        ("for key, f in {'a': L, 'b': L}.items():\n    f()", ["f", "f_1"]),
        ("f = L\nf()\nf = L\nf()", ["f", "f_1"]),
        ("fs = (L, L)\nfs[0](fs[1]())", ["n1", "n3"]),
        ("fs = []\nfor _ in range(2):\n    fs.append(L)\nfor f in fs:\n    f()", ["f.0", "f.1"]),
        ("fs = [L]\nfor _ in range(2):\n    fs.append(L)\nfor f in fs:\n    f()", ["f", "f_1.0", "f_1.1"]),
    ],
)
def test_shared_layers_in_containers_have_distinct_keys(body, paths):
    assert weight_paths("input: [B, 4]\n" + body.replace("L", "shared(linear, 4)")) == paths


def test_shared_layers_cannot_be_given_one_name():
    layer = "shared(linear, 4, name='fc')"
    assert codes(f"input: [B, 4]\nfor f in [{layer}, {layer}]:\n    f()") == ["E_NAME"]


@pytest.mark.parametrize(
    "body",
    [
        "for out in (8, 16):\n    linear(out)",
        "param out = 16\nlinear(out)",
        "out = [8, 16]\nlinear(out[1])",
        "h = linear(16)\nfor out in [relu(h), tanh(h)]:\n    h = h + out",
    ],
)
def test_out_is_the_result_only_if_a_tensor_is_assigned_to_it(body):
    assert netdsl.loads(f"input: [B, 4]\n{body}").outputs["out"].shape == ("B", 16)


def condition(rng, depth=0):
    if depth < 2 and rng.random() < 0.4:
        form = rng.choice(("not ({})", "({}) and ({})", "({}) or ({})"))
        return form.format(condition(rng, depth + 1), condition(rng, depth + 1))
    remainder = rng.choice(
        ("H % 2", "H % 4", "(H + 1) % 3", "H * W % 4", "H * ((W + 1) // 2) % 2", "H * H % 8")
    )
    return rng.choice(
        (
            f"{remainder} {rng.choice(('==', '!='))} {rng.randint(0, 1)}",
            f"H % 4 {rng.choice(('in', 'not in'))} (0, 3)",
            " ".join(map(rng.choice, (("H", "H + W", "2 * W"), ("!=", "<", ">", ">="), ("1", "6", "6.5")))),
            f"H {rng.choice(('!=', '<', '>='))} W",
            rng.choice((remainder, "2 < H <= 9", "H not in (1, 5)", "1 > 2", "None is None")),
        )
    )


def test_an_assertion_requires_exactly_what_it_says():
    accepted = 0
    for seed in range(300):
        text = condition(random.Random(seed))
        try:
            requirements = netdsl.loads(f"input: [B, H, W]\nassert {text}\nrelu()").graph.requirements
        except netdsl.CheckError as error:
            assert [found.code for found in error.diagnostics] == ["E_CONSTRAINT"], text
            continue
        accepted += 1
        printed = compile(" and ".join(map(str, requirements)) or "True", "printed", "eval")
        written = compile(text, "written", "eval")
        for height, width in itertools.product(range(1, 13), repeat=2):
            sizes = {"H": height, "W": width}
            assert eval(printed, sizes) == bool(eval(written, sizes)), (text, requirements, height, width)
    assert accepted > 200


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("T % 2 != 0", ["T % 2 == 1"]),
        ("T != 1", ["T >= 2"]),
        ("T in range(2, 9, 3)", ["T % 3 == 2", "T <= 8"]),
        ("T != 5", ["T != 5"]),
        ("not T > 9", ["T <= 9"]),
        ("T % 4 in (0, 1)", ["T % 4 < 2"]),
        ("1 > 2 or T <= 8", ["T <= 8"]),
        ("B * T % 4 == 0", ["B * T % 4 == 0"]),
    ],
)
def test_forms_of_assert(text, printed):
    network = netdsl.loads(f"input: [B, T]\nassert {text}\nrelu()")
    assert list(map(str, network.graph.requirements)) == printed
    model = network.build()
    for length in range(1, 11):
        if eval(text, {"B": 1, "T": length}):
            assert model(torch.ones(1, length)).shape == (1, length)
        else:
            with pytest.raises(ValueError, match="requires"):
                model(torch.ones(1, length))


@pytest.mark.parametrize(
    ("claim", "cut"),
    [
        ("T >= 2", "-(T - 1):"),
        ("T >= 1", ":1 - T"),
        ("T >= 3", "2 - T"),
        ("T >= 4", "1 - T // 2::2"),
        ("T <= 7", "8 - T:"),
        ("T <= 7", "T - 8:"),
        ("T <= 7", ":100"),
        ("T >= 1", "-T - 3:T + 1"),
        ("T > B", "B - T:"),
    ],
)
def test_symbolic_slices_are_pythons(claim, cut):
    network = netdsl.loads(f"input x: [B, T, 2]\nassert {claim}\nx[:, {cut}]")
    model, runs = network.build(), 0
    for length in range(1, 10):
        sizes = {"B": 2, "T": length}
        if all(requirement.holds(sizes) for requirement in network.graph.requirements):
            x = torch.randn(2, length, 2)
            wanted = eval(f"x[:, {cut}]", sizes | {"x": x})
            assert torch.equal(model(x), wanted)
            assert [eval(str(size), sizes) for size in network.outputs["out"].shape] == list(wanted.shape)
            runs += 1
    assert runs >= 3


def test_opposite_bounds_on_two_dimensions_are_refused():
    assert codes("input: [B, H, W]\nassert H > W\nassert W > H\nrelu()") == ["E_CONSTRAINT"]


def test_either_factor_may_make_a_product_divisible():
    model = build("input x: [B, 2, H, W]\nreshape(x[..., ::2], 2, -1, 2)")
    for size in ((1, 4), (2, 1)):
        assert_same(model, lambda x: x[..., ::2].reshape(1, 2, -1, 2), torch.randn(1, 2, *size).double())
    with pytest.raises(ValueError, match="requires"):
        model(torch.ones(1, 2, 1, 2).double())


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("input: [B, 3, 168, 168]\nconv(8, 4, stride=4)\npixel_unshuffle(28)", "use 112 or 224"),
        ("input: [B, 3, 50, 90]\nconv(8, 8, stride=8)\npixel_unshuffle(4)", "use 32 or 64"),
    ],
)
def test_advised_sizes_drop_no_pixels(source, advice):
    (error,) = [found for found in diagnostics(source) if found.severity == "error"]
    assert advice in error.fixes[0].text
    assert codes(apply_edits(source, error.fixes[0].edits)) == []


@pytest.mark.parametrize(
    ("size", "wanted"),
    [("glu_width(D=256)", 680), ("sum(N for N in [1, 2])", 3), ("sum(T for T in [T, 1])", "T + 1")],
)
def test_a_keyword_or_a_comprehensions_variable_is_no_free_dimension(size, wanted):
    assert netdsl.loads(f"input x: [B, {size}]\nrelu()").inputs["x"].shape == ("B", wanted)
