"""Writes the tables that a module holds as formulas, where their values have one."""

from collections.abc import Iterator
from itertools import combinations
from math import isqrt, prod

import torch
from torch import Tensor

from netdsl.importer.lifting.creation import filled
from netdsl.importer.lifting.layout import concat, expanded, reshaped
from netdsl.importer.lifting.table import cast, element
from netdsl.importer.rewriting import Readers, rewrite
from netdsl.importer.trace import Node, Note, Stored, Trace, Untranslatable, Value
from netdsl.shapes.dims import show_shape

#: A table of so few numbers is listed, whatever its formula.
_SHORT = 6
#: With more than this, a buffer without a formula comes from the checkpoint.
_LONGEST_LISTED = 256
#: A constant that is no buffer can only be written out.
_LONGEST_WRITTEN = 100_000


def spell_constants(trace: Trace) -> None:
    rewrite(trace, _spelt)


def _spelt(node: Node, readers: Readers) -> Value | None:
    if node.data is None:
        return None
    (old,), data = node.outputs, node.data.detach().cpu() if not node.data.is_meta else node.data
    trace = old.trace
    key = (
        node.weights[""].key
        if node.weights
        else next((k for k, x in trace.tensors.items() if x is node.data), None)
    )
    value = None if data.is_meta else _formula(trace, data)
    if value is None and key is not None:
        dtype = {} if old.dtype == trace.dtype else {"dtype": old.dtype}
        source = "weights=" if node.weights else "weights=module"
        note = Note(f"The values of the buffer `{key}` are not in this file. Build with `{source}`.")
        trace.notes += [] if note in trace.notes else [note]
        return trace.add_layer("buffer", {"": Stored(key)}, shape=old.shape, **dtype)
    if value is None and data.numel() > _LONGEST_WRITTEN:
        raise Untranslatable(
            f"a constant of shape {show_shape(old.shape)} is too long to write out; "
            "keep it with `register_buffer`, so that it can come from `weights=`"
        )
    value = cast(value or _listed(trace, data), old.dtype)
    if not node.weights:
        return value
    is_listed = value.node and value.op == "tensor"
    start = value.node.args[0] if is_listed and value.node else value
    buffer = trace.add_typed("buffer", [(old.shape, old.dtype)], start)
    buffer.own(node.weights)
    return buffer.outputs[0]


def _listed(trace: Trace, data: Tensor) -> Value:
    if not data.is_floating_point():
        return trace.add("tensor", data.tolist())
    # numpy prints the fewest digits that give the same float32.
    exact = data.numpy() if data.dtype is torch.float64 else data.float().numpy().astype(str).astype(float)
    value = trace.add("tensor", torch.as_tensor(exact).nan_to_num(posinf=0, neginf=0).tolist())
    for end in (float("inf"), float("-inf")):
        if (data == end).any():
            value = value.then("masked_fill", _listed(trace, data == end), element(end))
    return value


def _formula(trace: Trace, data: Tensor) -> Value | None:
    """None if it would take a long list."""
    if data.numel() > 1 and (data == data.flatten()[0]).all():
        return filled(trace, tuple(data.shape), _listed_number(data.flatten()[0]), _dtype(trace, data))
    if data.numel() == 1 or (data.numel() <= _SHORT and data.ndim <= 2):
        return _listed(trace, data)
    core = data
    for axis in range(data.ndim):
        core = core.narrow(axis, 0, 1) if (core == core.narrow(axis, 0, 1)).all() else core
    if core.squeeze().shape != data.shape:
        inner = _formula(trace, core.squeeze())
        return inner and expanded(reshaped(inner, core.shape), data.shape)
    found = next(
        filter(None, (each(trace, data) for each in (_progression, _triangle, _sinusoids, _distances, _sum))),
        None,
    )
    return found or (_listed(trace, data) if data.numel() <= _LONGEST_LISTED else _bordered(trace, data))


def _dtype(trace: Trace, data: Tensor) -> str:
    return trace.dtype if data.is_floating_point() else "bool" if data.dtype is torch.bool else "int64"


def _listed_number(number: Tensor) -> float:
    return float(str(number.numpy())) if number.dtype is torch.float32 else number.item()


def _progression(trace: Trace, data: Tensor) -> Value | None:
    """Equal steps, or equal ratios as in the frequencies of a position encoding."""
    if data.ndim != 1 or data.dtype is torch.bool or not data.isfinite().all():
        return None
    count, wide = len(data), data.double()
    first, step = float(wide[0]), float(wide[1] - wide[0])
    if first.is_integer() and step.is_integer() and (wide.diff() == step).all():
        end = int(first + count * step)
        bounds = (int(first), end, int(step))[0 if first or step != 1 else 1 : 3 if step != 1 else 2]
        return cast(trace.add("arange", *bounds), _dtype(trace, data))
    if not data.is_floating_point() or first != 1 or (data <= 0).any():
        return None
    base = float(f"{wide[-1].item() ** (-count / (count - 1)):.5g}")
    if not torch.allclose(base ** -(torch.arange(count).double() / count), wide, rtol=2e-6, atol=0):
        return None
    return trace.add("**", base, cast(trace.add("arange", count), trace.dtype).then("/", -count))


