"""Finds operators by name: in the given plugins, then installed packages, then the built-in categories."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout, suppress
from functools import cache, cached_property, partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple, TypeAlias

from netdsl.operators.declaration import Operator
from netdsl.operators.reserved import is_open_to_plugins
from netdsl.operators.validation import validate

ENTRY_POINT_GROUP = "netdsl.operators"
#: A Python file, a module, or an operator's class.
Plugin: TypeAlias = str | os.PathLike[str] | ModuleType | type[Operator]
Catalogue = dict[str, dict[int, Operator]]


def _declarations(values: Iterable[object]) -> Iterator[type[Operator]]:
    for value in values:
        # A family that is made in a loop stands in a list.
        for item in value if type(value) is list else (value,):
            if isinstance(item, type) and issubclass(item, Operator) and "identity" in vars(item):
                yield item


@cache
def _category(name: str) -> Catalogue:
    catalogue: Catalogue = {}
    for declaration in _declarations(vars(import_module(f"netdsl.ops.{name}")).values()):
        operator = declaration()
        catalogue.setdefault(operator.notation or operator.name, {})[operator.version] = operator
    return catalogue


def built_in_versions(name: str) -> dict[int, Operator]:
    ops = import_module("netdsl.ops")
    homes = [category for category, names in ops.CATEGORIES.items() if name in names.split()]
    catalogues = map(_category, homes if name.isidentifier() else ops.WITH_NOTATION)
    return next((catalogue[name] for catalogue in catalogues if name in catalogue), {})


def _third_party(plugin: object) -> Catalogue:
    """The operators of a module, or of what else an entry point names: a class, or a list of them."""
    found = list(_declarations(vars(plugin).values() if isinstance(plugin, ModuleType) else [plugin]))
    if not found:
        raise ValueError("it declares no operator: a subclass of `Operator` that sets `identity`")
    own: Catalogue = {}
    # A plugin may import a built-in declaration to subclass it.
    for operator in [declaration() for declaration in dict.fromkeys(found)]:
        if operator.is_built_in:
            continue
        validate(operator)
        if operator.notation:
            raise ValueError(f"{operator.identity}: only a built-in operator can have a `notation`")
        if not is_open_to_plugins(operator.name):
            raise ValueError(f"`{operator.name}` is the name of a built-in operator")
        if own.setdefault(operator.name, {}).setdefault(operator.version, operator) is not operator:
            raise ValueError(f"it declares {operator.identity} twice")
    return own


@cache
def _plugin_file(path: str, code: bytes) -> ModuleType:
    from zlib import crc32

    # Each version of the file has a package of its own, through which it can import its neighbours.
    package = ModuleType(f"netdsl_plugin_{crc32(os.fsencode(path) + code):x}")
    package.__path__ = [os.path.dirname(path)]
    stem = os.path.splitext(os.path.basename(path))[0].replace(".", "_")
    module = ModuleType(f"{package.__name__}.{stem}")
    module.__file__, module.__package__ = path, package.__name__
    sys.modules.update({package.__name__: package, module.__name__: module})
    # Not through `import`, whose cached bytecode misses an edit made within the same second.
    exec(compile(code, path, "exec"), vars(module))
    return module


def _name_of(plugin: Plugin) -> str:
    return plugin.__name__ if isinstance(plugin, ModuleType | type) else str(plugin)


def _imported(plugin: Plugin) -> object:
    if isinstance(plugin, ModuleType | type):
        return plugin
    with open(os.fspath(plugin), "rb") as file:
        return _plugin_file(os.path.abspath(plugin), file.read())


class _Plugins(NamedTuple):
    catalogue: Catalogue
    failures: list[str]
    #: The names that plugins may have meant to declare, and for which no built-in operator must stand in.
    unavailable: set[str]


def _load(plugins: Iterable[tuple[str, Callable[[], object]]]) -> _Plugins:
    """Loads plugins of equal standing, each given by its name and the function that imports it."""
    loaded = _Plugins({}, [], set())
    owners: dict[str, tuple[str, set[type]]] = {}
    for plugin, load in plugins:
        try:
            # What a plugin prints must not end up in JSON, in generated code or in an editor's messages.
            with redirect_stdout(sys.stderr):
                catalogue = _third_party(load())
        except (Exception, SystemExit) as error:
            loaded.failures.append(f"the plugin {plugin} failed to load: {_describe(error)}")
            continue
        for name, versions in catalogue.items():
            declarations = set(map(type, versions.values()))
            if name not in owners:
                owners[name], loaded.catalogue[name] = (plugin, declarations), versions
            elif not declarations <= owners[name][1]:
                loaded.catalogue.pop(name, None)
                loaded.unavailable.add(name)
                loaded.failures.append(f"the plugins {owners[name][0]} and {plugin} both declare `{name}`")
    return loaded


def _describe(error: BaseException) -> str:
    from traceback import extract_tb

    frames = [frame for frame in extract_tb(error.__traceback__) if frame.name == "<module>"]
    where = f" ({os.path.basename(frames[0].filename)}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else where}"


def _entry_point_files() -> Iterator[bytes]:
    for folder in sys.path:
        with suppress(OSError):
            for name in os.listdir(folder or "."):
                if name.endswith((".dist-info", ".egg-info")):
                    path = os.path.join(folder, name, "entry_points.txt")
                    with suppress(OSError), open(path, "rb") as file:
                        yield file.read()


@cache
def _may_be_installed() -> bool:
    """Most checks need no more than this, and importing `importlib.metadata` is slow."""
    return any(ENTRY_POINT_GROUP.encode() in text for text in _entry_point_files())


@cache
def _installed() -> _Plugins:
    from importlib.metadata import entry_points

    try:
        entries = entry_points(group=ENTRY_POINT_GROUP)
    except (OSError, TypeError, ValueError) as error:
        return _Plugins({}, [f"the entry points of an installed package cannot be read: {error}"], set())
    loaded = _load(sorted([(f"{e.name} ({e.value})", e.load) for e in entries], key=lambda entry: entry[0]))
    for entry in entries:
        if any(failure.startswith(f"the plugin {entry.name} (") for failure in loaded.failures):
            loaded.unavailable.add(entry.name)
    return loaded


class Registry:
    """The operators that a program can call. Nothing is imported before a name needs it."""

    def __init__(self, plugins: Iterable[Plugin] = ()) -> None:
        self.plugins = list(plugins)
        self._found: dict[str, Operator | None] = {}

    @cached_property
    def _given(self) -> _Plugins:
        return _load((_name_of(plugin), partial(_imported, plugin)) for plugin in self.plugins)

    @property
    def failures(self) -> list[str]:
        """Why plugins did not load. This matters only to a program that calls an operator not found."""
        return self._given.failures + _installed().failures

    def versions(self, name: str) -> dict[int, Operator]:
        if not is_open_to_plugins(name):
            return built_in_versions(name)
        if self._given.failures:
            # A plugin that failed may declare this name, and a built-in namesake must not stand in for it.
            return self.plugin_versions(name)
        if given := self._given.catalogue.get(name):
            return given
        built_in = built_in_versions(name)
        if built_in and not _may_be_installed():
            return built_in
        return _installed().catalogue.get(name, {} if name in _installed().unavailable else built_in)

    def plugin_versions(self, name: str) -> dict[int, Operator]:
        return self._given.catalogue.get(name) or _installed().catalogue.get(name, {})

    def find(self, spelling: str) -> Operator | None:
        """The operator `name@1`, the newest version of `name`, or the one for a notation."""
        if spelling not in self._found:
            name, _, pin = spelling.partition("@")
            name, pin = (name, pin) if pin.isdecimal() else (spelling, "")
            versions = self.versions(name)
            self._found[spelling] = versions.get(int(pin[:9]) if pin else max(versions, default=0))
        return self._found[spelling]

    def operators(self) -> list[Operator]:
        """Every operator that is called by name, at its newest version."""
        newest: dict[str, Operator] = {}
        built_in = map(_category, import_module("netdsl.ops").CATEGORIES)
        for catalogue in (self._given.catalogue, _installed().catalogue, *built_in):
            for name, versions in catalogue.items():
                newest.setdefault(name, versions[max(versions)])
        return [operator for operator in newest.values() if not operator.notation]
