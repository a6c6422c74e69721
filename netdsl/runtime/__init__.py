"""The torch side: everything here may import torch, and `check` imports none of it."""

from importlib.util import find_spec

from netdsl.extras import install_advice

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        f"a model needs torch, which is not installed; {install_advice('torch')}", name="torch"
    )
