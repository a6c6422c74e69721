"""Copies the torch code that a network uses out of its source files, with all that it uses in turn."""

import ast
import os
import sys
from contextlib import suppress
from typing import Any

from netdsl.codegen.notebooks import is_from_cell, source_of
from netdsl.codegen.sources import Import, Place, Statement, as_file, names_in, own_file
from netdsl.codegen.sources import LibraryError as LibraryError
from netdsl.ir.names import BUILTINS, Namespace
from netdsl.operators.lowering import Target

STOCK = {
    "torch": Import("torch", None, None),
    "F": Import("torch.nn.functional", None, "F"),
    "nn": Import("torch", "nn", None),
    "Tensor": Import("torch", "Tensor", None),
    "math": Import("math", None, None),
    "Any": Import("typing", "Any", None),
}


class Library:
    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        namespace.taken |= STOCK.keys()
        self._imports: dict[Import, str] = {}
        self._copied: dict[Place, str] = {}
        self._defaults: dict[Place, dict[str, Any]] = {}
        self._texts: dict[Statement, str] = {}
        #: Each file that code was copied from, with the files that the code takes names from.
        self._files: dict[str, list[str]] = {}

    @property
    def definitions(self) -> list[str]:
        """The copied code, in the order that Python runs it: by line, after the files that it imports."""
        seen, order = set[str](), list[str]()

        def visit(path: str) -> None:
            if path not in seen:
                seen.add(path)
                for imported in self._files[path]:
                    visit(imported)
                order.append(path)

        for path in self._files:
            visit(path)
        statements = sorted(self._texts, key=lambda found: (order.index(found.path), found.first_line))
        return [self._texts[statement] for statement in statements]

    @property
    def packages(self) -> list[str]:
        """What the generated file needs installed."""
        roots = {wanted.module.partition(".")[0] for wanted in self._imports} - sys.stdlib_module_names
        return ["torch", *sorted(roots - {"torch"})]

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
            found = names_in(place.path).get(place.name)
            self._defaults[place] = _defaults_of(found[-1].node) if isinstance(found, list) else {}
        return self._defaults[place]

    def copy(self, place: Place) -> str:
        if place in self._copied:
            return self._copied[place]
        found = names_in(place.path).get(place.name)
        imported = self._files.setdefault(place.path, [])
        if found is None:
            raise LibraryError(f"{place.path} has no top-level `{place.name}`")
        if isinstance(found, Place):
            imported.append(found.path)
            return self.copy(found)
        if isinstance(found, Import):
            return self._import(found, place)
        # Other copied code may rely on the built-in of that name.
        wish = f"{place.name}_" if place.name in BUILTINS else place.name
        self._copied[place] = self.namespace.claim(wish, separator="")
        for statement in found:
            if statement not in self._texts:
                self._copy_statement(statement)
        return self._copied[place]

    def _copy_statement(self, statement: Statement) -> None:
        path, self._texts[statement] = statement.path, ""
        names = names_in(path)
        if isinstance(future := names.get("annotations"), Import) and future.module == "__future__":
            self._import(future, Place(path, "annotations"))
        for node in ast.walk(statement.node):
            if isinstance(node, ast.ImportFrom):
                _expect_foreign("." * node.level + (node.module or ""), path)
            elif isinstance(node, ast.Import):
                _expect_foreign(node.names[0].name, path)
        used = sorted({m.name for m in statement.mentions if m.name in names or m.name not in BUILTINS})
        renamed = {name: new for name in used if (new := self.copy(Place(path, name))) != name}
        self._texts[statement] = statement.text(renamed)

    def _import(self, wanted: Import, place: Place) -> str:
        _expect_foreign(wanted.module, place.path)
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
                f"from {module} import {', '.join(sorted(names, key=_constants_first))}"
                if is_from
                else "\n".join(f"import {name}" for name in sorted(names))
                for (is_from, module), names in sorted(sections[number].items())
            )
            for number in sorted(sections)
        )


def _constants_first(name: str) -> tuple[bool, str]:
    return not name.isupper(), name


def _expect_foreign(module: str, path: str) -> None:
    """Only an import of another project can stay an import."""
    if module.partition(".")[0] == "netdsl":
        raise LibraryError(f"torch code in {path} uses `{module}`, so it cannot stand alone")
    if module.startswith(".") or own_file(module, path):
        raise LibraryError(
            f"torch code in {path} imports `{module}` in a way that cannot be copied; "
            "write `from module import name` at the top of the file"
        )


def _place(target: Target, folder: str) -> Place | str:
    if isinstance(target, str):
        file, _, name = target.rpartition(":")
        return Place(os.path.normpath(os.path.join(folder, file)), name) if file else name
    module, name = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
    if name and module.partition(".")[0] == "torch":
        return f"{module}.{name}"
    if name and is_from_cell(target):
        return Place(as_file(source_of(target), folder), name)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if not name or not file:
        raise LibraryError(f"{target!r} is not a class or function in a source file, so it cannot be copied")
    return Place(os.path.abspath(file), target.__qualname__)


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


def support(library: Library, name: str) -> str:
    """Copies a definition of `support.py`, and gives its name."""
    return library.copy(Place(os.path.join(os.path.dirname(os.path.abspath(__file__)), "support.py"), name))
