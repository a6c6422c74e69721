"""Folders and models for `transformers`, against the model that the weights came from."""

import codecs
import errno
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers as hf

import netdsl
from tests.checkpoints.test_pretrained import CASES, edit_config, saved

EXAMPLES = Path(__file__).parents[2] / "examples"


def original(folder, case):
    saved(folder, case)
    return getattr(hf, CASES[case][0]).from_pretrained(folder, attn_implementation="eager")


def inputs_for(theirs):
    ids = torch.randint(2, 31, (2, 7))
    given = {
        "input_ids": ids,
        "pixel_values": torch.randn(2, 2, 8, 8),
        "input_features": torch.randn(2, 5, 12),
    }
    target = {"decoder_input_ids": ids[:, :4]} if theirs.config.is_encoder_decoder else {}
    return {theirs.main_input_name: given[theirs.main_input_name], **target}


def edited(folder, *edits, family="llama", **build):
    source = (EXAMPLES / f"{family}.net").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return netdsl.loads(source).build(weights=folder, **build).eval()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    saved(folder, "llama linear")
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.mark.parametrize("case", [*{name: case for case, (name, _) in CASES.items()}.values(), "t5"])
@torch.no_grad()
def test_every_family_goes_back(case, tmp_path):
    theirs, model = original(tmp_path / "in", case), netdsl.from_pretrained(tmp_path / "in")
    inputs = inputs_for(theirs)
    netdsl.save_pretrained(model, tmp_path / "out")
    back, notes = type(theirs).from_pretrained(
        tmp_path / "out", attn_implementation="eager", output_loading_info=True
    )
    # An untied BERT has a second bias that nothing reads.
    assert set().union(*notes.values()) == ({"cls.predictions.bias"} if case == "bert untied" else set())
    assert torch.equal(back(**inputs)[0], theirs(**inputs)[0])

    converted = netdsl.to_transformers(model).double()
    assert isinstance(converted, hf.PreTrainedModel)
    assert {key: t.shape for key, t in converted.named_parameters()} == {
        key: t.shape for key, t in theirs.named_parameters()
    }
    torch.testing.assert_close(converted.float()(**inputs)[0], theirs(**inputs)[0], rtol=0, atol=1e-3)
    for weight in converted.parameters():
        weight.fill_(2)
    assert all((weight == 2).all() for weight in model.parameters())


