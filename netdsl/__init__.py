"""netdsl: a shape-checking compiler for neural networks."""

import os

# In a source checkout `ops/` and `grammar/` lie beside this package; installed, they are inside it.
if not os.path.isdir(os.path.join(__path__[0], "ops")):
    __path__.append(os.path.dirname(__path__[0]))

from netdsl.api import load, loads
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.network import Network
from netdsl.version import VERSION as __version__

__all__ = ["CheckError", "Diagnostic", "Network", "__version__", "load", "loads"]
