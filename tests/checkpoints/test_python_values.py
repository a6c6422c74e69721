"""Values of other libraries on their way into a check, and warnings on their way out."""

import pickle

import numpy as np
import pytest
import torch

import netdsl


def test_values_of_numpy_and_torch_count_as_pythons():
    source = 'param widths = [1]\nparam p = 0.1\nparam bias = True\nparam name = "a"\n'
    source += "for width in widths:\n    linear(width, bias=bias, name=name)\ndropout(p)"
    params = {"widths": np.array([5, 6]), "p": np.float32(0.25), "bias": np.False_, "name": np.str_("fc")}
    shape = (np.str_("B"), "T", torch.tensor(3))
    net = netdsl.loads(source, params=params, dims={"T": np.int64(7)}, input_shape=shape)
    for each in (net, pickle.loads(pickle.dumps(net))):
        assert each.params == {"widths": [5, 6], "p": 0.25, "bias": False, "name": "fc"}
        assert (each.outputs["out"].shape, each.parameter_count) == (("B", 7, 6), 3 * 5 + 5 * 6)


def test_a_warning_of_the_check_points_at_the_caller():
    with pytest.warns(UserWarning, match="W_DROPPED at <string>:2") as caught:
        netdsl.loads("input: [B, 3, 30, 30]\nconv(8, 4, stride=4)")
    assert caught[0].filename == __file__
