"""Prints a layer's template as Python."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from netdsl.codegen.library import Library
from netdsl.ir.nodes import Operation
from netdsl.operators.lowering import ANY, ATOM, SIGN, Lowering, precedences
from netdsl.operators.templates import Hole, Slot


class Use(NamedTuple):
    """One of a call's inputs, in a place that needs an expression of at least this precedence."""

    slot: int
    precedence: int = ANY


class Member(NamedTuple):
    """A submodule of `self`, and a word for one of its kind."""

    #: Its place among the call's `analysis.repeats.modules`.
    number: int
    name: str
    run: int | None
    kind: str


Part: TypeAlias = str | Use | Member


class Code(NamedTuple):
    """An expression whose tensors have no variables yet."""

    parts: list[Part]
    precedence: int = ATOM

    def at(self, precedence: int) -> list[Part]:
        if len(self.parts) == 1 and isinstance(only := self.parts[0], Use):
            return [Use(only.slot, precedence)]
        return self.parts if self.precedence >= precedence else ["(", *self.parts, ")"]

    def __str__(self) -> str:
        return "".join(map(str, self.parts))


def literal(value: Any) -> str:
    """A plain value as Python. Nothing else may turn a program's value into generated text."""
    if isinstance(value, str):
        return '"' + value.encode("unicode_escape").decode("ascii").replace('"', '\\"') + '"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or isinstance(value, int | float):
        return repr(value).replace("e-0", "e-")
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    raise TypeError(f"a {type(value).__name__} cannot be written into generated code")


def constant(value: Any) -> Code:
    text = literal(value)
    return Code([text], SIGN if text[0] == "-" else ATOM)


def joined(items: Iterable[list[Part]], separator: str = ", ") -> list[Part]:
    return [part for item in items for part in (separator, *item)][1:]


def called(function: list[Part], arguments: Iterable[list[Part]]) -> Code:
    return Code([*function, "(", *joined(arguments), ")"])


def port_arguments(operation: Operation) -> dict[int, list[Part]]:
    """By slot, the tensors that a layer's module is called with: in port order, optional ones by name."""
    return {
        slot: [f"{port.name}=", Use(slot)] if port.optional else [Use(slot)]
        for port in operation.operator.declared.inputs
        for slot, name in enumerate(operation.ports)
        if name.partition("[")[0] == port.name
    }


class CallSite(NamedTuple):
    """Where `forward` runs a layer."""

    #: The layer's submodule, and what gives the tensors to call it with.
    module: list[Part]
    arguments: Callable[[], list[list[Part]]]
    #: The variable that holds the cache, if there is one.
    cache: str | None


class Printer(NamedTuple):
    library: Library
    #: The folder that the operator's file names are relative to.
    folder: str
    #: The code for a hole, given the keyword that it is the value of.
    fill: Callable[[Hole, str | None], Code]
    #: None when printing the constructor.
    site: CallSite | None = None

    def print(self, code: Any, keyword: str | None = None) -> Code:
        if isinstance(code, Slot):
            return Code([Use(code.slot)])
        if isinstance(code, Hole):
            return self.fill(code, keyword)
        if self.site and code.form in ("new", "with_cache"):
            cache: list[list[Part]] = [[f"cache={self.site.cache}"]] if code.form == "with_cache" else []
            return called(self.site.module, self.site.arguments() + cache)
        if self.site and code.form in ("uncalled", "cache"):
            return Code(self.site.module if code.form == "uncalled" else [str(self.site.cache)])
        if code.form in ("new", "call", "reference"):
            name: list[Part] = [self.library.name(code.target, self.folder)]
            return Code(name) if code.form == "reference" else called(name, self._arguments(code, code.args))
        if code.form == "called_with":
            return called(self.print(code.args[0]).parts, self._arguments(code, code.args[1:]))
        if code.form == "literal":
            return Code([code.target])
        if code.form == "method":
            return called(
                [*self.print(code.args[0]).at(ATOM), f".{code.target}"], self._arguments(code, code.args[1:])
            )
        items = [Code([]) if arg is None else self.print(arg) for arg in code.args]
        if code.form == "infix":
            level, left, right = precedences(code.target)
            return Code([*items[0].at(left), f" {code.target} ", *items[1].at(right)], level)
        if code.form == "negate":
            return Code([code.target, *items[0].at(ATOM)], SIGN)
        if code.form == "subscript":
            return Code([*items[0].at(ATOM), "[", *joined(item.parts for item in items[1:]), "]"])
        if code.form == "slice":
            return Code(joined((item.parts for item in items[: 3 if items[2].parts else 2]), ":"))
        inner = joined(item.parts for item in items)
        return Code(
            ["[", *inner, "]"] if code.form == "list" else ["(", *inner, "," * (len(items) == 1), ")"]
        )

    def _arguments(self, code: Lowering, positional: tuple[Any, ...]) -> list[list[Part]]:
        arguments = [self.print(arg).parts for arg in positional]
        defaults = self.library.defaults(code.target, self.folder) if code.form in ("new", "call") else {}
        for keyword, value in code.keywords:
            printed = self.print(value, keyword)
            known = (value.default if isinstance(value, Hole) else ()) or (
                [defaults[keyword]] if keyword in defaults else ()
            )
            if not any(printed.parts == [text] for default in known for text in _spellings(default)):
                arguments.append([f"{keyword}=", *printed.parts])
        return arguments


def _spellings(default: Any) -> list[str]:
    is_whole = type(default) in (int, float) and math.isfinite(default) and default == int(default)
    return [literal(int(default)), literal(float(default))] if is_whole else [literal(default)]
