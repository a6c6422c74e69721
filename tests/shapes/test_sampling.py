"""Sizes are found for requirements that relate several dimensions."""

import pytest

import netdsl
from netdsl.shapes.sampling import sample_sizes


@pytest.mark.parametrize("start", [1, 2, 6])
@pytest.mark.parametrize(
    "claim",
    [
        "((H + 14) // 16) * ((W + 14) // 16) >= 2",
        "H >= 100 * W",
        "W >= 100 * H and H % 7 == 3",
        "H * W <= 6",
        "(H + W) % 64 == 0",
        "B * H * W >= 100000",
        "H >= (H // 10) * (H // 10)",
    ],
)
def test_joint_requirements(claim, start):
    graph = netdsl.loads(f"input: [B, 3, H, W]\nassert {claim}\nrelu()").graph
    sizes = sample_sizes(graph.free, graph.requirements, start)
    assert eval(claim, {}, sizes)
    assert max(sizes.values()) < 2000
