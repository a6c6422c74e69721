"""The `param` lines of a program, and the constants that are written in terms of them."""

import re
from collections.abc import Collection, Iterable
from math import sqrt
from typing import Any, NamedTuple

from netdsl.ir.names import Namespace
from netdsl.printer.literals import literal

#: What a value is for. Any other role is the name of an operator's argument.
WIDTH, SIZE, DEPTH, NUMBER, INPUT = "width", "size", "depth", "number", "input"
#: The roles of a tuple with one for each stage.
WIDTHS, DEPTHS = "widths", "depths"
SIZES = (WIDTH, SIZE, "hidden", "groups", "head_dim", "num_embeddings", "max_len")
_LARGEST_FACTOR = 32


class Param(NamedTuple):
    name: str
    value: Any
    #: The roles of the constants that it may stand for.
    roles: tuple[str, ...]


class Params:
    """Of those that are offered, only the ones that the text uses are declared."""

    def __init__(self, offered: Iterable[Param] = (), *, may_add: bool = False) -> None:
        self.offered, self.may_add = list(offered), may_add
        self.used: dict[str, Param] = {}
        #: The names of the whole file, and all that any `def` or loop has taken for its own.
        self.namespace = Namespace(param.name for param in self.offered)
        self.local_names: set[str] = set()
        #: The variable of each long literal.
        self.constants: dict[str, str] = {}

    def text(self, value: Any, role: str, *wishes: str) -> str | None:
        same = [x for x in self.offered if role in x.roles and repr(x.value) == repr(value)]
        if same:
            # An encoder and a decoder of one depth each take their own.
            return self._use(
                min(same, key=lambda x: (x.roles.index(role), role == DEPTH and x.name in self.used))
            )
        if self.may_add and role == DEPTH:
            return self._add(value, role, *wishes, "layers", "depth")
        if self.may_add and role in ("operand", "scale") and type(value) is float:
            return self._root(value, role)
        return self._scaled(value, role) if role in SIZES and type(value) is int else None

    def _root(self, value: float, role: str) -> str | None:
        """Embeddings and scores are scaled by the root of a width."""
        size = round(max(value, 1 / value) ** 2) if 1e-3 < value < 1e3 else 1
        forms = {
            "sqrt({})": sqrt(size),
            "{}**0.5": size**0.5,
            "{}**-0.5": size**-0.5,
            "1 / sqrt({})": 1 / sqrt(size),
        }
        form = next((form for form, number in forms.items() if number == value), None)
        widths = [x for x in self.offered if x.roles[0] == WIDTH and x.value == size and role == "operand"]
        if form and widths:
            return form.format(self._use(widths[0]))
        return form.format(size) if form and len(repr(value)) > 10 else None

    def _scaled(self, value: int, role: str) -> str | None:
        width, heads = (next((x for x in self.offered if x.roles[0] == y), None) for y in (WIDTH, "heads"))
        if width is None or value < 4 or role in ("num_embeddings", "max_len"):
            return None
        if value % width.value == 0 and value <= _LARGEST_FACTOR * width.value:
            factor = value // width.value
            return self._use(width) if factor == 1 else f"{factor} * {self._use(width)}"
        if heads and role != WIDTH and value * heads.value == width.value:
            return f"{self._use(width)} // {self._use(heads)}"
        if role in (WIDTH, "hidden", "groups") and width.value in (2 * value, 4 * value):
            return f"{self._use(width)} // {width.value // value}"
        return None

    def table(self, values: list[Any], role: str, hint: str) -> str | None:
        """A param for the values that a loop goes through, if a user might want others."""
        is_plain = all(type(value) in (int, float, bool, str, tuple, type(None)) for value in values)
        is_setting = role in (DEPTH, WIDTH, "hidden", "heads") or (
            len(values) > 5 and role not in (NUMBER, "flag")
        )
        if not (self.may_add and is_plain and is_setting and len(values) > 1):
            return None
        same = (x for x in self.offered if x.roles[0] == f"{role}s" and x.value == tuple(values))
        if param := next(same, None):
            return self._use(param)
        return self._add(tuple(values), f"{role}s", hint, f"stage_{hint}")

    def constant(self, text: str, hint: str) -> str:
        if text not in self.constants:
            self.constants[text] = self._claim(hint)
        return self.constants[text]

    def _claim(self, *wishes: str) -> str:
        name = Namespace({*self.namespace.taken, *self.local_names}).claim(*wishes)
        self.namespace.taken.add(name)
        return name

    def _add(self, value: Any, role: str, *wishes: str) -> str:
        self.offered.append(Param(self._claim(*wishes), value, (role,)))
        return self._use(self.offered[-1])

    def _use(self, param: Param) -> str:
        self.used[param.name] = param
        return param.name

    def last_layer(self, number: int) -> str:
        """Stands for the number of the last layer until `resolved`, when the depths are known."""
        return f"\1{number}\1"

    def resolved(self, text: str) -> str:
        def last(match: re.Match[str]) -> str:
            for name, value, roles in self.used.values():
                if roles[0] == DEPTH and value - 1 == int(match[1]):
                    return f"max({name} - 1, 1)"
                if roles[0] == DEPTHS and sum(value) - 1 == int(match[1]):
                    return f"(sum({name}) - 1)"
            return match[1]

        return re.sub("\1([0-9]+)\1", last, text)

    def declarations(self) -> dict[str, str]:
        return {x.name: f"param {x.name} = {literal(x.value)}" for x in self.offered if x.name in self.used}

    def with_fixed(self, lines: list[str], fixed: Collection[str]) -> list[str]:
        """A program in which some params are plain variables, or if they only count a loop, numbers."""
        declared = self.declarations()
        head, rest = [line for name, line in declared.items() if name not in fixed], lines[len(declared) :]
        for name in (name for name in declared if name in fixed):
            header, word = f"in range({name}):", re.compile(rf"\b{name}\b")
            if all(line.endswith(header) for line in rest if word.search(line)):
                rest = [line.replace(header, f"in range({self.used[name].value}):") for line in rest]
                # The other lines keep their numbers.
                rest.insert(0, "")
            else:
                head.append(declared[name].removeprefix("param "))
        return [*head, *rest]