def test_a_folder_is_sharded_keeps_other_files_and_loses_old_shards(llama, tmp_path):
    model, ids = netdsl.from_pretrained(llama, dtype="bfloat16"), torch.tensor([[3, 4]])
    netdsl.save_pretrained(model, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    netdsl.save_pretrained(model, tmp_path, max_shard_size=4000)
    names = set(os.listdir(tmp_path))
    assert {"notes.txt", "tokenizer.json", "model.safetensors.index.json"} <= names
    assert "model.safetensors" not in names
    back = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(
        back(ids).logits, hf.AutoModelForCausalLM.from_pretrained(llama, dtype="bfloat16")(ids).logits
    )


@pytest.mark.parametrize("exists", [True, False])
def test_a_failed_write_changes_nothing(llama, tmp_path, monkeypatch, exists):
    def fill_the_disk(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = netdsl.from_pretrained(llama)
    if exists:
        netdsl.save_pretrained(model, tmp_path / "out")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    model.embed.weight.data.zero_()
    monkeypatch.setattr("netdsl.runtime.huggingface.folder.write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        netdsl.save_pretrained(model, tmp_path / "out")
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_model_with_other_params_or_none_of_their_weights_has_a_config_of_its_own(llama, tmp_path):
    ids = torch.tensor([[3, 33]])
    resized = netdsl.from_pretrained(llama, params={"vocab": 35}, resize=["embed"])
    netdsl.save(resized, tmp_path / "saved.safetensors")
    sizes = {"vocab": 40, "width": 12, "hidden": 8, "layers": 1, "heads": 3}
    fresh = netdsl.load(EXAMPLES / "llama.net", params=sizes).build()
    for model in (fresh, resized, netdsl.restore(tmp_path / "saved.safetensors")):
        netdsl.save_pretrained(model, tmp_path / "out")
        back = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(back(ids).logits, model(ids))
        back.load_state_dict(netdsl.to_checkpoint(model), strict=model is not resized)
    assert back.config.max_position_embeddings == 64


@pytest.mark.parametrize(
    ("edits", "build", "words"),
    [
        (("scores = ", 'linear(width, name="neck")\nscores = '), {"skip": ["neck"]}, "no place for `neck`"),
        (('rms_norm(eps=eps, name="norm")\n', ""), {"skip": ["model.norm"]}, "lacks its `model.norm`"),
        (("x = x + attention", "x = attention"), {}, "`layers.0.mlp_norm` follows"),
        (("logits = scores", "logits = tanh(scores)"), {}, "the output follows `tanh"),
        (("causal=True", "causal=False"), {"may_differ": ["causal"]}, "causal=False"),
        (("swiglu(", "geglu("), {"may_differ": ["activation"]}, "activation"),
    ],
)
def test_a_changed_architecture_is_refused_with_what_differs(llama, tmp_path, edits, build, words):
    with pytest.raises(ValueError, match="`LlamaForCausalLM` cannot stand for") as caught:
        netdsl.save_pretrained(edited(llama, *edits, **build), tmp_path / "out")
    assert words in str(caught.value)
    assert not os.listdir(tmp_path)


def test_a_model_that_was_changed_after_building_is_refused(llama, tmp_path):
    model = netdsl.from_pretrained(llama)
    model.norm.register_forward_hook(lambda layer, inputs, result: 2 * result)
    with pytest.raises(ValueError, match="`norm` has a hook"):
        netdsl.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match="no `config` declaration"):
        netdsl.save_pretrained(netdsl.loads("input: [B, 2]\nlinear(2)").build(), tmp_path)


def test_other_names_and_dropout_change_no_architecture(llama, tmp_path):
    model = edited(
        llama,
        'name="norm")',
        'name="last")\ndropout(0.1)',
        '"model": "",',
        '"model.norm": "last", "model": "",',
    )
    netdsl.save_pretrained(model, tmp_path)
    ids = torch.tensor([[3, 4]])
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids))


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_family_that_is_not_shipped_is_compared_by_running_it(tmp_path, activation):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    theirs = hf.ResNetForImageClassification(config).eval()
    theirs.save_pretrained(tmp_path / "in")
    source = f"""
input image: [B, 3, 16, 16]
def unit(x, kernel, stride):
    conv(x, 4, kernel, stride=stride, padding=kernel // 2, bias=False, name="convolution")
    batch_norm(name="normalization")
x = max_pool(relu(unit(7, 2, name="stem")), 3, stride=2, padding=1)
x = {activation}(x + unit(relu(unit(x, 3, 1, name="first")), 3, 1, name="second"))
linear(mean(mean(x, 3), 2), 2, name="head")
weights: {{
    "resnet.embedder.embedder": "stem", "resnet.encoder.stages.0.layers.0": "",
    "layer.0": "first", "layer.1": "second", "classifier.1": "head",
}}
"""
    model = netdsl.loads(source).build(weights=tmp_path / "in")
    if activation == "tanh":
        with pytest.raises(ValueError, match="is off by"):
            netdsl.save_pretrained(model, tmp_path / "out")
        return
    netdsl.save_pretrained(model, tmp_path / "out")
    back = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert model.training


def files_in(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def visible_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_folder_holds_one_whole_model_after_every_step_of_a_save(llama, tmp_path, monkeypatch):
    """Each of these states is what `kill -9` would leave, and what the next save must cope with."""
    folder, replace, states = tmp_path / "out", os.replace, []
    netdsl.save_pretrained(netdsl.from_pretrained(llama), folder, max_shard_size=8000)
    old, model = visible_files(folder), netdsl.from_pretrained(llama, params={"vocab": 40}, resize=["*"])

    def watched(source, destination):
        replace(source, destination)
        states.append(shutil.copytree(folder, tmp_path / str(len(states)), symlinks=True))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched)
        netdsl.save_pretrained(model, folder)
    new = visible_files(folder)
    assert sorted(new) == sorted(os.listdir(folder)) and not any(map(os.path.islink, folder.iterdir()))
    assert old["config.json"] != new["config.json"] and old.keys() != new.keys()
    switch = [visible_files(state) for state in states].index(new)
    assert list(map(visible_files, states)) == [old] * switch + [new] * (len(states) - switch)
    for state, vocab in ((states[switch - 1], 31), (states[switch], 40)):
        assert len(hf.AutoModelForCausalLM.from_pretrained(state).lm_head.weight) == vocab
        netdsl.save_pretrained(model, state)
        assert visible_files(state) == new


