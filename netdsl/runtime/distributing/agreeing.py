"""Makes all processes raise together, where one alone would leave the others waiting in a collective."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist


def _from_each(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def require_same(facts: Mapping[str, object]) -> None:
    first, *others = _from_each(facts)
    for rank, theirs in enumerate(others, 1):
        if different := [name for name in first if first[name] != theirs[name]]:
            raise ValueError(f"processes 0 and {rank} differ in their {different[0]}, which must be the same")


@contextmanager
def failing_together() -> Iterator[None]:
    """For work without collectives."""
    try:
        yield
    except Exception as error:
        _from_each(str(error))
        raise
    for rank, message in enumerate(_from_each(None)):
        if message is not None:
            raise RuntimeError(f"process {rank} failed: {message}")
