"""Tensors that a network accepts."""

from collections.abc import Mapping
from typing import Any

import torch

from netdsl.network import Network
from netdsl.shapes.dims import evaluate


def example_inputs(network: Network, sizes: Mapping[str, int], device: str = "cpu") -> list[torch.Tensor]:
    """Random floats, ids of 0 and masks that keep everything, with these sizes for the free dimensions.

    Optional inputs are left out.
    """
    tensors = []
    for tensor in [
        value for name, value in network.graph.inputs.items() if name not in network.graph.optional
    ]:
        shape, dtype = [evaluate(dim, sizes) for dim in tensor.shape], getattr(torch, tensor.type.dtype)
        make: Any = (
            torch.randn if dtype.is_floating_point else torch.ones if dtype is torch.bool else torch.zeros
        )
        tensors.append(make(shape, dtype=dtype, device=device))
    return tensors
