"""The examples on public checkpoints. `make test-checkpoints` runs these, and prints the rows of the docs."""

import sys

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import netdsl
from netdsl.runtime.origin import origin_of
from netdsl.tools.cli import main
from tests.checkpoints import families
from tests.checkpoints.families import BERT, EXAMPLES, GPT2, LLAMA, RESNET50, T5, VIT, WHISPER
from tests.checkpoints.peak import measure_loading
from tests.checkpoints.test_pretrained import assert_same

pytestmark = pytest.mark.checkpoints

DEFAULTS = {
    "openai-community/gpt2": GPT2,
    "HuggingFaceTB/SmolLM2-135M-Instruct": LLAMA,
    "google-bert/bert-base-uncased": BERT,
    "google-t5/t5-small": T5,
    "openai/whisper-tiny": WHISPER,
    "google/vit-base-patch16-224": VIT,
    "microsoft/resnet-50": RESNET50,
}
SIBLINGS = {
    "distilbert/distilgpt2": GPT2,
    "sentence-transformers/all-MiniLM-L6-v2": BERT,
    "openai/whisper-base": WHISPER,
}


def report(example, name, error, params):
    assert error < 1e-3
    if sys.platform == "linux":
        size, peak, _ = measure_loading(EXAMPLES / f"{example}.net", name, params=params)
        print(f"\n| `{example}.net` | `{name}` | {error:.1e} | {size / 2**20:.0f} MiB | {peak / size:.2f}x |")
        assert peak < 1.3 * size


@pytest.mark.parametrize("name", DEFAULTS | SIBLINGS)
def test_an_example_matches_transformers(name):
    family = (DEFAULTS | SIBLINGS)[name]
    theirs = family.oracle.from_pretrained(name, dtype=torch.float32)
    params = family.params(theirs.config) if name in SIBLINGS else {}
    ours = netdsl.load(EXAMPLES / f"{family.example}.net", params=params).build(weights=name)
    report(family.example, name, family.error(ours, theirs), params)


@pytest.mark.parametrize("example", ["resnet18", "resnet50"])
def test_a_timm_resnet_matches_plain_torch(example):
    name = f"timm/{example}.a1_in1k"
    image = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    expected = families.torchvision_resnet(load_file(hf_hub_download(name, "model.safetensors")), image)
    ours = netdsl.load(EXAMPLES / f"{example}.net").build(weights=name).eval()
    report(example, name, (ours(image) - expected).abs().max().item(), {})


def test_check_needs_only_the_headers(capsys):
    arguments = ["check", str(EXAMPLES / "gpt2.net"), "--weights", "distilbert/distilgpt2"]
    assert main([*arguments, "--set", "layers=12"]) == 1
    assert "`h.6.n0.weight`" in capsys.readouterr().err
    assert main(arguments) == 0
    assert "81,912,576" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*has no use for")
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google-bert/bert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "dslim/bert-base-NER",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "openai/whisper-tiny",
        "google/vit-base-patch16-224",
    ],
)
def test_from_pretrained_matches_transformers(name):
    ours = netdsl.from_pretrained(name)
    (architecture,) = origin_of(ours).pretrained.config["architectures"]
    assert_same(ours, getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32))


def test_the_tokenizer_is_fetched_when_it_is_wanted():
    pretrained = origin_of(netdsl.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")).pretrained
    assert {"tokenizer.json", "vocab.txt"} <= {path.name for path in pretrained.companions()}
