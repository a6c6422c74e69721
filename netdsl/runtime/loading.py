"""Loads generated text as a Python module."""

import copyreg
import linecache
import sys
from functools import partial
from hashlib import sha256
from types import ModuleType
from typing import Any


def load_module(text: str) -> ModuleType:
    """It is registered as if imported, so tracebacks, `inspect` and `torch.compile` find its source."""
    name = f"netdsl_generated_{sha256(text.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = file = f"{name}.py"
        # With no modification time, linecache keeps the entry though no such file exists.
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        # A dataclass looks its module up while it is being defined.
        sys.modules[name] = module
        try:
            exec(compile(text, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == name:
                copyreg.pickle(value, partial(_reduce, text))
    return sys.modules[name]


def _reduce(text: str, instance: Any) -> Any:
    """No other process can import a generated class, so its instances are pickled with the text."""
    make, arguments, *state = instance.__reduce_ex__(2)
    if make is not vars(copyreg)["__newobj__"]:
        return make, arguments, *state
    return revive, (text, type(instance).__name__, *arguments[1:]), *state


def revive(text: str, class_name: str, *arguments: Any) -> Any:
    """A blank instance of a generated class. Pickles name this function, so it must stay where it is."""
    generated_class = getattr(load_module(text), class_name)
    return generated_class.__new__(generated_class, *arguments)
