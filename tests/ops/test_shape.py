import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import netdsl
from tests.support import assert_same, build, codes, diagnostics

ORACLES = {
    "flatten()": lambda x: x.view(2, 120),
    "reshape(H, 24)": lambda x: x.view(2, 5, 24),
    "reshape(-1, 3)": lambda x: x.view(2, 40, 3),
    "reshape((2, -1))": lambda x: x.view(2, 2, 60),
    "unsqueeze(-1)": lambda x: x[..., None],
    "unsqueeze(1)": lambda x: x[:, None],
    "squeeze(unsqueeze(2), -3)": lambda x: x,
    "feature_axis(-1)": lambda x: x,
    "permute(2, 3, 1)": lambda x: torch.einsum("bchw->bhwc", x),
    "permute(-1, 1, -2)": lambda x: torch.einsum("bchw->bwch", x),
    "transpose(1, -1)": lambda x: torch.einsum("bchw->bwhc", x),
    "pad(1, 2, 0, 3, value=7)": lambda x: F.pad(x, (1, 2, 0, 3), value=7),
    "pad(-1, -2)": lambda x: x[..., 1:-2],
    "pad(0, 0, 0, 8 - H)": lambda x: F.pad(x, (0, 0, 0, 3)),
    "repeat(2, 1, 3)": lambda x: torch.cat([torch.cat([x, x], 1)] * 3, 3),
    "repeat(H, dim=-1)": lambda x: torch.cat([x] * 5, 3),
    "roll(1)": lambda x: torch.cat([x[:, -1:], x[:, :-1]], 1),
    "roll(-1, (2, 3))": lambda x: x[:, :, [1, 2, 3, 4, 0]][..., [1, 2, 3, 4, 5, 0]],
}


@pytest.mark.parametrize("layer", ORACLES)
def test_matches_plain_torch(layer):
    model = build(f"input: [B, 4, H, 6]\n{layer}")
    assert_same(model, ORACLES[layer], torch.randn(2, 4, 5, 6, dtype=torch.float64))


@pytest.mark.parametrize(
    ("mode", "in_numpy"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_padding_modes_match_numpy_at_any_rank(mode, in_numpy, rank):
    shape = (2, 3, 3, 3, 3)[:rank]
    model = build(f"input: {['B', *shape[1:]]}\n".replace("'", "") + f'pad(1, 2, mode="{mode}")')
    x = torch.randn(shape, dtype=torch.float64)
    np.testing.assert_array_equal(model(x), np.pad(x, [(0, 0)] * (rank - 1) + [(1, 2)], in_numpy))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_every_padding_that_checks_also_runs(mode):
    accepted = 0
    for left, right in itertools.product(range(-4, 5), repeat=2):
        source = f'input: [B, 2, 3]\npad({left}, {right}, mode="{mode}")'
        if not codes(source):
            accepted += 1
            assert F.pad(torch.ones(1, 2, 3), (left, right), mode).shape[-1] == 3 + left + right
    assert accepted >= 9


@pytest.mark.parametrize(
    ("layers", "output", "width"),
    [
        ("reshape(3, 4)", "[B, 3, 4]", 12),
        ("reshape(3)", "[B, 3, 4, 5]", 60),
        ("reshape()", "[B, 4, 5]", 20),
        ("reshape(2, -1)", "[B, 2, 7]", 14),
        ("reshape(2)\nconv(8, 3)", "[B, 8, 1, 2]", 24),
        ("reshape(2, -1)\ntranspose(1, 2)\nflatten()", "[B, 10]", 10),
        ("squeeze(1)", "[B]", 1),
        ("pad(1, 2)", "[B, 10]", 7),
        ("repeat(2)", "[B, 10]", 5),
    ],
)
def test_widths_are_inferred_backwards(layers, output, width):
    assert build(f"input: [B, 3]\noutput: {output}\nlinear()\n{layers}").n0.out_features == width


@pytest.mark.parametrize(
    ("shape", "layers", "accepted"),
    [
        ("[B, 3, 4, 5]", "permute(2, 3, 1)", True),
        ("[B, 3, 4, 5]", "transpose(2, 3)", False),
        ("[B, 3, 4, 5]", "feature_axis(-1)", True),
        ("[B, 3, 4, 5]", "reshape(3, 2, 10)", False),
        ("[B, 3, 4, 5]", "reshape(1, 3, 20)", False),
        ("[B, 3, 4, 5]", "reshape(6, 2, 5)", True),
        ("[B, 3, 4, 5]", "unsqueeze(1)\nsqueeze(1)", False),
        ("[B, 60]", "reshape(3, 4, 5)", False),
        ("[B, 6, 3]", "linear(8)\nreshape(2, 3, 8)", True),
        ("[B, 6, 3]", "linear(8)\nreshape(6, 2, 4)\ntranspose(1, 3)", True),
        ("[B, 6, 3]", "linear(8)\nunsqueeze(-1)", False),
    ],
)
def test_features_follow_their_axis_while_it_is_whole(shape, layers, accepted):
    assert codes(f"input: {shape}\n{layers}\nlinear(2)") == ([] if accepted else ["E_CONSTRAINT"])


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("reshape(-1, 8192)", ["2048", "8192"]),
        ("reshape(100, 20)", ["2048", "2000"]),
        ("reshape(-1, 2048)", ["flatten()"]),
        ("reshape(x.shape[0], -1)", ["after the batch"]),
    ],
)
def test_a_wrong_reshape_names_its_cause(layer, words):
    (error,) = diagnostics(f"input: [B, 128, 4, 4]\n{layer}")
    assert error.code == "E_CONSTRAINT"
    assert all(word in error.message for word in words)


