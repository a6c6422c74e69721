"""netdsl: a shape-checking compiler for neural networks."""

import os

# In a source checkout `ops/` and `grammar/` lie beside this package; installed, they are inside it.
if not os.path.isdir(os.path.join(__path__[0], "ops")):
    __path__.append(os.path.dirname(__path__[0]))
