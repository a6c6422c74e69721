"""A built model works with the tools that take any torch module."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import netdsl
from tests.interop.models import CASES

EXAMPLES = Path(__file__).parents[2] / "examples"


def ties(model):
    """Each key that repeats a weight, with that weight's first key."""
    first = {weight: name for name, weight in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[weight] for name, weight in named if first[weight] != name}


def assert_as_declared(model, case):
    assert ties(model) == ({"head.weight": "embed.weight"} if "tie=" in case.source else {})
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    assert frozen == ["stem.weight" if "tie=" in case.source else "stem.bias"]


def test_autocast_computes_in_bfloat16_and_keeps_float32_gradients(case):
    model, x = case.build(), case.input()
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x)
    assert out.dtype == torch.bfloat16
    assert_close(out.float(), model(x), rtol=0.03, atol=0.03)
    out.float().square().sum().backward()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        assert weight.grad.dtype == torch.float32
        assert weight.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_to_dtype_converts_the_whole_model(case, dtype):
    model, x = case.build(), case.input()
    wanted = model(x)
    out = model.to(dtype)(x.to(dtype) if x.is_floating_point() else x)
    assert out.dtype == dtype
    assert_close(out.float(), wanted, rtol=0, atol=max(4 * torch.finfo(dtype).eps, 1e-5))
    assert_as_declared(model, case)


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_to_device_leaves_nothing_behind(case, device):
    model, x = case.build(), case.input()
    wanted = model(x)
    out = model.to(device)(x.to(device))
    assert (out.device.type, out.shape) == (device, wanted.shape)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_as_declared(model, case)


def test_a_deep_copy_has_weights_of_its_own(case):
    model, x = case.build(), case.input()
    wanted, twin = model(x), copy.deepcopy(model)
    for weight in model.parameters():
        weight.detach().zero_()
    assert_close(twin(x), wanted)
    assert_as_declared(twin, case)


def test_hooks_see_and_change_what_named_layers_compute(case):
    model, x, seen = case.build(), case.input(), {}
    model.get_submodule("blocks.0").register_forward_hook(lambda _, __, out: seen.update(left=out))
    model.get_submodule("blocks.1").register_forward_pre_hook(lambda _, args: seen.update(entered=args[0]))
    model.get_submodule("blocks.1.norm").register_full_backward_hook(
        lambda _, __, gradients: seen.update(gradient=gradients[0])
    )
    model(x).sum().backward()
    assert seen["left"] is seen["entered"]
    assert seen["gradient"].shape == seen["left"].shape
    model.get_submodule("head").register_forward_pre_hook(lambda _, args: torch.zeros_like(args[0]))
    assert (model(x) == 0.25).all()


def test_lora_trains_only_its_adapters_and_merges_back(case):
    import peft

    model, x = case.build(), case.input()
    before, keys = model(x), list(model.state_dict())
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=case.adapted))
    trained = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    assert len(trained) == 2 * 2 * len(case.adapted)
    assert all("lora_" in name for name in trained)
    assert_close(adapted(x), before)
    adapted(x).square().sum().backward()
    torch.optim.Adam(trained.values(), lr=0.1).step()
    after = adapted(x)
    assert not torch.allclose(after, before, atol=1e-3)
    merged = adapted.merge_and_unload()
    assert list(merged.state_dict()) == keys
    assert_close(merged(x), after)


def test_a_meta_model_takes_assigned_weights(case):
    source, hollow = case.build(), case.build(device="meta")
    hollow.load_state_dict({key: value.clone() for key, value in source.state_dict().items()}, assign=True)
    assert_close(hollow(case.input()), source(case.input()))
    assert_as_declared(hollow, case)


def test_an_emptied_meta_model_resets_to_its_declared_start(case):
    model = case.build(device="meta").to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else -1)
    model.reset_parameters()
    assert_as_declared(model, case)
    fresh = case.build(seed=1)
    for key, value in model.state_dict().items():
        wanted = fresh.state_dict()[key].float()
        if wanted.unique().numel() == 1:
            assert_close(value.float(), wanted, msg=key)
        elif wanted.numel() > 100:
            assert value.std().item() == pytest.approx(wanted.std().item(), rel=0.2), key
    assert (model.blocks[1].norm.weight == 0.5).all()
    assert (model.head.bias == 0.25).all()
    fresh.load_state_dict(model.state_dict())
    assert_close(model(case.input()), fresh(case.input()))


def test_llama_405b_builds_and_runs_on_the_meta_device():
    size = {"vocab": 128256, "width": 16384, "hidden": 53248, "layers": 126, "heads": 128, "kv_heads": 8}
    model = netdsl.load(EXAMPLES / "llama.net", params=size | {"tied": False}).build(device="meta")
    assert sum(weight.numel() for weight in model.parameters()) == 405_853_388_800
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert model(torch.zeros(2, 3, dtype=torch.int64, device="meta")).shape == (2, 3, 128256)


def test_an_fx_trace_takes_every_size_and_keeps_the_requirements(case):
    model = case.build()
    traced = torch.fx.symbolic_trace(model)
    for x in case.inputs():
        assert_close(traced(x), model(x))
    with pytest.raises(ValueError, match="the model requires"):
        traced(case.input(case.refused[0]))


def test_a_training_step_compiles_as_one_graph(case):
    torch.compiler.reset()
    eager, twin = case.build().train(), case.build().train()
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for model in (eager, compiled):
        model(case.input()).square().mean().backward()
    assert_close([weight.grad for weight in twin.parameters()], [w.grad for w in eager.parameters()])
    assert_close(twin.state_dict(), eager.state_dict())


def test_one_dynamic_compilation_serves_other_sizes(case):
    torch.compiler.reset()
    model, graphs = case.build(), []
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for x in case.inputs()[1:]:
        assert_close(compiled(x), model(x))
    assert len(graphs) == 1


def test_plain_torch_export_takes_dynamic_axes(case):
    model, (_, x, other) = case.build(), case.inputs()
    free = dict.fromkeys([0, 1] if case is CASES["language model"] else [0, 2, 3], torch.export.Dim.DYNAMIC)
    assert_close(torch.export.export(model, (x,), dynamic_shapes=[free]).module()(other), model(other))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("llama", {"tied": False}),
        ("mixtral", {"width": 256, "hidden": 64, "heads": 8}),
    ],
)
def test_a_fresh_language_model_starts_near_the_loss_of_a_guess(name, params):
    torch.manual_seed(0)
    model = netdsl.load(EXAMPLES / f"{name}.net", params={"vocab": 4000, "layers": 1} | params).build()
    ids = torch.randint(4000, (2, 33))
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    assert loss.item() == pytest.approx(math.log(4000), rel=0.1)
