"""Rules for reductions, scans and products."""

import string
from functools import partial
from typing import Any

import torch.nn.functional as F

from netdsl.importer.lifting.elementwise import binary, clamp, extreme
from netdsl.importer.lifting.layout import broadcast_tensors, flatten, reshaped, unsqueeze
from netdsl.importer.lifting.promotion import as_float
from netdsl.importer.lifting.table import RULES, axes_of, axis_of, cast, fixed, lifts, listed, require_equal
from netdsl.importer.trace import Trace, Untranslatable, Value, is_float


def _reduction(
    name: str, t: Trace, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if name in ("any", "all"):
        dtype = bool
    elif name == "sum" and not is_float(x):
        dtype = dtype or int
    x = as_float(x) if name == "logsumexp" else cast(x, dtype)
    return x.then(name, dim=axes_of(x, dim), keepdim=bool(keepdim)) if x.rank else x


for _name in ("sum", "mean", "amax", "amin", "any", "all", "logsumexp"):
    RULES[_name] = partial(_reduction, _name)


def _along_one(name: str, t: Trace, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = cast(x, int) if x.dtype == "bool" else x
    if dim is None:
        return reshaped(flatten(t, x).then(name, dim=0), (1,) * x.rank if keepdim else ())
    return x.then(name, dim=axis_of(x, dim), keepdim=keepdim)


for _name in ("argmax", "argmin", "prod"):
    RULES[_name] = partial(_along_one, _name)


def _greatest(end: str, t: Trace, x: Value, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    """`max` and `min` have three meanings."""
    if isinstance(dim, Value) or other is not None:
        return extreme(f"{end}imum", t, x, other or dim)
    values = _reduction(
        {"max": "any", "min": "all"}[end] if x.dtype == "bool" else f"a{end}", t, x, dim, keepdim
    )
    return values if dim is None else [values, _along_one(f"arg{end}", t, x, dim, keepdim)]


RULES["max"], RULES["min"] = partial(_greatest, "max"), partial(_greatest, "min")


def _spread(
    name: str,
    t: Trace,
    x: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> Value:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    correction = int(unbiased) if correction is None else correction
    return x.then(name, dim=axes_of(x, dim), keepdim=keepdim, correction=correction)


def _spread_and_mean(name: str, t: Trace, x: Value, *args: Any, **named: Any) -> list[Value]:
    spread = _spread(name, t, x, *args, **named)
    assert spread.node
    return [spread, x.then("mean", dim=spread.node.keywords["dim"], keepdim=spread.node.keywords["keepdim"])]


for _name in ("var", "std"):
    RULES[_name], RULES[f"{_name}_mean"] = partial(_spread, _name), partial(_spread_and_mean, _name)


@lifts("vector_norm")
def vector_norm(
    t: Trace, x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if ord == float("inf"):
        return _reduction("amax", t, cast(x, dtype).then("abs"), dim, keepdim)
    return cast(x, dtype).then("norm", float(ord), dim=axes_of(x, dim), keepdim=keepdim)


@lifts("norm")
def norm(
    t: Trace, x: Value, ord: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if ord not in (None, "fro") and len(axes_of(x, dim)) != 1:
        raise Untranslatable("the language has no matrix norms")
    return vector_norm(t, x, 2 if ord in (None, "fro") else ord, dim, keepdim, dtype)


@lifts(F.normalize)
def normalize(t: Trace, x: Value, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Value:
    if p == 2 and isinstance(dim, int) and eps > 0:
        return x.then("l2_norm", dim=axis_of(x, dim), eps=eps)
    return binary(t, "/", x, clamp(t, vector_norm(t, x, p, dim, True), eps))


@lifts("cosine_similarity")
def cosine_similarity(t: Trace, x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    left, right = (normalize(t, x, 2, dim, eps) for x in broadcast_tensors(t, [x1, x2]))
    return _reduction("sum", t, binary(t, "*", left, right), dim)


@lifts("pairwise_distance")
def pairwise_distance(
    t: Trace, x1: Value, x2: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    return vector_norm(t, binary(t, "+", binary(t, "-", x1, x2), eps), p, -1, keepdim)


@lifts("cdist")
def cdist(t: Trace, x1: Value, x2: Value, p: float = 2, compute_mode: Any = None) -> Value:
    return vector_norm(t, binary(t, "-", unsqueeze(t, x1, -2), unsqueeze(t, x2, -3)), p, -1)


def _scan(name: str, t: Trace, x: Value, dim: int, dtype: Any = None) -> Value:
    return cast(x, dtype or (None if is_float(x) else int)).then(name, dim=axis_of(x, dim))


for _name in ("cumsum", "cumprod", "softmax", "log_softmax"):
    RULES[_name] = partial(_scan, _name)


@lifts("topk")
def topk(t: Trace, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return t.add_node("topk", x, fixed(t, k), dim=axis_of(x, dim), largest=largest).outputs


@lifts("sort")
def sort(t: Trace, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Value]:
    return t.add_node("sort", x, dim=axis_of(x, dim), descending=descending).outputs


@lifts("argsort")
def argsort(t: Trace, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Value:
    return x.then("argsort", dim=axis_of(x, dim), descending=descending)


for _name in ("tril", "triu"):
    RULES[_name] = lambda t, x, diagonal=0, name=_name: x.then(name, fixed(t, diagonal))


@lifts("matmul mm bmm mv dot")
def matmul(t: Trace, x: Value, other: Any = None, mat2: Any = None) -> Value:
    return t.add("@", x, other or mat2)


@lifts("outer ger")
def outer(t: Trace, x: Value, vec2: Value) -> Value:
    return binary(t, "*", unsqueeze(t, x, 1), vec2)


@lifts("addmm baddbmm")
def addmm(t: Trace, x: Value, batch1: Value, batch2: Value, beta: float = 1, alpha: float = 1) -> Value:
    result = t.add("@", batch1, batch2)
    result = result if alpha == 1 else binary(t, "*", result, alpha)
    return result if beta == 0 else binary(t, "+", result, x if beta == 1 else binary(t, "*", x, beta))


@lifts("einsum")
def einsum(t: Trace, equation: str, *operands: Any, path: Any = None) -> Value:
    """With the result and `...` spelt out, and without the axes that stretch."""
    tensors = list(listed(operands))
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." * ("..." in left) + "".join(
            sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        )
    terms = left.split(",")
    counts = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, tensors, strict=True)]
    hidden = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(counts)]
    terms = [
        term.replace("...", hidden[len(hidden) - count :]) for term, count in zip(terms, counts, strict=True)
    ]
    axes = [list(zip(term, x.shape, strict=True)) for term, x in zip(terms, tensors, strict=True)]
    lengths = {letter: size for pairs in axes for letter, size in pairs if size != 1}
    for at, pairs in enumerate(axes):
        kept = [(letter, size) for letter, size in pairs if size != 1 or letter not in lengths]
        for letter, size in kept:
            require_equal(t, size, lengths.get(letter, 1))
        terms[at], tensors[at] = (
            "".join(pair[0] for pair in kept),
            reshaped(tensors[at], [pair[1] for pair in kept]),
        )
    return t.add("einsum", *tensors, f"{','.join(terms)}->{result.replace('...', hidden)}")
