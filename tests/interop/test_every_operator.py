"""The first example of every operator works with torch's tools."""

import copy

import pytest
import torch

import netdsl
from netdsl.operators.registry import Registry
from netdsl.runtime.exporting import ExportError, exported_program
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.sampling import sample_sizes

OPERATORS = {operator.name: operator for operator in Registry().operators()}


def run(model, inputs):
    torch.manual_seed(1)
    result = model(*inputs)
    return list(result.values()) if isinstance(result, dict) else [result]


def assert_agrees(tool, found, wanted, tolerance=1e-5):
    torch.testing.assert_close(
        found,
        wanted,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        check_dtype=tolerance == 1e-5,
        msg=lambda problem: f"{tool}: {problem}",
    )


@pytest.mark.parametrize("name", OPERATORS)
def test_the_first_example_works_with_torchs_tools(name):
    torch.manual_seed(0)
    net = netdsl.loads(OPERATORS[name].examples[0])
    model = net.build().eval()
    least, inputs = (
        example_inputs(net, sample_sizes(net.graph.free, net.graph.requirements, n)) for n in (1, 6)
    )
    wanted = run(model, inputs)

    assert_agrees("fx", run(torch.fx.symbolic_trace(model), inputs), wanted)
    assert_agrees("deepcopy", run(copy.deepcopy(model), inputs), wanted)
    # On processors without bfloat16, oneDNN refuses torch's own LSTM.
    with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_agrees("autocast", run(model, inputs), wanted, 0.1)

    # Rounding its high frequencies to 16 bits shifts the phases of `fourier_features`.
    halved = run(copy.deepcopy(model).half(), [x.half() if x.is_floating_point() else x for x in inputs])
    assert_agrees("half", halved, wanted, 0.5 if name == "fourier_features" else 0.05)
    assert torch.float32 not in [y.dtype for y in halved] or name == "cast"

    emptied = net.build(device="meta").to_empty(device="cpu").eval()
    for tensor in (*emptied.parameters(), *emptied.buffers()):
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 7)
    emptied.reset_parameters()
    assert all(tensor.isfinite().all() for tensor in (*emptied.parameters(), *emptied.buffers()))
    emptied.load_state_dict(model.state_dict())
    assert_agrees("to_empty", run(emptied, inputs), wanted)

    if name == "ctc_loss":
        with pytest.raises(ExportError, match="depend on the data"):
            exported_program(model)
        return
    exported = exported_program(model).module()
    for each in (least, inputs):
        assert_agrees("export", run(exported, each), run(model, each))
