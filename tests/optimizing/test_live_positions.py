"""Skipping positions against the plain build, which runs them all."""

import copy
import os
import pickle
import random
import re
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from netdsl.ops.impl import recompute
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import netdsl
from netdsl.analysis import packing
from netdsl.analysis.live_positions import live_positions
from netdsl.operators.registry import Registry
from netdsl.runtime.inputs import example_inputs
from netdsl.runtime.training import attention, forward
from tests.optimizing.support import pair
from tests.sizing.cases import SMALL, small
from tests.sizing.measuring import AllocationTracker
from tests.soundness.programs import example_calls

pytestmark = pytest.mark.filterwarnings("ignore:the memory budget")
EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA = {"vocab": 23, "width": 16, "hidden": 24, "layers": 2, "heads": 4, "kv_heads": 2}
HEAD = """
input ids: int64[B, T]
input keep: bool[B, T]
input labels: int64[B, T]
x = embedding(ids, 23, 16, name="embed")
"""
LAYERS = [
    "x = x + attention(rms_norm(x), 4, kv_heads=2, causal=True, rope=True, mask=keep)",
    "x = x + attention(layer_norm(x), 2, mask=keep)",
    "x = x + attention(x, 2, causal=True, rope=True, rope_dim=4, qk_norm='rms_norm', scale=0.4)",
    "x = attention(x, 2, rope=True, position_ids=cumsum(keep, 1), mask=keep & (ids != 3))",
    "x = x + attention(x, 2, causal=True, window_size=3, mask=keep)",
    "x = x + attention(x, 2, alibi=True, logit_softcap=2.0, mask=keep)",
    "x = x + attention(x, 2, score_bias=relative_bias(x, 2), mask=keep, dropout=0.3)",
    "x = x + attention(x, 2, mask=keep[:, None] & keep[:, :, None])",
    "x = x + attention(x, 2, mask=linear(x, 1)[..., 0] > 0, causal=True, trainable={'q_proj.*': False})",
    "x = x + cross_attention(x, swiglu(x, 8), 2, mask=keep)",
    "x = x + latent_attention(x, 2, 6, mask=keep)",
    "x = transformer_block(x, 2, post_norm=True, mask=keep, dropout=0.2)",
    "x = transformer_block(x, 2, causal=True, layer_scale=True)",
    "x = x + swiglu(rms_norm(x), 24)",
    "x = x + dropout(feed_forward(layer_norm(x), 24, dropout=0.25), 0.5)",
    "x = x + drop_path(linear(x, 16), 0.5)",
    "x = x + moe(x, 3, 8)",
    "x = pos_embed(x, 16)",
    "x = rope(sinusoidal_positions(x), 2)",
    "x = x / sqrt(1 + x * x) + log(exp(linear(x, 16)))",
    "x = x * pool_tokens(x, mask=keep)[:, None] + embedding(arange(T), 16, 16)",
    "x = where(keep[..., None], x, linear(x, 16)) * tensor([0.5]) / T",
    "x = linear(x, tanh(weight(16, 16, name='w{n}')))",
    "x = concat(x[..., :8], softmax(linear(x, 8), -1), dim=-1)",
    "x = conv1d(x, 16, 3, causal=True, channels_last=True)",
    "x = conv1d(x, 16, 3, padding=1, channels_last=True)",
    "x = lstm(x, 16, mask=keep)",
    "x = x + cumsum(x, 1) / 8 - mean(x, 1, keepdim=True)",
    "x = transpose(batch_norm(transpose(x, 1, 2)), 1, 2)",
    "x = gelu(rope(x, 2, position_ids=ids, name='r{n}'), name='g{n}')",
    "x = conv1d(T / sigmoid(linear(x, 16)) / 12, 16, 3, causal=True, channels_last=True)",
    "x = latent_attention(5 / exp(tanh(linear(x, 16))), 2, 6, mask=ids > 4)",
    "x = x + attention(x, 2, causal=True, mask=roll(keep, 1, 1) | (arange(T) == 2))",
    "x = x + cross_attention(x, linear(x, 16)[:, 1:], 2, mask=keep[:, 1:])",
    "def f{n}(x):\n    return x + attention(x, 2, mask=keep)\ns{n} = shared(f{n})\nx = s{n}(s{n}(x))",
]
ENDS = [
    "cross_entropy(linear(rms_norm(x), bias=False, tie='embed'), pad(labels, 0, 1, value=-100)[:, 1:])",
    "cross_entropy(linear(x, 23)[:, :-1], labels[:, 1:], reduction='sum')",
    "cross_entropy(3 * tanh(linear(x, 23) / 3), labels, reduction='none')",
    "cross_entropy(linear(x, 23), labels, weight=1 + cast(arange(23), 'float64'), label_smoothing=0.1)",
    "cross_entropy(linear(x, weight(23, 16, name='table')), labels)",
    "cross_entropy(linear(x, 23), where(keep, argmax(x, -1), -100))",
    "cross_entropy(linear(x[:, 0], 23), ids[:, 0])",
    "nll_loss(log_softmax(dropout(linear(x, 23))), labels)",
    "scores = linear(x, 23)\ncross_entropy(scores, labels) + mean(scores[:, -1])",
    "linear(pool_tokens(x, mask=keep), 3)",
    "linear(pool_tokens(x, 'last', mask=keep), 3) + linear(pool_tokens(x, 'first'), 3)",
    "linear(x[:, 1::2], 3)",
    "linear(x, 3)",
    "cross_entropy(dropout(linear(x, 23)[:, :-1], 0.2), labels[:, 1:])",
    "cross_entropy(linear(x, 23), where(keep, ids, 0), ignore_index=0)",
    "cross_entropy(linear(x, 23), labels) + cross_entropy(linear(swiglu(x, 8), 23)[:, :-2], labels[:, 2:])",
    "def f(x, y):\n    return cross_entropy(linear(x, 23), y)\nf(x, labels) + f(x[:, 1:], ids[:, 1:])",
    "mean(cross_entropy(linear(x, 23)[:, 1::2], labels[:, 1::2], reduction='none'), 1)",
    "y = 0\nfor _ in range(3):\n    y = y + cross_entropy(linear(x, 23, name='heads'), labels)\n2 * y",
]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(forward, "FEWEST_MACS", 0)
    monkeypatch.setattr(forward, "MACS_PER_STEP", 0)
    monkeypatch.setattr(packing, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(packing, "_FEWEST_SCORES", 1)
    monkeypatch.setattr(recompute, "SMALLEST_RECOMPUTED", 1)


def llama(**options):
    return pair(netdsl.load(EXAMPLES / "llama.net", params=LLAMA, dtype="float64"), **options)


def batch(kind, seed=0, size=(5, 12)):
    torch.manual_seed(seed)
    ids, at = torch.randint(23, size), torch.arange(size[1])
    lengths = torch.randint(2, size[1], (size[0], 1))
    keep = {"left": at >= lengths, "holes": torch.rand(size) < 0.6, "full": at.expand(size) >= 0}
    keep = keep.get(kind, at < lengths).clone()
    labelled = {"holes": torch.rand(size) < 0.5, "answers": keep & (at >= lengths // 2), "none": keep & False}
    if kind == "holes":
        keep[1], labelled[kind][2] = False, False
    return ids, keep, ids.masked_fill(~labelled.get(kind, keep), -100)


def results(model, inputs, run=None):
    model.zero_grad()
    torch.manual_seed(1)
    outputs = tree_leaves((run or model)(*inputs))
    sum((x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in outputs).backward()
    return outputs, {name: weight.grad for name, weight in model.named_parameters()}, list(model.buffers())


def flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        results(model, inputs)
    return counter.get_total_flops()


def assert_same(plain, lean, inputs, text=""):
    expected, found = results(plain, inputs), results(lean, inputs)
    torch.testing.assert_close(found, expected, equal_nan=True, msg=lambda error: f"{text}\n{error}")


def program(lines):
    body = "\n".join(line.replace("{n}", str(n)) for n, line in enumerate(lines))
    unused = "".join(f"unused({name})\n" for name in ("keep", "labels") if not re.search(rf"{name}\b", body))
    return HEAD + unused + body


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", len(LAYERS)))))
def test_random_programs_with_random_masks(seed, monkeypatch):
    choose = random.Random(seed)
    lines = [*choose.choices(LAYERS, k=choose.randint(1, 3)), LAYERS[seed % len(LAYERS)]]
    text = program([*lines, ENDS[seed % len(ENDS)]])
    monkeypatch.setattr(attention, "_MOST_SHORT_ROWS", choose.choice([0, 16, 16]))
    size = choose.choice([(5, 12), (5, 5)])
    dims = choose.choice([{}, {}, dict(zip("BT", size, strict=True))])
    budget = choose.choice([None, 0]) if re.search("transformer_block|def ", text) else None
    models = pair(netdsl.loads(text, dtype="float64", dims=dims), memory_budget=budget)
    for kind in ("holes", choose.choice(["right", "left", "answers", "full"])):
        assert_same(*models, batch(kind, seed, size), text)


@pytest.mark.parametrize("kind", ["right", "left", "holes", "answers", "full", "none"])
def test_a_llama_with_and_without_its_mask(kind):
    (plain, lean), (ids, keep, labels) = llama(), batch(kind)
    for inputs in ((ids, keep, labels), (ids, None, labels), (ids, keep), (ids.int(), keep, labels.int())):
        assert_same(plain, lean, inputs)
    with torch.no_grad():
        torch.testing.assert_close(lean(ids, labels=labels), plain(ids, labels=labels), equal_nan=True)


def test_the_products_are_those_of_the_real_tokens():
    (plain, lean), (ids, keep, labels) = llama(), batch("right")
    again = 2 * 16 * 8 * 2 * 2  # The keys and values of two layers are projected twice.
    expected = (flops(plain, (ids, keep, labels)) / ids.numel() + again) * (keep.sum().item() - len(ids))
    assert flops(lean, (ids, keep, labels)) == pytest.approx(expected)


def test_a_last_layer_that_is_read_at_one_position_has_one_query():
    source = "input: [B, T, 16]\ntransformer_block(2, hidden=64)\nlinear(pool_tokens('first'), 1)"
    plain, lean = pair(netdsl.loads(source))
    inputs = [torch.randn(2, 50, 16)]
    assert_same(plain, lean, inputs)
    assert flops(lean, inputs) < 0.2 * flops(plain, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.2},
        {"target_modules": ["q_proj", "v_proj", "head"]},
        {"target_modules": ["k_proj", "down"], "use_dora": True, "modules_to_save": ["head"]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_adapters(options):
    models = []
    for model in llama():
        torch.manual_seed(0)
        models.append(get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options)))
    assert_same(*models, batch("holes"))
    assert flops(models[1], batch("right")) < 0.7 * flops(models[0], batch("right"))


@pytest.mark.parametrize("place", ["", "embed", "layers.0", "layers.1.attn.k_proj", "norm", "head"])
def test_a_hook_sees_every_position(place):
    seen, models = [], llama()
    for model in models:
        layer = model.get_submodule(place)
        layer.register_forward_hook(
            lambda _, inputs, out: seen.append(out) or out.cumsum(-2 if out.ndim else 0)
        )
    assert_same(*models, batch("right"))
    torch.testing.assert_close(*seen)
    assert (flops(models[1], batch("right")) < 0.7 * flops(models[0], batch("right"))) == (
        place in ("", "embed")
    )


class Mixing(nn.Module):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[0], "mlp", Mixing()),
        lambda model: setattr(model, "layers", model.layers[:1]),
        lambda model: model.layers.append(copy.deepcopy(model.layers[0])),
        lambda model: setattr(model.layers[0].attn.kernel, "causal", False),
        lambda model: setattr(model.norm, "forward", Mixing()),
    ],
)
def test_a_model_that_was_changed_after_its_first_call(change):
    models = llama()
    for model in models:
        model(*batch("right"))
        change(model)
    assert_same(*models, batch("holes"))


