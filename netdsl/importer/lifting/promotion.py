"""torch converts dtypes by itself, and our programs say so."""

from functools import reduce
from typing import Any

import torch

from netdsl.importer.lifting.table import cast, dtype_name
from netdsl.importer.sizes import Quotient
from netdsl.importer.trace import Value
from netdsl.shapes.dims import Poly


def _stand_in(operand: Any) -> Any:
    if isinstance(operand, Value):
        return torch.empty((0,) * min(operand.rank, 1), dtype=getattr(torch, operand.dtype), device="meta")
    return 1 if isinstance(operand, Poly) else 1.0 if isinstance(operand, Quotient) else operand


def common_dtype(left: Any, right: Any) -> str:
    """Of two tensors or numbers."""
    if isinstance(left, Value) and isinstance(right, Value) and left.dtype == right.dtype:
        return left.dtype
    return dtype_name(torch.result_type(_stand_in(left), _stand_in(right)))


def promoted(*values: Value) -> list[Value]:
    dtype = reduce(torch.promote_types, [getattr(torch, value.dtype) for value in values])
    return [cast(value, dtype) for value in values]


def as_float(x: Value) -> Value:
    return x if getattr(torch, x.dtype).is_floating_point else cast(x, torch.get_default_dtype())
