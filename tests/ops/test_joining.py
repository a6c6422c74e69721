import pytest
import torch

import netdsl
from tests.support import assert_same, build, codes

ORACLES = {
    "concat(x, tanh(x), x)": lambda x: torch.cat([x, x.tanh(), x], 1),
    "concat(x, tanh(x), axis=-1)": lambda x: torch.cat([x, x.tanh()], 2),
    "concat(x, tanh(x), axis=0)": lambda x: torch.cat([x, x.tanh()]),
    "concat([x, tanh(x)])": lambda x: torch.cat([x, x.tanh()], 1),
    "stack(x, tanh(x))": lambda x: torch.cat([x[:, None], x.tanh()[:, None]], 1),
    "stack(x, tanh(x), axis=-1)": lambda x: torch.cat([x[..., None], x.tanh()[..., None]], 3),
    "a, b = split(2)\nconcat(b, a)": lambda x: x.roll(-2, 1),
    "a, b = split(T - 1)\nconcat(b, a)": lambda x: x.roll(1, 1),
    "a, b = split(dim=-1)\na * b": lambda x: x[..., :3] * x[..., 3:],
    "a, b, c = chunk(3, dim=2)\na * b - c": lambda x: x[..., :2] * x[..., 2:4] - x[..., 4:],
    "a, b = chunk(concat(x, tanh(x), axis=0), 2, dim=0)\na - b": lambda x: x - x.tanh(),
    "chunk(1)\ntanh()": lambda x: x.tanh(),
    "mean(1)": lambda x: sum(x.unbind(1)) / 5,
    "mean((1, -1), keepdim=True)": lambda x: x.flatten(1).sum(1).view(2, 1, 1) / 30,
    "sum(-1)": lambda x: sum(x.unbind(2)),
    "amax(1)": lambda x: x.sort(1).values[:, -1],
    "amin(2, keepdim=True)": lambda x: x.sort(2).values[..., :1],
}


@pytest.mark.parametrize("layers", ORACLES)
def test_matches_plain_torch(layers):
    model = build(f"input: [B, T, 6]\n{layers}")
    assert_same(model, ORACLES[layers], torch.randn(2, 5, 6, dtype=torch.float64))


def test_a_mask_sums_to_a_count():
    model = build("input: bool[B, T]\noutput: int64[B]\nsum(1)")
    torch.testing.assert_close(model(torch.tensor([[True, False, True]])), torch.tensor([2]))


@pytest.mark.parametrize(
    ("layers", "output", "width"),
    [
        ("concat(h, x)", "[B, 10]", 7),
        ("stack(h, x)", "[B, 2, 3]", 3),
        ("a, b = split(2)\nlinear(a, 5) + b", "[B, 5]", 7),
        ("a, b = chunk(2)\na * b", "[B, 5]", 10),
        ("reshape(2, -1)\nmean(1)", "[B, 5]", 10),
    ],
)
def test_widths_are_inferred_backwards(layers, output, width):
    assert build(f"input: [B, 3]\noutput: {output}\nh = linear()\n{layers}").n0.out_features == width


def test_chunk_requires_a_free_size_to_divide():
    assert "Requires: T % 2 == 0" in str(netdsl.loads("input: [B, T, 3]\na, b = chunk(2)\na + b"))


@pytest.mark.parametrize(
    ("layers", "accepted"),
    [
        ("concat(x, x)", False),
        ("stack(x, x)", False),
        ("a, b = chunk(2)\na + b", False),
        ("mean(2, keepdim=True)", False),
        ("mean(stack(x, x), 1)", False),
        ("mean(stack(x, x), 2)", True),
    ],
)
def test_an_image_keeps_its_channels(layers, accepted):
    assert codes(f"input: [B, 4, 5, 6]\n{layers}\nlinear(2)") == ([] if accepted else ["E_CONSTRAINT"])


@pytest.mark.parametrize(
    ("layers", "code"),
    [
        ("concat(x, linear(5))", "E_CONSTRAINT"),
        ("concat(x, flatten())", "E_CONSTRAINT"),
        ('concat(x, cast("int64"))', "E_DTYPE"),
        ("concat()", "E_ARGUMENT"),
        ("stack(x, linear(5))", "E_CONSTRAINT"),
        ("stack(x, x, axis=0)", "E_ARGUMENT"),
        ("a, b = split(3)\nconcat(a, b)", "E_CONSTRAINT"),
        ("a, b = split(1, dim=0)\nconcat(a, b)", "E_ARGUMENT"),
        ("a, b = chunk(2)\nconcat(a, b)", "E_CONSTRAINT"),
        ("mean(3)", "E_ARGUMENT"),
        ("sum((1, -2))", "E_ARGUMENT"),
        ('mean(cast("int64"), 1)', "E_DTYPE"),
    ],
)
def test_refusals(layers, code):
    assert codes(f"input: [B, 3, 4]\n{layers}") == [code]
