"""A constant index passes the check exactly if torch takes it."""

import pytest
import torch

import netdsl
from tests.support import diagnostics

INDICES = [
    "buffer([0, 7], name='b')",
    "buffer(arange(8), name='b')",
    "buffer(arange(9), name='b')[2:-2]",
    "buffer([[0, 1, 2], [1, 7, -3]], name='b')[1]",
    "tensor([[0, 9, 2], [1, 9, -5]])[:, None, ::-2][1]",
    "repeat(tensor([1, 6]), 2)",
    "repeat(tensor([1, 6]), 'n -> n k', k=2)",
    "expand(arange(5), 2, -1)",
    "rearrange(arange(6), '(a b) -> b a', a=2)",
    "roll(flip(detach(arange(5)), 0), 1, 0)",
    "concat(arange(3), tensor([5]), axis=0)",
    "stack(arange(3), arange(3) * -3)",
    "pad(arange(3), 1, 0, value=6)",
    "cast(arange(5), 'int32')",
    "-arange(7)",
    "abs(arange(-6, 2))",
    "clamp(arange(20), 1, 6)",
    "arange(13) // 2",
    "arange(7) % 9",
    "arange(4)[:, None] - arange(3) + 2",
    "arange(4) - arange(4)",
    "full(3, 4)",
    "abs(arange(-6, 2))[3:] * 2 - 7",
    "arange(11) % 6",
    "(9 - arange(9))[2:7:2]",
    "clamp(arange(-9, 9), -7, 2)[4:]",
    "cumsum(arange(4), 0)",
    "cumsum(tensor([[1, -9, 4], [3, 2, 1]]), -1)[:, 1:]",
    "cumprod(tensor([[1, -2, 2], [3, 4, 1]]), 0)",
    "arange(4) * (3 - arange(4)) + tensor([[0], [4]])",
]


@pytest.mark.parametrize("index", INDICES)
def test_an_index_is_refused_exactly_if_it_is_out_of_range(index):
    values = netdsl.loads(f"input x: [B, 1]\noutput x\noutput at\nat = {index}").build()(torch.zeros(2, 1))[
        "at"
    ]
    for size in range(1, 10):
        errors = diagnostics(f"input x: [B, {size}]\nx[:, {index}]")
        assert (not errors) == (-size <= values.min() and values.max() < size), size
        assert all(error.span.line == 2 for error in errors)


def test_each_of_two_like_layers_is_checked():
    lines = "input: [B, 2, 4]\nx + embedding(tensor([0, 1]), 5) + embedding(tensor([0, 5]), 5)"
    assert "index 5 is out of range" in diagnostics(lines)[0].message


def test_indices_are_followed_into_the_batch():
    positions = "expand(buffer(arange(64), name='ids')[:T], B, -1)"
    assert netdsl.loads(f"input: [B, T, 4]\nx + embedding({positions}, 10)").requires == ["T <= 10"]


def test_a_table_times_a_free_size_is_a_formula():
    assert netdsl.loads("input: [B, T, 9]\nx[..., arange(3) * T]").requires == ["T <= 4"]


def test_ints_that_wrap_around_are_no_longer_followed():
    assert not diagnostics("input: [B, 2]\nat = tensor(2)\nfor _ in range(99):\n    at = at * at\nx[:, at]")


def test_an_ignored_label_is_in_range():
    assert not diagnostics("input: [B, 2, 3]\ncross_entropy(x, expand(tensor([2, -100]), B, -1))")


@pytest.mark.parametrize("index", ["pad(arange(T), 0, 1, value=3)", "concat(arange(3), arange(T), axis=0)"])
def test_a_free_size_and_a_number_may_each_be_the_greatest(index):
    assert netdsl.loads(f"input: [B, T, 5]\nx[..., {index}]").requires == ["T <= 5"]
    assert "out of range" in diagnostics(f"input: [B, T, 2]\nx[..., {index}]")[0].message
