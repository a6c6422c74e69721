"""Loads generated text as a Python module."""

import linecache
import sys
from hashlib import sha256
from types import ModuleType


def load_module(text: str) -> ModuleType:
    """Registered like an imported module, so that tracebacks, `inspect` and `torch.compile` find its source."""
    name = f"netdsl_generated_{sha256(text.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = file = f"{name}.py"
        # With no modification time, linecache keeps the entry though no such file exists.
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        exec(compile(text, file, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]
