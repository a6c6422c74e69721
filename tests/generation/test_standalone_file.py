"""The file of a model that generates is short, typed, and made of torch's public names."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import netdsl
from tests.generation.support import language_model, with_mask

ROOT = Path(__file__).parents[2]
MIXED = """\
attention(3, causal=True, window_size=4, alibi=True, mask=keep)
latent_attention(3, 5, qk_rope_head_dim=2)
conv1d(12, 3, causal=True, channels_last=True)
a, b = split(5, dim=-1)
lstm(concat(a, b, axis=-1), 12)
mamba2(d_state=5, heads=3)
gated_delta_attention(3)
batch_norm(axis=-1)
moe(4, 8, 1)"""
# Each `forward` ends with a module's result in the variable of its parameter.
REASSIGNED = """\
input x: [B, 4]
input y: [B, 4] = None
def stack(x):
    for _ in range(3):
        x = linear(x, 4)
def pair(x):
    x = linear(x, 4)
    return x, linear(x, 4)
def first(x):
    rest, x = pair(x)
    return x
def chosen(x, y):
    x = first(stack(x))
    return x if y is None else linear(x + y, 4)
for _ in range(2):
    x = chosen(x, y)"""
USE = """\
import torch

import netdsl
from llama import Model

built, ids = netdsl.load("llama.net").build(generate=True), torch.tensor([[1, 2]])
whole: torch.Tensor = built.generate(ids, 3, temperature=0.5, top_k=2, min_p=0.1, stop=[[1, 2]])
rows: list[torch.Tensor] = built.generate([ids[0]], 3) + Model().generate([ids[0]], 3)
cache = built.new_cache(8)
logits: torch.Tensor = built.step(ids, cache, last_only=True)
length: int = cache.length
built.generate(ids, "3")  # type: ignore
"""


def texts():
    examples = {name: netdsl.load(ROOT / f"examples/{name}.net") for name in ("llama", "gpt2", "t5")}
    networks = examples | {"mixed": netdsl.loads(with_mask(language_model(MIXED)))}
    plain = {name: netdsl.load(ROOT / f"examples/{name}.net").to_python() for name in ("resnet18", "unet")}
    plain["reassigned"] = netdsl.loads(REASSIGNED).to_python()
    plain["optimized"] = examples["llama"].to_python(generate=True, optimize=True)
    return plain | {name: network.to_python(generate=True) for name, network in networks.items()}


def test_llama_is_short():
    assert netdsl.load(ROOT / "examples/llama.net").to_python(generate=True).count("\n") <= 550


def test_every_private_name_is_the_files_own():
    layers = [kind for kind in vars(torch.nn).values() if isinstance(kind, type)]
    torchs = {name for kind in layers for name in dir(kind)} | {*vars(torch.nn.Module()), *dir(torch.Tensor)}
    for name, text in texts().items():
        used = set(re.findall(r"(?:\.|def )(_[a-zA-Z]\w*)", text))
        assert used <= set(re.findall(r"(?:self\.|def )(_\w+)", text)) - torchs, name


def test_the_files_and_their_callers_pass_a_strict_type_check(tmp_path):
    for name, text in (texts() | {"use": USE}).items():
        (tmp_path / f"{name}.py").write_text(text)
    # From the project's root it finds netdsl, and the cache that holds torch.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *tmp_path.glob("*.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ties_last_when_a_parent_module_is_converted():
    model = netdsl.loads(language_model("gru(12)", 'linear(bias=False, tie="embed", name="head")')).build()
    for convert in (lambda parent: parent.to("meta"), lambda parent: parent.to_empty(device="cpu")):
        before = model.embed.weight
        convert(torch.nn.Sequential(model))
        assert before is not model.embed.weight is model.head.weight
    model.apply(lambda layer: layer is model.head and torch.nn.utils.parametrizations.weight_norm(layer))
    assert model.head.weight is not model.embed.weight
