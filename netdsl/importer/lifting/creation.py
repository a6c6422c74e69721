"""Rules for functions that make tensors from numbers, and for conversions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from netdsl.importer.lifting.layout import detach, expand, expanded, stack
from netdsl.importer.lifting.table import RULES, cast, dtype_name, element, fixed, lifts, listed
from netdsl.importer.sizes import Quotient
from netdsl.importer.trace import Trace, Untranslatable, Value, sizes_in, values_in
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Dim, Poly


def filled(t: Trace, shape: Sequence[Dim], number: Any, dtype: Any) -> Value:
    name = dtype_name(dtype)
    if isinstance(number, Value):
        return expanded(cast(number, name), shape)
    if isinstance(number, Quotient):
        return filled(t, shape, number.numerator, name).then("/", number.denominator)
    if not isinstance(number, Poly):
        number = element(float(number)) if name in FLOATS else bool(number) if name == "bool" else int(number)
    return cast(t.add("full", tuple(shape), value=number), name)


def _own_dtype(number: Any) -> Any:
    if isinstance(number, Value):
        return number.dtype
    if isinstance(number, float | Quotient):
        return torch.get_default_dtype()
    return bool if isinstance(number, bool) else int


def _make(t: Trace, fill: Any, shape: Sequence[Dim], dtype: Any) -> Value:
    if fill in ("rand", "randn"):
        return cast(t.add(fill, *shape), dtype)
    return filled(t, shape, fill, dtype)


def _new(fill: Any, t: Trace, *shape: Any, size: Any = None, dtype: Any = None, **placement: Any) -> Value:
    if placement.get("generator"):
        raise Untranslatable("it draws from a generator of its own")
    return _make(t, fill, listed(shape or [size]), dtype or torch.get_default_dtype())


def _like(fill: Any, t: Trace, x: Value, dtype: Any = None, **placement: Any) -> Value:
    return _make(t, fill, x.shape, dtype or x.dtype)


def _new_beside(fill: Any, t: Trace, x: Value, *shape: Any, dtype: Any = None, **placement: Any) -> Value:
    return _new(fill, t, *shape, dtype=dtype or x.dtype, **placement)


# What `empty` holds is never read by correct code, so zeros will do.
for _name, _fill in {"zeros": 0, "ones": 1, "empty": 0, "rand": "rand", "randn": "randn"}.items():
    RULES[_name], RULES[f"{_name}_like"] = partial(_new, _fill), partial(_like, _fill)
    RULES[f"new_{_name}"] = partial(_new_beside, _fill)


@lifts("full")
def full(t: Trace, size: Sequence[Dim], fill_value: Any, dtype: Any = None, **placement: Any) -> Value:
    return filled(t, size, fill_value, dtype or _own_dtype(fill_value))


@lifts("full_like fill")
def full_like(t: Trace, x: Value, fill_value: Any, dtype: Any = None, **placement: Any) -> Value:
    return filled(t, x.shape, fill_value, dtype or x.dtype)


@lifts("zero")
def zero(t: Trace, x: Value) -> Value:
    return filled(t, x.shape, 0, x.dtype)


@lifts("new_full")
def new_full(
    t: Trace, x: Value, size: Sequence[Dim], fill_value: Any, dtype: Any = None, **placement: Any
) -> Value:
    return filled(t, size, fill_value, dtype or x.dtype)


@lifts("copy")
def copy(t: Trace, x: Value, source: Value, non_blocking: bool = False) -> Value:
    return expand(t, cast(source, x.dtype), x.shape)


def fill_normal(t: Trace, x: Value, mean: float = 0.0, std: float = 1.0) -> Value:
    return cast(t.add("randn", *x.shape), x.dtype).then("*", std).then("+", mean)


@lifts("bernoulli")
def bernoulli(t: Trace, x: Value, p: float | None = None) -> Value:
    return cast(t.add("rand", *x.shape).then("<", cast(x, t.dtype) if p is None else p), x.dtype)


@lifts("as_tensor asarray scalar_tensor")
def tensor(t: Trace, data: Any, dtype: Any = None, **placement: Any) -> Value:
    if isinstance(data, Value):
        return cast(data, dtype)
    if isinstance(data, Poly | Quotient) or type(data) in (bool, int, float):
        return filled(t, (), data, dtype or _own_dtype(data))
    if not any(sizes_in(data)) and not any(values_in(data)):
        return t.add_constant(
            torch.as_tensor(data, dtype=dtype and getattr(torch, dtype_name(dtype)), device="cpu")
        )
    return detach(t, stack(t, [tensor(t, each, dtype) for each in data]))


@lifts("tensor")
def tensor_copy(t: Trace, data: Any, dtype: Any = None, **placement: Any) -> Value:
    return detach(t, tensor(t, data, dtype))


@lifts("new_tensor")
def new_tensor(t: Trace, x: Value, data: Any, dtype: Any = None, **placement: Any) -> Value:
    return tensor_copy(t, data, dtype or x.dtype)


@lifts("arange")
def arange(t: Trace, *bounds: Any, dtype: Any = None, **named: Any) -> Value:
    given = dict(
        zip(
            ("end",) if len(bounds) == 1 and "end" not in named else ("start", "end", "step"),
            bounds,
            strict=False,
        )
    )
    start, end, step = (
        (given | named).get(name, default) for name, default in (("start", 0), ("end", 0), ("step", 1))
    )
    if any(isinstance(bound, float | Quotient) for bound in (start, end, step)):
        dtype = dtype or torch.get_default_dtype()
    start, end, step = (_whole(t, bound) for bound in (start, end, fixed(t, step)))
    return cast(
        t.add("arange", *((start, end, step) if step != 1 else (start, end) if start != 0 else (end,))), dtype
    )


def _whole(t: Trace, bound: Any) -> Dim:
    if isinstance(bound, Quotient):
        bound = bound.numerator if bound.denominator == 1 else fixed(t, bound)
    if isinstance(bound, Value) or (isinstance(bound, float) and not bound.is_integer()):
        raise Untranslatable("a bound of `arange` is a tensor or a fraction")
    return bound if isinstance(bound, Poly) else int(bound)


@lifts("linspace")
def linspace(t: Trace, start: Any, end: Any, steps: Dim, dtype: Any = None, **placement: Any) -> Value:
    start, end = fixed(t, (start, end))
    if steps == 1:
        return filled(t, (1,), start, dtype or torch.get_default_dtype())
    t.solver.require(steps, ">=", 2, None)
    shares = cast(t.add("arange", steps), torch.get_default_dtype()).then("/", steps - 1)
    return cast(shares.then("*", end - start).then("+", start), dtype)


@lifts("eye")
def eye(t: Trace, n: Dim, m: Dim | None = None, dtype: Any = None, **placement: Any) -> Value:
    rows = t.add_typed("reshape", [((n, 1), "int64")], t.add("arange", n), n, 1).outputs[0]
    return cast(rows.then("==", t.add("arange", n if m is None else m)), dtype or torch.get_default_dtype())


@lifts("to type type_as")
def to(t: Trace, x: Value, *targets: Any, **named: Any) -> Value:
    for target in (*targets, *named.values()):
        if isinstance(target, Value | torch.dtype) or hasattr(target, "dtype"):
            return cast(x, getattr(target, "dtype", target))
        if isinstance(target, str) and target.endswith("Tensor"):
            return cast(x, getattr(torch, target.rpartition(".")[2]).dtype)
        if target in (bool, int, float):
            return cast(x, target)
    return x


_CONVERSIONS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "bool": "bool",
}
_CONVERSIONS |= {"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"}
for _name, _dtype in _CONVERSIONS.items():
    RULES[_name] = lambda t, x, dtype=_dtype, **placement: cast(x, dtype)
