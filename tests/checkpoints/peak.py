"""Measures how much memory loading takes, in a process of its own."""

import json
import subprocess
import sys

_MEASURE = """
import json, re, sys
import netdsl, netdsl.runtime.building.models
path, weights, options = json.loads(sys.argv[1])

def resident(field):
    return int(re.search(field + r":\\s+(\\d+) kB", open("/proc/self/status").read())[1]) * 1024

net = netdsl.load(path, **options)
if "/" in weights and not weights.startswith("/"):
    import huggingface_hub.file_download
before = resident("VmRSS")
model = net.build(weights=weights)
size = sum(tensor.nbytes for tensor in {*model.state_dict(keep_vars=True).values()})
print(json.dumps([size, resident("VmHWM") - before, "torch._dynamo" in sys.modules]))
"""


def measure_loading(path, weights, **options):
    """The weights' bytes, the peak growth of resident memory, and whether torch's compiler was imported."""
    arguments = json.dumps([str(path), str(weights), options])
    result = subprocess.run([sys.executable, "-c", _MEASURE, arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
