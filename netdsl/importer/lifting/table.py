"""Finds the rule for a torch function, and has what most rules need.

A rule takes the trace and then the function's own arguments, with values for tensors and formulas for sizes.
"""

from collections.abc import Callable, Iterable, Sequence
from math import isinf
from typing import Any, TypeAlias, TypeVar

import torch

from netdsl.importer.sizes import Quotient, Sizes
from netdsl.importer.trace import Stored, Trace, Untranslatable, Value
from netdsl.operators.pattern import DTYPES
from netdsl.shapes.dims import Dim, Poly

Rule: TypeAlias = Callable[..., Any]
Number: TypeAlias = float | Poly | Quotient
_Rule = TypeVar("_Rule", bound=Rule)

#: A function of torch's C++ core goes by its name, which serves `torch.add`, `x.add` and `x.add_` alike.
#: One written in Python is its own key. If it has no rule, its code is followed.
RULES: dict[object, Rule] = {}


def lifts(*functions: object) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        for function in functions:
            RULES.update(dict.fromkeys(function.split() if isinstance(function, str) else [function], rule))
        return rule

    return register


def sizes_of(trace: Trace) -> Sizes:
    assert isinstance(trace.solver, Sizes)
    return trace.solver


def fixed(trace: Trace, item: Any) -> Any:
    """A number, or a tuple of them, that the operator cannot take as a formula."""
    if isinstance(item, Quotient):
        return fixed(trace, item.numerator) / fixed(trace, item.denominator)
    if isinstance(item, list | tuple):
        return tuple(fixed(trace, each) for each in item)
    return sizes_of(trace).fix(item, "a layer needs it as a plain number") if isinstance(item, Poly) else item


def per_axis(trace: Trace, item: Any) -> Any:
    """One int where all axes have the same."""
    item = fixed(trace, item)
    return item[0] if isinstance(item, tuple) and len(set(item)) == 1 else item


def listed(items: Sequence[Any]) -> tuple[Any, ...]:
    """torch takes sizes one by one or as one list."""
    return tuple(items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items)


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def axes_of(x: Value, dim: int | Iterable[int] | None) -> tuple[int, ...]:
    """With none listed, all of them."""
    dims = [dim] if isinstance(dim, int) else list(dim or range(x.rank))
    return tuple(sorted(axis_of(x, each) for each in dims))


def require_equal(trace: Trace, size: Dim, wanted: Dim) -> None:
    if size != wanted and trace.solver.require(size, "==", wanted, None):
        raise Untranslatable(f"the sizes {size} and {wanted} differ", is_mistake=True)


def dtype_name(dtype: Any) -> str:
    name = str({float: torch.float64, int: torch.int64, bool: torch.bool}.get(dtype, dtype)).removeprefix(
        "torch."
    )
    if name not in DTYPES:
        raise Untranslatable(f"the language has no {name} tensors")
    return name


def cast(x: Value, dtype: Any) -> Value:
    if dtype is None or x.dtype == (name := dtype_name(dtype)):
        return x
    return x.then("cast") if name == x.trace.dtype else x.then("cast", name)


def element(number: Any) -> Any:
    """The language spells infinity as a word."""
    return ("inf" if number > 0 else "-inf") if isinstance(number, float) and isinf(number) else number


def owned(**tensors: Value | None) -> dict[str, Stored] | None:
    """The weights of a layer, if those that are given are all parameters of the original just as they are."""
    given = {name: value for name, value in tensors.items() if value is not None}
    if not all(value.op == "weight" for value in given.values()):
        return None
    return {name: value.node.weights[""] for name, value in given.items() if value.node}
