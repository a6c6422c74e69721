"""What pickles name. A new pickle names `revive` alone, so everything else is free to move."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

#: What makes each kind of object. Stored pickles hold the kinds and their arguments, so those never change.
_KINDS = {
    "generated": "netdsl.runtime.building.generated_code:blank_instance",
    "network": "netdsl.network:from_record",
    "origin": "netdsl.runtime.origin:from_record",
}

#: The modules that pickles of earlier releases name and that are gone, with the present home of each name.
_MOVED = {
    "netdsl.runtime.loading": {"revive": _KINDS["generated"]},
}


def revive(kind: str, *arguments: Any) -> Any:
    if kind not in _KINDS:
        raise ValueError(f"this pickle holds a {kind!r}, which only a newer netdsl can open; upgrade netdsl")
    return _resolve(_KINDS[kind])(*arguments)


def _resolve(home: str) -> Any:
    module, _, name = home.partition(":")
    return getattr(import_module(module), name)


class _MovedModules:
    """An import hook that serves `_MOVED`. It comes last, so only an import that would fail reaches it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in _MOVED:
            return None
        from importlib.util import spec_from_loader

        is_package = any(other.startswith(f"{name}.") for other in _MOVED)
        return spec_from_loader(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: _resolve(home) for name, home in _MOVED[module.__name__].items()})


def serve_moved_modules() -> None:
    sys.meta_path.append(_MovedModules())
