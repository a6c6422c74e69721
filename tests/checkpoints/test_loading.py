"""`net.build(weights=...)`: its sources, what it refuses, and what it leaves alone."""

import argparse
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import netdsl
from netdsl.checkpoints.headers import CheckpointError
from netdsl.runtime.saving.model_file import save
from tests.checkpoints.families import EXAMPLES
from tests.checkpoints.peak import measure_loading

CLASSIFIER = """
param classes = 3
input: [B, 2, 6, 6]
conv(4, 3, spectral_norm=True, trainable=False, name="conv")
batch_norm(name="norm")
flatten()
linear(classes, init={"bias": 0.25}, name="head")
"""
TIED = """
input ids: int64[B, T]
embedding(50, 8, name="embed")
x = lstm(8, name="lstm")
x + constant(T, 8, value=1.0)
linear(50, tie="embed", name="head")
"""


def trained(source=CLASSIFIER, **options):
    model = netdsl.loads(source, **options).build().eval()
    for tensor in model.state_dict().values():
        tensor.add_(torch.rand_like(tensor) if tensor.is_floating_point() else 7)
    return model


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def write_shards(tensors, folder, write=save_file, ending="safetensors", index="model.safetensors"):
    names = {key: f"part-{number % 2}-of-2.{ending}" for number, key in enumerate(tensors)}
    for name in set(names.values()):
        write({key: tensors[key] for key in tensors if names[key] == name}, folder / name)
    if index:
        (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def writing(name, write):
    return lambda tensors, folder: write(tensors, folder / name) or folder / name


SOURCES = {
    "safetensors": writing("a.safetensors", save_file),
    "folder": lambda tensors, folder: save_file(tensors, folder / "a.safetensors") or folder,
    "shards": write_shards,
    "index": lambda tensors, folder: write_shards(tensors, folder) / "model.safetensors.index.json",
    "shards without an index": lambda tensors, folder: write_shards(tensors, folder, index=None),
    "pickled shards": lambda tensors, folder: write_shards(
        tensors, folder, torch.save, "bin", "pytorch_model.bin"
    ),
    "pt": writing("a.pt", torch.save),
    "old pt": writing("a.pth", lambda *both: torch.save(*both, _use_new_zipfile_serialization=False)),
    "training state": writing(
        "a.ckpt", lambda tensors, path: torch.save({"model": tensors, "step": 3}, path)
    ),
    "dict": lambda tensors, folder: tensors,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_of_source_gives_the_saved_model(kind, tmp_path):
    original, x = trained(), torch.randn(2, 2, 6, 6)
    model = netdsl.loads(CLASSIFIER).build(weights=SOURCES[kind](original.state_dict(), tmp_path))
    assert_same_state(model, original)
    assert torch.equal(model.eval()(x), original(x))
    assert [weight.requires_grad for weight in model.parameters()] == [False] * 2 + [True] * 4
    assert model.head.weight.data_ptr() != original.head.weight.data_ptr()


def test_loading_draws_no_random_numbers_and_keeps_ties():
    original, ids = trained(TIED), torch.randint(50, (2, 3))
    weights = {key: value for key, value in original.state_dict().items() if key != "embed.weight"}
    before = torch.get_rng_state()
    model = netdsl.loads(TIED).build(weights=weights)
    assert torch.equal(torch.get_rng_state(), before)
    assert model.head.weight is model.embed.weight
    assert torch.equal(model(ids), original(ids))


def test_weights_that_a_pickle_ties_stay_apart_in_an_untied_network(tmp_path):
    torch.save(trained(TIED).state_dict(), tmp_path / "a.pt")
    model = netdsl.loads(TIED.replace('tie="embed", ', "")).build(weights=tmp_path / "a.pt")
    assert torch.equal(model.head.weight, model.embed.weight)
    assert model.head.weight.data_ptr() != model.embed.weight.data_ptr()


def test_the_model_outlives_its_file(tmp_path):
    original, path = trained(), tmp_path / "a.safetensors"
    save_file(original.state_dict(), path)
    model = netdsl.loads(CLASSIFIER).build(weights=path)
    path.write_bytes(b"")
    assert_same_state(model, original)


def test_weights_take_the_dtype_of_the_network(tmp_path):
    original = trained()
    save_file(original.state_dict(), tmp_path / "a.safetensors")
    model = netdsl.loads(CLASSIFIER, dtype="bfloat16").build(weights=tmp_path)
    assert_same_state(model, original.bfloat16())


def test_values_that_float16_cannot_hold_are_refused():
    weights = trained().state_dict() | {"norm.running_var": torch.full((4,), 1e5)}
    with pytest.raises(netdsl.CheckError, match="running_var` that are too large for float16"):
        netdsl.loads(CLASSIFIER, dtype="float16").build(weights=weights)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_chosen_device_wins_over_the_default(device, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    original, ids = trained(TIED), torch.randint(50, (2, 3))
    save(original, tmp_path / "a.safetensors")
    with torch.device("meta"):
        model = netdsl.loads(TIED).build(weights=tmp_path, skip=["head.bias"], device=device)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    found = (model(ids.to(device)) - model.head.bias).cpu()
    torch.testing.assert_close(found, original(ids) - original.head.bias, rtol=1e-2, atol=1e-2)


def test_the_meta_device_cannot_take_weights():
    with pytest.raises(ValueError, match="meta device"):
        netdsl.loads(CLASSIFIER).build(weights=trained().state_dict(), device="meta")


@pytest.mark.parametrize("skip", [["head"], ["head.*"], "he*", ["fc"]])
def test_a_replaced_head_starts_as_usual(skip):
    original = trained()
    weights = {key.replace("head", "fc"): value for key, value in original.state_dict().items()}
    net = netdsl.loads(CLASSIFIER + 'weights: {"fc": "head"}', params={"classes": 200})
    with pytest.raises(
        netdsl.CheckError, match=r"`head.weight` is \[200, 64\], but `fc.weight` is \[3, 64\]"
    ):
        net.build(weights=weights)
    model = net.build(weights=weights, skip=skip)
    assert_same_state(model.conv, original.conv)
    assert_same_state(model.norm, original.norm)
    assert torch.equal(model.head.bias, torch.full((200,), 0.25))
    # torch draws a linear layer's weights evenly from within 1 / sqrt(fan-in).
    assert model.head.weight.abs().max() <= 1 / 8
    assert model.head.weight.std().item() == pytest.approx(1 / 8 / 3**0.5, rel=0.05)


def test_skipping_part_of_a_layer_loads_the_rest():
    original = trained()
    model = netdsl.loads(CLASSIFIER).build(weights=original.state_dict(), skip=["*.running_*"])
    assert torch.equal(model.norm.running_var, torch.ones(4))
    assert torch.equal(model.norm.weight, original.norm.weight)


def test_a_tied_weight_is_skipped_with_its_owner_only():
    net, weights = netdsl.loads(TIED), trained(TIED).state_dict()
    assert torch.equal(net.build(weights=weights, skip=["head"]).head.weight, weights["embed.weight"])
    model = net.build(weights=weights, skip=["embed"])
    assert model.head.weight is model.embed.weight
    assert model.embed.weight.std().item() == pytest.approx(0.02, rel=0.2)


def test_an_unwanted_tensor_can_be_skipped():
    original = trained()
    model = netdsl.loads(CLASSIFIER).build(
        weights=original.state_dict() | {"aux.w": torch.ones(1)}, skip=["aux"]
    )
    assert_same_state(model, original)


def misfit(change, **options):
    weights = trained().state_dict()
    change(weights)
    with pytest.raises(netdsl.CheckError) as caught:
        netdsl.loads(CLASSIFIER).build(weights=weights, **options)
    assert {found.code for found in caught.value.diagnostics} == {"E_WEIGHTS"}
    return caught.value.diagnostics


def test_a_renamed_key_is_missing_and_unexpected_with_its_candidate():
    missing, unexpected = misfit(lambda weights: weights.update({"heads.bias": weights.pop("head.bias")}))
    assert missing.message.endswith("`head.bias` [3]; nearest in the checkpoint: `heads.bias`")
    assert missing.span.text.startswith("linear(classes")
    assert unexpected.message.endswith("`heads.bias` [3]; nearest in the network: `head.bias`")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weights: weights.clear(), "is missing 9 weights"),
        (lambda weights: weights.update({"head.weight": torch.ones(64, 3)}), "[64, 3], its transpose"),
        (
            lambda weights: weights.update({"head.bias": torch.ones(3, dtype=torch.int8)}),
            "`head.bias` is int8",
        ),
    ],
)
def test_a_misfit_says_what_is_wrong(change, words):
    assert words in misfit(change)[0].message


