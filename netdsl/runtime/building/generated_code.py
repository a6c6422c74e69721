"""Runs generated text as a Python module, which stays registered for as long as a model uses it."""

import copyreg
import linecache
import sys
from hashlib import sha256
from threading import RLock
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from torch import fx, nn

from netdsl.pickling import revive
from netdsl.runtime.decoding.cache import speed_up_decoding
from netdsl.runtime.training.forward import speed_up_training

#: The most recent modules stay even when unused, so that building a network again does not compile it again.
_KEPT_UNUSED = 4
#: The objects that need each registered module, by their ids. The module that was asked for last comes last.
_users: dict[str, WeakValueDictionary[int, object]] = {}
_lock = RLock()


def load_module(text: str, user: object = None) -> ModuleType:
    """It is registered as if imported, so tracebacks, `inspect`, `pickle` and `torch.compile` find it.

    It stays so while `user` lives, or a model that was given to `keep_code_of`.
    """
    # Pickles name functions of the module, so the way to name it must not change.
    name = f"netdsl_generated_{sha256(text.encode()).hexdigest()[:16]}"
    with _lock:
        if name not in sys.modules:
            _run(name, text)
        _users[name] = _users.pop(name, WeakValueDictionary())
        if user is not None:
            _users[name][id(user)] = user
        for unused in [other for other, users in _users.items() if not users][:-_KEPT_UNUSED]:
            _unregister(unused)
        return sys.modules[name]


def keep_code_of(model: nn.Module) -> None:
    """Each part counts, as it may outlive the whole."""
    for module in model.modules():
        if (users := _users.get(type(module).__module__)) is not None:
            users[id(module)] = module


def blank_instance(text: str, class_name: str, *arguments: Any) -> Any:
    """An instance of a generated class, for `pickle` or `copy` to fill."""
    with _lock:
        generated_class = getattr(load_module(text), class_name)
        instance = generated_class.__new__(generated_class, *arguments)
        if isinstance(instance, nn.Module):
            _users[generated_class.__module__][id(instance)] = instance
    return instance


def _run(name: str, text: str) -> None:
    def reduce(instance: object, protocol: object) -> Any:
        """No other process can import a generated class, so its instances are pickled with the text."""
        reduced: Any = object.__reduce_ex__(instance, 2)
        make, arguments, *state = reduced
        if make is not vars(copyreg)["__newobj__"] or type(instance).__module__ != name:
            return reduced
        return revive, ("generated", text, type(instance).__name__, *arguments[1:]), *state

    module = ModuleType(name)
    module.__file__ = file = f"{name}.py"
    # With no modification time, linecache keeps the entry though no such file exists.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    # A dataclass looks its module up while it is being defined.
    sys.modules[name] = module
    try:
        exec(compile(text, file, "exec"), vars(module))
    except BaseException:
        _unregister(name)
        raise
    for value in vars(module).values():
        if isinstance(value, type) and value.__module__ == name:
            value.__reduce_ex__ = reduce  # type: ignore[assignment, method-assign]
    speed_up_decoding(module)
    speed_up_training(module, text, load_module)


def _unregister(name: str) -> None:
    _users.pop(name, None)
    sys.modules.pop(name, None)
    linecache.cache.pop(f"{name}.py", None)
    # `torch.fx.wrap` holds on to the globals of its caller, and has no public inverse.
    wrapped = getattr(fx._symbolic_trace, "_wrapped_fns_to_patch", {})
    for key, names in list(wrapped.items()):
        if names.get("__name__") == name:
            del wrapped[key]
