"""Walks the arguments of torch's functions."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from netdsl.importer.sizes import Ratio, Size


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """A copy with a function applied to each tensor and number."""
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)([mapped(function, each) for each in item])
    if isinstance(item, dict):
        return {key: mapped(function, each) for key, each in item.items()}
    if isinstance(item, slice):
        return slice(*mapped(function, (item.start, item.stop, item.step)))
    return function(item)


def tensors_in(item: Any) -> Iterator[torch.Tensor]:
    if isinstance(item, torch.Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from tensors_in(each)


def plain(item: Any) -> Any:
    """What torch is given in place of a free size, or of our stand-in for `int`."""
    if isinstance(item, Size | Ratio):
        return item.example
    return int if isinstance(item, type) and issubclass(item, int) and item is not bool else item
