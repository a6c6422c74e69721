"""`netdsl import` as a shell sees it."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import netdsl
from netdsl.tools.cli import main

MINE = """\
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self, width=400, classes=10):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc = nn.Linear(width, classes)

    def forward(self, image):
        print("hello")
        x = F.max_pool2d(F.relu(self.conv1(image)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc(x.flatten(1))


class Tagger(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.embed, self.out = nn.Embedding(vocab, 8), nn.Linear(8, 12)

    def forward(self, ids, keep=None):
        x = self.embed(ids)
        return self.out(x) * keep[..., None] if keep is not None else x + self.out(x)


def make():
    return Tagger(30)


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table = nn.Conv2d(3, 4, 4, 4), nn.Embedding(24, 10)

    def forward(self, image):
        return self.conv(image) + self.table.weight.view(4, 6, 10)


class Tutorial(Net):
    def forward(self, image):
        x = F.max_pool2d(self.conv2(F.max_pool2d(self.conv1(image), 2)), 2)
        return self.fc(x.view(-1, 400))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)

    def run(*words):
        try:
            status = main(["import", *words])
        except SystemExit as exit:
            status = exit.code
        sys.modules.pop("mine", None)
        return status, *capsys.readouterr()

    return run


def test_it_finds_the_sizes_that_a_model_takes(run):
    status, out, err = run("mine.py:Net", "--input-shape", "B,3,H,W", "-o", "net.net")
    assert status == 0
    assert out.startswith("Network: [B, 3, 32, 32] -> [B, 10]")
    assert "mine.py:15: This fixes axis 2 of `image` at 32 and axis 3 of `image` at 32" in err
    assert netdsl.load("net.net").parameter_count == 6882


def test_it_finds_the_sizes_that_a_view_takes(run):
    _, out, _ = run("mine.py:Tutorial", "--input-shape", "B,3,H,W")
    assert out.startswith("Network: [B, 3, 32, 32] -> [B, 10]")


@pytest.mark.parametrize(("model", "sides"), [("Net(560)", "32, 40"), ("Placed", "24, 40")])
def test_it_finds_sides_that_differ(run, model, sides):
    _, out, _ = run(f"mine.py:{model}", "--input-shape", "B,3,H,W")
    assert out.startswith(f"Network: [B, 3, {sides}]")


def test_named_inputs_and_arguments(run):
    shapes = ["--input-shape", "keep: bool[B, L]", "--input-shape", "ids: int64[B, L]"]
    for source in ("mine.py:Tagger(vocab=30)", "mine:make"):
        status, out, _ = run(source, *shapes, "--format", "json", "-o", "tagger.net", "--force")
        assert (status, json.loads(out)["parameters"]) == (0, 348)
        assert netdsl.load("tagger.net").inputs == {
            "ids": (("B", "L"), "int64"),
            "keep": (("B", "L"), "bool"),
        }


def test_the_program_alone_goes_to_stdout(run):
    _, out, _ = run("mine.py:Net", "--input-shape", "B,3,32,32", "-o", "-")
    assert netdsl.loads(out).parameter_count == 6882


def test_a_crash_is_reported_at_its_line_with_the_right_width(run):
    status, _, err = run("mine.py:Net(width=256)", "--input-shape", "B,3,32,32")
    assert status == 1
    for part in [
        "mine.py:15:16",
        "[B, 400]",
        "`fc.weight` is [10, 256]",
        "use in_features=400",
        "`fc` is made here",
    ]:
        assert part in err
    assert not Path("mine.net").exists()


def test_two_shapes_that_do_not_add(run):
    status, _, err = run("mine.py:Tagger(30)", "--input-shape", "int64[B, T]")
    assert status == 1
    assert all(part in err for part in ["mine.py:25", "8]", "12]"])


def test_a_file_is_overwritten_only_with_force(run):
    Path("mine.net").write_text("# mine")
    for output in ([], ["-o", "mine.net"]):
        status, _, err = run("mine.py:Net", "--input-shape", "B,3,32,32", *output)
        assert (status, Path("mine.net").read_text()) == (2, "# mine")
        assert "--force" in err
    assert run("mine.py:Net", "--input-shape", "B,3,32,32", "--force")[0] == 0
    assert netdsl.load("mine.net").parameter_count == 6882


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mine.py:Nett"], "did you mean `Net`"),
        (["mine.py"], "defines Net, Tagger, Placed and Tutorial; choose one"),
        (["other.py:Net"], "there is no file other.py"),
        (["no_package.models:Net"], "no Python module `no_package.models`"),
        (["resnet"], "name a model as"),
        (["mine.py:Tagger"], "'mine.py:Tagger(vocab=...)'"),
        (["mine.py:Tagger(open('x'))"], "must be literals"),
        (["mine.py:Tagger(-1)"], "mine.py:21"),
        (["mine.py:F"], "is a module, not a torch module"),
        (["mine.py:Net"], "`forward` takes `image`: give each an --input-shape"),
        (["mine.py:Net", "--input-shape", "B,3", "--input-shape", "B,3"], "too many"),
        (["mine.py:Net", "--input-shape", "B,3,32,32", "-o", "mine.py"], "no place for a program"),
        (["."], "has no config.json"),
    ],
)
def test_bad_input_says_what_to_pass(run, words, message):
    status, _, err = run(*words)
    assert status == 2
    assert message in err


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def test_a_folder_becomes_a_program_that_loads_it_and_generates(run):
    config = transformers.LlamaConfig(**SMALL, vocab_size=50, num_key_value_heads=2, eos_token_id=None)
    (original := transformers.LlamaForCausalLM(config).eval()).save_pretrained("tiny")
    assert run("tiny")[0] == 0
    model = netdsl.load("tiny.net").build(weights="tiny", generate=True, optimize=True).eval()
    prompt = torch.randint(50, (1, 5))
    assert torch.equal(
        model.generate(prompt, 6), original.generate(prompt, max_new_tokens=6, do_sample=False)
    )


def test_a_config_with_layerdrop_gives_the_path_of_eval_mode(run):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    settings = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    config = transformers.M2M100Config(vocab_size=50, d_model=8, decoder_layerdrop=0.1, **settings)
    (original := transformers.M2M100ForConditionalGeneration(config).eval()).save_pretrained("tiny")
    status, _, err = run("tiny")
    assert status == 0 and "path in eval mode" in err
    model = netdsl.load("tiny.net").build(weights=original).eval()
    ids, mask = torch.randint(50, (3, 5)), torch.ones(3, 5, dtype=torch.int64)
    torch.testing.assert_close(model(ids, mask, ids)["logits"], original(ids, mask, ids).logits)


def test_a_repositorys_own_code_never_runs(run):
    Path("repo").mkdir()
    Path("repo/modeling.py").write_text("open('ran', 'w').close()")
    own = {"auto_map": {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}}
    Path("repo/config.json").write_text(json.dumps({"model_type": "mine", **own}))
    status, _, err = run("repo")
    assert status == 2
    assert "own code is never run" in err
    Path("repo/config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 50, **SMALL, **own}))
    assert run("repo")[0] == 0
    assert not Path("ran").exists()


def test_a_pretrained_model_may_have_a_bom_in_its_index_of_shards(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.OlmoConfig(**sizes, vocab_size=50, eos_token_id=2, tie_word_embeddings=True)
    theirs, ids = transformers.OlmoForCausalLM(config).eval(), torch.randint(2, 50, (3, 9))
    theirs.save_pretrained(tmp_path, max_shard_size="5KB")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding="utf-8-sig")
    torch.testing.assert_close(netdsl.from_pretrained(tmp_path)(ids), theirs(ids).logits)
