"""netdsl: a shape-checking compiler for neural networks."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# In a source checkout `ops/` and `grammar/` lie beside this package; installed, they are inside it.
if not os.path.isdir(os.path.join(__path__[0], "ops")):
    __path__.append(os.path.dirname(__path__[0]))

from netdsl.api import load, loads
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.network import Network
from netdsl.version import VERSION as __version__

if TYPE_CHECKING:
    from netdsl.checkpoints.headers import CheckpointError
    from netdsl.freezing import freeze
    from netdsl.runtime.compiling import compile
    from netdsl.runtime.exporting import ExportError, export, exported_program
    from netdsl.runtime.saving import restore, save
    from netdsl.sizing import diff, fit, profile, sweep

__all__ = [
    "CheckError",
    "CheckpointError",
    "Diagnostic",
    "ExportError",
    "Network",
    "__version__",
    "compile",
    "diff",
    "export",
    "exported_program",
    "fit",
    "freeze",
    "load",
    "loads",
    "profile",
    "restore",
    "save",
    "sweep",
]

# Imported on first use, to keep them out of the start-up time of `check`.
_LAZY = {
    "compile": "netdsl.runtime.compiling",
    "freeze": "netdsl.freezing",
    **dict.fromkeys(("ExportError", "export", "exported_program"), "netdsl.runtime.exporting"),
    "CheckpointError": "netdsl.checkpoints.headers",
    **dict.fromkeys(("diff", "fit", "profile", "sweep"), "netdsl.sizing"),
    **dict.fromkeys(("restore", "save"), "netdsl.runtime.saving"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'netdsl' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
