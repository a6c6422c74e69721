"""The elementwise, shape, recurrent and state-space layers under torch's own tools."""

import copy
import pickle

import pytest
import torch

from tests.support import build

SEQUENCE = "input: [B, T, 6]\n"
PROGRAMS = {
    "elementwise": "snake(6)\nprelu(6)\nlearned_scale()\nquick_gelu()\ndrop_path(0.1)",
    "sampling": "sample_normal(cast(), x)",
    "constants": "concat(add(x, constant(x, value=2)), parameter(x, 2, 6))",
    "shapes": 'pad(1, 1, mode="reflect")\nreshape(T, 2, -1)\nrearrange("b t h d -> b (h t) d")\nroll(1)',
    "recurrent": "lstm(4, bidirectional=True)\ngru(3)\nrnn(2)",
    "state space": "mamba2(d_state=3, heads=2, chunk_size=4)\ngated_delta_attention(2, chunk_size=4)",
}


@pytest.fixture(params=PROGRAMS)
def model(request):
    return build(SEQUENCE + PROGRAMS[request.param], dtype="float32")


@pytest.mark.parametrize(
    "convert", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace]
)
def test_copies_and_traces_agree_at_another_size(model, convert):
    x = torch.randn(3, 7, 6)
    torch.testing.assert_close(convert(model)(x), model(x))


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "recurrent"])
def test_compiles_as_one_graph(name):
    model, x = build(SEQUENCE + PROGRAMS[name], dtype="float32"), torch.randn(3, 7, 6)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_half_precision_stays_close(model):
    x = torch.randn(3, 7, 6)
    wanted = model(x).half()
    torch.testing.assert_close(model.half()(x.half()), wanted, rtol=0.05, atol=0.05)


def test_reset_parameters_reaches_every_weight(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(torch.nan)
    model.reset_parameters()
    assert all(weight.isfinite().all() for weight in model.parameters())