def test_an_error_before_the_switch_leaves_the_old_files(llama, tmp_path, monkeypatch):
    model, replace = netdsl.from_pretrained(llama), os.replace
    netdsl.save_pretrained(model, tmp_path, max_shard_size=8000)
    before = files_in(tmp_path)
    monkeypatch.setattr(
        os, "replace", lambda old, new: 1 / 0 if new.endswith("current") else replace(old, new)
    )
    with pytest.raises(ZeroDivisionError):
        netdsl.save_pretrained(model, tmp_path)
    assert files_in(tmp_path) == before and not any(map(os.path.islink, tmp_path.iterdir()))


def test_without_links_an_exchange_is_undone_or_finished_and_never_looks_whole_meanwhile(
    llama, tmp_path, monkeypatch, request
):
    # A shell starts a background job with Ctrl-C ignored.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(os, "symlink", Mock(side_effect=PermissionError))
    model, rename = netdsl.from_pretrained(llama), os.rename
    netdsl.save_pretrained(model, tmp_path, max_shard_size=8000)
    before, has_config = files_in(tmp_path), []
    model.embed.weight.data.zero_()

    def save(fault):
        def interrupted(source, destination):
            has_config.append((tmp_path / "config.json").exists())
            if str(destination) == str(tmp_path / "model.safetensors"):
                fault()
            rename(source, destination)

        monkeypatch.setattr(os, "rename", interrupted)
        netdsl.save_pretrained(model, tmp_path)

    with pytest.raises(ZeroDivisionError):
        save(lambda: 1 / 0)
    assert files_in(tmp_path) == before
    assert has_config[0] and not any(has_config[1:])
    with pytest.raises(KeyboardInterrupt):
        save(lambda: signal.raise_signal(signal.SIGINT))
    assert all(files_in(tmp_path).values())
    assert not hf.AutoModelForCausalLM.from_pretrained(tmp_path).get_input_embeddings().weight.any()


def test_a_folder_keeps_the_users_tokenizer_and_loses_another_models(llama, tmp_path):
    model = netdsl.from_pretrained(llama)
    (tmp_path / "tokenizer.model").write_text("mine")
    for _ in range(2):
        netdsl.save_pretrained(model, tmp_path)
        assert {"tokenizer.model", "tokenizer.json"} & files_in(tmp_path).keys() == {"tokenizer.model"}
    edit_config(tmp_path, vocab_size=99)
    netdsl.save_pretrained(model, tmp_path)
    assert {"tokenizer.model", "tokenizer.json"} & files_in(tmp_path).keys() == {"tokenizer.json"}

    neck = edited(llama, "scores = ", 'linear(width, name="neck")\nscores = ', skip=["neck"])
    netdsl.to_transformers(neck).save_pretrained(tmp_path)
    assert "config.json" not in files_in(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        netdsl.save_pretrained(model, tmp_path)


def test_json_files_may_have_a_byte_order_mark_and_crlf(tmp_path):
    theirs = saved(tmp_path / "in", "gpt2")
    theirs.generation_config.max_new_tokens = 7
    theirs.save_pretrained(tmp_path / "in", max_shard_size=8000)
    edit_config(tmp_path / "in", auto_map={"AutoConfig": "own.Config"})
    for path in (tmp_path / "in").glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    model = netdsl.from_pretrained(tmp_path / "in")
    netdsl.save_pretrained(model, tmp_path / "out")
    for back in (netdsl.to_transformers(model), hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")):
        assert back.generation_config.max_new_tokens == 7
        assert not hasattr(back.config, "auto_map")


def test_a_weight_of_another_shape_than_the_config_says_is_refused(tmp_path):
    saved(tmp_path / "in", "gpt2")
    converted = netdsl.to_transformers(netdsl.from_pretrained(tmp_path / "in"))
    converted.resize_token_embeddings(35, mean_resizing=False)
    with pytest.raises(ValueError, match="`resize=`"):
        netdsl.save_pretrained(converted, tmp_path / "out")


def test_a_new_head_has_the_class_of_its_own_family(tmp_path):
    saved(tmp_path, "xlm-roberta")
    with pytest.warns(UserWarning, match="no use for"):
        model = netdsl.from_pretrained(tmp_path, params={"task": "tagger"}, skip=["classifier"])
    assert type(netdsl.to_transformers(model)) is hf.XLMRobertaForTokenClassification
