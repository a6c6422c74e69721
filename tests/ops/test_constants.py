import pytest
import torch

import netdsl
from tests.support import build, codes


def test_constant_follows_the_models_dtype_and_stores_nothing():
    model = netdsl.loads("input: int64[B, T]\nconstant(2, 3, value=0.1)").build()
    ids = torch.zeros(4, 5, dtype=torch.int64)
    for dtype in (torch.float32, torch.float16, torch.float64):
        wanted = torch.full((4, 2, 3), 0.1, dtype=dtype)
        torch.testing.assert_close(model.to(dtype)(ids), wanted, rtol=0, atol=0)
    assert not model.state_dict()


def test_constant_survives_to_empty():
    model = netdsl.loads("input: [B, 1]\nconstant(2, value=3)").build(device="meta").to_empty(device="cpu")
    assert model(torch.zeros(1, 1)).tolist() == [[3, 3]]


@pytest.mark.parametrize("shape", ["", "T", "T, 3"])
def test_constant_takes_its_shape_from_its_neighbour(shape):
    model = build(f"input: [B, T, 3]\nadd(x, constant({shape}{', ' * bool(shape)}value=2))")
    x = torch.randn(2, 5, 3, dtype=torch.float64)
    torch.testing.assert_close(model(x), x + 2)


def test_parameter_is_one_tensor_for_the_whole_batch():
    model = build("input: int64[B, T]\nparameter(2, 3)")
    out = model(torch.zeros(4, 5, dtype=torch.int64))
    torch.testing.assert_close(out, torch.stack([model.n0.weight] * 4))
    out.sum().backward()
    assert model.n0.weight.grad.tolist() == [[4] * 3] * 2


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        ("parameter(T, 3)", "E_CONSTRAINT"),
        ("parameter()", "E_ARGUMENT"),
        ("constant()", "E_AMBIGUOUS"),
        ("constant(0)", "E_ARGUMENT"),
        ("constant(2, value=1e300)", "E_ARGUMENT"),
    ],
)
def test_refusals(layer, code):
    assert codes(f"input: [B, T, 3]\n{layer}") == [code]
