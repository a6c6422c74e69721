"""One of a group of gloo processes. It runs every case, and writes how each ended as JSON."""

import json
import os
import sys
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import netdsl

EXAMPLES = Path(__file__).parents[2] / "examples"
BATCH, LENGTH, VOCAB = 4, 8, 36
DECODER = {"vocab": VOCAB, "width": 16, "hidden": 20, "layers": 2, "heads": 8, "kv_heads": 4}
PARAMS = {
    "llama": DECODER | {"mlp_bias": True, "attn_bias": True, "pad_id": 20},
    "qwen3": DECODER | {"head_dim": 4, "layers": 1},
    "mixtral": DECODER | {"experts": 3, "layers": 1},
    "t5": {"vocab": VOCAB, "width": 12, "hidden": 20, "layers": 1, "heads": 4, "head_dim": 4},
    "vit": {"classes": 5, "size": 8, "patch": 4, "width": 16, "layers": 1, "heads": 4},
    "gpt2": {"vocab": VOCAB + 1, "width": 16, "layers": 1, "heads": 4},
}
#: Scalar and bare weights, a constant, shared layers, a tie between blocks, and a router's logits.
ODD = """
input x: [B, T, 8]
borrowed = shared(swiglu, hidden=4)
def block(x, like=None):
    return borrowed(x) + feed_forward(linear(x, 8, tie=like, name="mix"), 12, name="mlp")
twice = shared(block)
y = twice(twice(x * weight(name="gain") + weight(8, name="shift") + tensor([1.0] * 8)))
y = block(block(y, name="first"), like="first.mix", name="second")
y, logits = moe(transformer_block(y, 4), 3, 8, return_logits=True)
concat(y, logits, axis=-1)
"""


def network(name, **params):
    return (
        netdsl.loads(ODD)
        if name == "odd"
        else netdsl.load(EXAMPLES / f"{name}.net", params=PARAMS[name] | params)
    )


def built(net, **options):
    torch.manual_seed(0)
    model = net.build(**options)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape) / 10)
    return model


def batch_for(name, length=LENGTH):
    torch.manual_seed(1)
    ids, keep = torch.randint(VOCAB, (BATCH, length)), torch.arange(length) < torch.randint(3, 9, (BATCH, 1))
    ids[:, 0], ids[:, 1] = 20, 2  # Llama's padding token, and the same row of another device's share.
    return {
        "t5": {"source": ids.flip(0), "keep": keep, "target": ids, "labels": ids.flip(1)},
        "vit": {"image": torch.randn(BATCH, 3, 8, 8)},
        "odd": {"x": torch.randn(BATCH, length, 8)},
    }.get(name, {"ids": ids, "keep": keep, "labels": ids})


def loss_of(model, batch, data=1):
    rank = dist.get_rank() // (dist.get_world_size() // data)
    result = model(**{name: x.chunk(data)[rank] for name, x in batch.items()})
    return result.square().mean() if result.ndim else result


def mean(loss):
    total = loss.detach().float().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def whole(model):
    return {key: x.full_tensor() if hasattr(x, "full_tensor") else x for key, x in model.state_dict().items()}


def assert_same_step(model, alone, batch, data, tolerance=2e-5):
    expected, loss = loss_of(alone, batch), loss_of(model, batch, data)
    expected.backward()
    loss.backward()
    assert_close(mean(loss), expected.detach(), rtol=tolerance, atol=tolerance)
    for (key, ours), theirs in zip(model.named_parameters(), alone.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), key
        if theirs.grad is not None:
            assert ours.grad.placements == ours.placements, key
            assert_close(
                ours.grad.full_tensor(),
                theirs.grad,
                rtol=tolerance,
                atol=tolerance,
                msg=f"{key}: {{}}".format,
            )


def gradients(name, layout, optimize=False, length=LENGTH, **params):
    net = network(name, **params)
    model = netdsl.distribute(built(net, optimize=optimize), **layout)
    assert_same_step(model, built(net), batch_for(name, length), layout.get("data", 1))
    if layout.get("tensor", 1) > 1:
        split = [x for key, x in model.named_parameters() if key.endswith(("q_proj.weight", "up.weight"))]
        assert split and all(x.placements[-1].is_shard() for x in split)
        assert name != "llama" or model.embed.weight.placements[-1].is_shard()


