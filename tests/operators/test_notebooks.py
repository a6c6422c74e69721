"""Operators that are declared in a notebook, or in the script that is running."""

import os
import subprocess
import sys

CELLS = [
    "import torch, netdsl\nimport torch.nn as nn\nfrom torch.nn.functional import gelu\n"
    "from netdsl.operators import Operator, new",
    "GAIN = 2\ndef scaled(x):\n    return x",
    "def scaled(x):\n    return GAIN * gelu(x)",
    "GAIN = 3\nclass Base(nn.Linear):\n    pass",
    "class Boost(Base):\n    def forward(self, x):\n        return scaled(super().forward(x))",
    """
class BoostOperator(Operator):
    "A linear layer and a scaled GELU."

    identity = "boost@1"
    ports = "x[B, D] -> out[B, D]"
    examples = ("input: [B, 4]\\nboost()",)

    def weights(self, a):
        return {"weight": (a.D, a.D), "bias": (a.D,)}

    def torch(self, a):
        return new(Boost, a.D, a.D)
""",
    """
import pickle
net = netdsl.loads("input: [B, 4]\\nboost()", plugins=[BoostOperator])
model, x = pickle.loads(pickle.dumps(net.build())), torch.randn(2, 4)
torch.testing.assert_close(model(x), 3 * gelu(x @ model.n0.weight.T + model.n0.bias))
assert "__main__" not in net.to_python()
print("agrees")
""",
]
NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell
for cell in {cells!r}:
    InteractiveShell.instance().run_cell(cell, store_history=True)
"""


def output_of(folder, *words):
    environment = os.environ | {"IPYTHONDIR": str(folder)}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def test_an_operator_from_a_notebook_builds(tmp_path):
    uncopyable = ["GAIN = torch.tensor(3)", "net.to_python()"]
    output = output_of(tmp_path, "-c", NOTEBOOK.format(cells=["%xmode Minimal", *CELLS, *uncopyable]))
    assert "agrees\n" in output
    assert "uses `GAIN`, a Tensor, which cannot be copied" in output


def test_an_operator_from_the_running_script_builds(tmp_path):
    (tmp_path / "script.py").write_text("\n".join(CELLS))
    assert output_of(tmp_path, "script.py") == "agrees\n"