def test_skipping_what_is_not_there_is_an_error():
    (error,) = misfit(len, skip=["haed"])
    assert error.fixes[0].text == "did you mean `head`?"
    with pytest.raises(ValueError, match="needs weights="):
        netdsl.loads(CLASSIFIER).build(skip=["head"])


def test_parts_that_do_not_add_up_are_refused():
    net = netdsl.loads('input: [B, 2]\nlinear(2, bias=False, name="a")\nlinear(3, bias=False, name="b")\n'
                       'weights: {"ab": split("a", "b")}')  # fmt: skip
    with pytest.raises(netdsl.CheckError, match=r"`ab.weight` is \[6, 2\] before it is split in 2"):
        net.build(weights={"ab.weight": torch.ones(6, 2)})


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(tmp_path):
    torch.save({"head.bias": Touches(tmp_path / "ran")}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="could run code"):
        netdsl.loads(CLASSIFIER).build(weights=tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def safetensors_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape=(1,), offsets=(0, 4)):
    return {"w": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "holds no checkpoint"),
        ({"a.safetensors": b"", "b.safetensors": b""}, "several checkpoints"),
        ({"a.safetensors": b""}, "is truncated"),
        ({"a.safetensors": b"<html>Not found</html>"}, "not a safetensors file"),
        ({"a.safetensors": b"version https://git-lfs"}, "Git LFS pointer"),
        ({"a.safetensors": safetensors_bytes(entry())[:20]}, "is truncated"),
        ({"a.safetensors": safetensors_bytes(entry(), b"123")}, "is truncated"),
        ({"a.safetensors": safetensors_bytes(entry(), b"12345")}, "is damaged"),
        ({"a.safetensors": safetensors_bytes(entry(shape=(2,)), b"1234")}, "damaged safetensors header"),
        ({"a.safetensors": safetensors_bytes(entry(shape=(-1, -1)), b"1234")}, "damaged safetensors header"),
        ({"a.safetensors": safetensors_bytes({"w": 3})}, "damaged safetensors header"),
        (
            {f"{n}-of-2.safetensors": safetensors_bytes(entry(), b"1234") for n in (1, 2)},
            "in two of its shards",
        ),
        ({"model.safetensors.index.json": b"[]"}, "not an index"),
        ({"model.safetensors.index.json": b'{"weight_map": {"w": "../a"}}'}, "not a file of its folder"),
        ({"a.pt": b"PK\x03\x04 and no more"}, "truncated, damaged"),
    ],
)
def test_an_unreadable_checkpoint_is_a_clear_error(files, words, tmp_path):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=words):
        netdsl.loads(CLASSIFIER).build(weights=tmp_path)