def second_derivatives(model, inputs):
    weights = [model.head.weight, model.norm.weight]
    with sdpa_kernel(SDPBackend.MATH):
        grads = torch.autograd.grad(model(*inputs), weights, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)


def borrowed_weights(model, inputs):
    weights = {name: 2 * weight for name, weight in model.named_parameters()}
    return torch.autograd.grad(torch.func.functional_call(model, weights, inputs), list(weights.values()))


def transformed(model, inputs):
    return torch.func.grad(lambda w: torch.func.functional_call(model, w, inputs))(
        dict(model.named_parameters())
    )


def checkpointed(model, inputs):
    return results(model, inputs, lambda *inputs: checkpoint(model, *inputs, use_reentrant=False))


def twice(model, inputs):
    loss = model(*inputs)
    return [torch.autograd.grad(loss, model.embed.weight, retain_graph=True) for _ in range(2)]


def pickled(model, inputs):
    before, twin = flops(model, inputs), pickle.loads(pickle.dumps(model))
    return results(twin, inputs), flops(twin, inputs) - before


@pytest.mark.parametrize(
    "use", [second_derivatives, borrowed_weights, transformed, checkpointed, twice, pickled]
)
def test_the_other_uses_of_a_module(use):
    torch.testing.assert_close(*(use(model, batch("holes")) for model in llama()))


