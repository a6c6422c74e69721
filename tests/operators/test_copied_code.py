"""A plugin's torch code does the same in the generated file as when Python imports it."""

import importlib
import sys

import pytest
import torch

import netdsl
from netdsl.codegen.library import LibraryError
from tests.operators.guide import write

DECLARATION = """
from netdsl.operators import Operator, call
class Mine(Operator):
    identity, ports = "mine@1", "x[B, D] -> out[B, D]"
    def torch(self, a): return call("impl.py:f", a.x)
"""
NEIGHBOURS = {
    "__init__.py": "HALF = 0.5",
    "helpers.py": "SCALE = 3\ndef triple(x): return x * SCALE\nclass Base: shift = 2",
    "nested/__init__.py": "from ..helpers import triple",
    "mine.py": DECLARATION,
}
COPIED = {
    "relative import": "from .helpers import triple as t\ndef f(x): return t(x)",
    "own package": "from kit.helpers import triple\ndef f(x): return triple(x)",
    "through a package": "from .nested import triple\nfrom . import HALF\ndef f(x): return triple(x) * HALF",
    "imported base": "from .helpers import Base\nclass A(Base): pass\ndef f(x): return x + A.shift",
    "optional import": """
try:
    from no_such_package import g
except ImportError:
    g = None
def f(x): return x + 1 if g is None else x
""",
    "condition": "import sys\nif sys.maxsize > 1:\n    K = 2\nelse:\n    K = 3\ndef f(x): return x * K",
    "changed in place": """
TABLE = {}
TABLE["a"] = 2
TABLE.update(b=3)
K = 1
K += 4
def f(x): return x * TABLE["a"] * TABLE["b"] + K
""",
    "base that names its subclass": """
class A:
    def make(self): return B()
class B(A):
    k = 2
def f(x): return x * A().make().k
""",
    "script part": "K = 2\ndef f(x): return x * K\nif __name__ == '__main__':\n    K = unknown",
    "clashing names": """
from .helpers import triple
SCALE = 5
class Model:
    SCALE = 7
    def get(self): return SCALE + self.SCALE
def g(x, SCALE=SCALE): return x * SCALE
def f(x):
    "é"; k = {"SCALE": SCALE}["SCALE"] + sum(SCALE for SCALE in (1, 2)) + len(f"{SCALE}")
    return triple(g(x, SCALE=2) + g(x)) + Model().get() + k + (lambda SCALE: SCALE)(1)
""",
    "a built-in name": "def isinstance(x): return 2\ndef f(x): return x * isinstance(x)",
    "dataclass": """
from __future__ import annotations
from dataclasses import dataclass
@dataclass
class Config:
    k: int = 2
def f(x): return x * Config().k
""",
    "another project": "import einops\ndef f(x): return einops.rearrange(x, 'b (h w) -> b (w h)', h=2)",
}
REFUSED = {
    "from netdsl.operators import product\ndef f(x): return x * product((1, 2))": "cannot stand alone",
    "def f(x):\n    import netdsl\n    return x": "cannot stand alone",
    "from . import helpers\ndef f(x): return helpers.triple(x)": "from module import name",
    "import kit.helpers\ndef f(x): return kit.helpers.triple(x)": "from module import name",
    "def f(x):\n    from .helpers import triple\n    return triple(x)": "from module import name",
    "from .helpers import *\ndef f(x): return triple(x)": "no top-level `triple`",
    "def f(x): return x * len(__file__)": "no top-level `__file__`",
    "def g(x): return x": "no top-level `f`",
    "def f(": "cannot read the torch code",
}


def network(folder, code, **more):
    write(folder / "kit", NEIGHBOURS | {"impl.py": code} | more)
    return netdsl.loads("input: [B, 6]\nmine()", plugins=[folder / "kit" / "mine.py"])


@pytest.mark.parametrize("case", COPIED)
def test_the_copy_computes_what_the_original_does(tmp_path, monkeypatch, case):
    x = torch.arange(12.0).reshape(2, 6)
    copied = network(tmp_path, COPIED[case]).build()(x)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        torch.testing.assert_close(copied, importlib.import_module("kit.impl").f(x))
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "kit"]:
            del sys.modules[name]


@pytest.mark.parametrize("code", REFUSED)
def test_code_that_cannot_stand_alone_is_refused(tmp_path, code):
    with pytest.raises(LibraryError, match=REFUSED[code]) as refusal:
        network(tmp_path, code).to_python()
    assert "impl.py" in str(refusal.value)


def test_a_plugin_file_imports_its_neighbours(tmp_path):
    declaration = "from .helpers import triple\n" + DECLARATION.replace('"impl.py:f"', "triple")
    model = network(tmp_path, "", **{"mine.py": declaration}).build()
    assert model(torch.ones(1, 6)).tolist() == [[3] * 6]


def test_a_target_without_source_is_refused(tmp_path):
    with pytest.raises(LibraryError, match="not a class or function in a source file"):
        network(tmp_path, "", **{"mine.py": DECLARATION.replace('"impl.py:f"', "abs")}).to_python()