def skipping(name, layout, loss_options="", **options):
    """Process 0 has much padding and process 1 none, so they differ in their chunks and in what they run."""
    params = {"width": 128, "vocab": 8200, "layers": 2} | ({"tied": False} if name == "llama" else {})
    net = netdsl.load(EXAMPLES / f"{name}.net", params=PARAMS[name] | params)
    if loss_options:
        net = netdsl.loads(net.source.replace("[:, 1:])", f"[:, 1:], {loss_options})"))
    model, alone = netdsl.distribute(built(net, optimize=True, **options), **layout), built(net)
    for lengths in ([9, 30, 96, 96], [0, 0, 80, 70]):
        batch = batch_for(name, 96)
        batch["keep"] = torch.arange(96) < torch.tensor(lengths).clamp(min=1)[:, None]
        batch["labels"] = batch["labels"].masked_fill(
            torch.arange(96) >= torch.tensor(lengths)[:, None], -100
        )
        parts = [{key: x.chunk(2)[at] for key, x in batch.items()} for at in range(2)]
        with FlopCounterMode(display=False) as plain:
            sum(alone(**part) for part in parts).div(2).backward()
        with FlopCounterMode(display=False) as counted:
            model(**parts[dist.get_rank()]).backward()
        if lengths[0] and not dist.get_rank():
            assert counted.get_total_flops() < plain.get_total_flops() / 4
    ours, theirs = [x.grad.full_tensor() for x in model.parameters()], [x.grad for x in alone.parameters()]
    tolerance = 0.1 if "precision" in layout else 1e-4
    assert all((a - b).norm() <= tolerance * b.norm() + 1e-6 for a, b in zip(ours, theirs, strict=True))
    netdsl.save(model, FOLDER / "skipping.safetensors")


def head_beside_split_layers(layout):
    """The convolution keeps the attention out of the skipping, so the head alone could run in chunks."""
    source = "input x: [B, T, 16]\ninput y: int64[B, T]\nattention(x, 4)\n"
    source += "h = conv1d(16, 3, padding=1, channels_last=True)\n"
    net = netdsl.loads(source + "cross_entropy(linear(h, 4100), y, label_smoothing=0.1)")
    torch.manual_seed(0)
    batch = {"x": torch.randn(4, 100, 16), "y": torch.randint(4100, (4, 100))}
    assert_same_step(netdsl.distribute(built(net, optimize=True), **layout), built(net), batch, 1)


def training(layout):
    """Two steps of Adam with clipping, of which the second is resumed from a distributed checkpoint."""
    net, batch = network("llama"), batch_for("llama")

    def step(model, optimizer, data):
        loss_of(model, batch, data).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    def with_optimizer(model):
        return model, torch.optim.AdamW(model.parameters(), eps=1e-4, foreach=True)

    alone, first = with_optimizer(built(net)), with_optimizer(netdsl.distribute(built(net), **layout))
    step(*alone, 1), step(*alone, 1), step(*first, layout["data"])
    folder = FOLDER / f"resume{layout['data']}"
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    second = with_optimizer(netdsl.distribute(net.build(device="meta"), data=dist.get_world_size()))
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    step(*second, dist.get_world_size())
    assert_close(whole(second[0]), alone[0].state_dict(), atol=1e-5, rtol=1e-5)


def from_meta(layout):
    source = "input x: [B, 64]\nlinear(64, init={'weight': 0}, bias=False, name='zero')\nbatch_norm()\n"
    source += "feed_forward(64, name='f')\n"
    torch.manual_seed(dist.get_rank())
    net = netdsl.loads(source + "y = relu()\ny + tensor([2.0] * 64)")
    model = netdsl.distribute(net.build(device="meta"), **layout)
    state = whole(model)
    assert not state["zero.weight"].any()
    assert len(state["f.up.weight"].unique(dim=0)) == 64
    assert state["f.up.weight"].std() == pytest.approx(64**-0.5 / 3**0.5, rel=0.1)
    assert_close(model.eval()(torch.ones(2, 64)), net.build(weights=state).eval()(torch.ones(2, 64)))
    tied = netdsl.distribute(network("llama").build(device="meta"), **layout)
    assert tied.head.weight is tied.embed.weight
    assert tied.embed.weight.full_tensor().std().item() == pytest.approx(0.02, rel=0.2)