@pytest.mark.parametrize("kind", ["full", "holes"])
def test_threads_share_a_model_with_a_budget(kind):
    (plain, lean), inputs = llama(memory_budget="20kB"), batch(kind)[: 1 if kind == "full" else 3]

    def gradient(model):
        return torch.autograd.grad(1024 * model(*inputs).square().mean(), model.embed.weight)

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradient, [lean] * 24))
    torch.testing.assert_close(found, [gradient(plain)] * 24)
    assert not any("forward" in vars(layer) for layer in lean.modules())


@pytest.mark.parametrize("mode", ["autocast", "bfloat16", "float16"])
def test_low_precision_is_as_accurate_as_the_plain_build(mode):
    models, inputs, errors = [model.float() for model in llama()], batch("holes", size=(8, 12)), []
    exact = torch.cat([grad.flatten() for grad in results(models[0], inputs)[1].values()])
    for model in models:
        run = torch.autocast("cpu")(model) if mode == "autocast" else model.to(getattr(torch, mode))
        (loss,), grads, _ = results(model, inputs, run)
        assert loss.dtype == getattr(torch, mode, None) or (mode, loss.dtype) == ("autocast", torch.float32)
        errors.append((torch.cat([grad.flatten() for grad in grads.values()]) - exact).norm())
    assert errors[1] < 1.5 * errors[0]


