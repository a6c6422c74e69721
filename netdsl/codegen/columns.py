"""Decides where a class gets each value from. A column holds one value for each call that the class serves.

A value that is the same in all calls is a literal. One that differs becomes a constructor parameter, unless
it can be read off a tensor's shape. One that only the caller knows at run time is passed to `forward`.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from netdsl.codegen.printing import Code, Use, constant
from netdsl.ir.names import Namespace, identifier
from netdsl.ir.nodes import Block, Call, Value
from netdsl.operators.lowering import ATOM, PRODUCT, SUM
from netdsl.shapes.dims import Poly, product, show, symbol

Column = Sequence[Any]
#: For the sizes that an axis has in every call: the number of its tensor, and of the axis.
_Axes = dict[tuple[Any, ...], tuple[int, int]]


class Parameter(NamedTuple):
    name: str
    values: dict[Block, Any]

    @property
    def declaration(self) -> str:
        kinds = {"int" if isinstance(value, Poly) else type(value).__name__ for value in self.values.values()}
        names = sorted(kinds - {"NoneType"}) + (["None"] if "NoneType" in kinds else [])
        return f"{self.name}: {' | '.join(names)}"


def _key(column: Column) -> tuple[str, ...]:
    # By text, as 1, 1.0 and True are equal but are not the same argument.
    return tuple(map(repr, column))


class Columns:
    def __init__(
        self,
        blocks: list[Block],
        is_shared: bool,
        init: Namespace,
        forward: Namespace,
        tensors: Mapping[Value, str],
        optional: Container[Value],
    ) -> None:
        """The `optional` tensors may be None, and so have no shape to read."""
        self.blocks, self.is_shared, self.init, self.forward = blocks, is_shared, init, forward
        self.tensors, self.optional = tensors, optional
        self.constructor: dict[tuple[str, ...], Parameter] = {}
        self.passed: dict[tuple[str, ...], Parameter] = {}
        #: The constructor parameters that `forward` reads, and the sizes that it reads first of all.
        self.stored: dict[str, None] = {}
        self.sizes: dict[str, str] = {}
        #: For the whole network: the variable for a free dimension, read off the inputs on first use.
        self.free_variables: Callable[[str], str] | None = None

        self._multiples: dict[tuple[str, ...], str] = {}
        plain = (int, float, str, bool)
        self._arguments = {
            name: [block.arguments.get(name) for block in blocks]
            for name in blocks[0].arguments
            if all(type(block.arguments.get(name)) in plain for block in blocks)
        }

    def in_constructor(self, column: Column, hint: str) -> Code:
        key = _key(column)
        if len(set(key)) == 1:
            return constant(column[0])
        if name := self._argument_with(column):
            return Code([self._parameter(column, name)])
        if key not in self.constructor and all(type(value) is int for value in column):
            for name, values in self._arguments.items():
                factor = column[0] // values[0] if type(values[0]) is int and values[0] > 2 else 0
                if factor > 1 and all(
                    type(v) is int and v * factor == c for v, c in zip(values, column, strict=True)
                ):
                    self._multiples[key] = f"{factor} * {self._parameter(values, name)}"
                    return Code([self._multiples[key]], PRODUCT)
        return Code([self._parameter(column, hint)])

    def _argument_with(self, column: Column) -> str | None:
        """The parameter of the program's block that had these values."""
        return next((name for name, values in self._arguments.items() if _key(values) == _key(column)), None)

    def _parameter(self, column: Column, hint: str) -> str:
        key = _key(column)
        if key not in self.constructor:
            name = self.init.claim(identifier(hint, "size"))
            self.constructor[key] = Parameter(name, dict(zip(self.blocks, column, strict=True)))
        return self.constructor[key].name

    def in_forward(self, column: Column, hint: str, calls: Sequence[Call]) -> Code:
        is_symbolic = any(isinstance(value, Poly) for value in column)
        if not is_symbolic and len(set(_key(column))) == 1:
            return constant(column[0])
        if self.free_variables:
            variables = {name: self.free_variables(name) for name in sorted(column[0].symbols)}
            return _formula(column[0], variables)
        if all(type(value) in (int, Poly) for value in column) and (code := self._from_shapes(column, calls)):
            return code
        if is_symbolic or self.is_shared:
            key = _key(column)
            if key not in self.passed:
                name = self.forward.claim(identifier(hint, "size"))
                self.passed[key] = Parameter(name, dict(zip(self.blocks, column, strict=True)))
            return Code([self.passed[key].name])
        name = self._parameter(column, self._argument_with(column) or hint)
        self.stored[name] = None
        return Code([f"self.{name}"])

    def _from_shapes(self, column: Column, calls: Sequence[Call]) -> Code | None:
        if len({len(block.parameters) for block in self.blocks}) > 1:
            return None  # Some calls leave out an input, so the slots do not line up.
        own = _axes([call.inputs for call in calls], self.optional)
        if found := own.get(tuple(column)):
            return Code([Use(found[0], ATOM), f".shape[{found[1]}]"])
        outer = _axes([block.parameters for block in self.blocks], self.optional)
        if tuple(column) in outer:
            return Code([self._size(outer, tuple(column))])
        if isinstance(dim := column[0], Poly) and len(set(column)) == 1:
            plain = {name: (symbol(name),) * len(column) for name in sorted(dim.symbols)}
            if all(sizes in outer for sizes in plain.values()):
                return _formula(dim, {name: self._size(outer, sizes) for name, sizes in plain.items()})
        symbolic = [sizes for sizes in outer if any(isinstance(size, Poly) for size in sizes)]
        for pair in combinations(symbolic, 2):
            if list(map(product, zip(*pair, strict=True))) == list(column):
                return Code([" * ".join(self._size(outer, sizes) for sizes in pair)], PRODUCT)
        return None

    def _size(self, axes: _Axes, sizes: tuple[Any, ...]) -> str:
        slot, axis = axes[sizes]
        reading = f"{self.tensors[self.blocks[0].parameters[slot]]}.shape[{axis}]"
        if reading not in self.sizes:
            is_named = len(set(sizes)) == 1 and str(sizes[0]).isidentifier()
            self.sizes[reading] = self.forward.claim(
                identifier(str(sizes[0]), "size") if is_named else f"size{axis}"
            )
        return self.sizes[reading]

    def name_for(self, column: Column) -> str:
        """For a shape comment."""
        if len(set(column)) == 1:
            return str(column[0])
        parameter = self.constructor.get(_key(column))
        return parameter.name if parameter else self._multiples.get(_key(column), "_")


def _formula(dim: Poly, names: Mapping[str, str]) -> Code:
    text = show(dim, names)
    return Code([text], ATOM if text.isidentifier() else SUM)


def _axes(tensors_by_call: list[tuple[Value, ...]], optional: Container[Value]) -> _Axes:
    axes: _Axes = {}
    for slot, tensors in enumerate(zip(*tensors_by_call, strict=True)):
        for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=False)):
            if tensors[0] not in optional:
                axes.setdefault(sizes, (slot, axis))
    return axes
