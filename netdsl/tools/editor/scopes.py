"""Where each name of a file is bound. It reads only the syntax tree, so blocks need not have run."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Literal, NamedTuple

from netdsl.diagnostics.source import Span
from netdsl.syntax import tree
from netdsl.syntax.parser import Program

Kind = Literal["block", "import", "param", "input", "dimension", "parameter", "variable"]


class Binding(NamedTuple):
    name: tree.Name
    kind: Kind
    statement: tree.Statement

    @property
    def shared_call(self) -> tree.Call | None:
        """The `shared(...)` that made this instance, if it is one."""
        value = self.statement.value if isinstance(self.statement, tree.Assign) else None
        is_shared = isinstance(value, tree.Call) and value.callee.span.text == "shared" and value.arguments
        return value if is_shared and isinstance(value, tree.Call) else None

    @property
    def is_callable(self) -> bool:
        return self.kind in ("block", "import") or self.shared_call is not None


def statements_in(body: tree.Body, *, into_blocks: bool = True) -> Iterator[tree.Statement]:
    for node in body:
        yield node
        if isinstance(node, tree.If):
            for branch in node.branches:
                yield from statements_in(branch.body, into_blocks=into_blocks)
        elif isinstance(node, tree.For | tree.Broken) or (into_blocks and isinstance(node, tree.Def)):
            yield from statements_in(node.body, into_blocks=into_blocks)


class Scopes:
    def __init__(self, program: Program) -> None:
        self.source, self.body = program.source, program.body
        self.statements = sorted(statements_in(self.body), key=lambda node: node.span.start)
        self._starts = [node.span.start for node in self.statements]
        self.top = _bindings(self.body)

    def statement_before(self, offset: int) -> "tree.Statement | None":
        """The last statement that starts at or before an offset."""
        at = bisect_right(self._starts, offset)
        return self.statements[at - 1] if at else None

    def is_in(self, kind: str, offset: int) -> bool:
        """Whether an offset is in a `weights` or `config` declaration, which need not parse."""
        node = self.statement_before(offset)
        return bool(node and offset <= node.span.end and re.match(rf"{kind}\b\s*\w*\s*:", node.span.text))

    def _column(self, offset: int) -> int:
        return self.source.position(offset)[1]

    def visible(self, offset: int) -> list[list[Binding]]:
        """The bindings of each scope around an offset, innermost first."""
        scopes, body = [self.top], self.body
        # On a line that is still blank, the cursor's column tells which block it is in.
        line_start = offset - self._column(offset) + 1
        is_blank = not self.source.text[line_start:offset].strip()
        current = self.statement_before(offset)
        is_between = is_blank and not (current and offset <= current.span.end)
        while before := [
            node for node in statements_in(body, into_blocks=False) if node.span.start <= offset
        ]:
            block = before[-1]
            if not isinstance(block, tree.Def):
                break
            if is_between and self._column(offset) <= self._column(block.span.start):
                break
            body = block.body
            scopes.insert(0, [*_parameters(block), *_bindings(body)])
        return scopes

    def find(self, name: str, offset: int, *, callable: bool = False) -> Binding | None:
        """The binding that a name means at an offset: the last one before it, or else the first."""
        for scope in self.visible(offset):
            found = [b for b in scope if b.name.name == name and (b.is_callable or not callable)]
            if found:
                return next((b for b in reversed(found) if _is_in_force(b, offset)), found[0])
        return None


def _is_in_force(binding: Binding, offset: int) -> bool:
    """In `x = f(x)` the second `x` is still the earlier one."""
    name = binding.name.span
    return name.start <= offset <= name.end or binding.statement.span.end <= offset


def _bindings(body: tree.Body) -> list[Binding]:
    bindings: list[Binding] = []
    for node in statements_in(body, into_blocks=False):
        if isinstance(node, tree.Def | tree.Extern):
            bindings.append(Binding(node.name, "block", node))
        elif isinstance(node, tree.Param):
            bindings.append(Binding(node.name, "param", node))
        elif isinstance(node, tree.Import):
            bindings += [Binding(alias, "import", node) for _, alias in node.names]
            bindings += [Binding(node.network, "import", node)] if node.network else []
        elif isinstance(node, tree.Assign | tree.For):
            targets = node.targets if isinstance(node, tree.Assign) else (node.target,)
            bindings += [Binding(name, "variable", node) for target in targets for name in _names(target)]
        elif isinstance(node, tree.Declaration) and node.kind == "input":
            word = Span(node.span.source, node.span.start, node.span.start + len("input"))
            bindings.append(Binding(node.name or tree.Name(word, "x"), "input", node))
            _add_dimensions(node.value, node, bindings)
    return bindings


def _parameters(block: tree.Def) -> list[Binding]:
    bindings = [Binding(parameter.name, "parameter", block) for parameter in block.parameters]
    for parameter in block.parameters:
        _add_dimensions(parameter.shape, block, bindings)
    return bindings


def _add_dimensions(shape: "tree.Expression | None", node: tree.Statement, bindings: list[Binding]) -> None:
    known = {binding.name.name for binding in bindings}
    for axis in getattr(shape, "items", ()):
        for name in _names(axis):
            if name.name[0].isupper() and name.name not in known:
                known.add(name.name)
                bindings.append(Binding(name, "dimension", node))


def _names(node: tree.Expression) -> Iterator[tree.Name]:
    """The names that a target binds, or that an axis is computed from."""
    pending = [node]
    while pending:
        part = pending.pop()
        if isinstance(part, tree.Name):
            yield part
        elif isinstance(part, tree.Sequence):
            pending += reversed(part.items)
        elif isinstance(part, tree.Binary):
            pending += (part.right, part.left)
        elif isinstance(part, tree.Group):
            pending.append(part.inner)