def test_bad_input_is_refused_as_in_the_plain_build():
    (_, lean), (ids, keep, labels) = llama(), batch("right")
    with pytest.raises(ValueError, match="keep must have the shape"):
        lean(ids, keep[:, 1:], labels)
    with pytest.raises(IndexError):
        lean(ids.masked_fill(~keep, 23), keep, labels)
    with pytest.raises(IndexError, match="out of bounds"):
        lean(ids, keep, labels.masked_fill(~keep, 23))
    with pytest.raises(TypeError, match="attention_mask"):
        lean(ids, attention_mask=keep)


def test_an_extern_block_gets_every_position():
    text = program([LAYERS[0], "x = mix(x)", LAYERS[13], ENDS[0]])
    network = netdsl.loads("extern mix(x: [B, T, 16]) -> [B, T, 16]\n" + text, dtype="float64")
    plain = network.build(modules={"mix": Mixing()})
    lean = network.build(modules={"mix": Mixing()}, weights=plain.state_dict(), optimize=True)
    assert_same(plain, lean, batch("holes"))
    assert flops(lean, batch("right")) < flops(plain, batch("right"))


def calls_that_claim_to_skip():
    """Each operator on a sequence, with the arguments of its examples, if the analysis sees through it."""
    for operator in Registry().operators():
        tensors = ["h" for port in operator.declared.inputs if not port.optional]
        for example in () if operator.notation else example_calls(operator):
            given = [f"{name}={example.operation.arguments[name]!r}" for name in example.operation.given]
            call = f"{operator.name}({', '.join(tensors + given)})"
            with suppress(netdsl.CheckError):
                found = live_positions(netdsl.loads(f"input h: [B, T, 12]\n{call}[:, 1:3]").graph)
                if found.live.get(found.inputs["h"]):
                    yield call


