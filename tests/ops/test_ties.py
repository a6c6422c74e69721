"""Of equal values the earlier one comes first. Python's `sorted` is stable, and is the oracle."""

import pytest
import torch

from tests.support import build


def ranked(rows, descending):
    return torch.tensor([sorted(range(len(row)), key=row.__getitem__, reverse=descending) for row in rows])


@pytest.mark.parametrize("k", [1, 3, 20, 70])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable(k, descending):
    lines = [
        "input x: [B, 70, 1]",
        "output values\noutput places\noutput order",
        f"values, places = topk(x, {k}, 1, {descending})",
        f"order = argsort(x, 1, {descending})",
    ]
    x = torch.randint(-4, 5, (30, 70), generator=torch.Generator().manual_seed(0)).double()
    x = x.masked_fill(x.abs() == 4, -torch.inf).requires_grad_()
    found, expected = build("\n".join(lines))(x[..., None]), ranked(x.tolist(), descending)
    assert torch.equal(found["order"][..., 0], expected)
    assert torch.equal(found["places"][..., 0], expected[:, :k])
    assert torch.equal(found["values"][..., 0], x.gather(1, expected[:, :k]))
    found["values"].sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x).scatter(1, expected[:, :k], 1))


def test_nan_is_the_largest():
    x = torch.tensor([[1, torch.nan, 2, 2, 0]], dtype=torch.float64)
    assert build("input: [B, 5]\nout = topk(2)[1]")(x).tolist() == [[1, 2]]


def test_tied_experts_are_taken_in_order():
    model, x = build("input: [B, 4]\nmoe(40, 3, 2)"), torch.randn(5, 4, dtype=torch.float64)
    model.n0.router.weight.detach().zero_()
    torch.testing.assert_close(model(x), (model.n0.experts[0](x) + model.n0.experts[1](x)) / 2)
