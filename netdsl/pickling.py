"""What pickles name. A new pickle names `revive` alone, so everything else is free to move."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

#: What makes each kind of object. Stored pickles hold the kinds and their arguments, so those never change.
_KINDS = {
    "frozen": "netdsl.runtime.freezing.frozen:blank_model",
    "int8 linear": "netdsl.runtime.freezing.int8:blank_layer",
    "rounded layer": "netdsl.runtime.freezing.rounded:blank_layer",
    "generated": "netdsl.runtime.building.generated_code:blank_instance",
    "network": "netdsl.network:from_record",
    "origin": "netdsl.runtime.origin:from_record",
}


def _stand_ins(*names: str) -> dict[str, str]:
    return {name: f"netdsl.runtime.freezing.released:{name}" for name in names}


#: The modules that pickles of earlier releases name and that are gone, with the present home of each name.
_MOVED = {
    "netdsl.runtime.loading": {"revive": _KINDS["generated"]},
    "netdsl.freezing": {},
    "netdsl.freezing.convolution": _stand_ins("FusedConv", "FusedDeconv"),
    "netdsl.freezing.frozen": _stand_ins("_blank"),
    "netdsl.freezing.linear": _stand_ins("SideBySide") | {"PackedLinear": "torch.nn:Linear"},
    "netdsl.freezing.pointwise": _stand_ins("Activation", "activate_", "contiguous")
    | {"add_": "operator:add", "mul_": "operator:mul"},
    "netdsl.freezing.quantizing": {"Int8Linear": "netdsl.runtime.freezing.int8:Int8Linear"},
    "netdsl.freezing.stages": _stand_ins("Stages"),
}


def revive(kind: str, *arguments: Any) -> Any:
    if kind not in _KINDS:
        raise ValueError(f"this pickle holds a {kind!r}, which only a newer netdsl can open; upgrade netdsl")
    return _resolve(_KINDS[kind])(*arguments)


def _resolve(home: str) -> Any:
    module, _, name = home.partition(":")
    return getattr(import_module(module), name)


class _MovedModules:
    """An import hook that serves `_MOVED`. It comes first, as an upgrade may leave an old folder behind."""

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
    sys.meta_path.insert(0, _MovedModules())