@pytest.mark.filterwarnings("ignore")
def test_every_operator_reads_what_it_says():
    calls = sorted(set(calls_that_claim_to_skip()))
    assert len(calls) > 60
    lines = ["input x: [B, T, 12]", *(f"output out{n}" for n in range(len(calls)))]
    for n, call in enumerate(calls):
        lines += ["h = sigmoid(linear(x, 12))", f"out{n} = cast({call}, 'float64')[:, 1:3]"]
    models = pair(netdsl.loads("\n".join(lines), dtype="float64"))
    assert_same(*models, [torch.randn(3, 5, 12, dtype=torch.float64)], "\n".join(calls))


def from_file(network, weights):
    file = {"__name__": "model"}
    exec(network.to_python(optimize=True), file)
    model = file["Model"]()
    model.load_state_dict(weights.state_dict())
    return model


@pytest.mark.parametrize("end", [end for end in ENDS if "cross_entropy" in end])
def test_the_file_gives_the_same_losses(end):
    network = netdsl.loads(program([end]), dtype="float64")
    plain = network.build()
    lean = from_file(network, plain)
    for kind in ("holes", "none"):
        assert_same(plain, lean, batch(kind))


def test_the_file_calls_a_head_that_is_watched_or_traced():
    network, inputs = netdsl.load(EXAMPLES / "llama.net", params=LLAMA, dtype="float64"), batch("holes")
    assert "linear_cross_entropy(self.head, " in network.to_python(optimize=True)
    changes = [
        lambda model: model.head.register_forward_hook(lambda _, inputs, out: out.cumsum(1)),
        lambda model: model.head.register_full_backward_hook(lambda _, grads, out: (2 * grads[0],)),
        lambda model: setattr(model, "head", nn.Sequential(Mixing(), model.head)),
    ]
    for change in changes:
        models = [plain := network.build(), from_file(network, plain)]
        for model in models:
            change(model)
        assert_same(*models, inputs)
    models = [plain := network.build(), from_file(network, plain)]
    torch.testing.assert_close(*(transformed(model, inputs) for model in models))
    torch.testing.assert_close(torch.fx.symbolic_trace(models[1])(*inputs), plain(*inputs))


def test_a_label_of_minus_100_is_refused_if_another_is_the_one_to_ignore():
    network = netdsl.loads(program(["cross_entropy(linear(x, 200), labels, ignore_index=0)"]))
    for model in pair(network):
        with pytest.raises(IndexError, match="out of bounds"):
            model(*batch("right"))


@pytest.mark.parametrize("budget", [None, 0])
def test_what_runs_again_has_the_weights_and_mode_of_its_first_run(budget):
    end = "cross_entropy(3 * tanh(dropout(linear(x, 23))), labels)"
    network, found = netdsl.loads(program([LAYERS[11], end]), dtype="float64"), []
    for model in pair(network, memory_budget=budget):
        weights, inputs = {name: 2 * weight for name, weight in model.named_parameters()}, batch("holes")
        loss = torch.func.functional_call(model, weights, inputs)
        model.eval()
        found.append(torch.autograd.grad(loss, list(weights.values())))
        assert not any(layer.training for layer in model.modules())
    torch.testing.assert_close(*found)


def test_a_division_makes_no_infinity_at_a_skipped_position():
    # The 5 could be the size of the batch, so that line cannot run packed.
    line = "x = conv1d(5 / sigmoid(linear(x, 16)), 16, 3, causal=True, channels_last=True)"
    network = netdsl.loads(program([line, ENDS[1]]), dtype="float64", dims={"B": 5})
    assert_same(*pair(network), batch("right"))