def test_a_free_length_may_be_one():
    assert build("input: [B, T, 8]\nreshape(-1, 8)")(torch.ones(2, 1, 8, dtype=torch.float64)).shape == (
        2,
        1,
        8,
    )


@pytest.mark.parametrize(
    ("layer", "requirement"),
    [("reshape(-1, 12)", "T % 3 == 0"), ('pad(0, 0, 2, 0, mode="reflect")', "T >= 3")],
)
def test_conditions_on_free_sizes_become_requirements(layer, requirement):
    assert f"Requires: {requirement}" in str(netdsl.loads(f"input: [B, T, 4]\n{layer}"))


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        ("reshape(-1, -1)", "E_ARGUMENT"),
        ("reshape(0, 12)", "E_ARGUMENT"),
        ("squeeze(1)", "E_CONSTRAINT"),
        ("unsqueeze(0)", "E_ARGUMENT"),
        ("unsqueeze(4)", "E_ARGUMENT"),
        ("permute(0, 2, 1)", "E_ARGUMENT"),
        ("permute(1, -2)", "E_ARGUMENT"),
        ("permute(1)", "E_CONSTRAINT"),
        ("transpose(0, 1)", "E_ARGUMENT"),
        ("pad(1)", "E_ARGUMENT"),
        ("pad(1, 1, 1, 1, 1, 1)", "E_CONSTRAINT"),
        ('pad(4, 0, mode="reflect")', "E_CONSTRAINT"),
        ('pad(1, 1, mode="reflect", value=2)', "E_ARGUMENT"),
        ("repeat(2)", "E_CONSTRAINT"),
        ("repeat(2, 2, dim=1)", "E_ARGUMENT"),
        ("roll((1, 2), 1)", "E_ARGUMENT"),
    ],
)
def test_refusals(layer, code):
    assert codes(f"input: [B, 3, 4]\n{layer}") == [code]


@pytest.mark.parametrize(
    ("layers", "output"),
    [
        ("reshape(2, 3)", (2, 3, 4)),
        ("reshape(2)\nbatch_norm()\nrelu()\nconv(5, 1)", (5, 3, 4)),
        ("reshape(2)\ntranspose(1, 2)", (12, 2)),
    ],
)
def test_a_neighbour_raises_the_rank_of_a_known_count(layers, output):
    model = build(f"input: [B, 24]\noutput: [B, {', '.join(map(str, output))}]\n{layers}")
    assert model(torch.ones(2, 24, dtype=torch.float64)).shape == (2, *output)
