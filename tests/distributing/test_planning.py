"""`plan`, with its estimates held to torch's memory trackers and its traffic to the collectives that run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import TorchDispatchMode

import netdsl
from netdsl.tools.cli import main
from tests.distributing.tracking import LLAMA_8B, LLAMA_70B, LLAMA_405B, fake_group, tracked_peak

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA = EXAMPLES / "llama.net"
SMALL = {"vocab": 512, "width": 256, "hidden": 768, "layers": 3, "heads": 8, "kv_heads": 4}
pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


def planned(params, devices, batch, length, memory="80GiB", **options):
    dims = {"B": batch, "T": length}
    return netdsl.plan(LLAMA, params=params, devices=devices, memory=memory, dims=dims, **options)


def pick(plan, **fields):
    return next(layout for layout in plan.layouts if fields.items() <= layout._asdict().items())


def command(capsys, *words, params=LLAMA_8B):
    settings = [word for name, value in params.items() for word in ("--set", f"{name}={value}")]
    status = main(["plan", str(LLAMA), *settings, *" ".join(words).split()])
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("params", "sizes", "options", "fields"),
    [
        (
            LLAMA_8B | {"layers": 8},
            (8, 16, 4096),
            {"precision": "bfloat16"},
            {"tensor": 1, "shards": 8, "micro_batch": 2},
        ),
        (LLAMA_8B | {"layers": 3}, (8, 16, 4096), {}, {"tensor": 2, "shards": 4, "micro_batch": 1}),
        (LLAMA_8B | {"layers": 3}, (8, 2, 4096), {}, {"tensor": 8, "micro_batch": 2}),
        (LLAMA_8B | {"layers": 3}, (8, 8, 512), {}, {"tensor": 1, "shards": 1}),
        (LLAMA_8B | {"layers": 3, "tied": True}, (8, 8, 512), {}, {"tensor": 1, "shards": 8}),
        (
            LLAMA_70B | {"layers": 4, "vocab": 8000},
            (64, 64, 4096, "11GiB"),
            {"precision": "bfloat16"},
            {"shards": 64},
        ),
        (SMALL, (4, 4, 256), {"optimize": True}, {"tensor": 2, "shards": 2, "micro_batch": 2}),
        (SMALL | {"vocab": 8192, "tied": False}, (4, 4, 512), {"optimize": True}, {"tensor": 1, "shards": 4}),
        (
            SMALL | {"vocab": 8192},
            (4, 4, 512),
            {"optimize": True, "precision": "bfloat16"},
            {"tensor": 1, "shards": 4},
        ),
    ],
)
def test_the_peak_is_that_of_torchs_tracker(params, sizes, options, fields):
    layout = pick(planned(params, *sizes, **options), **fields)
    measured = tracked_peak(netdsl.load(LLAMA, params=params), layout, sizes[2], "optimize" in options)
    assert layout.bytes == pytest.approx(measured, rel=0.1)
    assert layout.bytes == sum(layout.parts.values())


def test_the_peak_with_lora_is_that_of_torchs_tracker():
    peft = pytest.importorskip("peft")
    params = LLAMA_8B | {"layers": 2, "vocab": 8000}
    layout = pick(planned(params, 8, 8, 4096, lora=16), tensor=2, shards=4, micro_batch=2)
    config = peft.LoraConfig(r=16, target_modules=r".*\.(._proj|gate|up|down)")
    network = netdsl.load(LLAMA, params=params)
    measured = tracked_peak(network, layout, 4096, adapt=lambda model: peft.get_peft_model(model, config))
    assert layout.bytes == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(("name", "params"), [("llama", SMALL), ("gpt2", {"width": 256, "heads": 4})])
def test_loading_holds_a_share_and_the_largest_tensor(name, params, tmp_path):
    network = netdsl.load(EXAMPLES / f"{name}.net", params=params | {"layers": 4, "vocab": 8000})
    stored = {
        key: x.clone()
        for key, x in netdsl.to_checkpoint(
            network.build(), mapping="own" if name == "llama" else None
        ).items()
    }
    save_file(stored, tmp_path / "model.safetensors")
    with fake_group(8), MemTracker() as tracker:
        netdsl.distribute(network.build(device="meta"), tensor=2, weights=tmp_path / "model.safetensors")
    peak, share = (
        tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"],
        network.parameter_count * 4 / 8,
    )
    assert share < peak < 1.3 * share + max(x.nbytes for x in stored.values())


class Traffic(TorchDispatchMode):
    """The bytes that a ring sends for each collective, among two devices."""

    sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        if any(word in func.name().replace("_", "") for word in ("allreduce", "allgather", "reducescatter")):
            self.sent += min(x.nbytes for x in tensors)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("fields", [{"tensor": 2}, {"shards": 2}, {"data": 2, "shards": 1}])
def test_the_traffic_is_that_of_the_collectives(fields):
    layout = pick(planned(SMALL, 2, 2, 16), accumulate=1, **fields)
    ids = torch.zeros(layout.micro_batch, 16, dtype=torch.int64)
    with fake_group(2):
        model = netdsl.distribute(netdsl.load(LLAMA, params=SMALL).build(), layout)
        with Traffic() as traffic:
            model(ids, labels=ids).backward()
    assert layout.communicated_bytes == pytest.approx(traffic.sent, rel=0.02)


def test_serving_divides_the_weights_and_the_cache():
    plan = planned(LLAMA_70B, 8, 16, 8192, serve=True, dtype="bfloat16")
    best = plan.layouts[0]
    assert (best.data, best.tensor) == (1, 8)
    assert best.parts["kv_cache"] == 2 * 80 * 16 * 8192 * 128 * 2
    assert best.parts["weights"] == pytest.approx(2 * plan.network.parameter_count / 8, rel=1e-3)
    assert all(layout.tensor > 1 for layout in plan.layouts)


def test_generation_scores_only_the_last_position_whether_or_not_the_head_is_split():
    layouts = [
        planned(SMALL | {"vocab": vocab}, 2, 2, 512, serve=True, tensor=2).layouts for vocab in (8192, 8193)
    ]
    assert layouts[0][0].parts["activations"] == layouts[1][0].parts["activations"] < 2 * 512 * 8192 * 4


def test_a_layer_that_mixes_examples_is_named():
    def notes(body):
        return netdsl.plan(
            netdsl.loads(f"input x: [B, 8]\n{body}"), devices=2, memory="1GB", dims={"B": 4}
        ).notes

    assert "`n` works across examples" in notes("batch_norm(name='n')")[0]
    assert "across examples" in notes("einsum(x, x, 'i d, j d -> i j')")[0]
    assert not notes("mse_loss(linear(x, 8), x)")


def test_a_scalar_input_is_no_batch():
    with pytest.raises(ValueError, match="needs a batch"):
        netdsl.plan(netdsl.loads("input x: []\nx * weight()"), devices=2, memory="1GB")


def test_layouts_fit_are_ranked_and_recompute_no_more_than_they_must():
    plan = planned(LLAMA_405B, 1024, 2048, 8192, precision="bfloat16")
    assert [x.seconds for x in plan.layouts] == sorted(x.seconds for x in plan.layouts)
    assert all(x.bytes <= 80 * 2**30 and x.data * x.micro_batch * x.accumulate == 2048 for x in plan.layouts)
    best = plan.layouts[0]
    tighter = planned(LLAMA_405B, 1024, 2048, 8192, best.bytes - 1, precision="bfloat16")
    assert (
        pick(tighter, tensor=best.tensor, shards=best.shards, micro_batch=best.micro_batch).recompute
        > best.recompute
    )


def test_the_shapes_forbid_a_layout_at_its_line(capsys):
    flags = "--devices 16 --memory 80GiB --dim B=16 --dim T=4096"
    line = next(at for at, text in enumerate(LLAMA.read_text().splitlines(), 1) if "attention(" in text)
    status, out, _ = command(capsys, flags)
    assert status == 0
    assert f"llama.net:{line}: 8 KV heads do not divide over 16 devices" in out
    status, out, _ = command(capsys, flags, "--tensor 16 --format json")
    assert (status, json.loads(out)["diagnostics"][0]["line"]) == (1, line)


@pytest.mark.parametrize(
    ("params", "sizes", "options", "expected"),
    [
        (LLAMA_70B, {"devices": 8, "B": 8, "T": 4096}, {}, {"devices", "B"}),
        (LLAMA_8B, {"devices": 2, "B": 64, "T": 32768}, {"serve": True}, {"devices", "B", "T"}),
        (LLAMA_8B, {"devices": 64, "B": 3, "T": 1024}, {}, {"B"}),
    ],
)
def test_when_nothing_fits_the_advice_does(params, sizes, options, expected):
    plan = planned(params, *sizes.values(), **options)
    assert not plan.layouts
    changed = set()
    for line in plan.advice[1:]:
        words = line.replace(",", "").split()
        changes = {word[0]: int(word[2:]) for word in words if "=" in word}
        changes |= {"devices": int(words[0])} if "devices" in words else {}
        assert planned(params, *(sizes | changes).values(), **options).layouts
        changed |= changes.keys()
    assert changed and changed <= expected and ("T" in changed) == ("T" in expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 8 --memory 80 --dim B=8 --dim T=8", "with a unit"),
        ("--devices 8 --memory lots --dim B=8 --dim T=8", "with a unit"),
        ("--devices 0 --memory 80GB --dim B=8 --dim T=8", "devices must be"),
        ("--devices 8 --memory 80GB --dim B=8", "--dim T="),
        ("--devices 8 --memory 80GB --dim T=8", "--dim B="),
        ("--devices 8 --memory 80GB --dim B=8 --dim T=8 --tensor 3", "does not divide 8"),
        ("--devices 8 --memory 80GB --dim B=8 --dim T=8 --given mask", "no optional input"),
        ("--devices 8 --memory 80GB --dim B=8 --dim T=8 --serve --lora 4", "for training"),
    ],
)
def test_bad_input(capsys, flags, message):
    status, _, error = command(capsys, flags, params={})
    assert status == 2
    assert message in error


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.net")), ids=lambda path: path.stem)
def test_one_device_holds_what_profile_counts(path):
    free = netdsl.load(path).graph.free
    dims = {name: {"B": 2, "Frames": 3000, "H": 224, "W": 224}.get(name, 64) for name in free}
    (layout, *_) = netdsl.plan(path, devices=1, memory="9TB", dims=dims, given=()).layouts
    costs = netdsl.profile(path, dims=dims).total
    assert layout.parts["weights"] == pytest.approx(costs.weight_bytes, rel=0.01)
    assert layout.parts["optimizer"] == pytest.approx(costs.optimizer_bytes, rel=0.01)
    assert layout.bytes >= costs.weight_bytes + costs.optimizer_bytes + 0.9 * costs.saved_activation_bytes


def test_planning_imports_no_torch():
    words = ["plan", str(LLAMA), "--devices", "3", "--memory", "8GB", "--dim", "B=3", "--dim", "T=64"]
    code = f"import sys; from netdsl.tools.cli import main; sys.exit(main({words}) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode == 0
