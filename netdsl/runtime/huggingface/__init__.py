"""The way back to `transformers`: its folders, and its kind of model."""

from importlib.util import find_spec

from netdsl.extras import install_advice

for _name in ("transformers", "accelerate"):
    if find_spec(_name) is None:
        raise ImportError(f"this needs `{_name}`; {install_advice('transformers')}")