def dependent_starts():
    """Values that are computed from their module's other tensors, and a bare weight in a block."""
    source = "input x: [B, 64]\nlinear(64, weight_norm=True, name='w')\ndef b(x):\n"
    source += "    return x + weight(64, name='shift', init=3.0)\nb(name='b')"
    state = whole(netdsl.distribute(netdsl.loads(source).build(device="meta")))
    lengths, directions = (state[f"w.parametrizations.weight.original{at}"] for at in (0, 1))
    assert_close(lengths[:, 0], directions.norm(dim=1))
    assert state["b.shift"].eq(3).all()


def values_in_process_0():
    net = network("odd")
    model = netdsl.distribute(net.build(device="meta") if dist.get_rank() else built(net))
    assert_close(whole(model), built(net).state_dict(), rtol=0, atol=0)


def disagreements():
    """Every process raises, so the group can go on."""
    rank, net = dist.get_rank(), network("llama")
    with pytest.raises(ValueError, match="0 and 1 differ in their data"):
        netdsl.distribute(built(net), tensor=1 + rank)
    with pytest.raises(ValueError, match="differ in their model"):
        netdsl.distribute(built(network("llama", layers=1 + rank)))
    state = {key: x.clone() for key, x in built(net).state_dict().items()}
    with pytest.raises(ValueError, match="differ in their weights="):
        netdsl.distribute(built(net), weights=state if rank else None)
    state["head.weight"][-1] += 1  # Only the last process reads this row.
    with pytest.raises(netdsl.CheckError if rank else RuntimeError, match=r"head\.weight"):
        netdsl.distribute(net.build(device="meta"), weights=state)


def uneven_labels():
    """By the manual's recipe, with no label at all in process 0."""
    net, batch = network("llama"), batch_for("llama")
    batch["labels"] = batch["ids"].masked_fill(
        torch.arange(LENGTH) < torch.tensor([[8], [8], [5], [0]]), -100
    )
    model, alone, counts = netdsl.distribute(built(net)), built(net), batch["labels"][:, 1:] != -100
    (loss_of(model, batch, 2) * 2 * counts.chunk(2)[dist.get_rank()].sum() / counts.sum()).backward()
    loss_of(alone, batch).backward()
    assert_close([x.grad.full_tensor() for x in model.parameters()], [x.grad for x in alone.parameters()])


def budget(layout):
    """The blocks that a budget recomputes call a shared layer of the model's."""
    net = network("odd")
    model = netdsl.distribute(built(net, optimize=True, memory_budget=1), **layout)
    with pytest.warns(UserWarning, match="budget is too small"):
        assert_same_step(model, built(net), batch_for("odd"), 1)


def recurrence(layout):
    net = netdsl.loads("input x: [B, T, 8]\ndef b(x):\n    return lstm(x, 8)\nb()\ngru(4)")
    model, alone = netdsl.distribute(built(net), **layout), built(net)
    for _ in range(2):
        assert_same_step(model, alone, batch_for("odd"), layout["data"])
        for each in (model, alone):
            torch.optim.SGD(each.parameters(), 1.0).step()
            each.zero_grad()


def loading(name, layout, mapping=None):
    """GPT-2's foreign tensors are fused and transposed."""
    net, path = network(name), FOLDER / f"{name}{dist.get_rank()}.safetensors"
    alone = built(net)
    save_file({key: x.clone() for key, x in netdsl.to_checkpoint(alone, mapping=mapping).items()}, path)
    model = netdsl.distribute(net.build(device="meta"), **layout, weights=path)
    assert_close(whole(model), alone.state_dict(), rtol=0, atol=0)
    assert_same_step(model, alone, batch_for(name), layout["data"])


def reads_its_share():
    net, path = network("llama", tied=False), FOLDER / f"own{dist.get_rank()}.safetensors"
    save_file(built(net).state_dict(), path)
    from netdsl.runtime.weights import reading

    sizes, read = [], reading._read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_read", lambda *args: (sizes.append(args[-1].nbytes), read(*args)))
        netdsl.distribute(net.build(device="meta"), weights=path)
    assert sum(sizes) == 4 * net.parameter_count // dist.get_world_size()


def saving(layout):
    net = network("llama")
    alone, model = built(net), netdsl.distribute(built(net), **layout, recompute=1)
    model(batch_for("llama")["ids"])
    netdsl.save(model, FOLDER / "saved.safetensors")
    restored = netdsl.restore(FOLDER / "saved.safetensors")
    assert_close(restored.state_dict(), alone.state_dict(), rtol=0, atol=0)
    assert restored.head.weight is restored.embed.weight
    with pytest.raises(OSError, match="missing"):
        netdsl.save(model, FOLDER / "missing" / "saved.safetensors")
    model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="has a hook"):
        netdsl.save(model, FOLDER / "saved.safetensors")


