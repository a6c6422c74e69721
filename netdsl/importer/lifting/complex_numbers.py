"""Rules for Fourier transforms, and for complex tensors, which are a real and an imaginary one to us."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from netdsl.importer.lifting.creation import filled
from netdsl.importer.lifting.elementwise import binary
from netdsl.importer.lifting.indexing import getitem, select
from netdsl.importer.lifting.layout import WHOLE, concat, reshaped, stack
from netdsl.importer.lifting.table import RULES, axis_of, lifts
from netdsl.importer.trace import Trace, Untranslatable, Value, substituted, values_in

Parts: TypeAlias = tuple[Value, Value]
#: These act on each part by itself.
_LINEAR = """reshape view flatten unflatten unsqueeze squeeze permute transpose expand getitem setitem narrow
    cat stack roll flip contiguous clone detach cpu sum mean neg add sub""".split()  # noqa: SIM905
#: And these are linear in each of two tensors.
_PRODUCTS = ("mul", "rmul", "matmul", "einsum")


@lifts("complex")
def joined(t: Trace, real: Value, imag: Value) -> Value:
    dtype = "complex128" if real.dtype == "float64" else "complex64"
    return t.add_typed("complex", [(real.shape, dtype)], real, imag).outputs[0]


def parts(x: Value) -> Parts:
    t, node = x.trace, x.node
    if not x.dtype.startswith("complex"):
        return x, filled(t, x.shape, 0, x.dtype)
    if node and node.data is not None:
        return t.add_constant(node.data.real.clone()), t.add_constant(node.data.imag.clone())
    if not node or node.op != "complex":
        raise Untranslatable("the language has no complex tensors")
    return node.args[0], node.args[1]


@lifts("view_as_complex")
def view_as_complex(t: Trace, x: Value) -> Value:
    return joined(t, select(t, x, -1, 0), select(t, x, -1, 1))


@lifts("polar")
def polar(t: Trace, length: Value, angle: Value) -> Value:
    return joined(t, *(binary(t, "*", length, angle.then(name)) for name in ("cos", "sin")))


def complex_rule(name: str, t: Trace, *args: Any, **named: Any) -> Any:
    tensors = list(dict.fromkeys(values_in(args)))
    complexes = [x for x in tensors if x.dtype.startswith("complex")]

    def on(replacements: dict[Value, Value]) -> Any:
        return RULES[name](t, *substituted(list(args), replacements), **named)

    real, imag = parts(complexes[0])
    if name in _LINEAR and all(
        isinstance(each, Value) for each in args if name in ("add", "sub", "setitem") and each is args[-1]
    ):
        floats = [x for x in tensors if x in complexes or x.dtype == real.dtype]
        return joined(t, *(on({x: parts(x)[at] for x in floats}) for at in range(2)))
    if name in (*_PRODUCTS, "div") and len(complexes) == 1 and list(values_in(args)).count(complexes[0]) == 1:
        if name != "div" or args[0] is complexes[0]:
            return joined(t, *(on({complexes[0]: part}) for part in (real, imag)))
    elif name in _PRODUCTS and len(complexes) == 2 == len(list(values_in(args))):
        (left, right), others = complexes, parts(complexes[1])
        (rr, ri), (ir, ii) = ([on({left: a, right: b}) for b in others] for a in (real, imag))
        return joined(t, binary(t, "-", rr, ii), binary(t, "+", ri, ir))
    match name:
        case "real" | "imag":
            return real if name == "real" else imag
        case "view_as_real":
            return stack(t, [real, imag], -1)
        case "abs":
            return stack(t, [real, imag], -1).then("norm", 2.0, dim=(real.rank,))
        case "angle":
            return t.add("atan2", imag, real)
        case "conj":
            return joined(t, real, imag.then("neg"))
        case "to" if not any(isinstance(each, torch.dtype | Value) for each in (*args[1:], *named.values())):
            return args[0]
        case _ if name.startswith("fft_"):
            return RULES[name](t, *args, **named)
    raise Untranslatable(f"the language has no `{name}` of complex tensors")


def _whole_spectrum(t: Trace, x: Value, axis: int, norm: str) -> Parts:
    """That of a real tensor: its second half mirrors the first."""
    real, imag = t.add_node("rfft", x, dim=axis, norm=norm).outputs
    mirrored = [
        getitem(t, part, (*[WHOLE] * axis, slice(1, (x.shape[axis] + 1) // 2))) for part in (real, imag)
    ]
    if 0 in mirrored[0].shape:
        return real, imag
    rest = mirrored[0].then("flip", axis), mirrored[1].then("flip", axis).then("neg")
    # The two halves add up to the length, which is the simpler formula.
    real, imag = (reshaped(concat(t, pair, axis), x.shape) for pair in zip((real, imag), rest, strict=True))
    return real, imag


def _transformed(t: Trace, x: Value, axis: int, norm: str, is_inverse: bool) -> Value:
    """The inverse is the conjugate transform, with the scale on its side."""
    norm = {"backward": "forward", "forward": "backward"}.get(norm, norm) if is_inverse else norm
    a, b = _whole_spectrum(t, parts(x)[0], axis, norm)
    if not x.dtype.startswith("complex"):
        return joined(t, a, b.then("neg") if is_inverse else b)
    c, d = _whole_spectrum(t, parts(x)[1], axis, norm)
    return (
        joined(t, a.then("+", d), c.then("-", b)) if is_inverse else joined(t, a.then("-", d), c.then("+", b))
    )


def _fourier(
    kind: str,
    axes: Any,
    t: Trace,
    x: Value,
    s: Any = None,
    dim: Any = None,
    norm: str | None = None,
    n: Any = None,
) -> Value:
    dims, norm = axes if dim is None else dim, norm or "backward"
    *others, last = [
        axis_of(x, each) for each in ([dims] if isinstance(dims, int) else dims or range(x.rank))
    ]
    given = n if s is None else s
    lengths: Sequence[Any] = [] if given is None else given if isinstance(given, Sequence) else [given]
    is_real = kind in ("rfft", "irfft")
    if any(
        length != x.shape[axis]
        for length, axis in zip(lengths, others + [last] * (not is_real), strict=False)
    ):
        raise Untranslatable("a complex transform keeps the length of its axis")
    length = lengths[-1] if lengths else None
    if kind == "rfft":
        x = joined(t, *t.add_node("rfft", x, length, last, norm).outputs)
    for axis in others if is_real else [*others, last]:
        x = _transformed(t, x, axis, norm, kind.startswith("i"))
    return t.add("irfft", *parts(x), length, last, norm) if kind == "irfft" else x


for _kind in ("fft", "ifft", "rfft", "irfft"):
    for _suffix, _axes in {"": -1, "2": (-2, -1), "n": None}.items():
        RULES[f"fft_{_kind}{_suffix}"] = partial(_fourier, _kind, _axes)
