"""Declares the modules that could not be translated, by the shapes that their calls had."""

from itertools import count

from netdsl.importer.trace import Node, Untranslatable, Value
from netdsl.ir.names import Namespace, identifier
from netdsl.operators.extern import Extern, Signature
from netdsl.shapes.dims import Dim, Poly, symbol, symbols_of

#: What one axis was in each call.
_Sizes = tuple[Dim, ...]


def declaration(name: str, calls: list[Node], dtype: str) -> str:
    """Sizes that are formulas, or differ between the calls, become dimensions of the declaration's own."""
    inputs = [_axes(values) for values in zip(*(call.inputs for call in calls), strict=True)]
    outputs = [_axes(values) for values in zip(*(call.outputs for call in calls), strict=True)]
    symbols: dict[_Sizes, Dim] = {}
    used = {each for axes in inputs for sizes in axes if _is_plain(sizes) for each in symbols_of(sizes[0])}
    fresh = (each for number in count(1) if (each := f"N{number}") not in used)
    for sizes in (sizes for axes in inputs for sizes in axes if sizes not in symbols):
        symbols[sizes] = sizes[0] if _is_plain(sizes) else symbol(next(fresh))

    def size_of(sizes: _Sizes) -> Dim:
        if sizes in symbols:
            return symbols[sizes]
        if len(set(sizes)) == 1 and symbols_of(sizes[0]) <= used:
            return sizes[0]
        for known, base in symbols.items():
            for factor in range(2, 33):
                if tuple([size * factor for size in known]) == sizes:
                    return base * factor
                for rounding in (0, factor - 1):
                    if tuple([(size + rounding) // factor for size in known]) == sizes:
                        return (base + rounding) // factor
        raise Untranslatable(f"the size {sizes[0]} that `{name}` gives does not follow from its inputs")

    def signature(value: Value, axes: list[_Sizes]) -> Signature:
        return Signature(None if value.dtype == dtype else value.dtype, tuple(map(size_of, axes)))

    first, names = calls[0], Namespace()
    labels = {value: label for label, value in first.call.arguments.items()}
    ports = {
        names.claim(identifier(labels.get(value, "x")).lower()): signature(value, axes)
        for value, axes in zip(first.inputs, inputs, strict=True)
    }
    return Extern(name, ports, list(map(signature, first.outputs, outputs))).declaration


def _axes(values: tuple[Value, ...]) -> list[_Sizes]:
    return list(zip(*(value.shape for value in values), strict=True))


def _is_plain(sizes: _Sizes) -> bool:
    return len(set(sizes)) == 1 and (not isinstance(sizes[0], Poly) or bool(sizes[0].lone_symbol))