def pretrained(layout):
    net = network("llama")
    alone = built(net)
    netdsl.save_pretrained(netdsl.distribute(built(net), **layout), FOLDER / "folder")
    stored = load_file(FOLDER / "folder" / "model.safetensors")
    assert_close(stored["model.layers.1.mlp.down_proj.weight"], alone.layers[1].mlp.down.weight.detach())
    model = netdsl.distribute(net.build(device="meta"), **layout, weights=FOLDER / "folder")
    assert_close(whole(model), alone.state_dict(), rtol=0, atol=0)


def mixed_precision(name, layout):
    net = network(name)
    model = netdsl.distribute(built(net), **layout, precision="bfloat16", recompute=True)
    assert_same_step(model, built(net), batch_for(name), layout["data"], tolerance=0.05)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert loss_of(model, batch_for(name)).dtype == torch.bfloat16


def running_statistics(layout):
    net = netdsl.loads(
        "input x: [B, 3, 4, 4]\ndef b(x):\n    return batch_norm(conv(x, 4, 1), name='n')\nb(name='b')"
    )
    model, alone = netdsl.distribute(built(net), **layout, precision="bfloat16", recompute=True), built(net)
    assert_same_step(model, alone, {"x": batch_for("vit")["image"][..., :4, :4]}, 1, tolerance=0.05)
    assert_close(model.b.n.running_mean, alone.b.n.running_mean, atol=2e-3, rtol=0)
    assert model.b.n.num_batches_tracked == 1
    net = netdsl.loads("extern n(x: [B, 4]) -> [B, 4]\ninput x: [B, 4]\nn()\nlinear(2)")
    model = netdsl.distribute(net.build(modules={"n": torch.nn.BatchNorm1d(4)}), precision="bfloat16")
    model(torch.ones(2, 4)).sum().backward()
    assert_close(model.n.running_mean, torch.full((4,), 0.1))


def dropout(layout):
    """With the seeds apart, the devices that share examples still agree, also when blocks run again."""
    source = (
        "input x: [B, T, 8]\ndef b(x):\n    return dropout(attention(x, 4, dropout=0.5), 0.5)\nb()\nlinear(8)"
    )
    found = []
    for recompute in (False, True):
        model = netdsl.distribute(built(netdsl.loads(source)), **layout, recompute=recompute)
        batch = batch_for("odd")
        torch.manual_seed(dist.get_rank())
        loss = loss_of(model, batch)
        loss.backward()
        assert_close(mean(loss), loss.detach())
        assert loss != loss_of(model, batch)
        found.append([weight.grad.full_tensor() for weight in model.parameters()])
    assert_close(*found)


def lora(layout):
    import peft

    def adapted(model, **options):
        targets = ["embed", "q_proj", "o_proj", "up", "down"]
        config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["head"], **options)
        return peft.get_peft_model(model, config)

    net, batch = network("llama", tied=False), batch_for("llama")
    model, alone = (adapted(built(net), init_lora_weights=False) for _ in range(2))
    assert_same_step(netdsl.distribute(model, **layout), alone, batch, layout["data"])
    model.save_pretrained(FOLDER / f"adapter{dist.get_rank()}")
    stored = load_file(FOLDER / f"adapter{dist.get_rank()}" / "adapter_model.safetensors")
    assert_close(stored, peft.get_peft_model_state_dict(alone))
    model = netdsl.distribute(adapted(net.build(device="meta")), **layout, weights=built(net))
    loss = loss_of(model, batch)
    assert_close(loss, loss_of(built(net), batch))
    loss.backward()
    assert model.embed.lora_embedding_A["default"].grad.full_tensor().any()
    with pytest.raises(ValueError, match=r"magnitude_vector.* does not say how it starts"):
        netdsl.distribute(adapted(net.build(device="meta"), use_dora=True))


def serving(layout):
    net, ids = network("llama"), batch_for("llama")["ids"]
    alone = built(net, generate=True).eval()
    model = netdsl.distribute(built(net, generate=True), **layout, serve=True)
    assert torch.equal(model.generate(ids, 5), alone.generate(ids, 5))
    cache = model.new_cache()
    assert_close(torch.cat([model.step(x, cache) for x in ids.chunk(2, 1)], 1), alone(ids))
    with pytest.raises(ValueError, match="serve=True"):
        netdsl.distribute(built(net, generate=True)).generate(ids, 5)


