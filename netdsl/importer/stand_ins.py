"""Stand-ins for `int`, `len`, `type` and `math.sqrt` in a user's file, with which a size stays free."""

import builtins
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from netdsl.importer.places import innermost_place, is_users_file, users_scope
from netdsl.importer.sizes import Ratio, Restart, Size


class _IntKind(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, int)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return math.trunc(args[0]) if args and isinstance(args[0], Size | Ratio) else int(*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class _Int(int, metaclass=_IntKind):
    """Python's `int`, except that a free size stays free."""


def _len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else builtins.len(sized)


def _sqrt(number: Any) -> Any:
    return number**0.5 if isinstance(number, Size) else math.sqrt(number)


class _TypeKind(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type)

    def __call__(cls, *args: Any) -> Any:
        return _Int if len(args) == 1 and type(args[0]) in (int, Size) else type(*args)


class _Type(metaclass=_TypeKind):
    """Python's `type`, except that `type(size) is int` holds."""


def ask_for_stand_ins() -> None:
    """Starts the capture again if the function that asks for a size may compare its type with `int`."""
    place = innermost_place()
    if place and {"type", "int"} <= set(place.code.co_names) and is_users_file(place.code.co_filename):
        scope = users_scope()
        if scope is not None and "type" not in scope:
            restart = Restart({}, "")
            restart.scope = scope
            raise restart


@contextmanager
def stand_ins_in(scope: dict[str, Any]) -> Iterator[None]:
    """`scope` is the globals of a file."""
    with ExitStack() as stack:
        for name, stand_in in {"int": _Int, "len": _len, "type": _Type}.items():
            if name not in scope:
                scope[name] = stand_in
                stack.callback(scope.pop, name, None)
        if scope.get("math") is math:
            scope["math"] = SimpleNamespace(**vars(math) | {"sqrt": _sqrt})
            stack.callback(scope.update, math=math)
        yield
