"""Finds operators by name: the built-in categories first, then plugins, then installed entry points."""

import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from types import ModuleType

from netdsl.operators.declaration import Operator
from netdsl.operators.validation import validate

ENTRY_POINT_GROUP = "netdsl.operators"
Catalogue = dict[str, dict[int, Operator]]


class PluginError(Exception):
    """A plugin cannot be loaded. The text names it and says why."""


def _declared_in(module: ModuleType) -> Catalogue:
    catalogue: Catalogue = {}
    # A family that is made in a loop stands in a list.
    listed = [item for value in vars(module).values() if type(value) is list for item in value]
    for value in (*vars(module).values(), *listed):
        if isinstance(value, type) and issubclass(value, Operator) and "identity" in vars(value):
            operator = value()
            catalogue.setdefault(operator.notation or operator.name, {})[operator.version] = operator
    return catalogue


@cache
def _category(name: str) -> Catalogue:
    return _declared_in(import_module(f"netdsl.ops.{name}"))


def _built_in() -> Iterator[Catalogue]:
    return map(_category, import_module("netdsl.ops").CATEGORIES)


def _third_party(module: ModuleType) -> Catalogue:
    taken = {name: versions for catalogue in _built_in() for name, versions in catalogue.items()}
    own: Catalogue = {}
    for name, versions in _declared_in(module).items():
        # A plugin may import a built-in declaration to subclass it.
        if all(type(operator).__module__.startswith("netdsl.ops.") for operator in versions.values()):
            continue
        if name in taken:
            raise ValueError(f"`{name}` is the name of a built-in operator")
        for operator in versions.values():
            validate(operator)
        own[name] = versions
    return own


@cache
def _plugin_file(path: str, modified: int) -> Catalogue:
    from importlib.machinery import SourceFileLoader
    from importlib.util import module_from_spec, spec_from_file_location
    from zlib import crc32

    name = f"netdsl_plugin_{crc32(os.fsencode(path)):x}.{os.path.splitext(os.path.basename(path))[0]}"
    spec = spec_from_file_location(name, path, loader=SourceFileLoader(name, path))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return _third_party(module)


def _load_plugin(plugin: "str | os.PathLike[str] | ModuleType") -> Catalogue:
    try:
        if isinstance(plugin, ModuleType):
            return _third_party(plugin)
        return _plugin_file(os.path.abspath(plugin), os.stat(plugin).st_mtime_ns)
    except (Exception, SystemExit) as error:
        name = plugin.__name__ if isinstance(plugin, ModuleType) else os.fspath(plugin)
        raise PluginError(_failure(name, error)) from error


def _failure(plugin: str, error: BaseException) -> str:
    return f"the plugin {plugin} failed to load: {type(error).__name__}: {error}"


@cache
def _installed() -> tuple[list[Catalogue], list[str]]:
    from importlib.metadata import entry_points

    catalogues, failures = [], []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            catalogues.append(_third_party(entry.load()))
        except (Exception, SystemExit) as error:
            failures.append(_failure(f"{entry.name} ({entry.value})", error))
    return catalogues, failures


class Registry:
    """The operators that a program can call. Nothing is imported before a name needs it."""

    def __init__(self, plugins: "Iterable[str | os.PathLike[str] | ModuleType]" = ()) -> None:
        self._plugins = list(plugins)
        self._found: dict[str, Operator | None] = {}
        #: Why plugins did not load. This matters only to a program that calls an unknown operator.
        self.failures: list[str] = []

    def _catalogues(self) -> Iterator[Catalogue]:
        yield from _built_in()
        self.failures = []
        for plugin in self._plugins:
            try:
                yield _load_plugin(plugin)
            except PluginError as error:
                self.failures.append(str(error))
        catalogues, failures = _installed()
        self.failures += failures
        yield from catalogues

    def versions(self, name: str) -> dict[int, Operator]:
        return next((catalogue[name] for catalogue in self._catalogues() if name in catalogue), {})

    def find(self, spelling: str) -> Operator | None:
        """The operator `name@1`, the newest version of `name`, or the one for a notation."""
        if spelling not in self._found:
            name, _, pin = spelling.partition("@") if spelling[-1].isdigit() else (spelling, "", "")
            versions = self.versions(name)
            self._found[spelling] = versions.get(int(pin[:9]) if pin else max(versions, default=0))
        return self._found[spelling]

    def operators(self) -> list[Operator]:
        """Every operator that is called by name, at its newest version."""
        newest = {
            name: versions[max(versions)]
            for catalogue in self._catalogues()
            for name, versions in catalogue.items()
        }
        return [operator for operator in newest.values() if not operator.notation]
