"""A ResNet's config moves its strides without changing any weight's shape."""

from pathlib import Path

import pytest
import torch
import transformers

import netdsl

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(tmp_path, example, **changes):
    is_basic = example == "resnet18"
    config = transformers.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[(4 if is_basic else 16) * 2**stage for stage in range(4)],
        depths=[2, 2, 2, 2],
        layer_type="basic" if is_basic else "bottleneck",
        num_labels=3,
        **changes,
    )
    theirs = transformers.ResNetForImageClassification(config).eval()
    theirs.save_pretrained(tmp_path)
    network = netdsl.load(
        EXAMPLES / f"{example}.net", params={"width": 4, "depths": (2, 2, 2, 2), "classes": 3}
    )
    return network.build(weights=tmp_path).eval(), theirs


@pytest.mark.parametrize("example", ["resnet18", "resnet50"])
def test_the_usual_strides_fit(tmp_path, example):
    (ours, theirs), images = load(tmp_path, example), torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(ours(images), theirs(images).logits)


@pytest.mark.parametrize("setting", ["downsample_in_bottleneck", "downsample_in_first_stage"])
def test_other_strides_are_refused(tmp_path, setting):
    with pytest.raises(netdsl.CheckError, match=setting):
        load(tmp_path, "resnet50", **{setting: True})
