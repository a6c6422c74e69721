from pathlib import Path

import pytest
import torch

import netdsl
from netdsl.testing import check_network

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("lstm_tagger", 10000 * 100 + 2 * 4 * 128 * (100 + 130 + 256 + 130) + 257 * 17),
        ("vae", 785 * 400 + 2 * 401 * 20 + 21 * 400 + 401 * 784),
        ("siamese", 10 * 32 + (9 * 32 + 1) * 64 + 65 * 128 + 129),
    ],
)
def test_examples_check_without_warnings_and_run(name, parameters):
    network = netdsl.load(EXAMPLES / f"{name}.net")
    assert not network.diagnostics
    assert network.parameter_count == parameters
    check_network(network)


def test_the_siamese_score_is_symmetric():
    torch.manual_seed(0)
    model = netdsl.load(EXAMPLES / "siamese.net").build()
    left, right = torch.randn(2, 3, 1, 8, 8)
    torch.testing.assert_close(model(left, right), model(right, left))
    assert not torch.equal(model(left, right), model(left, left))
