import errno
import json
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import netdsl
from netdsl.checkpoints.headers import CheckpointError
from netdsl.runtime.origin import network_of, origin_of
from netdsl.runtime.saving.model_file import restore, save
from tests.checkpoints.test_loading import CLASSIFIER, TIED, assert_same_state, trained

#: Written by netdsl 0.1. Never write it again: every later version must read these very bytes.
VERSION_1 = Path(__file__).parent / "version1.safetensors"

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
    def fill_the_disk(tensors, name, metadata):
        Path(name).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    original = trained()
    save(original, path)
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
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