def test_blocks_that_differ_only_in_a_number_can_be_swapped():
    block = "def f(x, k):\n    return k * linear(x, 16)\nfor i in range(2):\n    x = f(x, i + 2, name='h')"
    models = pair(netdsl.loads(program([block, ENDS[1]]), dtype="float64"))
    for model in models:
        model.h[0], model.h[1] = model.h[1], model.h[0]
    assert_same(*models, batch("holes"))


def test_dropout_in_attention_leaves_the_projections_packed():
    text = program(["x = transformer_block(x, 2, mask=keep, dropout=0.1)"] * 2 + [ENDS[9]])
    (plain, lean), inputs = pair(netdsl.loads(text)), batch("right")
    assert flops(lean, inputs) < (inputs[1].float().mean() + 0.15) * flops(plain, inputs)


@pytest.mark.parametrize("way", ["built", "file", "adapter with dropout"])
def test_the_logits_are_never_all_held(way):
    network = netdsl.loads(program([ENDS[1].replace("23", "2000, name='head'")]))
    peaks, inputs, models = [], batch("full", size=(16, 32)), pair(network)
    if way == "file":
        models = models[0], from_file(network, models[0])
    elif way != "built":
        models = [get_peft_model(m, LoraConfig(target_modules=["head"], lora_dropout=0.1)) for m in models]
    for model in models:
        with AllocationTracker(model, inputs) as tracker:
            model(*inputs).backward()
        peaks.append(tracker.peak / (4 * 16 * 32 * 2000))
    assert peaks[0] > 2
    assert peaks[1] < 0.25


def test_data_parallel_training(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(n for _, n in socket.if_nameindex() if n.startswith("lo")))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        plain, lean = map(nn.parallel.DistributedDataParallel, llama(memory_budget="20kB"))
        for kind in ("holes", "none", "right"):
            assert_same(plain, lean, batch(kind))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("extra", [{"num_items_in_batch": 50}, {}])
def test_through_transformers(extra):
    ids, keep, labels = batch("right")
    models = [netdsl.to_transformers(model if extra else model.float()) for model in llama()]
    as_trainer = {"attention_mask": keep.long(), "labels": labels, **extra}
    found, counts = [], []
    for model in models:
        with FlopCounterMode(display=False) as counter:
            # The counter's hook would read the logits of a call.
            found.append(results(model, (), lambda m=model: m.forward(ids, **as_trainer).loss))
        counts.append(counter.get_total_flops())
    torch.testing.assert_close(*found)
    assert counts[1] < 0.7 * counts[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda out: out.logits,
        lambda out: out[1],
        lambda out: dict(out)["logits"],
        lambda out: tree_leaves(out)[1],
        lambda out: copy.copy(out).get("logits"),
    ],
)
def test_logits_that_are_read_after_a_training_step(read):
    (ids, keep, labels), found = batch("right"), []
    for model in llama():
        model = netdsl.to_transformers(model.float())
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["q_proj"], lora_dropout=0.5, init_lora_weights=False)
        model = get_peft_model(model, config).train()
        out = model(ids, attention_mask=keep, labels=labels)
        out["loss"].backward(retain_graph=True)
        model.eval()
        with torch.no_grad():
            logits = read(out)
        logits.mean().backward()
        found.append([logits, [weight.grad for weight in model.parameters()]])
    torch.testing.assert_close(*found)


def test_logits_are_never_those_of_later_weights():
    ids, keep, labels = batch("right")
    model = netdsl.to_transformers(llama()[1])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    out = model(ids, attention_mask=keep, labels=labels)
    out.loss.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"read them before `optimizer\.step"):
        out.logits.sum()


@pytest.mark.parametrize("name", SMALL)
def test_the_examples_that_can_skip(name):
    network = small(name, free=True, dtype="float64")
    whole = network.variant(network.graph.optional)
    if not packing.plan_packing(whole.graph).saves_work:
        pytest.skip("every position reaches an output")
    torch.manual_seed(0)
    inputs = example_inputs(whole, SMALL[name][1])
    for port, x in zip(whole.graph.inputs, inputs, strict=True):
        if not x.is_floating_point():
            x.random_(2)
            x.masked_fill_((torch.rand(x.shape) < 0.5) & (port == "labels"), -100)
    assert_same(*pair(network), inputs)
