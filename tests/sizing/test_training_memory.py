"""The estimates for a whole training step, and the memory budget that rests on them, against measurement."""

from fnmatch import fnmatchcase

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import netdsl
from tests.optimizing.support import saved_bytes
from tests.sizing.cases import EXAMPLES
from tests.sizing.measuring import AllocationTracker, storage_bytes

TEXT = {"vocab": 3000, "width": 64, "layers": 3, "heads": 4}
PARAMS = {"llama": TEXT | {"hidden": 170, "kv_heads": 2}, "gpt2": TEXT}
B, T = 12, 96


def language_model(name, **params):
    return netdsl.load(EXAMPLES / f"{name}.net", params=PARAMS[name] | params)


def measured_step(model, ids, autocast):
    """The peak of a second step with Adam, whose gradients stay allocated, and what it saves."""
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad])
    run = torch.autocast("cpu", enabled=autocast)(model.forward)
    run(ids, labels=ids).backward()
    optimizer.step()
    resident = [*model.parameters(), *(w.grad for w in model.parameters() if w.grad is not None)]
    resident += [value for state in optimizer.state.values() for value in state.values()]
    tracker = AllocationTracker(model, resident)
    with tracker:
        run(ids, labels=ids).backward()
    with torch.autocast("cpu", enabled=autocast):
        return tracker.peak + storage_bytes(model.parameters()), saved_bytes(model, ids, None, ids)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("llama", {"autocast": "bfloat16"}),
        ("gpt2", {"autocast": "bfloat16"}),
        ("llama", {"freeze": ["layers.[12]", "norm"]}),
        ("gpt2", {"freeze": ["wte", "wpe", "h.0", "*.mlp"]}),
    ],
)
def test_a_step_with_its_loss_is_within_a_tenth_of_measurement(name, options, optimize):
    network = language_model(name)
    costs = netdsl.profile(
        network, dims={"B": B, "T": T}, given=["labels"], optimize=optimize, **options
    ).total
    model = network.build(optimize=optimize)
    for pattern in options.get("freeze", ()):
        for path, layer in model.named_modules():
            if fnmatchcase(path, pattern):
                layer.requires_grad_(False)
    peak, saved = measured_step(model, torch.randint(3000, (B, T)), "autocast" in options)
    assert (costs.training_bytes, costs.saved_activation_bytes) == pytest.approx((peak, saved), rel=0.1)


def test_a_last_layer_with_one_query_saves_little():
    params = {"classes": 10, "size": 64, "patch": 8, "width": 64, "layers": 2, "heads": 4}
    network = netdsl.load(EXAMPLES / "vit.net", params=params, dims={"B": 8})
    report = netdsl.profile(network, optimize=True)
    saved = saved_bytes(network.build(optimize=True), torch.randn(8, 3, 64, 64))
    assert report.total.saved_activation_bytes == pytest.approx(saved, rel=0.1)
    assert "`blocks.1.attn` to `blocks.1.mlp` run only at `[:, 0]`" in str(report)


def test_the_report_names_the_layer_that_prevents_skipping():
    source = "input: [B, T, 8]\nlinear(8)\nflip(1, name='mirror')\nlinear(8, name='last')[:, -1]"
    notes = netdsl.profile(netdsl.loads(source), optimize=True).training_notes
    assert "`last` runs only at `[:, -1]`." in notes
    assert any(note.startswith("`mirror` (flip) may read any position") for note in notes)


def test_the_state_of_the_optimizer():
    network = netdsl.loads("input: [4, 32]\nlinear(10, bias=False)", dtype="bfloat16")
    choices = {}, {"optimizer_dtype": "float32"}, {"optimizer": "momentum"}, {"optimizer": "sgd"}
    assert [netdsl.profile(network, **each).total.optimizer_bytes for each in choices] == [1280, 2560, 640, 0]
    for wrong in ({"autocast": "bfloat16"}, {"optimizer": "lion"}, {"freeze": "n1"}, {"optimizer_dtype": 8}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            netdsl.profile(network, **wrong)


def gradients_and_flops(model, *inputs):
    torch.manual_seed(0)
    with FlopCounterMode(display=False) as counter:
        model(*inputs).square().sum().backward()
    return [weight.grad for weight in model.parameters()], list(model.buffers()), counter.get_total_flops()


@pytest.mark.parametrize("use", ["packed", "logits", "lora"])
def test_a_budget_recomputes_just_enough_blocks(use):
    network, ids = language_model("llama", layers=6, vocab=100), torch.randint(100, (B, T))
    keep = torch.arange(T) < torch.linspace(T // 2, T, B)[:, None]
    inputs = (ids,) if use == "logits" else (ids, keep, ids.masked_fill(~keep, -100))

    def build(**options):
        torch.manual_seed(0)
        model = network.build(optimize=True, **options)
        return get_peft_model(model, LoraConfig(target_modules="all-linear")) if use == "lora" else model

    whole = saved_bytes(free := build(), *inputs)
    tight = build(memory_budget=int(0.6 * whole))
    assert 0.6 - 2 / 6 < saved_bytes(tight, *inputs) / whole <= 0.6
    assert saved_bytes(build(memory_budget="1 GiB"), *inputs) == whole
    (expected, _, fewest), (found, _, flops) = (gradients_and_flops(m, *inputs) for m in (free, tight))
    torch.testing.assert_close(found, expected)
    assert fewest < flops < 1.3 * fewest


def test_a_recomputed_block_advances_its_running_state_once():
    block = "def block(x):\n    conv(4, 3, spectral_norm=True)\n    batch_norm()\n    dropout()\n"
    network, x = netdsl.loads(f"input: [B, 4, H, W]\n{block}block()\nblock()"), torch.randn(2, 4, 9, 9)
    plain = network.build()
    lean = network.build(weights=plain.state_dict(), optimize=True, memory_budget=0)
    with pytest.warns(UserWarning, match="budget is too small"):
        found, expected = gradients_and_flops(lean, x), gradients_and_flops(plain, x)
    torch.testing.assert_close(found[:2], expected[:2], atol=1e-3, rtol=1e-3)
    assert found[2] > expected[2]


@pytest.mark.parametrize("options", [{"memory_budget": "1GiB"}, {"optimize": True, "memory_budget": "lots"}])
def test_a_budget_that_makes_no_sense_is_refused(options):
    with pytest.raises(ValueError, match=r"needs optimize=True|not a size"):
        netdsl.loads("input: [B, 3]\nlinear(2)").build(**options)
