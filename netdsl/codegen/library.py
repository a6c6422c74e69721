"""Copies the torch code that a network uses out of its source files, with all that it uses in turn."""

import ast
import inspect
import os
import re
import symtable
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from netdsl.codegen.names import Namespace
from netdsl.operators.lowering import Target


class Import(NamedTuple):
    module: str
    #: None for `import module`.
    member: str | None
    alias: str | None


STOCK = {
    "torch": Import("torch", None, None),
    "F": Import("torch.nn.functional", None, "F"),
    "nn": Import("torch", "nn", None),
    "Tensor": Import("torch", "Tensor", None),
    "math": Import("math", None, None),
}


class Place(NamedTuple):
    """A top-level name in a source file."""

    path: str
    name: str


class Definition(NamedTuple):
    node: ast.stmt
    text: str


class LibraryError(Exception):
    """An operator names torch code that cannot be copied."""


@cache
def _read(path: str, modified: int) -> dict[str, Definition | Import | Place]:
    with open(path, encoding="utf-8-sig") as file:
        text = file.read()
    lines, names = text.split("\n"), dict[str, Definition | Import | Place]()
    for node in ast.parse(text, path).body:
        if isinstance(node, ast.Import):
            names |= {
                a.asname or a.name.partition(".")[0]: Import(a.name, None, a.asname) for a in node.names
            }
        elif isinstance(node, ast.ImportFrom) and node.level:
            parts = [os.pardir] * (node.level - 1) + (node.module or "__init__").split(".")
            sibling = os.path.normpath(os.path.join(os.path.dirname(path), *parts)) + ".py"
            names |= {a.asname or a.name: Place(sibling, a.name) for a in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {a.asname or a.name: Import(node.module or "", a.name, a.asname) for a in node.names}
        elif defined := _defined_by(node):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
            while first and lines[first - 1].startswith("#"):
                first -= 1
            source = re.sub(r"  # type: ignore\S*", "", "\n".join(lines[first : node.end_lineno]))
            names |= dict.fromkeys(defined, Definition(node, source))
    return names


def _defined_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = (
        node.targets
        if isinstance(node, ast.Assign)
        else [node.target]
        if isinstance(node, ast.AnnAssign)
        else []
    )
    return [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]


def _names_in(path: str) -> dict[str, Definition | Import | Place]:
    try:
        return _read(path, os.stat(path).st_mtime_ns)
    except (OSError, SyntaxError, ValueError) as error:
        raise LibraryError(f"cannot read the torch code in {path}: {error}") from None


@cache
def _globals_used(text: str) -> list[str]:
    tables, used = [symtable.symtable(text, "<definition>", "exec")], set()
    for table in tables:
        tables += table.get_children()
        used |= {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    # Python never evaluates the annotation of a local variable, but a linter reads it.
    annotations = (node.annotation for node in ast.walk(ast.parse(text)) if isinstance(node, ast.AnnAssign))
    used |= {
        part.id for annotation in annotations for part in ast.walk(annotation) if isinstance(part, ast.Name)
    }
    return sorted(used)


class Library:
    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        namespace.taken |= STOCK.keys()
        self.definitions: list[str] = []
        self._imports: dict[Import, str] = {}
        self._copied: dict[Place, str] = {}
        self._defaults: dict[Place, dict[str, Any]] = {}

    def stock(self, name: str) -> str:
        """Notes the import that a name such as `nn.Linear` needs."""
        root = name.partition(".")[0]
        if root not in STOCK:
            raise LibraryError(f"`{name}` is not a name in torch, `nn` or `F`, nor a `file.py:name`")
        self._imports[STOCK[root]] = root
        return name

    def name(self, target: Target, folder: str) -> str:
        """What a target is called in the generated file."""
        place = _place(target, folder)
        return self.stock(place) if isinstance(place, str) else self.copy(place)

    def defaults(self, target: Target, folder: str) -> dict[str, Any]:
        """The literal defaults of a copied function or constructor."""
        place = _place(target, folder)
        if isinstance(place, str):
            return {}
        if place not in self._defaults:
            self._defaults[place] = _defaults_of(getattr(_names_in(place.path).get(place.name), "node", None))
        return self._defaults[place]

    def copy(self, place: Place) -> str:
        if place in self._copied:
            return self._copied[place]
        names = _names_in(place.path)
        found = names.get(place.name)
        if found is None:
            raise LibraryError(f"{place.path} has no top-level `{place.name}`")
        if isinstance(found, Place):
            return self.copy(found)
        if isinstance(found, Import):
            return self._import(found, place)
        for name in _defined_by(found.node):
            self._copied[Place(place.path, name)] = self.namespace.claim(name, separator="")
        if "annotations" in names:
            self._import(Import("__future__", "annotations", None), place)
        used = [name for name in (*_defined_by(found.node), *_globals_used(found.text)) if name in names]
        renamed = {name: new for name in used if (new := self.copy(Place(place.path, name))) != name}
        text = (
            re.sub(r"(?<![\w.])\w+", lambda word: renamed.get(word[0], word[0]), found.text)
            if renamed
            else found.text
        )
        self.definitions.append(text)
        return self._copied[place]

    def _import(self, wanted: Import, place: Place) -> str:
        if wanted.module.partition(".")[0] == "netdsl":
            raise LibraryError(
                f"torch code in {place.path} uses `{place.name}` from netdsl, so it cannot stand alone"
            )
        bound = wanted.alias or wanted.member or wanted.module.partition(".")[0]
        wanted = STOCK["nn"] if wanted == Import("torch.nn", None, "nn") else wanted
        wanted = STOCK["F"] if wanted == Import("torch.nn", "functional", "F") else wanted
        if wanted not in self._imports:
            is_package = wanted.member is wanted.alias is None
            self._imports[wanted] = (
                bound if STOCK.get(bound) == wanted or is_package else self.namespace.claim(bound)
            )
            self.namespace.taken.add(bound)
        return self._imports[wanted]

    def import_lines(self) -> str:
        """Sorted and grouped as isort would."""
        sections: dict[int, dict[tuple[bool, str], list[str]]] = {}
        for (module, member, _), name in self._imports.items():
            root = module.partition(".")[0]
            section = sections.setdefault(
                0 if root == "__future__" else 1 if root in sys.stdlib_module_names else 2, {}
            )
            alias = f" as {name}" if name != (member or root) else ""
            section.setdefault((member is not None, module), []).append((member or module) + alias)
        return "\n\n".join(
            "\n".join(
                f"from {module} import {', '.join(sorted(names, key=lambda name: (not name.isupper(), name)))}"
                if is_from
                else "\n".join(f"import {name}" for name in sorted(names))
                for (is_from, module), names in sorted(sections[number].items())
            )
            for number in sorted(sections)
        )


def _place(target: Target, folder: str) -> Place | str:
    if isinstance(target, str):
        file, _, name = target.rpartition(":")
        return Place(os.path.normpath(os.path.join(folder, file)), name) if file else name
    if target.__module__.partition(".")[0] == "torch":
        return f"{target.__module__}.{target.__name__}"
    return Place(os.path.abspath(inspect.getfile(target)), target.__qualname__)


def _defaults_of(node: ast.stmt | None) -> dict[str, Any]:
    if isinstance(node, ast.ClassDef):
        node = next((part for part in node.body if getattr(part, "name", None) == "__init__"), None)
    if not isinstance(node, ast.FunctionDef):
        return {}
    positional = zip(reversed(node.args.args), reversed(node.args.defaults), strict=False)
    defaults = {}
    for argument, default in (*positional, *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)):
        with suppress(ValueError):
            if default is not None:
                defaults[argument.arg] = ast.literal_eval(default)
    return defaults
