"""Reads a file of torch code without running it: what each top-level name is, and which names it uses."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from hashlib import sha256
from typing import NamedTuple

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class LibraryError(Exception):
    """An operator names torch code that cannot be copied."""


class Import(NamedTuple):
    module: str
    #: None for `import module`.
    member: str | None
    alias: str | None


class Place(NamedTuple):
    """A top-level name in a source file."""

    path: str
    name: str


class Mention(NamedTuple):
    """A place where a statement binds or reads a global name."""

    name: str
    node: ast.AST
    binds: bool


class Statement:
    """A top-level statement, with its decorators and the comments above it."""

    def __init__(self, node: ast.stmt, path: str, lines: list[str]) -> None:
        self.node, self.path = node, path
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
        while first and lines[first - 1].startswith("#"):
            first -= 1
        self.first_line, self._lines = first + 1, lines[first : node.end_lineno]

    @cached_property
    def mentions(self) -> list[Mention]:
        return list(_mentions(self.node))

    def defines(self) -> list[str]:
        if isinstance(self.node, ast.FunctionDef | ast.ClassDef):
            return [self.node.name]
        return [mention.name for mention in self.mentions if mention.binds]

    def changes(self) -> str | None:
        """The name whose value it alters in place: `TABLE[key] = ...`, `TABLE.update(...)`, `wrap(f)`."""
        node: ast.AST = self.node
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if ast.unparse(call.func).endswith("fx.wrap") and call.args:
                return ast.unparse(call.args[0]).strip("'")
            node = call.func
        elif isinstance(node, ast.Assign | ast.AugAssign):
            node = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return None
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return node.id if isinstance(node, ast.Name) else None

    def text(self, renamed: Mapping[str, str]) -> str:
        # Columns count bytes.
        lines = [line.encode() for line in self._lines]
        edits = {self._position(m, lines): m.name for m in self.mentions if m.name in renamed}
        for (row, column), name in sorted(edits.items(), reverse=True):
            lines[row] = (
                lines[row][:column] + renamed[name].encode() + lines[row][column + len(name.encode()) :]
            )
        return re.sub(r"  # type: ignore(\[[^\]\n]*\])?", "", b"\n".join(lines).decode())

    def _position(self, mention: Mention, lines: list[bytes]) -> tuple[int, int]:
        node = mention.node
        if isinstance(node, ast.Name | ast.FunctionDef | ast.ClassDef):
            row, keyword = node.lineno - self.first_line, b"" if isinstance(node, ast.Name) else rb"\w+\s+"
            spelling = re.compile(keyword + b"(" + mention.name.encode() + b")")
            if found := spelling.match(lines[row], node.col_offset):
                return row, found.start(1)
        raise LibraryError(f"`{mention.name}` in {self.path} clashes with another name; rename it")


def _mentions(
    node: ast.AST, hidden: frozenset[str] = frozenset(), enclosed: frozenset[str] = frozenset()
) -> Iterator[Mention]:
    """`hidden` are the names that are local here. A nested scope sees only `enclosed` of them."""
    is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    for name in [node.id] if isinstance(node, ast.Name) else _bound_by(node):
        if name not in hidden:
            yield Mention(name, node, not is_read)
    inner: list[ast.AST] = []
    if isinstance(node, _SCOPES + _COMPREHENSIONS):
        body = getattr(node, "body", None) or list(ast.iter_child_nodes(node))
        inner = body if isinstance(body, list) else [body]
        parameters = ast.iter_child_nodes(node.args) if hasattr(node, "args") else ()
        local = enclosed | {part.arg for part in parameters if isinstance(part, ast.arg)} | _locals(inner)
        for child in inner:
            yield from _mentions(child, local, enclosed if isinstance(node, ast.ClassDef) else local)
    for child in ast.iter_child_nodes(node):
        if child not in inner:
            yield from _mentions(child, hidden, enclosed)


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    # Definitions, `except ... as name` and the captures of `match`.
    name = getattr(node, "name", None)
    return [name] if isinstance(name, str) else []


def _locals(body: list[ast.AST]) -> set[str]:
    nodes, bound, declared_global = list(body), set[str](), set[str]()
    for node in nodes:
        bound.update(_bound_by(node))
        declared_global.update(node.names if isinstance(node, ast.Global) else ())
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            nodes += ast.iter_child_nodes(node)
    return bound - declared_global


#: An import from elsewhere, a name from a neighbouring file, or the statements that give a name its value.
Meaning = Import | Place | list[Statement]


#: The code that was recovered from notebooks, by the path that it is given.
_recovered: dict[str, dict[str, Meaning]] = {}


def as_file(text: str, folder: str) -> str:
    """Lets a text be read as if it were a file in a folder, and gives its path."""
    path = os.path.join(folder, f"<notebook {sha256(text.encode()).hexdigest()[:8]}>")
    if path not in _recovered:
        _recovered[path] = _meanings(text, path)
    return path


def names_in(path: str) -> dict[str, Meaning]:
    if path in _recovered:
        return _recovered[path]
    try:
        status = os.stat(path)
        return _read(path, status.st_mtime_ns, status.st_size)
    except (OSError, SyntaxError, ValueError) as error:
        raise LibraryError(f"cannot read the torch code in {path}: {error}") from None


@cache
def _read(path: str, modified: int, size: int) -> dict[str, Meaning]:
    with open(path, encoding="utf-8-sig") as file:
        return _meanings(file.read(), path)


def _meanings(text: str, path: str) -> dict[str, Meaning]:
    lines, names = text.split("\n"), dict[str, Meaning]()
    for node in ast.parse(text, path).body:
        if isinstance(node, ast.Import):
            names |= {_bound_by(alias)[0]: Import(alias.name, None, alias.asname) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            neighbour = own_file(module, path)
            for alias in node.names:
                is_module = neighbour and own_file(f"{module}{'.' if node.module else ''}{alias.name}", path)
                names[alias.asname or alias.name] = (
                    Place(neighbour, alias.name)
                    if neighbour and not is_module
                    else Import(module, alias.name, alias.asname)
                )
        elif not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
            statement = Statement(node, path, lines)
            for name in dict.fromkeys(statement.defines()):
                earlier = names.get(name)
                names[name] = [*earlier, statement] if isinstance(earlier, list) else [statement]
            if isinstance(changed := names.get(statement.changes() or ""), list):
                changed.append(statement)
    return names


def own_file(module: str, importer: str) -> str | None:
    """The file of a module that belongs with the importing file: in its package, or beside it."""
    parts, folder = module.lstrip(".").split("."), os.path.dirname(importer)
    if level := len(module) - len(module.lstrip(".")):
        folder = os.path.join(folder, *[os.pardir] * (level - 1))
    elif parts[0] in ("torch", "netdsl", *sys.stdlib_module_names):
        return None
    elif _is_package(folder):
        while _is_package(os.path.dirname(folder)) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        folder, package = os.path.split(folder)
        if parts[0] != package:
            return None
    elif os.path.basename(folder) in ("site-packages", "dist-packages"):
        return None
    stem = os.path.normpath(os.path.join(folder, *parts))
    return next(filter(os.path.isfile, (os.path.join(stem, "__init__.py"), f"{stem}.py")), None)


def _is_package(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "__init__.py"))
