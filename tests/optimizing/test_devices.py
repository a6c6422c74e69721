"""The three paths on each device that is there, against the plain build on the same device."""

import copy
from pathlib import Path

import pytest
import torch

import netdsl
from netdsl.runtime.inputs import example_inputs

EXAMPLES = Path(__file__).parents[2] / "examples"
NETWORKS = {
    "llama": (
        {"vocab": 64, "width": 32, "hidden": 88, "layers": 2, "heads": 4, "kv_heads": 2},
        {"B": 3, "T": 9},
    ),
    "gpt2": ({"vocab": 64, "width": 32, "layers": 2, "heads": 4}, {"B": 3, "T": 9}),
    "unet": ({"width": 16, "depth": 1}, {"B": 2, "H": 8, "W": 12}),
}


def distance(found, exact):
    found, exact = (torch.cat([part.double().flatten() for part in parts]) for parts in (found, exact))
    return (found - exact).norm() / exact.norm()


def results(model, x):
    out = model(x)
    return out, *torch.autograd.grad(out.float().square().sum(), list(model.parameters()))


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_path_agrees_with_the_plain_build(name, dtype, device):
    torch.manual_seed(0)
    torch.compiler.reset()
    params, dims = NETWORKS[name]
    network = netdsl.load(EXAMPLES / f"{name}.net", params=params, dtype=dtype)
    plain, lean = network.build(device=device), network.build(optimize=True, device=device)
    lean.load_state_dict(plain.state_dict())
    (x,) = example_inputs(network, dims, device)
    x = x if x.is_floating_point() else x.random_(64)
    expected, tolerance = results(plain, x), 2e-3 if dtype == "float32" else 0.05
    assert distance(results(lean, x), expected) < tolerance
    assert (
        distance(results(netdsl.compile(copy.deepcopy(plain), backend="aot_eager"), x), expected) < tolerance
    )
    assert distance([netdsl.freeze(lean, engine="torch")(x)], expected[:1]) < tolerance
    assert distance([netdsl.freeze(plain, quantize="int8", engine="torch")(x)], expected[:1]) < 0.05
