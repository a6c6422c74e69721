"""Tensors that a network accepts."""

from collections.abc import Mapping

import torch

from netdsl.network import Network
from netdsl.shapes.dims import evaluate


def example_inputs(network: Network, sizes: Mapping[str, int], device: str = "cpu") -> list[torch.Tensor]:
    """Random floats, ids of 0 and masks that keep everything, with these sizes for the free dimensions.

    Optional inputs are left out.
    """
    tensors = []
    for name, value in network.graph.inputs.items():
        if name not in network.graph.optional:
            shape, dtype = [evaluate(dim, sizes) for dim in value.shape], getattr(torch, value.type.dtype)
            if dtype.is_floating_point:
                tensors.append(torch.randn(shape, dtype=dtype, device=device))
            else:
                tensors.append(torch.full(shape, dtype is torch.bool, dtype=dtype, device=device))
    return tensors
