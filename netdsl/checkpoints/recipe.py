"""All that decides a network, as plain data that checks to the same network anywhere."""

import ast
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from netdsl.diagnostics.source import Source
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options, Typed
from netdsl.evaluator.program import Outcome
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Block, OpCall
from netdsl.operators.declaration import Operator
from netdsl.operators.registry import Registry, built_in_versions
from netdsl.operators.reserved import is_open_to_plugins
from netdsl.syntax.reading import located

# Where a recorded program pretends to lie. It is deep, so that `../` in imports never reaches the root.
_NOWHERE = os.path.join(os.path.abspath(os.sep), "<recorded>", *"_" * 32)

#: A network in a pickle: the fields of its recipe, the names of its plugins, and the paths of the rest.
Record: TypeAlias = tuple[dict[str, Any], list[str], list[str]]


class Recipe(NamedTuple):
    """These fields are part of the saved format: add to them, but change none."""

    #: The file's name without its folder, or "" for a program that was given as text.
    file: str
    source: str
    #: The texts of the imported files, by their paths from the program's folder.
    imports: dict[str, str]
    #: Python literals, as JSON would turn tuples into lists and int keys into strings.
    params: dict[str, str]
    dims: dict[str, int]
    dtype: str
    input_shapes: list[str]
    output_shapes: list[str]
    #: The version that each operator's bare name stood for.
    operators: dict[str, int]
    #: Those of them that were built in, of the names that a plugin could have had. Older records lack this.
    built_in: list[str] = []  # noqa: RUF012

    def check(self, plugins: Iterable[Any] = ()) -> tuple[Outcome, Options]:
        """Checks the program again, reading no file. A `Network` is made of the two results."""
        return self._check(_PinnedRegistry(plugins, self), self.imports.get)

    def param_values(self) -> dict[str, Any]:
        return {name: ast.literal_eval(text) for name, text in self.params.items()}

    def _check(self, registry: Registry, text_of: Callable[[str], str | None]) -> tuple[Outcome, Options]:
        def read(path: str, name: str) -> Source:
            text = text_of(name.replace(os.sep, "/"))
            if text is None:
                raise FileNotFoundError(errno.ENOENT, "it was not saved with the model")
            return Source(text, name, path)

        params = self.param_values()
        options = Options(
            registry, self.input_shapes, self.output_shapes, params, self.dims, self.dtype, read
        )
        place = (self.file, os.path.join(_NOWHERE, self.file)) if self.file else ()
        return check(Source(self.source, *place), options), options


class _PinnedRegistry(Registry):
    """Hides the operators, and the versions of them, that came out after a recipe was made."""

    def __init__(self, plugins: Iterable[Any], recipe: Recipe) -> None:
        super().__init__(plugins)
        self._newest, self._built_in = recipe.operators, recipe.built_in

    def versions(self, name: str) -> dict[int, Operator]:
        if name in self._built_in:
            versions = built_in_versions(name)
        elif name in self._newest and is_open_to_plugins(name):
            versions = self.plugin_versions(name)
        else:
            versions = super().versions(name)
        return {number: op for number, op in versions.items() if number <= self._newest.get(name, number)}


def record_of(graph: Graph, options: Options) -> Record:
    plugins = options.registry.plugins
    names = [plugin.__name__ for plugin in plugins if isinstance(plugin, ModuleType)]
    names += [f"{plugin.__module__}:{plugin.__qualname__}" for plugin in plugins if isinstance(plugin, type)]
    files = [os.path.abspath(plugin) for plugin in plugins if isinstance(plugin, str | os.PathLike)]
    return recipe_of(graph, options)._asdict(), names, files


def recipe_of(graph: Graph, options: Options) -> Recipe:
    operators = [operator for root in graph.roots for operator in _operators(root)]
    used = {operator.notation or operator.name: operator.version for operator in operators}
    recipe = Recipe(
        os.path.basename(graph.source.path or ""),
        graph.source.text,
        {},
        {name: repr(graph.params[name] if type(v) is Typed else v) for name, v in options.params.items()},
        dict(options.dims),
        graph.dtype,
        list(options.input_shapes),
        list(options.output_shapes),
        {name: max(options.registry.versions(name), default=used[name]) for name in sorted(used)},
        sorted(filter(is_open_to_plugins, {op.notation or op.name for op in operators if op.is_built_in})),
    )
    by_name = {source.name: source for source in graph.imports.values()}

    def record(name: str) -> str:
        path = located(name, os.path.dirname(graph.source.path or ""))
        known = by_name.get(os.path.normpath(name)) if graph.source.path is None else None
        recipe.imports[name] = (known or graph.imports[path]).text
        return recipe.imports[name]

    if graph.imports:
        # A trial run asks for each import by the name that later runs will use.
        recipe._check(options.registry, record)
    return recipe


def _operators(block: Block) -> Iterator[Operator]:
    for step in block.members:
        if isinstance(step, OpCall):
            yield step.operation.operator
        if step.block:
            yield from _operators(step.block)
