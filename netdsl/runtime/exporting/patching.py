"""Changes to torch's tables that last for one export."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._decomp import decomposition_table


@contextmanager
def replaced(table: dict[Any, Any], entries: dict[Any, Any]) -> Iterator[None]:
    """`mock.patch.dict` would empty the table under other threads, and drop what was added meanwhile."""
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        table.update(before)
        for key in entries.keys() - before.keys():
            del table[key]


def quick_batch_norms() -> AbstractContextManager[None]:
    """torch finds a batch norm's shapes by running its formula on symbolic sizes."""
    norm = torch.ops.aten._native_batch_norm_legit_no_training.default
    formula = decomposition_table[norm]

    def shapes(x: torch.Tensor, *settings: Any) -> Any:
        # A compiler that is imported meanwhile copies the table, and later needs the values.
        if decomposition_table[norm] is not shapes:
            return formula(x, *settings)
        return torch.empty_like(x), x.new_empty(0), x.new_empty(0)

    return replaced(decomposition_table, {norm: shapes})
