"""The example networks against the counts of the `transformers` models."""

from pathlib import Path

import pytest

import netdsl

EXAMPLES = Path(__file__).parents[1] / "examples"


def llama(vocab, width, hidden, layers, heads, kv_heads):
    return locals() | {"tied": False}


@pytest.mark.parametrize(
    ("name", "params", "count"),
    [
        ("swiglu", {}, 10_090),
        ("gpt2", {}, 124_439_808),
        ("gpt2", {"width": 1600, "layers": 48, "heads": 25}, 1_557_611_200),
        ("llama", {}, 134_515_008),
        ("llama", llama(32000, 4096, 11008, 32, 32, 32), 6_738_415_616),
        ("llama", llama(128256, 16384, 53248, 126, 128, 8), 405_853_388_800),
        ("bert", {}, 109_482_240),
        ("t5", {}, 60_506_624),
        ("whisper", {}, 37_760_640),
        ("mixtral", {}, 46_702_792_704),
        ("mistral", {}, 7_241_732_096),
        ("qwen2", {}, 494_032_768),
        ("qwen3", {}, 596_049_920),
        ("gemma2", {}, 2_614_341_888),
        ("gemma3", {}, 999_885_952),
        ("phi3", {}, 3_821_079_552),
        ("roberta", {}, 124_645_632),
        ("vit", {}, 86_567_656),
        ("resnet18", {}, 11_689_512),
        ("resnet50", {}, 25_557_032),
        ("mobilenet_v2", {}, 3_504_872),
        ("convnext", {}, 28_589_128),
    ],
)
def test_the_count_is_the_published_one(name, params, count):
    network = netdsl.load(EXAMPLES / f"{name}.net", params=params)
    assert network.parameter_count == count
    assert sum(weight.numel() for weight in network.build(device="meta").parameters()) == count


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.net")), ids=lambda path: path.name)
def test_no_example_warns(path):
    assert netdsl.load(path).diagnostics == ()
