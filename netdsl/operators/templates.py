"""Separates the structure of a layer's torch code from the plain values in it.

Layers with the same structure are the same code but for those values, so their blocks can be one class.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from netdsl.operators.lowering import Lowering, Port, Target, Unless


class Slot(NamedTuple):
    """Stands for one of the layer's input tensors."""

    slot: int


class Hole(NamedTuple):
    """Stands for a plain value. `default` holds the value, if any, at which its keyword is left out."""

    number: int
    in_constructor: bool
    default: tuple[Any, ...] = ()


class Template(NamedTuple):
    #: A lowering with slots and holes for leaves. Tuples, lists and slices are forms of their own.
    code: Any
    holes: list[Hole]
    values: list[Any]
    #: The part of `code` that constructs the layer's submodule, if it has one.
    module: Lowering | None

    @property
    def constructor_values(self) -> list[Any]:
        return [value for hole, value in zip(self.holes, self.values, strict=True) if hole.in_constructor]


def template_of(lowering: Lowering | Port, substitutes: Mapping[Target, Target] | None = None) -> Template:
    holes: list[Hole] = []
    values: list[Any] = []
    modules: list[Lowering] = []

    def hole(value: Any, in_constructor: bool, *default: Any) -> Hole:
        holes.append(Hole(len(holes), in_constructor, default))
        values.append(value)
        return holes[-1]

    def visit(part: Any, in_constructor: bool) -> Any:
        if isinstance(part, Port):
            return Slot(part.slot)
        if isinstance(part, Unless):
            if _is_plain(part.value):
                return hole(part.value, in_constructor, part.default)
            return visit(part.value, in_constructor)
        if isinstance(part, Lowering):
            inside = in_constructor or part.form == "new"
            args = tuple([visit(arg, inside) for arg in part.args])
            keywords = tuple([(keyword, visit(value, inside)) for keyword, value in part.keywords])
            code = Lowering(part.form, (substitutes or {}).get(part.target, part.target), args, keywords)
            if inside and not in_constructor:
                modules.append(code)
            return code
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            return Lowering(
                "slice", "", tuple([b if b is None else visit(b, in_constructor) for b in bounds])
            )
        if isinstance(part, tuple | list) and not (in_constructor and _is_plain(part)):
            form = "list" if isinstance(part, list) else "tuple"
            return Lowering(form, "", tuple([visit(item, in_constructor) for item in part]))
        return hole(part, in_constructor)

    code = visit(lowering, False)
    if len(modules) > 1:
        raise ValueError("a layer has at most one submodule")
    return Template(code, holes, values, modules[0] if modules else None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, Lowering | Port):
        return False
    return not isinstance(value, tuple | list) or all(map(_is_plain, value))
