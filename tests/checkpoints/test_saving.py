import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import netdsl
from netdsl.checkpoints.headers import CheckpointError
from netdsl.runtime.origin import network_of, origin_of
from netdsl.runtime.saving.model_file import restore, save
from tests.checkpoints.test_loading import CLASSIFIER, TIED, assert_same_state, trained

#: Written by netdsl 0.1. Never write it again: every later version must read these very bytes.
VERSION_1 = Path(__file__).parent / "version1.safetensors"
VERSION_2 = VERSION_1.with_name("version2.safetensors")

PLUGIN = """
import torch
from torch import nn
from netdsl.operators import Operator, new

class Ramp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), 3.0))
        self.register_buffer("steps", torch.arange(float(width)), persistent=False)
    def forward(self, x):
        return x * self.weight + self.steps

class RampOperator(Operator):
    "Scales, and adds 0, 1, 2, ..."
    identity = "ramp@1"
    ports = "x[B, D] -> out[B, D]"
    examples = ("input: [B, 3]\\nramp()",)
    def weights(self, a):
        return {"weight": (a.D,)}
    def torch(self, a):
        return new(Ramp, a.D)
"""
NEWER_PLUGIN = """
class NewerRamp(RampOperator):
    "Has no weights."
    identity = "ramp@2"
    def weights(self, a):
        return {}
    def torch(self, a):
        return new("nn.Identity")
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    record = json.loads(metadata["netdsl.network"])
    change(metadata, record, tensors)
    save_file(tensors, path, metadata | {"netdsl.network": json.dumps(record)})


@pytest.mark.parametrize(
    ("source", "x"),
    [(CLASSIFIER, torch.randn(2, 2, 6, 6)), (TIED, torch.randint(50, (2, 3)))],
    ids=["cnn", "lm"],
)
def test_a_restored_model_is_the_saved_one(source, x, path):
    original = trained(source)
    save(original, path)
    model = restore(path)
    assert_same_state(model, original)
    assert torch.equal(model(x), original(x))
    assert not model.training
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in original.parameters()]
    assert sum(map(torch.numel, load_file(path).values())) == sum(
        map(torch.numel, {*original.state_dict(keep_vars=True).values()})
    )
    assert_same_state(netdsl.loads(source).build(weights=path), original)


@pytest.mark.parametrize("as_text", [False, True])
def test_imports_and_options_travel_in_the_file(as_text, tmp_path, path, monkeypatch):
    files = {
        "project/main.net": 'from "lib/a.net" import block\nparam n = {1: (2,)}\nblock(n[1][0])\nlinear()',
        "project/lib/a.net": 'from "../../b.net" import extra\ndef block(x, n):\n    linear(n + extra)',
        "b.net": "extra = 3",
    }
    (tmp_path / "project/lib").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    options = {"input_shape": ("B", "T", 4), "output_shape": "B,T,9", "dims": {"T": 5}, "dtype": "float64"}
    options["params"] = {"n": {1: (4, None)}}
    monkeypatch.chdir(tmp_path / "project")
    main = tmp_path / "project/main.net"
    net = netdsl.loads(main.read_text(), **options) if as_text else netdsl.load(main, **options)
    for name in files:
        (tmp_path / name).write_text("spoilt(")
    monkeypatch.chdir(tmp_path)

    original = net.build()
    save(original, path)
    save(restore(path), path)
    model = restore(path)
    assert_same_state(model, original)
    assert network_of(model).to_python() == net.to_python()
    assert network_of(model).params == options["params"]
    assert os.fsencode(tmp_path) not in path.read_bytes()


def test_the_current_dtypes_are_kept(path):
    original, ids = trained(TIED).bfloat16(), torch.randint(50, (2, 3))
    save(original, path)
    assert torch.equal(restore(path)(ids), original(ids))
    mixed = trained().half()
    mixed.norm.float()
    save(mixed, path)
    assert_same_state(restore(path), mixed)


def test_generation_and_optimisation_are_kept(path):
    source = "input: int64[B, T]\nembedding(9, 4)\nattention(2, causal=True)\nlinear(9)"
    original, ids = netdsl.loads(source).build(generate=True, optimize=True).eval(), torch.tensor([[1, 2]])
    original.generate(ids, 3)
    save(original, path)
    model = restore(path)
    assert origin_of(model).optimize
    assert torch.equal(model.generate(ids, 3), original.generate(ids, 3))


def test_a_version_1_file_still_restores():
    model, stored = restore(VERSION_1), load_file(VERSION_1)
    ids = torch.tensor([[0, 3, 6]])
    x = F.embedding(ids, stored["embed.weight"])
    for block in ("blocks.0", "blocks.1"):
        hidden = F.linear(x, stored[f"{block}.n0.weight"], stored[f"{block}.n0.bias"]).tanh()
        x = x + F.linear(hidden, stored[f"{block}.n2.weight"], stored[f"{block}.n2.bias"])
    torch.testing.assert_close(model(ids), x @ stored["embed.weight"].T)
    assert model(ids).dtype == torch.float64
    assert network_of(model).inputs["ids"].shape == ("B", 3)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_a_clear_error(kept, path):
    path.write_bytes(VERSION_1.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match="is truncated"):
        restore(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda meta, record, tensors: meta.update({"netdsl.format_version": "3"}),
            "newer .* upgrade netdsl",
        ),
        (lambda meta, record, tensors: meta.update({"netdsl.format_version": "x"}), "damaged"),
        (lambda meta, record, tensors: meta.pop("netdsl.format_version"), r"build\(weights="),
        (lambda meta, record, tensors: meta.update({"netdsl.model": "{"}), "damaged"),
        (lambda meta, record, tensors: record.pop("source"), "lacks 'source'"),
        (lambda meta, record, tensors: record.update(dims={"T": "3"}), "`dims` has the wrong type"),
        (lambda meta, record, tensors: record.update(params={"widths": "print(1)"}), "damaged"),
        (lambda meta, record, tensors: tensors.pop("embed.weight"), "E_WEIGHTS"),
    ],
)
def test_an_altered_file_is_a_clear_error(change, words, path):
    path.write_bytes(VERSION_1.read_bytes())
    rewrite(path, change)
    with pytest.raises((CheckpointError, netdsl.CheckError), match=words):
        restore(path)


def test_imports_are_never_read_from_disk(path, tmp_path):
    (tmp_path / "real.net").write_text("def block(x):\n    relu()")
    save(
        netdsl.loads(f'from "{tmp_path.as_posix()}/real.net" import block\ninput: [B, 2]\nblock()').build(),
        path,
    )
    assert torch.equal(restore(path)(-torch.ones(1, 2)), torch.zeros(1, 2))
    rewrite(path, lambda meta, record, tensors: record.update(imports={}))
    with pytest.raises(netdsl.CheckError, match="was not saved with the model"):
        restore(path)


def test_plugins_come_from_the_caller_and_keep_their_version(path, tmp_path):
    old, new = tmp_path / "ramp.py", tmp_path / "newer_ramp.py"
    old.write_text(PLUGIN)
    new.write_text(PLUGIN + NEWER_PLUGIN)
    net, x = netdsl.loads("input: [B, 3]\nramp()", plugins=[old]), torch.ones(1, 3)
    original = net.build()
    torch.nn.init.constant_(original.n0.weight, 10)
    save(original, path)
    with pytest.raises(netdsl.CheckError, match=r"plugins=\["):
        restore(path)
    assert restore(path, plugins=[new])(x).tolist() == [[10, 11, 12]]
    assert net.build(weights=path, skip=["n0"])(x).tolist() == [[3, 4, 5]]


def test_a_failed_write_leaves_the_old_file_whole(path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    original = trained()
    save(original, path)
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save(trained(), path)
    assert list(path.parent.iterdir()) == [path]
    assert_same_state(restore(path), original)


def test_a_bad_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.model\.safetensors"):
        save(trained(), tmp_path / "absent/model.safetensors")
    with pytest.raises(CheckpointError, match="not a regular file"):
        save(trained(), tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="has no file modes")
def test_the_file_has_the_usual_mode(path, tmp_path):
    save(trained(), path)
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: setattr(model, "head", torch.nn.Linear(8, 2)), "no longer has the weights"),
        (lambda model: setattr(model, "extra", torch.nn.Linear(8, 2)), "`extra` has been added"),
        (lambda model: model.to("meta"), "meta device"),
    ],
)
def test_a_model_that_could_not_be_restored_is_not_saved(change, words, path):
    model = trained(TIED)
    change(model)
    with pytest.raises(ValueError, match=words):
        save(model, path)
    assert not path.exists()


def test_wrappers_and_memory_formats_do_not_show_in_the_file(path):
    original = trained().to(memory_format=torch.channels_last)
    save(torch.nn.DataParallel(original), path)
    assert_same_state(restore(path, device="cpu"), original.cpu())


MIXED = """
input: [B, 3, 9, 9]
conv(4, 3, stride=2, padding=1, name="stem")
batch_norm(name="bn")
flatten()
linear(6, trainable=False, name="a")
feed_forward(5, dropout=0.5, name="ffn")
linear(6, name="b")
linear(6, name="c")
"""
KEPT = {
    "stride and padding": lambda m: setattr(m, "stem", nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect")),
    "eps": lambda m: setattr(m.bn, "eps", 0.5),
    "modes": lambda m: (m.train(), m.bn.eval(), m.ffn.eval(), m.ffn.up.train()),
    "frozen": lambda m: (m.stem.requires_grad_(False), m.a.requires_grad_(True)),
    "a new tie": lambda m: setattr(m.c, "weight", m.b.weight),
    "a shared layer": lambda m: setattr(m, "c", m.b),
    "a note": lambda m: setattr(m.ffn, "note", object()),
}
REFUSED = {
    "`bn` is now a .*Identity": lambda m: setattr(m, "bn", nn.Identity()),
    "`b` is now a .*Doubled": lambda m: setattr(m, "b", type("Doubled", (nn.Linear,), {})(6, 6)),
    "`ffn` has another `activation`": lambda m: setattr(m.ffn, "activation", torch.tanh),
    "`b` has another `forward`": lambda m: setattr(m.b, "forward", lambda x: x),
    "`ffn.up` has a hook": lambda m: m.ffn.up.register_forward_hook(lambda *arguments: None),
    "the model has a hook": lambda m: m.register_forward_pre_hook(lambda *arguments: None),
    "`b.parametrizations` has been added": lambda m: parametrizations.weight_norm(m.b),
    "`c` has a hook": lambda m: prune.l1_unstructured(m.c, "weight", 0.5),
    "`c.bias` is replaced by a hook": lambda m: m.c.register_state_dict_post_hook(
        lambda layer, state, prefix, _: state.update({"c.bias": state["c.bias"] * 2})
    ),
    "merge its adapters": lambda m: peft.get_peft_model(m, peft.LoraConfig(target_modules=["b"])),
}


@pytest.mark.parametrize("change", KEPT)
def test_what_has_become_of_a_model_is_kept(change, path):
    original, x = trained(MIXED), torch.randn(2, 3, 9, 9)
    KEPT[change](original)
    save(original, path)
    save(restore(path), path)
    model = restore(path)
    assert torch.equal(model(x), original(x))
    modes = [
        {key: m.training for key, m in each.named_modules(remove_duplicate=False)}
        for each in (model, original)
    ]
    assert modes[0] == modes[1]
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in original.parameters()]


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_kept_is_refused_by_name(words, path):
    model = trained(MIXED)
    REFUSED[words](model)
    with pytest.raises(ValueError, match=words):
        save(model, path)


def test_a_hook_on_a_wrapper_and_shared_statistics_are_refused(path):
    model = netdsl.loads('input: [B, 3]\nbatch_norm(name="a")\nbatch_norm(name="b")').build()
    wrapped = nn.DataParallel(model)
    wrapped.register_forward_hook(lambda layer, inputs, out: out * 2)
    with pytest.raises(ValueError, match="a hook on its DataParallel"):
        save(wrapped, path)
    model.b = model.a
    with pytest.raises(ValueError, match=r"`b\.running_mean` is now shared with `a\.running_mean`"):
        save(model, path)


def test_a_changed_table_of_a_plugin_is_refused(path, tmp_path):
    (tmp_path / "ramp.py").write_text(PLUGIN)
    model = netdsl.loads("input: [B, 3]\nramp()", plugins=[tmp_path / "ramp.py"]).build()
    model.n0.steps += 1
    with pytest.raises(ValueError, match=r"`n0\.steps`"):
        save(model, path)


@pytest.mark.parametrize("target", ["head", "embed"])
def test_adapters_merge_into_one_side_of_a_tie_and_are_saved(target, path):
    config, ids = peft.LoraConfig(target_modules=[target], init_lora_weights=False), torch.randint(50, (2, 3))
    adapted = peft.get_peft_model(trained(TIED), config).eval()
    before = adapted(ids)
    save(adapted.merge_and_unload(), path)
    torch.testing.assert_close(restore(path)(ids), before, atol=1e-4, rtol=1e-4)


def test_a_version_2_file_still_restores():
    model, stored, ids = restore(VERSION_2), load_file(VERSION_2), torch.tensor([[0, 3]])
    x = F.layer_norm(stored["embed.weight"][ids], (4,), stored["norm.weight"], stored["norm.bias"], eps=0.5)
    torch.testing.assert_close(model(ids), x @ stored["head.weight"].T)
    assert (model.training, model.drop.training, model.embed.weight.requires_grad) == (True, False, False)


TERMINATED = """
import os, signal, sys, threading, time, netdsl, torch
write = os.fsync
os.fsync = lambda *given: (write(*given), os.kill(os.getpid(), signal.SIGTERM), time.sleep(60))
model = netdsl.loads("input: [B, 2]\\nlinear(2)").build()
job = threading.Thread(target=netdsl.save, args=(model, sys.argv[1]))
job.run()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGTERM to handle")
def test_a_terminated_export_leaves_nothing(tmp_path):
    script = TERMINATED.replace("os.fsync", "torch.export.save").replace("netdsl.save", "netdsl.export")
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "m.pt2"]).returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGTERM to handle")
@pytest.mark.parametrize("start", ["run", "start"], ids=["main thread", "another thread"])
@pytest.mark.parametrize(
    "prelude", ["", "import os; vars(os).pop('O_TMPFILE', None)"], ids=["unnamed", "named"]
)
def test_termination_leaves_the_old_file_and_no_other(path, start, prelude):
    path.write_bytes(b"old")
    script = prelude + TERMINATED.replace("job.run", f"job.{start}")
    assert (
        subprocess.run([sys.executable, "-c", script, path], capture_output=True).returncode
        == -signal.SIGTERM
    )
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
