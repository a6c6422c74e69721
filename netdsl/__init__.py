"""netdsl: a shape-checking compiler for neural networks."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# In a source checkout `ops/` and `grammar/` lie beside this package; installed, they are inside it.
if not os.path.isdir(os.path.join(__path__[0], "ops")):
    __path__.append(os.path.dirname(__path__[0]))

from netdsl.gc_pause import gc_paused
from netdsl.pickling import serve_moved_modules
from netdsl.version import VERSION

__version__ = VERSION
serve_moved_modules()

if TYPE_CHECKING:
    from netdsl.api import load as load
    from netdsl.api import loads as loads
    from netdsl.checkpoints.headers import CheckpointError as CheckpointError
    from netdsl.diagnostics.diagnostic import Diagnostic as Diagnostic
    from netdsl.diagnostics.error import CheckError as CheckError
    from netdsl.importer.importing import from_torch as from_torch
    from netdsl.network import Network as Network
    from netdsl.pretrained import from_pretrained as from_pretrained
    from netdsl.runtime.compiling import compile as compile
    from netdsl.runtime.distributing import distribute as distribute
    from netdsl.runtime.exporting import ExportError as ExportError
    from netdsl.runtime.exporting import export as export
    from netdsl.runtime.exporting import exported_program as exported_program
    from netdsl.runtime.foreign_keys import to_checkpoint as to_checkpoint
    from netdsl.runtime.freezing import freeze as freeze
    from netdsl.runtime.huggingface.converting import to_transformers as to_transformers
    from netdsl.runtime.huggingface.folder import save_pretrained as save_pretrained
    from netdsl.runtime.saving.model_file import restore as restore
    from netdsl.runtime.saving.model_file import save as save
    from netdsl.tools.pictures.notebook import draw as draw
    from netdsl.tools.planning import plan as plan
    from netdsl.tools.sizing import diff as diff
    from netdsl.tools.sizing import fit as fit
    from netdsl.tools.sizing import profile as profile
    from netdsl.tools.sizing import sweep as sweep

# Imported on first use, so that each command loads only what it needs.
_HOMES = {
    "api": ("load", "loads"),
    "checkpoints.headers": ("CheckpointError",),
    "diagnostics.diagnostic": ("Diagnostic",),
    "diagnostics.error": ("CheckError",),
    "runtime.freezing": ("freeze",),
    "importer.importing": ("from_torch",),
    "network": ("Network",),
    "runtime.compiling": ("compile",),
    "runtime.exporting": ("ExportError", "export", "exported_program"),
    "pretrained": ("from_pretrained",),
    "runtime.saving.model_file": ("restore", "save"),
    "runtime.foreign_keys": ("to_checkpoint",),
    "runtime.huggingface.converting": ("to_transformers",),
    "runtime.huggingface.folder": ("save_pretrained",),
    "tools.pictures.notebook": ("draw",),
    "runtime.distributing": ("distribute",),
    "tools.planning": ("plan",),
    "tools.sizing": ("diff", "fit", "profile", "sweep"),
}
_NAMES = sorted(["__version__", *(name for names in _HOMES.values() for name in names)])
if not TYPE_CHECKING:
    __all__ = _NAMES


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with gc_paused():
                return globals().setdefault(name, getattr(import_module(f"netdsl.{home}"), name))
    raise AttributeError(f"module 'netdsl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return _NAMES
