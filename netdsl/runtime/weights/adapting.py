"""Makes a weight out of a stored tensor of another shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netdsl.checkpoints.key_routes import Shape
from netdsl.checkpoints.resizing import Resizing


def space_for(weight: Tensor, shape: Shape) -> Tensor:
    """Where the stored tensor is put: inside the weight if that has room, so that no memory is added."""
    fits = all(old <= new for old, new in zip(shape, weight.shape, strict=True))
    return weight[tuple(map(slice, shape))] if fits else weight.new_empty(shape)


def adapt(weight: Tensor, old: Tensor, resizing: Resizing, *, is_transposed: bool) -> None:
    """`weight` has its initial values. A transposed convolution has its inputs on axis 0."""
    if is_transposed and weight.ndim > 1:
        weight, old = weight.transpose(0, 1), old.transpose(0, 1)
    if resizing.method == "positions":
        old = _interpolated(old.float(), resizing)
    elif resizing.method == "channels" and old.shape[1] != weight.shape[1]:
        old = _with_channels(old.float(), weight.shape[1])
    kept = tuple([slice(min(sizes)) for sizes in zip(old.shape, weight.shape, strict=True)])
    weight[kept] = old[kept]
    if resizing.method == "vocabulary":
        # A new token then gets the average logit, so that the model's predictions hardly move.
        weight[(slice(len(old), None), *kept[1:])] = _mean_row(old)[kept[1:]]
    elif resizing.method == "layer" and weight.ndim > 1:
        # Old features do not read the new ones yet, so the layer computes what it did.
        weight[: len(old), old.shape[1] :] = 0


def _mean_row(table: Tensor) -> Tensor:
    """In runs of rows, since a float32 copy of a whole table would be large."""
    return torch.stack([rows.float().sum(0) for rows in torch.split(table, 1024)]).sum(0) / len(table)


def _interpolated(table: Tensor, resizing: Resizing) -> Tensor:
    """The positions are on the last axis but one."""
    features = table.reshape(-1, *table.shape[-2:]).mT
    if resizing.grids:
        old, new = resizing.grids
        leading = features.shape[-1] - old[0] * old[1]
        grid = F.interpolate(torch.unflatten(features[..., leading:], -1, old), new, mode="bicubic")
        features = torch.cat([features[..., :leading], grid.flatten(-2)], -1)
    else:
        leading, length = resizing.reserved, resizing.new[-2] - resizing.reserved
        line = F.interpolate(features[..., leading:], length, mode="linear", align_corners=True)
        features = torch.cat([features[..., :leading], line], -1)
    return features.mT.reshape(*table.shape[:-2], -1, table.shape[-1])


def _with_channels(kernel: Tensor, channels: int) -> Tensor:
    """One channel gets the sum, which suits grey images. More repeat the old ones, at the same total gain."""
    if channels == 1:
        return kernel.sum(1, keepdim=True)
    repeated = torch.arange(channels, device=kernel.device) % kernel.shape[1]
    return kernel[:, repeated] * (kernel.shape[1] / channels)
