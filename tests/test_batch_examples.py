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


@pytest.mark.parametrize(("name", "parameters"), [("swin", 28_288_354), ("clip", 151_277_313)])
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
    # At the last two sizes the second stage is one window high. That changes the reference for good.
    for size in ((24, 24), (17, 29), (12, 20), (11, 12)):
        image = torch.randn(2, 3, *size)
        torch.testing.assert_close(ours(image), theirs(image).logits, rtol=1e-4, atol=1e-5)


def test_clip_gives_the_logits_the_loss_and_its_gradients():
    tower = {"hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    text = {"vocab_size": 11, "max_position_embeddings": 7, "bos_token_id": 9, "eos_token_id": 10}
    config = transformers.CLIPConfig(
        text_config=tower | text, vision_config=tower | {"image_size": 8, "patch_size": 4}, projection_dim=6
    )
    theirs = randomized(transformers.CLIPModel(config))
    params = {"size": 8, "patch": 4, "vocab": 11, "context": 7, "layers": 2, "joint_width": 6}
    params |= {"image_width": 8, "image_heads": 2, "text_width": 8, "text_heads": 2}
    ours = netdsl.load(EXAMPLES / "clip.net", params=params).build(weights=theirs.state_dict())
    image, ids = torch.randn(3, 3, 8, 8), torch.tensor([[9, 1, 2, 10], [9, 3, 10, 10], [9, 10, 0, 0]])
    found, expected = ours(image, ids), theirs(ids, image, return_loss=True)
    torch.testing.assert_close(found, {"logits": expected.logits_per_image, "loss": expected.loss})
    (found["loss"] + expected.loss).backward()
    torch.testing.assert_close(ours.logit_scale.grad, theirs.logit_scale.grad)
    torch.testing.assert_close(ours.vision.cls.grad, theirs.vision_model.embeddings.class_embedding.grad)
