"""Writes the attributes that hold layers. The dots in a layer's name become containers."""

import keyword
from collections.abc import Container, Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from netdsl.codegen.library import Library, support
from netdsl.codegen.printing import literal
from netdsl.ir.names import RUN, Namespace, labelled

_SHORTEST_LOOP = 3


def attribute(path: str, index: str = "", modules: Container[str] = ()) -> str:
    """The code that reads a path from `self`. `index` stands for `RUN`, and `modules` are no containers."""
    code, seen = "self", ""
    for part in path.split("."):
        if _is_plain(part):
            code += f".{part}"
        elif seen and seen[:-1] not in modules:
            code += f"[{_key(part, index)}]"
        else:
            code = f"getattr({code}, {_name(part, index)})"
        seen += f"{part}."
    return code


def assignment(path: str, value: str, index: str = "", modules: Container[str] = ()) -> str:
    owner, _, name = path.rpartition(".")
    target = attribute(owner, index, modules) if owner else "self"
    if _is_plain(name):
        return f"{target}.{name} = {value}"
    return f"setattr({target}, {_name(name, index)}, {value})"


def _is_plain(part: str) -> bool:
    return part.isidentifier() and part.isascii() and not keyword.iskeyword(part)


def _name(part: str, index: str) -> str:
    if RUN not in part:
        return literal(part)
    return f"str({index})" if part == RUN else "f" + literal(part).replace(RUN, f"{{{index}}}")


def _key(part: str, index: str) -> str:
    if part == RUN:
        return index
    return part if part.isdecimal() and str(int(part)) == part else _name(part, index)


class Held(NamedTuple):
    """What a class holds under one name."""

    name: str
    run: int | None
    #: None for a layer that is a function call.
    code: str | None
    #: The class of a list of these: one of torch's, or one in `support.py`.
    list_class: str


class _Node:
    """A layer, or a container. `pattern` is its key with `RUN` in place of its `number`, if it has one."""

    def __init__(self, pattern: str, number: int | None) -> None:
        self.pattern, self.number = pattern, number
        self.held: Held | None = None
        self.children: dict[str, _Node] = {}


class Constructor:
    def __init__(self, library: Library, namespace: Namespace) -> None:
        self.library, self.namespace = library, namespace
        #: What the class of a container that is no list is called, once there is one.
        self._group: str | None = None
        self._index: str | None = None

    @property
    def index(self) -> str:
        self._index = self._index or self.namespace.claim("i")
        return self._index

    def lines(self, members: Iterable[Held]) -> list[str]:
        root = _Node("", None)
        for held in members:
            node, patterns = root, labelled(held.name, None if held.run is None else RUN).split(".")
            for pattern in patterns:
                key = pattern.replace(RUN, str(held.run))
                if key not in node.children:
                    node.children[key] = _Node(pattern, held.run if RUN in pattern else None)
                node = node.children[key]
            node.held = held
        lines = []
        for key, code, numbers in self._entries(root):
            if numbers:
                lines += [f"for {self.index} in {numbers}:", f"    {assignment(key, code, self.index)}"]
            elif _is_plain(key) and self._group and code.startswith(f"{self._group}("):
                # A type checker cannot know what is in it.
                lines.append(f"self.{key}: {self.library.stock('Any')} = {code}")
            else:
                lines.append(assignment(key, code))
        return lines

    def _entries(self, parent: _Node) -> Iterator[tuple[str, str, str | None]]:
        """Each key with its code. Numbered keys with one code stand once, with their `range`."""
        families: dict[str, list[tuple[str, str, int]]] = {}
        for key, node in parent.children.items():
            if code := self._code(node):
                families.setdefault(node.pattern, []).append((key, code, node.number or 0))
        for pattern, family in families.items():
            for code, group in groupby(family, lambda entry: entry[1]):
                keys, _, numbers = zip(*group, strict=True)
                steps = {after - before for before, after in pairwise(numbers)}
                if len(keys) < _SHORTEST_LOOP or len(steps) > 1:
                    yield from ((key, code, None) for key in keys)
                else:
                    yield pattern, code, _range(numbers[0], numbers[-1], steps.pop())

    def _code(self, node: _Node) -> str | None:
        if node.held:
            return node.held.code
        items = [
            child.held
            for at in range(len(node.children))
            if (child := node.children.get(str(at))) and child.held
        ]
        kinds = {item.list_class for item in items}
        if len(items) == len(node.children) and (len(kinds) == 1 or "nn.ModuleList" not in kinds):
            # A list of buffers takes parameters too.
            kind = kinds.pop() if len(kinds) == 1 else "BufferList"
            return self._list(kind, items) if any(item.code for item in items) else None
        entries, is_one_loop = [], False
        for key, code, numbers in self._entries(node):
            entry = f"{_key(key, self.index if numbers else '')}: {code}"
            entries.append(f"**{{{entry} for {self.index} in {numbers}}}" if numbers else entry)
            is_one_loop = bool(numbers) and len(entries) == 1
        if not entries:
            return None
        self._group = support(self.library, "Group")
        return (
            f"{self._group}({entries[0][2:]})" if is_one_loop else f"{self._group}({{{', '.join(entries)}}})"
        )

    def _list(self, kind: str, items: list[Held]) -> str:
        groups = groupby(item.code for item in items)
        runs = [
            (code or f"{self.library.stock('nn.Identity')}()", len(list(group))) for code, group in groups
        ]
        texts = [code if times == 1 else f"*({code} for _ in range({times}))" for code, times in runs]
        kind = self.library.stock(kind) if "." in kind else support(self.library, kind)
        if len(runs) == 1 and len(items) > 1:
            return f"{kind}{texts[0][1:]}"
        return f"{kind}([{', '.join(texts)}])"


def _range(first: int, last: int, step: int) -> str:
    if step != 1:
        return f"range({first}, {last + (1 if step > 0 else -1)}, {step})"
    return f"range({first}, {last + 1})" if first else f"range({last + 1})"
