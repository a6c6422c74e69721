"""The layout of the layer table."""

import netdsl


def test_a_join_of_many_tensors_widens_only_its_own_row():
    source = "input: [B, 4]\nconcat([linear(x, 2) for _ in range(50)])\nrelu()"
    *_, join, last, _, _ = netdsl.loads(source).table().splitlines()
    assert join.endswith("xs[49]=[B, 2]  out=[B, 100]")
    assert last.split() == ["2", "n2", "relu", "x=[B,", "100]", "out=[B,", "100]"] and len(last) < 80