def _triangle(trace: Trace, data: Tensor) -> Value | None:
    """One value up to a diagonal, and another beyond it."""
    if data.ndim != 2:
        return None
    low, high = data[-1, 0], data[0, -1]
    diagonal = int((data[0] == low).sum()) - 1 if data[0, 0] == low else -int((data[:, 0] != low).sum())
    if not torch.equal(data, torch.where(torch.ones_like(data, dtype=torch.bool).tril(diagonal), low, high)):
        return None
    if high == 0 or low == 0:
        name, offset, fill = ("tril", diagonal, low) if high == 0 else ("triu", diagonal + 1, high)
        return filled(trace, tuple(data.shape), _listed_number(fill), _dtype(trace, data)).then(name, offset)
    below = filled(trace, tuple(data.shape), True, "bool").then("tril", diagonal)
    return trace.add("where", below, element(_listed_number(low)), element(_listed_number(high)))


def _sinusoids(trace: Trace, data: Tensor) -> Value | None:
    """The position table of the first transformer, with sines and cosines in turns or in halves."""
    if data.ndim != 2 or not data.is_floating_point() or data.shape[1] % 2 or data.shape[1] < 4:
        return None
    length, half = data.shape[0], data.shape[1] // 2
    for is_in_turns in (True, False):
        sines, cosines = (data[:, 0::2], data[:, 1::2]) if is_in_turns else data.chunk(2, 1)
        rates = _progression(trace, torch.atan2(sines[1], cosines[1]).index_fill(0, torch.tensor(0), 1.0))
        angles = torch.arange(length).double()[:, None] * torch.atan2(sines[1], cosines[1]).double()
        # In float32 an angle is rounded in proportion to its size.
        errors = torch.maximum((angles.sin() - sines).abs(), (angles.cos() - cosines).abs())
        if rates and (errors <= 1e-6 + 5e-7 * angles).all() and abs(angles[1, 0] - 1) < 1e-6:
            turned = reshaped(cast(trace.add("arange", length), trace.dtype), (length, 1)).then("*", rates)
            parts = [turned.then("sin"), turned.then("cos")]
            return (
                reshaped(trace.add("stack", *parts, axis=2), (length, 2 * half))
                if is_in_turns
                else concat(trace, parts, 1)
            )
    return None


def _distances(trace: Trace, data: Tensor) -> Value | None:
    """A multiple of how far each position is from each other one. The rows may skip positions."""
    if data.ndim != 2 or data.is_floating_point() or data.dtype is torch.bool or data[0, 1] <= 0:
        return None
    (rows, columns), factor = data.shape, int(data[0, 1])
    step = int(data[1, 0]) // factor
    if step < 1 or not torch.equal(
        data.long(), (torch.arange(rows)[:, None] * step - torch.arange(columns)).abs() * factor
    ):
        return None
    starts = trace.add("arange", *((rows,) if step == 1 else (0, rows * step, step)))
    distances = reshaped(starts, (rows, 1)).then("-", trace.add("arange", columns)).then("abs")
    return distances if factor == 1 else distances.then("*", factor)


def _splits(shape: torch.Size) -> Iterator[tuple[int, ...]]:
    """The table as it is, and with its axes taken for the rows and columns of grids."""
    yield tuple(shape)
    if len(shape) == 1:
        yield from ((shape[0] // n, n) for n in range(2, min(shape[0], 4096)) if shape[0] % n == 0)
    if len(shape) == 2 and all(isqrt(size) ** 2 == size for size in shape):
        yield tuple(isqrt(size) for size in shape for _ in range(2))


def _sum(trace: Trace, data: Tensor) -> Value | None:
    """Ints that are one table over some axes plus another over the rest, as relative positions are."""
    if data.is_floating_point() or data.dtype is torch.bool:
        return None
    for shape in _splits(data.shape):
        table = data.reshape(shape)
        for axes in (
            each for count in range(1, len(shape) // 2 + 1) for each in combinations(range(len(shape)), count)
        ):
            first = table[tuple(slice(None if axis in axes else 1) for axis in range(len(shape)))]
            second = (table - first)[tuple(slice(1 if axis in axes else None) for axis in range(len(shape)))]
            if max(first.numel(), second.numel()) < data.numel() and torch.equal(first + second, table):
                parts = [_formula(trace, part.squeeze()) for part in (first, second)]
                if parts[0] and parts[1]:
                    total = reshaped(parts[0], first.shape).then("+", reshaped(parts[1], second.shape))
                    return reshaped(total, data.shape)
    return None


def _bordered(trace: Trace, data: Tensor) -> Value | None:
    """A table whose first row and column are for a class token."""
    if data.ndim != 2 or data.is_floating_point() or isqrt(prod(data[1:, 1:].shape)) != len(data) - 1:
        return None
    inner = _sum(trace, data[1:, 1:])
    top, left = (inner and _formula(trace, part) for part in (data[:1, 1:], data[:, :1]))
    return concat(trace, [left, concat(trace, [top, inner], 0)], 1) if inner and top and left else None