def planned():
    net = network("llama")
    plan = netdsl.plan(net, devices=dist.get_world_size(), memory="1GiB", dims={"B": BATCH, "T": LENGTH})
    for layout in (plan.layouts[0], json.loads(json.dumps(plan.to_json()))["layouts"][-1]):
        assert_same_step(netdsl.distribute(built(net), layout), built(net), batch_for("llama"), 1)


def bad_input():
    """Only process 0 calls, so any collective would hang."""
    model = network("llama", kv_heads=1).build(device="meta")
    for error, message, layout in (
        (ValueError, "take 6 processes, but the group has", {"data": 3, "tensor": 2}),
        (ValueError, "tensor must be an int", {"tensor": 0}),
        (ValueError, "does not divide", {"shards": 3}),
        (ValueError, "up to 2", {"recompute": 3}),
        (ValueError, "needs weights=", {"skip": ["head"]}),
        (netdsl.CheckError, "1 KV head does not divide over 2 devices", {"tensor": 2}),
        (netdsl.CheckError, "embed", {"weights": {"embed.weight": torch.zeros(3, 3)}}),
    ):
        if dist.get_rank() == 0:
            with pytest.raises(error, match=message):
                netdsl.distribute(model, **layout)
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())


def cases(processes):
    if processes == 2:
        sharded, split = {"data": 2}, {"data": 1, "tensor": 2}
        layouts = {"replicated": {"data": 2, "shards": 1}, "sharded": sharded, "split": split}
        others = {
            "training": partial(training, split),
            "pretrained": partial(pretrained, split),
            "gpt2 loading": partial(loading, "gpt2", split),
            "dropout": partial(dropout, split),
            "serving": partial(serving, split),
            "statistics": partial(running_statistics, sharded),
            "lora": partial(lora, split),
            "share": reads_its_share,
            "planned": planned,
            "split head": partial(head_beside_split_layers, split),
            "llama skipping": partial(skipping, "llama", sharded | {"recompute": 1}),
            "t5 skipping": partial(skipping, "t5", sharded),
            "mixed skipping": partial(skipping, "llama", sharded | {"precision": "bfloat16", "shards": 1}),
            "smoothed skipping": partial(skipping, "llama", sharded, "label_smoothing=0.1", memory_budget=1),
            "dependent starts": dependent_starts,
            "values in process 0": values_in_process_0,
            "disagreements": disagreements,
            "uneven labels": uneven_labels,
            "budget": partial(budget, split),
            "recurrence": partial(recurrence, sharded),
            "bad input": bad_input,
        }
    else:
        both = {"data": 2, "tensor": 2}
        layouts = {
            "hybrid": {"data": 4, "shards": 2},
            "both": both | {"recompute": True},
        }
        others = {
            "replicated split": partial(gradients, "odd", both | {"shards": 1}),
            "qwen3 split": partial(gradients, "qwen3", {"tensor": 4}),
            # Large enough for recipes and chunks, and with shards of unequal sizes.
            "recipes": partial(gradients, "llama", both, True, 256, width=64, hidden=134, layers=1, vocab=38),
            "training": partial(training, both),
            "from meta": partial(from_meta, both),
            "saving": partial(saving, both),
            "llama loading": partial(loading, "llama", both, "own"),
            "llama precision": partial(mixed_precision, "llama", both),
            "vit precision": partial(mixed_precision, "vit", {"data": 4}),
        }
    return others | {
        f"{name} {kind}": partial(gradients, name, layout, optimize=at % 2 == number % 2)
        for at, name in enumerate(("llama", "mixtral", "t5", "vit", "odd"))
        for number, (kind, layout) in enumerate(layouts.items(), processes // 2)
    }


if __name__ == "__main__":
    FOLDER, rank, processes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    store, timeout = f"file://{FOLDER}/store", timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, processes, rank)
    outcomes = {}
    warnings.filterwarnings("ignore", "FSDP2-wrapped module|the memory budget")
    for name, case in cases(processes).items():
        if sys.argv[4:] and name not in sys.argv[4:]:
            continue
        try:
            case()
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (FOLDER / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    os._exit(0)
