"""Recovers torch code that no file holds: definitions in the cells of a notebook."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from types import FunctionType, ModuleType
from typing import Any

from netdsl.codegen.sources import LibraryError, Statement


def is_from_cell(target: Any) -> bool:
    file = getattr(sys.modules.get(getattr(target, "__module__", "")), "__file__", None)
    if file is None:
        return getattr(target, "__module__", None) not in (None, *sys.builtin_module_names)
    # After `%run`, `__main__` has the file of a script that the cells are no part of.
    homes = [function.__code__.co_filename for function in _functions(target)]
    return target.__module__ == "__main__" and bool(homes) and file not in homes


def source_of(target: Any) -> str:
    """The text of a file that defines a class or function, after all that it uses in the notebook."""
    parts: list[str] = []
    seen = {target.__name__}

    def define(value: Any) -> None:
        statement, functions = _statement_of(value), _functions(value)
        variables = functions[0].__globals__ if functions else vars(sys.modules[value.__module__])
        for name in dict.fromkeys(mention.name for mention in statement.mentions):
            if name in variables and name not in seen:
                seen.add(name)
                bind(name, variables[name], value.__module__)
        parts.append(statement.text({}))

    def bind(name: str, value: Any, notebook: str) -> None:
        if isinstance(value, type | FunctionType) and value.__module__ == notebook:
            if value.__name__ == name or value.__name__ not in seen:
                seen.add(value.__name__)
                define(value)
            if value.__name__ != name:
                parts.append(f"{name} = {value.__name__}")
        else:
            parts.append(_binding(name, value))

    define(target)
    return "\n\n\n".join(parts)


def _functions(value: Any) -> list[FunctionType]:
    """A function, or the methods of a class. Only their code records the cell that they came from."""
    members = vars(value).values() if isinstance(value, type) else [value]
    plain = [m.__func__ if isinstance(m, staticmethod | classmethod) else m for m in members]
    unwrapped = [inspect.unwrap(m) for m in plain if isinstance(m, FunctionType)]
    return [m for m in unwrapped if isinstance(m, FunctionType) and m.__code__.co_filename != "<string>"]


def _statement_of(value: Any) -> Statement:
    for cell, line in _cells(value):
        lines = [text.rstrip("\n") for text in linecache.getlines(cell)]
        with suppress(SyntaxError, ValueError):
            for node in reversed(ast.parse("\n".join(lines)).body):
                if getattr(node, "name", None) == value.__name__:
                    statement = Statement(node, cell, lines)
                    if line is None or statement.first_line <= line <= (node.end_lineno or 0):
                        return statement
    raise LibraryError(
        f"the source of `{value.__qualname__}` cannot be found, so it cannot be copied; "
        "define it at the top level of a file or of a notebook's cell"
    )


def _cells(value: Any) -> Iterator[tuple[str, int | None]]:
    """Where a definition may be. For a class without methods that is any cell, the latest first."""
    if functions := _functions(value):
        yield from ((f.__code__.co_filename, f.__code__.co_firstlineno) for f in functions)
    else:
        # An entry for a cell has no modification time.
        entries = reversed(list(linecache.cache.items()))
        cells = (name for name, entry in entries if entry[1:2] == (None,))
        yield from ((cell, None) for cell in cells if not cell.startswith("netdsl_generated"))


def _binding(name: str, value: Any) -> str:
    """An import or an assignment that gives a name the value which it has in the notebook."""
    if isinstance(value, ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    member = getattr(value, "__name__", name)
    packages = accumulate(str(getattr(value, "__module__", "")).split("."), "{}.{}".format)
    for module in ("torch", "torch.nn.functional", *packages):
        if getattr(sys.modules.get(module), member, sys) is value and callable(value):
            return f"from {module} import {member}" + ("" if member == name else f" as {name}")
    with suppress(SyntaxError, ValueError):
        if type(ast.literal_eval(repr(value))) is type(value):
            return f"{name} = {value!r}"
    raise LibraryError(
        f"torch code in the notebook uses `{name}`, a {type(value).__name__}, which cannot be copied; "
        "make it inside the code that uses it"
    )
