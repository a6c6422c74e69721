import json
import subprocess
import sys

import pytest
from torch.utils.flop_counter import FlopCounterMode

import netdsl
from netdsl.operators.registry import Registry
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.sampling import sample_sizes
from netdsl.tools.sizing import diff, profile
from tests.sizing.cases import EXAMPLES, GPT2, SMALL, gpt2_parameters, small


@pytest.mark.parametrize("name", SMALL)
def test_multiply_adds_are_half_of_torchs_flops(name):
    network = small(name)
    with FlopCounterMode(display=False) as counter:
        network.build(device="meta").eval()(*example_inputs(network, {}, "meta"))
    assert profile(network).total.macs == counter.get_total_flops() // 2


@pytest.mark.parametrize("name", SMALL)
def test_formulas_give_the_numbers_of_fixed_sizes(name):
    formulas, numbers = profile(small(name, free=True)).total, profile(small(name)).total
    for formula, number in zip(formulas, numbers, strict=True):
        assert eval(str(formula), dict(SMALL[name][1])) == number


@pytest.mark.parametrize("name", ["t5", "resnet18", "siamese"])
def test_top_level_blocks_add_up_to_the_total(name):
    report = profile(small(name), depth=1)
    for field in ("parameters", "macs", "weight_bytes", "kv_cache_bytes", "saved_activation_bytes"):
        assert sum(getattr(part.costs, field) for part in report.blocks) == getattr(report.total, field)
    assert report.total.parameters == report.network.parameter_count


@pytest.mark.parametrize("operator", Registry().operators(), ids=lambda operator: operator.name)
def test_every_operator_has_costs_with_free_and_fixed_sizes(operator):
    for example in operator.examples:
        network = netdsl.loads(example)
        sizes = sample_sizes(network.graph.free, network.graph.requirements, 8)
        formulas, numbers = profile(network).total, profile(network, dims=sizes).total
        assert eval(str(formulas.macs), dict(sizes)) == numbers.macs
        assert numbers.parameters == network.parameter_count
        assert numbers.peak_activation_bytes > 0 and min(numbers) >= 0
        assert not diff(network, network).layers


def test_each_block_has_the_parameters_of_its_module():
    network = small("resnet18")
    model = network.build(device="meta")
    for part in profile(network, depth=1, expand=True).blocks:
        weights = [weight for key, weight in model.named_parameters() if key.startswith(f"{part.name}.")]
        assert part.costs.parameters == sum(weight.numel() for weight in weights)


def test_the_peak_is_a_maximum_where_the_size_decides_the_layer():
    network = netdsl.loads("input: [B, T, 8]\nattention(1, logit_softcap=5)\nfeed_forward(4096)")
    formula = profile(network).total.peak_activation_bytes
    assert formula.startswith("max(")
    for length in (4, 50_000):
        sizes = {"B": 1, "T": length}
        assert eval(formula, dict(sizes)) == profile(network, dims=sizes).total.peak_activation_bytes


def test_mixtral_uses_two_of_eight_experts():
    total = profile(EXAMPLES / "mixtral.net").total
    assert total.parameters == 46_702_792_704
    assert total.active_parameters == total.parameters - 32 * 6 * 3 * 4096 * 14336


@pytest.mark.parametrize(
    "source",
    [
        (EXAMPLES / "whisper.net").read_text(),
        'input: int64[B, T]\nembedding(9, 4, name="e", trainable=False)\nlinear(4)\nlinear(tie="e")',
        'input: [B, T, 8]\ntransformer_block(2, trainable={"attn.*": False})\ntransformer_block(2)',
    ],
    ids=["whisper", "tied", "composite"],
)
def test_trainable_parameters_are_those_that_need_a_gradient(source):
    network = netdsl.loads(source)
    weights = network.build(device="meta").parameters()
    assert profile(network).total.trainable_parameters == sum(w.numel() for w in weights if w.requires_grad)


def test_json_has_the_totals_at_its_top_level(run):
    report = json.loads(run("profile", GPT2, "--dim", "B=1", "--dim", "T=1", "--format", "json").out)
    assert report["parameters"] == gpt2_parameters()
    assert report["macs"] == 12 * (12 * 768**2 + 2 * 768) + 768 * 50257
    assert [block["runs"] for block in report["blocks"] if block["name"] == "h.0-11"] == [12]


def test_the_report_has_bars_and_says_what_it_counts(run, write):
    out = run("profile", write("input: [1, 10]\nlinear(10, bias=False)\nlinear(40, bias=False)")).out
    assert "100  ##........  20%" in out
    assert "400  ########..  80%" in out
    assert "full attention scores and no biases" in out


def test_a_failed_check_is_reported_in_json_too(run):
    status, out, _ = run("profile", GPT2, "--dim", "T=2048", "--format", "json")
    assert (status, json.loads(out)["diagnostics"][0]["code"]) == (1, "E_CONSTRAINT")


def test_a_depth_of_zero_is_a_usage_error(run):
    status, _, err = run("profile", GPT2, "--depth", "0")
    assert status == 2
    assert "depth" in err


def test_no_command_imports_torch():
    script = f"""if True:
        import sys
        from netdsl.tools.cli import main
        fit = "fit --vary layers --parameters 60M"
        for words in ("profile", "sweep --set layers=1,2", fit, "diff --set layers=2"):
            assert main([*words.split(), {str(GPT2)!r}]) == 0
        assert not {{"torch", "numpy", "rich"}} & sys.modules.keys()
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
