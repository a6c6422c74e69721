"""Loading starts from empty memory, so every operator's tensors must come from the file or from a reset."""

import pytest
import torch

import netdsl
from netdsl.operators.registry import Registry
from netdsl.runtime.inputs import example_inputs
from netdsl.runtime.saving.model_file import restore, save
from netdsl.shapes.sampling import sample_sizes

EXAMPLES = {operator.name: operator.examples[0] for operator in Registry().operators()}


@pytest.fixture(autouse=True)
def empty_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_operator_is_restored_whole_and_skipped_whole(name, tmp_path):
    net, path = netdsl.loads(EXAMPLES[name]), tmp_path / "model.safetensors"
    inputs = example_inputs(net, sample_sizes(net.graph.free, net.graph.requirements, 2))
    original = net.build().eval()
    save(original, path)
    results = []
    for model in (original, restore(path)):
        torch.manual_seed(0)
        results.append(model(*inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    if original.state_dict():
        fresh = net.build(weights=path, skip=["*"])
        assert all(tensor.isfinite().all() for tensor in fresh.state_dict().values())
