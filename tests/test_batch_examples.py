"""The examples that fold or cross the batch, against `transformers`."""

from pathlib import Path

import pytest
import torch
import transformers

import netdsl

EXAMPLES = Path(__file__).parent.parent / "examples"


def randomized(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.3)
    return model.eval()


@pytest.mark.parametrize(("name", "parameters"), [("swin", 28_288_354)])
def test_parameter_counts_are_the_published_ones(name, parameters):
    net = netdsl.load(EXAMPLES / f"{name}.net")
    assert (net.parameter_count, list(net.diagnostics)) == (parameters, [])


def test_swin_takes_any_size():
    config = transformers.SwinConfig(
        embed_dim=4, depths=[2, 2], num_heads=[1, 2], window_size=3, patch_size=2
    )
    theirs = randomized(transformers.SwinForImageClassification(config))
    params = {"classes": 2, "width": 4, "depths": (2, 2), "heads": (1, 2), "window": 3, "patch": 2}
    net = netdsl.load(EXAMPLES / "swin.net", params=params)
    ours = net.build(weights=theirs.state_dict()).eval()
    assert not net.requires
    for size in ((24, 24), (17, 29)):
        image = torch.randn(2, 3, *size)
        torch.testing.assert_close(ours(image), theirs(image).logits, rtol=1e-4, atol=1e-5)