@pytest.mark.parametrize("path", ["absent", "runs/latest", "other/model.safetensors", Path("owner/name")])
def test_a_mistyped_path_does_not_go_to_the_hub(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError):
        netdsl.loads(CLASSIFIER).build(weights=path)
    with pytest.raises(CheckpointError, match=r"install .*\[hub\]"):
        netdsl.loads(CLASSIFIER).build(weights="hf://runs/latest")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("ending", "dtype"), [("safetensors", torch.bfloat16), ("pt", torch.float32)])
def test_loading_takes_little_more_memory_than_the_weights(ending, dtype, tmp_path):
    params, path = {"vocab": 20000, "layers": 2}, tmp_path / f"a.{ending}"
    shapes = netdsl.load(EXAMPLES / "gpt2.net", params=params).graph.weights()
    weights = {key: torch.ones(shape, dtype=dtype) for key, shape in shapes.items() if key != "n4.weight"}
    (torch.save if ending == "pt" else save_file)(weights, path)
    size, peak, imported_compiler = measure_loading(EXAMPLES / "gpt2.net", path, params=params)
    path.unlink()
    assert peak < 1.3 * size
    assert not imported_compiler


@pytest.mark.parametrize("wrapped", ["module.{}", "_orig_mod.module.{}", "module._orig_mod.{}"])
@pytest.mark.parametrize("head", ["head", "fc"])
def test_the_names_of_wrappers_and_a_missing_counter_do_not_matter(wrapped, head):
    original, x = trained(), torch.randn(2, 2, 6, 6)
    tensors = {
        key.replace("head", head): t for key, t in original.state_dict().items() if "batches" not in key
    }
    net = netdsl.loads(CLASSIFIER + 'weights: {"^fc": "head"}')
    model = net.build(weights={wrapped.format(key): tensor for key, tensor in tensors.items()}).eval()
    assert torch.equal(model(x), original(x))
    assert model.norm.num_batches_tracked == 0


def test_several_state_dicts_need_a_choice(tmp_path):
    raw, averaged, path = trained(), trained(), tmp_path / "a.pt"
    rest = {"optimizer": torch.optim.Adam(raw.parameters()).state_dict(), "best": {"loss": torch.ones(())}}
    torch.save({"model": raw.state_dict(), "ema": averaged.state_dict(), **rest}, path)
    with pytest.raises(netdsl.CheckError, match="several state dicts: `model` and `ema`"):
        netdsl.loads(CLASSIFIER).build(weights=path)
    assert_same_state(netdsl.loads(CLASSIFIER).build(weights=path, skip=["model"]), averaged)
    assert_same_state(
        netdsl.loads(CLASSIFIER + 'weights: {"model": "", "ema": None}').build(weights=path), raw
    )


def test_a_state_dict_with_another_inside_it_needs_a_choice(tmp_path):
    raw, averaged, path = trained(), trained(), tmp_path / "a.pt"
    torch.save({**raw.state_dict(), "ema": averaged.state_dict()}, path)
    with pytest.raises(netdsl.CheckError, match="several state dicts: `ema` and `top_level`"):
        netdsl.loads(CLASSIFIER).build(weights=path)
    assert_same_state(netdsl.loads(CLASSIFIER).build(weights=path, skip=["ema"]), raw)


def test_a_forbidden_class_is_named(tmp_path):
    original = trained()
    torch.save({"model": original.state_dict(), "args": argparse.Namespace(lr=1)}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"`argparse\.Namespace`"):
        netdsl.loads(CLASSIFIER).build(weights=tmp_path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_same_state(netdsl.loads(CLASSIFIER).build(weights=tmp_path), original)


def test_the_plain_file_of_diffusers_wins_over_its_variants(tmp_path):
    original = trained()
    save_file(original.state_dict(), tmp_path / "diffusion_pytorch_model.safetensors")
    save_file(trained().state_dict(), tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    assert_same_state(netdsl.loads(CLASSIFIER).build(weights=tmp_path), original)
